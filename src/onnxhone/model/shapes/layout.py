"""Output shapes of the operators that rearrange elements."""

from collections.abc import Callable

import onnx_ir as ir

from onnxhone.model.graph import attribute, operand
from onnxhone.model.kernels import TO_THE_END, slice_range
from onnxhone.model.operands import Unproven, axes_in, axis_in, ints
from onnxhone.model.shapes.dims import Dim, Dims, at_least, product, quotient, vanishes_with
from onnxhone.model.shapes.facts import Knowledge


def _reshape(node: ir.Node, known: Knowledge) -> Dims:
    source, target = known.about(node.inputs[0]).dims, known.entries(node.inputs[1])
    copies, has_wildcard = not attribute(node, "allowzero", 0), -1 in target
    sizes: list[Dim | None] = []
    for axis, entry in enumerate(target):
        copied = source[axis] if source is not None and axis < len(source) else None
        if entry == 0 and copies:
            entry = known.size(copied)
        elif entry is None or not at_least(entry, 0):
            entry = None
        elif copies and has_wildcard and copied is not None and not vanishes_with(copied, entry):
            # Should it be 0, it copies another size, and the wildcard hides that.
            entry = entry if known.symbols.is_broadcast_from(copied, entry) else known.symbols.fresh()
        sizes.append(entry)
    if source is not None and sizes.count(None) == 1:
        whole, rest = product(source), product(size for size in sizes if size is not None)
        if has_wildcard or at_least(rest, 1):
            exact = quotient(whole, rest)
            sizes[sizes.index(None)] = known.symbols.named("ratio", whole, rest) if exact is None else exact
    return tuple(map(known.size, sizes))


def _flatten(node: ir.Node, known: Knowledge) -> Dims:
    dims, axis = known.dims(node.inputs[0]), attribute(node, "axis", 1)
    return product(dims[:axis]), product(dims[axis:])


def squeezed_axes(node: ir.Node, dims: Dims) -> list[int]:
    axes = ints(node, "axes", 1)
    if axes:
        return axes_in(axes, len(dims))
    if axes == [] or not all(isinstance(dim, int) for dim in dims):  # A dynamic size may happen to be 1.
        raise Unproven
    return [axis for axis, dim in enumerate(dims) if dim == 1]


def _squeeze(node: ir.Node, known: Knowledge) -> Dims | None:
    dims = known.dims(node.inputs[0])
    try:
        axes = squeezed_axes(node, dims)
    except Unproven:
        return None
    return tuple(dim for axis, dim in enumerate(dims) if axis not in axes)


def _unsqueeze(node: ir.Node, known: Knowledge) -> Dims:
    dims, axes = list(known.dims(node.inputs[0])), ints(node, "axes", 1) or []
    for axis in sorted(axes_in(axes, len(dims) + len(axes))):
        dims.insert(axis, 1)
    return tuple(dims)


def _transpose(node: ir.Node, known: Knowledge) -> Dims:
    dims, perm = known.dims(node.inputs[0]), attribute(node, "perm")
    return dims[::-1] if perm is None else tuple(dims[axis] for axis in perm)


def _concat(node: ir.Node, known: Knowledge) -> Dims:
    shapes = [known.dims(value) for value in node.inputs]
    axis = axis_in(attribute(node, "axis"), len(shapes[0]))
    # Runtimes skip an operand that is empty, whatever its other sizes.
    shapes = [shape for shape in shapes if shape[axis] != 0] or shapes
    filled = [shape for shape in shapes if at_least(shape[axis], 1)] or shapes

    def shared(index: int) -> Dim:
        sizes = dict.fromkeys(shape[index] for shape in filled)
        number = next((shape[index] for shape in (*filled, *shapes) if isinstance(shape[index], int)), None)
        if number is not None:
            return number
        return next(iter(sizes)) if len(sizes) == 1 or filled is not shapes else known.symbols.named("concat", *sizes)

    columns = enumerate(zip(*shapes, strict=True))
    return tuple(sum(column) if index == axis else shared(index) for index, column in columns)


def _gather(node: ir.Node, known: Knowledge) -> Dims:
    dims = known.dims(node.inputs[0])
    axis = axis_in(attribute(node, "axis", 0), len(dims))
    return dims[:axis] + known.dims(node.inputs[1]) + dims[axis + 1 :]


def _position(index: Dim, size: Dim, known: Knowledge) -> Dim:
    if isinstance(index, int) and abs(index) >= TO_THE_END:
        return size if index > 0 else 0
    if index == -size:  # As in x[-len(x):].
        return 0
    if at_least(index, 0):
        return known.symbols.minimum(index, size)
    return known.symbols.not_negative(size + index) if at_least(-1, index) else known.symbols.named("at", index, size)


def _slice_length(size: Dim, start: Dim | None, end: Dim | None, step: Dim | None, known: Knowledge) -> Dim:
    if start is None or end is None or not isinstance(step, int):
        return known.symbols.fresh()
    if isinstance(size, int) and isinstance(start, int) and isinstance(end, int) and (step > 0 or end < TO_THE_END):
        return len(slice_range(size, start, end, step))
    if step <= 0:
        reverses = (start, step) == (-1, -1) and at_least(-TO_THE_END, end)
        return size if reverses else known.symbols.named("slice", size, start, end, step)
    span = known.symbols.not_negative(_position(end, size, known) - _position(start, size, known))
    return known.symbols.floor_divide(span + (step - 1), step)


def _slice(node: ir.Node, known: Knowledge) -> Dims:
    dims = list(known.dims(node.inputs[0]))
    starts, ends = (
        attribute(node, name) or known.entries(operand(node, index)) for index, name in ((1, "starts"), (2, "ends"))
    )
    axes = axes_in(ints(node, "axes", 3) or range(len(starts)), len(dims))
    steps = [1] * len(axes) if operand(node, 4) is None else known.entries(node.inputs[4])
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        dims[axis] = _slice_length(dims[axis], start, end, step, known)
    return tuple(dims)


def _expand(node: ir.Node, known: Knowledge) -> Dims:
    target = tuple(map(known.size, known.entries(node.inputs[1])))
    return known.symbols.broadcast_shapes(known.dims(node.inputs[0]), target)


def _tile(node: ir.Node, known: Knowledge) -> Dims:
    pairs = zip(known.dims(node.inputs[0]), known.entries(node.inputs[1]), strict=True)
    return tuple(dim * known.size(repeats) for dim, repeats in pairs)


def _pad(node: ir.Node, known: Knowledge) -> Dims:
    dims = list(known.dims(node.inputs[0]))
    pads = attribute(node, "pads") or known.entries(operand(node, 1))
    axes = axes_in(ints(node, "axes", 3) or range(len(dims)), len(dims))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        dims[axis] = known.size(None if before is None or after is None else dims[axis] + before + after)
    return tuple(dims)


def split_shapes(node: ir.Node, known: Knowledge) -> list[Dims]:
    dims = known.dims(node.inputs[0])
    axis, parts = axis_in(attribute(node, "axis", 0), len(dims)), len(node.outputs)
    sizes = attribute(node, "split") or (known.entries(node.inputs[1]) if operand(node, 1) else None)
    if not sizes:
        each = known.symbols.floor_divide(dims[axis] + (parts - 1), parts)
        last = dims[axis] - each * (parts - 1) if "num_outputs" in node.attributes else each
        sizes = [each] * (parts - 1) + [last]
    return [(*dims[:axis], known.size(size), *dims[axis + 1 :]) for size in sizes]


# Each gives the shape of the only output, whose type is that of the first input; None if even its rank is unknown.
LAYOUT_SHAPES: dict[str, Callable[[ir.Node, Knowledge], Dims | None]] = {
    "Concat": _concat,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": lambda node, known: known.dims(node.inputs[1]),
    "Pad": _pad,
    "Reshape": _reshape,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
