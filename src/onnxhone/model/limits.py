"""What a model may ask for. A few bytes can describe any amount of work, so such a file is refused before it starts."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial

import onnx_ir as ir

from onnxhone.errors import OnnxhoneError
from onnxhone.model.arithmetic import steps
from onnxhone.model.graph import all_nodes, all_values, is_op, subgraphs
from onnxhone.model.operands import Unproven, never_stops_early
from onnxhone.model.opsets import inline_functions
from onnxhone.model.shapes import Inference
from onnxhone.model.shapes.inference import inferred

DEEPEST_NESTING = 32
MOST_INLINED_NODES = 250_000
LARGEST_TENSOR = 4 * 2**30  # Bytes. A model may also widen its largest weight eightfold.
MOST_STEPS = 10**13  # Of one node, in all the turns of the loops around it.
MOST_TURNS = 10**7  # Of a loop that cannot stop early, times those of such loops around it.

_UNKNOWN = (Unproven, IndexError, AttributeError)  # A node need not be well formed.


def _with_depths(graph: ir.Graph, depth: int = 0) -> Iterator[tuple[ir.Node, int]]:
    for node in graph:
        yield node, depth
        for body in subgraphs(node):
            yield from _with_depths(body, depth + 1)


def too_deep(label: str) -> OnnxhoneError:
    return OnnxhoneError(
        f"{label} nests branches, loops or function calls more than {DEEPEST_NESTING} deep", "export it flatter"
    )


def check_calls(model: ir.Model, label: str) -> None:
    """That the local functions can be inlined."""

    @cache
    def inlined(graph: ir.Graph, start: int) -> int:
        count = 0
        for node, depth in _with_depths(graph, start):
            if depth > DEEPEST_NESTING:  # A function that calls itself ends here too.
                raise too_deep(label)
            function = model.functions.get(node.op_identifier())
            count += 1 if function is None else 1 + inlined(function.graph, depth + 1)
        return count

    if model.functions and inlined(model.graph, 0) > MOST_INLINED_NODES:
        raise OnnxhoneError(
            f"{label} has functions that expand to more than {MOST_INLINED_NODES:,} nodes", "export it in parts"
        )


def _least_shape(known: Inference, value: ir.Value | None) -> tuple[int, ...]:
    """With every dynamic size at 1."""
    return tuple(dim if isinstance(dim, int) else max(sum(dim.terms.values()), 1) for dim in known.dims(value))


def _turns(node: ir.Node, known: Inference) -> int:
    """How often the node's bodies are known to run."""
    try:
        if not is_op(node, "Loop") or not never_stops_early(node):
            return 1
        count = known.entries(node.inputs[0])[0] if node.inputs[0] else MOST_TURNS + 1
    except _UNKNOWN:
        return 1
    return count if isinstance(count, int) else 1


def _excess_work(graph: ir.Graph, known: Inference, runs: int = 1) -> str | None:
    for node in graph:
        with suppress(*_UNKNOWN):
            if runs * steps(node, partial(_least_shape, known)) > MOST_STEPS:
                return f"the {node.op_type} that gives {node.outputs[0].name!r} takes over {MOST_STEPS:.0e} steps"
        for body in subgraphs(node):
            if (turns := runs * _turns(node, known)) > MOST_TURNS:
                return f"the Loop that gives {node.outputs[0].name!r} takes more than {MOST_TURNS:,} turns"
            if excess := _excess_work(body, known, turns):
                return excess
    return None


def _excess(model: ir.Model) -> str | None:
    known, values = inferred(model), list(all_values(model.graph))
    largest = max(
        [LARGEST_TENSOR, *(8 * value.const_value.nbytes for value in values if value.const_value is not None)]
    )
    for value in values:
        try:
            shape = _least_shape(known, value)
            if math.prod(shape) * known.dtype(value).numpy().itemsize > largest:
                return f"the tensor {value.name!r} {list(shape)} takes more than {largest / 2**30:.3g} GiB"
        except (Unproven, TypeError):
            continue
    return _excess_work(model.graph, known)


def _with_constants_in_sight(model: ir.Model) -> ir.Model:
    """A copy in which Constant nodes, and inputs that are left at their defaults, show their content."""
    defaults = any(value.const_value is not None for value in model.graph.inputs)
    if not (model.functions or defaults or any(is_op(node, "Constant") for node in all_nodes(model.graph))):
        return model
    model = model.clone()
    inline_functions(model)
    for value in [value for value in model.graph.inputs if value.const_value is not None]:
        model.graph.inputs.remove(value)
    for node in all_nodes(model.graph):
        if is_op(node, "Constant"):
            with suppress(ValueError, IndexError):
                node.outputs[0].const_value = ir.convenience.get_const_tensor(node.outputs[0])
    return model


def check_demands(model: ir.Model) -> None:
    """That running the model can end in reasonable time and memory, as far as its shapes show."""
    if excess := _excess(_with_constants_in_sight(model)):
        raise OnnxhoneError(
            f"the model is too large to run: {excess}",
            "give smaller shapes, or use slim --no-model-check or convert --no-check, which need no run without --data",
        )
