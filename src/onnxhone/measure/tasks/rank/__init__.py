"""Scores that put candidates in order."""

from dataclasses import replace

from onnxhone.measure.tasks import classify
from onnxhone.measure.tasks.outputs import Output
from onnxhone.measure.tasks.rank.matches import Matches
from onnxhone.measure.tasks.rank.order import Order
from onnxhone.measure.tasks.reading import Reading, Task
from onnxhone.measure.tasks.tensor import plain
from onnxhone.model.tensors import Array


def _is_score(output: Output) -> bool:
    return output.rank == 1 or output.shape[1:] == (1,)


def _order(output: Output) -> Order:
    is_yes_or_no = output.shape[1:] == (2,) and output.reads_pairs
    return Order(output.ends_in("Sigmoid", "Softmax"), is_yes_or_no, not (is_yes_or_no or _is_score(output)))


def _recognizes(output: Output) -> bool:
    return (output.has_queries and _is_score(output)) or (output.is_named("logits_per_") and output.arrays[0].size > 1)


def _readings(output: Output) -> list[Reading[Array]]:
    """Scores are also cut at a threshold, or compared between queries, so their values count too."""
    order = replace(_order(output), is_certain=True)
    return [order, *(classify.TASK.readings(output) if output.shape[1:] == (1,) else [plain(output)])]


def plausible_order(output: Output) -> list[Reading[Array]]:
    """Whatever else a score for a pair of texts is, it may rank those that share their first."""
    is_narrow = output.is_float and output.is_regular and (_is_score(output) or output.shape[1:] == (2,))
    return [_order(output)] if output.reads_pairs and is_narrow else []


TASK = Task(
    10, _recognizes, _readings, fits=lambda output: output.is_float and output.rank in (1, 2), joint=Matches.among
)
