"""What each operator does to an axis: whether it computes every position along it alike, and apart from the others."""

from collections.abc import Callable, Container

import onnx_ir as ir

from onnxhone.model.graph import RUNTIME_DOMAIN, attribute
from onnxhone.model.kernels import TO_THE_END, slice_bounds
from onnxhone.model.operands import Unproven, array_of, axes_in, axis_in, ints, tensor_of
from onnxhone.model.shapes.dims import product
from onnxhone.model.shapes.facts import Knowledge
from onnxhone.model.shapes.operators import BROADCASTING, POINTWISE, REDUCTIONS, reduced_axes

Behind = dict[int, int]  # An axis of an input, by the input's slot.
Trace = Callable[[ir.Node, int, Knowledge], Behind]

_SOFTMAX_ON_ONE_AXIS = 13  # Before it, the axes from `axis` on are flattened into one.


def _rank(value: ir.Value | None, known: Knowledge) -> int:
    return len(known.dims(value))


def _aligned(node: ir.Node, axis: int, known: Knowledge) -> Behind:
    from_end = axis - _rank(node.outputs[0], known)
    ranks = {slot: _rank(value, known) for slot, value in enumerate(node.inputs) if value is not None}
    return {slot: rank + from_end for slot, rank in ranks.items() if rank + from_end >= 0}


def _unless_among(mixed: Container[int], axis: int, slots: int = 1) -> Behind:
    if axis in mixed:
        raise Unproven
    return dict.fromkeys(range(slots), axis)


def _own_axis(node: ir.Node, known: Knowledge, default: int) -> int:
    return axis_in(attribute(node, "axis", default), _rank(node.inputs[0], known))


def softmax_axes(node: ir.Node, known: Knowledge) -> range:
    if known.opset < _SOFTMAX_ON_ONE_AXIS:
        return range(_own_axis(node, known, 1), _rank(node.inputs[0], known))
    return range(axis := _own_axis(node, known, -1), axis + 1)


def _normalized(node: ir.Node, axis: int, known: Knowledge) -> Behind:
    if axis >= _own_axis(node, known, -1):
        raise Unproven
    return _aligned(node, axis, known)


def _without(gone: Container[int], node: ir.Node, axis: int, known: Knowledge) -> Behind:
    return {0: [each for each in range(_rank(node.inputs[0], known)) if each not in gone][axis]}


def _reduced(node: ir.Node, axis: int, known: Knowledge) -> Behind:
    gone = reduced_axes(node, _rank(node.inputs[0], known))
    return _unless_among(gone, axis) if attribute(node, "keepdims", 1) else _without(gone, node, axis, known)


def _squeezed(node: ir.Node, axis: int, known: Knowledge) -> Behind:
    gone = ints(node, "axes", 1)
    if not gone:  # It would also drop any axis that is shortened to 1.
        raise Unproven
    return _without(axes_in(gone, _rank(node.inputs[0], known)), node, axis, known)


def _unsqueezed(node: ir.Node, axis: int, known: Knowledge) -> Behind:
    added = axes_in(ints(node, "axes", 1) or (), _rank(node.outputs[0], known))
    return {} if axis in added else {0: axis - sum(each < axis for each in added)}


def _matmul(node: ir.Node, axis: int, known: Knowledge) -> Behind:
    left, right = (_rank(value, known) for value in node.inputs)
    if min(left, right) < 2:
        raise Unproven
    ends = {-2: {0: left - 2}, -1: {1: right - 1}}
    return ends.get(axis - max(left, right)) or _aligned(node, axis, known)


def _gemm(node: ir.Node, axis: int, known: Knowledge) -> Behind:
    bias = {slot: at for slot, at in _aligned(node, axis, known).items() if slot == 2}
    return {axis: axis ^ attribute(node, ("transA", "transB")[axis], 0)} | bias


def _transposed(node: ir.Node, axis: int, known: Knowledge) -> Behind:
    return {0: (attribute(node, "perm") or range(_rank(node.inputs[0], known))[::-1])[axis]}


def _reshaped(node: ir.Node, axis: int, known: Knowledge) -> Behind:
    """An axis survives if its size and the sizes before and after it do. Two of those three imply the third."""
    source, result = known.dims(node.inputs[0]), known.dims(node.outputs[0])
    wanted = product(result[:axis]), result[axis], product(result[axis + 1 :])
    for at, size in enumerate(source):
        found = product(source[:at]), size, product(source[at + 1 :])
        if size != 1 and sum(ours == theirs for ours, theirs in zip(found, wanted, strict=True)) >= 2:
            return {0: at}
    raise Unproven


def _gathered(node: ir.Node, axis: int, known: Knowledge) -> Behind:
    start, width = _own_axis(node, known, 0), _rank(node.inputs[1], known)
    if start <= axis < start + width:
        return {1: axis - start}
    return {0: axis if axis < start else axis - width + 1}


def _sliced(node: ir.Node, axis: int, known: Knowledge) -> Behind:
    cut = ints(node, "axes", 3) or [at for at, *_ in slice_bounds(node)]
    return _unless_among(axes_in(cut, _rank(node.inputs[0], known)), axis)


def _rotated(node: ir.Node, axis: int, known: Knowledge) -> Behind:
    """Of [batch, heads, tokens, width], with a position for each token."""
    if (_rank(node.inputs[0], known), _rank(node.inputs[1], known)) != (4, 2) or axis not in (0, 2):
        raise Unproven
    return {0: axis, 1: axis // 2}


_STANDARD: dict[str, Trace] = {
    **dict.fromkeys((*POINTWISE, *BROADCASTING, "Identity", "PRelu"), _aligned),
    **dict.fromkeys(REDUCTIONS, _reduced),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"), _normalized),
    **dict.fromkeys(
        ("LogSoftmax", "Softmax"), lambda node, axis, known: _unless_among(softmax_axes(node, known), axis)
    ),
    "Concat": lambda node, axis, known: _unless_among([_own_axis(node, known, 0)], axis, len(node.inputs)),
    "Gather": _gathered,
    "Gemm": _gemm,
    "LpNormalization": lambda node, axis, known: _unless_among([_own_axis(node, known, -1)], axis),
    "MatMul": _matmul,
    "Reshape": _reshaped,
    "Slice": _sliced,
    "Split": lambda node, axis, known: _unless_among([_own_axis(node, known, 0)], axis),
    "Squeeze": _squeezed,
    "Transpose": _transposed,
    "Unsqueeze": _unsqueezed,
}
_TRACES: dict[tuple[str, str], Trace] = {
    **{("", op): trace for op, trace in _STANDARD.items()},
    **{(RUNTIME_DOMAIN, op): _aligned for op in ("FastGelu", "Gelu", "QuickGelu")},
    (RUNTIME_DOMAIN, "RotaryEmbedding"): _rotated,
}


def axes_behind(node: ir.Node, axis: int, known: Knowledge) -> Behind:
    """The inputs' axes that become this axis of the node's outputs. Raises `Unproven` if the node mixes along it.

    Position i of the outputs is computed from position i along these axes, and from the whole of any other input. An
    axis that is listed with a dynamic size may still turn out to be 1, and be broadcast.
    """
    trace = _TRACES.get((node.domain, node.op_type))
    if trace is None:
        raise Unproven
    try:
        found = trace(node, axis, known)
        return {slot: at for slot, at in found.items() if known.dims(node.inputs[slot])[at] != 1}
    except (IndexError, OverflowError):  # A branch that never runs may hold nodes that do not fit their inputs.
        raise Unproven from None


def picked_position(node: ir.Node, known: Knowledge) -> tuple[int, int]:
    """The axis and the position, where the node is a Gather or a Slice that takes just one."""
    if node.op_type == "Gather" and not node.domain:
        index = tensor_of(node.inputs[1])
        if index.size == 1:
            return _own_axis(node, known, 0), int(array_of(node.inputs[1]).item())
    elif node.op_type == "Slice" and not node.domain:
        cuts = [cut for cut in slice_bounds(node) if cut[1::2] != (0, 1) or cut[2] < TO_THE_END]
        for axis, start, end, step in cuts if len(cuts) == 1 else ():
            if step == 1 and (end >= TO_THE_END if start == -1 else end == start + 1):
                return axis_in(axis, _rank(node.inputs[0], known)), start
    raise Unproven
