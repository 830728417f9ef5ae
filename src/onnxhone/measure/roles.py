"""What each output is for, worked out from the graph and from the original's values."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise

import numpy as np
import onnx_ir as ir

from onnxhone.arguments import listed
from onnxhone.errors import OnnxhoneError, unknown_name
from onnxhone.measure import detection, tasks
from onnxhone.measure.tally import Tally
from onnxhone.model.graph import attribute, constant_tensor, is_op, name_of, producer, required_inputs
from onnxhone.model.tensors import Array

TASKS = ("classify", "detect", "segment", "text", "embed", "tensor")

Metric = Callable[[list[Array], list[Array]], float]
TaskChoice = str | Sequence[str] | Mapping[str, str] | Metric | None
Examples = Sequence[Sequence[Array]]

_RESHAPING = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Cast", "Resize")
_LINEAR = ("MatMul", "Gemm", "Conv", "ConvTranspose")
_SELECTING = ("TopK", "NonMaxSuppression")
_CLEAR_LEAD = 0.25  # In logits.
_EMBEDDING_NAME = re.compile("embed|hidden|pooler|feat|encod|descript", re.IGNORECASE)
_CLASS_NAME = re.compile("logit|class|prob|score", re.IGNORECASE)


@dataclass(frozen=True)
class Role:
    """Outputs that are judged together."""

    task: str
    label: str
    outputs: tuple[int, ...]
    compare: detection.Compare
    detection_scores: detection.Scores | None = None

    @property
    def flips_are_rare(self) -> bool:
        """Whether a few samples tell less about the agreement than the smooth error does."""
        return self.task in ("classify", "detect")


def find_roles(model: ir.Model, examples: Examples, choice: TaskChoice = None) -> list[Role]:
    """A role for every output, given what the original answers on a few samples."""
    values = list(model.graph.outputs)
    if callable(choice):
        return [_custom(choice, len(values))]
    chosen = _chosen_tasks(choice, [name_of(value) for value in values])
    roles = _detectors(values, examples, chosen)
    judged = {index for role in roles for index in role.outputs}
    reads_text = all(
        value.dtype is not None and not value.dtype.is_floating_point() for value in required_inputs(model)
    )
    for index, value in enumerate(values):
        if index not in judged:
            arrays = [example[index] for example in examples]
            task = chosen.get(index) or _guess(value, arrays, reads_text)
            roles += _single(task if task != "detect" else "tensor", index, value, arrays)
    return roles


def _chosen_tasks(choice: str | Sequence[str] | Mapping[str, str] | None, names: list[str]) -> dict[int, str]:
    if isinstance(choice, Mapping):
        entries = list(choice.items())
    else:
        entries = [spec.rpartition("=")[::2] for spec in listed(choice)]
    chosen: dict[int, str] = {}
    for name, task in sorted(entries):  # A task for every output comes first, and named ones override it.
        if task not in TASKS:
            raise unknown_name("task", task, TASKS)
        if name and name not in names:
            raise unknown_name("output", name, names)
        chosen |= {index: task for index, output in enumerate(names) if name in ("", output)}
    return chosen


def _custom(metric: Metric, count: int) -> Role:
    def compare(expected: Sequence[Array], got: Sequence[Array]) -> Tally:
        numeric = [(a, b) for a, b in zip(expected, got, strict=True) if a.dtype.kind == "f"]
        parts = [tasks.broken(a, b) or tasks.tensor(a, b) for a, b in numeric]
        error = max((part.error / part.weight for part in parts if part.weight), default=0)
        return Tally(float(metric(list(expected), list(got))), 1, error, 1)

    return Role("custom", "all outputs", tuple(range(count)), compare)


def _detectors(values: list[ir.Value], examples: Examples, chosen: dict[int, str]) -> list[Role]:
    free = [index for index in range(len(values)) if chosen.get(index, "detect") == "detect"]
    selected = [index for index in free if _follows_selection(values[index])]
    found = detection.detection_list(examples, selected)
    if found is None:
        # Only a sigmoid or softmax makes scores; any other output that happens to lie in 0..1 is not one.
        scored = any(index in chosen or _ends_in_scores(values[index]) for index in free)
        hidden = [[array if index in free else np.zeros(0) for index, array in enumerate(row)] for row in examples]
        found = detection.dense_head(hidden) if scored else None
    if found is None and "detect" in chosen.values():
        found = detection.detection_list(examples, free)
        if found is None:
            raise OnnxhoneError("no output holds detections: scores in 0..1 with their boxes", "try --task tensor")
    if found is None:
        return []
    used, compare, scores = found
    return [Role("detect", ", ".join(name_of(values[index]) for index in used), tuple(used), compare, scores)]


def _upstream(value: ir.Value, stop_at: tuple[str, ...]) -> list[ir.Node]:
    """The nodes that lead to the value, as far back as these operators."""
    seen: dict[ir.Node, None] = {}
    pending: list[ir.Value | None] = [value]
    while pending:
        current = pending.pop()
        node = None if current is None else current.producer()
        if node is not None and node not in seen:
            seen[node] = None
            pending += () if is_op(node, *stop_at) else node.inputs
    return list(seen)


def _follows_selection(value: ir.Value) -> bool:
    return any(is_op(node, *_SELECTING) for node in _upstream(value, (*_SELECTING, *_LINEAR)))


def _ends_in_scores(value: ir.Value) -> bool:
    last = _last_computation(value)
    if last is not None and is_op(last, "Concat"):
        return any(_ends_in_scores(part) for part in last.inputs if part is not None)
    return any(is_op(node, "Sigmoid", "Softmax") for node in _upstream(value, _LINEAR)) and not _is_probability_row(
        last
    )


def _is_probability_row(last: ir.Node | None) -> bool:
    """A lone softmax over many classes is a sequence of predictions, not a table of anchors."""
    width = last.outputs[0].shape[-1] if last is not None and last.outputs[0].shape else None
    return last is not None and is_op(last, "Softmax") and isinstance(width, int) and width > 128


def _last_computation(value: ir.Value) -> ir.Node | None:
    node = value.producer()
    while node is not None and is_op(node, *_RESHAPING) and node.inputs[0] is not None:
        node = node.inputs[0].producer()
    return node


def _is_linear(node: ir.Node | None) -> bool:
    """Whether the node is a linear layer, or adds the bias of one."""
    if node is not None and is_op(node, "Add") and any(constant_tensor(value) is not None for value in node.inputs):
        return any(producer(value, *_LINEAR) for value in node.inputs)
    return node is not None and is_op(node, *_LINEAR)


def _are_probabilities(arrays: Sequence[Array]) -> bool:
    return all(array.min(initial=0) >= 0 and array.max(initial=0) <= 1.001 for array in arrays)


def _sum_to_one(arrays: Sequence[Array], axis: int) -> bool:
    return _are_probabilities(arrays) and all(np.allclose(array.sum(axis), 1, atol=0.01) for array in arrays)


def _blank(arrays: Sequence[Array]) -> int | None:
    """CTC's blank: the first or last class, where it wins a large share of the frames."""
    picks = np.concatenate([array.argmax(-1).ravel() for array in arrays])
    return next((blank for blank in (0, arrays[0].shape[-1] - 1) if (picks == blank).mean() > 0.2), None)


def _guess(value: ir.Value, arrays: Sequence[Array], reads_text: bool) -> str:
    first, last, name = arrays[0], _last_computation(value), name_of(value)
    if not all(array.size and array.ndim == first.ndim for array in arrays) or first.ndim == 0:
        return "tensor"
    if _has_channels_last(value, first):
        arrays = [np.moveaxis(array, -1, 1) for array in arrays]
        first = arrays[0]
    is_picture = first.ndim >= 3 and min(first.shape[-2:]) >= 16
    if first.dtype.kind != "f":
        return "segment" if is_picture and not reads_text else "tensor"
    scored = last is not None and is_op(last, "Softmax", "LogSoftmax", "Sigmoid")
    axis = 1 if first.ndim >= 4 else -1
    scored = scored or (first.shape[axis] > 1 and _sum_to_one(arrays, axis))  # A softmax that is spelt out.
    if first.ndim >= 4 and is_picture:
        classes = _is_linear(last) and first.shape[1] not in (1, 3) and first.shape[1] % 16 != 0 and _is_decided(first)
        colours = first.shape[1] == 3 and not _sum_to_one(arrays, 1) and not (last and is_op(last, "LogSoftmax"))
        return "segment" if not reads_text and not colours and (scored or classes) else "tensor"
    if first.ndim > 3:
        return "tensor"
    width = first.shape[-1]
    usual_width = width % 64 == 0 and width <= 4096
    encodes = _EMBEDDING_NAME.search(name) or (usual_width and (reads_text or first.ndim == 2) and _is_encoding(last))
    if encodes and not scored and width >= 32 and not _CLASS_NAME.search(name):
        return "embed"
    if not scored and not (_is_linear(last) and width > 1 and _CLASS_NAME.search(name)) and not _peaked(last, arrays):
        return "tensor"
    if last is not None and is_op(last, "Sigmoid"):
        return "classify" if first.ndim <= 2 and "box" not in name.lower() else "tensor"
    return "text" if first.ndim == 3 and not reads_text and _is_ctc(arrays) else "classify"


def _has_channels_last(value: ir.Value, array: Array) -> bool:
    """Whether a map is [batch, height, width, channels], as TensorFlow's are."""
    if array.ndim != 4 or array.dtype.kind != "f" or min(array.shape[1:3]) < 16:
        return False
    transposes = (node for node in _upstream(value, _LINEAR) if is_op(node, "Transpose"))
    return array.shape[3] < 16 or any(list(attribute(node, "perm", ())) == [0, 2, 3, 1] for node in transposes)


def _is_decided(logits: Array) -> bool:
    """Whether one class wins most pixels outright. None does in keypoint heat maps, whose background is all alike."""
    best = np.sort(logits[:, :, ::4, ::4], axis=1)[:, -2:]
    return bool(np.median(best[:, 1] - best[:, 0]) > _CLEAR_LEAD)


def _is_encoding(last: ir.Node | None) -> bool:
    normalizing = (
        "LayerNormalization",
        "LpNormalization",
        "BatchNormalization",
        "Div",
        "GlobalAveragePool",
        "ReduceMean",
    )
    return last is not None and is_op(last, *normalizing)


def _peaked(last: ir.Node | None, arrays: Sequence[Array]) -> bool:
    """Whether a linear layer's results look like the logits of many classes: one of them stands far out."""
    if not _is_linear(last) or arrays[0].shape[-1] < 10 or len({array.shape[-1] for array in arrays}) > 1:
        return False
    rows = np.concatenate([array.reshape(-1, array.shape[-1])[:64] for array in arrays]).astype(np.float64)
    lead = (rows.max(1) - np.median(rows, 1)) / np.maximum(np.median(rows, 1) - rows.min(1), 1e-12)
    return bool(np.median(lead) > 1.4 and np.median(np.ptp(rows, axis=1)) > 3)


def _is_ctc(arrays: Sequence[Array]) -> bool:
    """A blank that wins nearly always is a detector's "no object"."""
    blank = _blank(arrays)
    return blank is not None and np.mean([(array.argmax(-1) == blank).mean() for array in arrays]) < 0.9


def _single(task: str, index: int, value: ir.Value, arrays: Sequence[Array]) -> list[Role]:
    def role(compare: Callable[[Array, Array], Tally], label: str = name_of(value)) -> Role:
        return Role(task, label, (index,), lambda a, b: tasks.broken(a[index], b[index]) or compare(a[index], b[index]))

    first = arrays[0]
    least_rank = {"classify": 1, "embed": 1, "segment": 2, "text": 3}.get(task, 0)
    if first.ndim < least_rank or (task == "text" and first.ndim > 3):
        raise OnnxhoneError(f"output {name_of(value)!r} of shape {list(first.shape)} does not fit the task {task!r}")
    if task == "segment":
        axis, probabilities = -1 if _has_channels_last(value, first) else 1, _are_probabilities(arrays)
        independent = first.ndim < 4 or first.shape[axis] == 1 or (probabilities and not _sum_to_one(arrays, axis))
        return [role(partial(tasks.segment, probabilities=probabilities, class_axis=None if independent else axis))]
    if first.dtype.kind != "f":
        return [role(tasks.equal)]
    if task == "embed":
        return [role(tasks.embed)]
    if task == "text":
        time_first = first.shape[1] < 4 <= first.shape[0]
        return [
            role(
                partial(
                    tasks.text, probabilities=_sum_to_one(arrays, -1), blank=_blank(arrays) or 0, time_first=time_first
                )
            )
        ]
    if task == "classify":
        if _are_probabilities(arrays) and (first.shape[-1] == 1 or not _sum_to_one(arrays, -1)):
            return [role(tasks.independent_scores)]
        if first.shape[-1] == 1:
            return [role(lambda a, b: tasks.independent_scores(tasks.sigmoid(a), tasks.sigmoid(b)))]
        return [role(partial(tasks.classify, probabilities=_sum_to_one(arrays, -1)))]
    return [
        role(partial(_part, where=where), f"{name_of(value)}{label}") for label, where in _concatenated_parts(value)
    ]


def _part(expected: Array, got: Array, where: tuple[slice, ...]) -> Tally:
    return tasks.tensor(expected[where], got[where])


def _concatenated_parts(value: ir.Value) -> list[tuple[str, tuple[slice, ...]]]:
    """Each operand of a closing Concat has its own range, so each is judged alone."""
    transpose = producer(value, "Transpose")
    concat = producer(transpose.inputs[0] if transpose else value, "Concat")
    shapes = [part.shape for part in concat.inputs if part is not None and part.shape] if concat else []
    if concat is None or len(shapes) != len(concat.inputs):
        return [("", ())]
    axis = attribute(concat, "axis") % len(shapes[0])
    sizes = [size for shape in shapes if isinstance(size := shape[axis], int)]
    if len(sizes) != len(shapes) or len(sizes) > 16:
        return [("", ())]
    if transpose is not None:
        axis = list(attribute(transpose, "perm") or reversed(range(len(shapes[0])))).index(axis)
    bounds = pairwise(accumulate(sizes, initial=0))
    return [(f"[{':,' * axis}{low}:{high}]", (*[slice(None)] * axis, slice(low, high))) for low, high in bounds]
