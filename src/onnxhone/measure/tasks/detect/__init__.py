"""Which of a model's outputs are detections."""

from collections.abc import Mapping

import onnx_ir as ir

from onnxhone.errors import OnnxhoneError
from onnxhone.measure.tasks.detect.boxes import are_boxes
from onnxhone.measure.tasks.detect.dense import anchor_head, query_head
from onnxhone.measure.tasks.detect.detector import Arrays, Detector
from onnxhone.measure.tasks.detect.listed import detection_list
from onnxhone.measure.tasks.outputs import Output, last_computation
from onnxhone.model.graph import is_op, upstream
from onnxhone.model.operators import LINEAR

_SELECTING = ("TopK", "NonMaxSuppression")
_MOST_CLASSES = 128  # A lone softmax over more is a sequence of predictions, not a table of anchors.


def _follows_selection(value: ir.Value) -> bool:
    return any(is_op(node, *_SELECTING) for node in upstream([value.producer()], (*_SELECTING, *LINEAR)))


def _ends_in_scores(value: ir.Value) -> bool:
    """Only a sigmoid or softmax makes scores; any other output that happens to lie in 0..1 is not one."""
    last = last_computation(value)
    if last is not None and is_op(last, "Concat"):
        return any(_ends_in_scores(part) for part in last.inputs if part is not None)
    width = last.outputs[0].shape[-1] if last is not None and is_op(last, "Softmax") and last.outputs[0].shape else 0
    is_sequence = isinstance(width, int) and width > _MOST_CLASSES
    return not is_sequence and any(is_op(node, "Sigmoid", "Softmax") for node in upstream([value.producer()], LINEAR))


def _queries(outputs: Mapping[int, Output], examples: list[Arrays]) -> Detector | None:
    fours = {index: output for index, output in outputs.items() if output.rank == 3 and output.shape[-1] == 4}
    boxes = next((index for index, output in fours.items() if are_boxes(output) or output.ends_in("Sigmoid")), None)
    is_squashed = boxes is not None and outputs[boxes].ends_in("Sigmoid")  # Unlike an anchor head's offsets.
    for index, output in outputs.items() if boxes is not None else ():
        is_logits = (
            index != boxes
            and output.is_float
            and not output.is_bounded
            and (output.is_named("logit") or (output.is_linear and is_squashed))
        )
        if boxes is not None and is_logits and output.shape[:-1] == outputs[boxes].shape[:-1]:
            return query_head(examples, index, boxes)
    return None


def find_detector(outputs: Mapping[int, Output], examples: list[Arrays], hinted: bool, chosen: bool) -> Detector | None:
    """Among these outputs, by their places in the examples. `chosen` says that the user is sure of one."""
    found = detection_list(examples, [index for index, each in outputs.items() if _follows_selection(each.value)])
    found = found or _queries(outputs, examples)
    if found is None and (hinted or chosen or any(_ends_in_scores(output.value) for output in outputs.values())):
        found = anchor_head(examples, list(outputs))
    if found is None and chosen:
        found = detection_list(examples, list(outputs))
        if found is None:
            raise OnnxhoneError("no output holds detections: scores in 0..1 with their boxes", "try --task tensor")
    return found
