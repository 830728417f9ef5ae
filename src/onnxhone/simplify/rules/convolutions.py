"""What a convolution or a pool can take over from its neighbours."""

import math
from itertools import product

import numpy as np
import onnx_ir as ir

from onnxhone.model.builder import Operand
from onnxhone.model.graph import attribute, is_op, operand, producer
from onnxhone.model.kernels import TO_THE_END
from onnxhone.model.operands import Unproven, arg, array_of, axes_in, ints, scalar_of, tensor_of
from onnxhone.model.shapes.dims import at_least
from onnxhone.model.shapes.layout import squeezed_axes
from onnxhone.model.shapes.operators import POINTWISE
from onnxhone.model.tensors import Array
from onnxhone.simplify.matching import FLOATS, absorbable
from onnxhone.simplify.registry import Phase, rule
from onnxhone.simplify.rewriter import Rewriter
from onnxhone.simplify.rules.affine import AFFINE, affine_operand, bias_of, narrowed, read_affine, rescaled
from onnxhone.simplify.rules.slices import Cuts, cuts_of

# Taking a larger offset out after the sum, not before it, would cancel too many digits.
_MAX_OFFSET = 256


def _weight_shape(conv: ir.Node) -> tuple[int, ...]:
    weight = tensor_of(conv.inputs[1])
    if weight.dtype not in FLOATS or len(weight.shape) < 3:
        raise Unproven
    return tuple(weight.shape.numpy())


def _own_pads(node: ir.Node, spatial: int) -> list[int]:
    if attribute(node, "auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        raise Unproven
    return list(attribute(node, "pads") or [0] * 2 * spatial)


def _is_unpadded(conv: ir.Node) -> bool:
    if attribute(conv, "auto_pad", "NOTSET").startswith("SAME"):
        return math.prod(_weight_shape(conv)[2:]) == 1
    return not any(attribute(conv, "pads", ()))


def _along_second_axis(numbers: Array, conv: ir.Node) -> Array:
    """Numbers for the channels that a weight's second axis counts within each group, shaped to broadcast to it."""
    shape, groups = _weight_shape(conv), attribute(conv, "group", 1)
    rows = np.repeat(numbers.reshape(groups, shape[1]), shape[0] // groups, 0)
    return rows.reshape(shape[:2] + (1,) * (len(shape) - 2))


@rule(*AFFINE, phase=Phase.FOLD)
def fold_affine_into_conv(node: ir.Node, build: Rewriter) -> ir.Value:
    """BatchNormalization, or + - * / a constant for each channel, of Conv or ConvTranspose -> new weights and bias"""
    data = affine_operand(node)
    squeeze = absorbable(data, "Squeeze") if producer(data, "Squeeze") else None  # Around a 1-D layer of Keras.
    conv = absorbable(squeeze.inputs[0] if squeeze else data, "Conv", "ConvTranspose")
    shape = _weight_shape(conv)
    dropped = squeezed_axes(squeeze, build.dims(conv.outputs[0])) if squeeze else []
    if any(axis < 2 for axis in dropped):
        raise Unproven
    channels = shape[0] if is_op(conv, "Conv") else shape[1] * attribute(conv, "group", 1)
    step = read_affine(node, len(shape) - len(dropped), 1, channels)
    bias = narrowed(bias_of(conv, channels) * step.scale + step.shift, conv.inputs[1])
    if is_op(conv, "Conv"):
        scale = step.scale.reshape((-1,) + (1,) * (len(shape) - 1))
    else:
        scale = _along_second_axis(step.scale, conv)
    result = build.like(conv, conv.inputs[0], rescaled(conv.inputs[1], scale, build), bias)
    return build.like(squeeze, result, *squeeze.inputs[1:]) if squeeze else result


def _input_step(conv: ir.Node, value: ir.Value | None, build: Rewriter) -> tuple[ir.Value, Array, Array]:
    """x, scale and shift, where the value is x * scale + shift for each of the convolution's input channels."""
    node, shape = absorbable(value, *AFFINE), _weight_shape(conv)
    data, step = affine_operand(node), read_affine(node, len(shape), 1, shape[1] * attribute(conv, "group", 1))
    if build.dims(data) != build.dims(value):
        raise Unproven
    return data, step.scale, step.shift


@rule("Conv", phase=Phase.FOLD)
def fold_affine_into_next_conv(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """Conv(x * scale) -> Conv(x) with new weights; so too Conv(x + shift), if the Conv does not pad"""
    data, scale, shift = _input_step(node, node.inputs[0], build)
    weight, bias = node.inputs[1], operand(node, 2)
    if not shift.any():
        return build.like(node, data, rescaled(weight, _along_second_axis(scale, node), build), bias)
    if not _is_unpadded(node) or (np.abs(shift) > _MAX_OFFSET * np.abs(scale)).any():
        return None
    channels = _weight_shape(node)[0]
    offsets = (array_of(weight) * _along_second_axis(shift, node)).reshape(channels, -1).sum(1)
    new_bias = narrowed(bias_of(node, channels) + offsets, weight)
    return build.like(node, data, rescaled(weight, _along_second_axis(scale, node), build), new_bias)


@rule("Conv", phase=Phase.FOLD)
def fold_scale_past_shift(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """A padded Conv(x * scale + shift) -> Conv(x + shift / scale) with new weights"""
    scaled, unit, shift = _input_step(node, node.inputs[0], build)
    data, scale, none = _input_step(node, scaled, build)
    if (unit != 1).any() or none.any() or (np.abs(scale) < 1e-6).any():
        return None
    offsets = narrowed(shift / scale, node.inputs[1])
    offsets = offsets[0] if (offsets == offsets[0]).all() else offsets.reshape([-1] + [1] * (build.rank(data) - 2))
    weight = rescaled(node.inputs[1], _along_second_axis(scale, node), build)
    return build.like(node, build.op("Add", data, offsets), weight, operand(node, 2))


@rule("Conv", phase=Phase.MERGE)
def shift_by_batch_norm(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """A padded Conv(x + shift), after another Conv -> Conv(BatchNormalization(x)), which keeps a blocked layout"""
    data, scale, shift = _input_step(node, node.inputs[0], build)
    if not producer(node.inputs[0], "Add", "Sub") or build.rank(data) != 4 or build.dtype(data) != ir.DataType.FLOAT:
        return None
    activation = producer(data, "Mul", *POINTWISE)
    if _is_unpadded(node) or activation is None or not any(producer(value, "Conv") for value in activation.inputs):
        return None
    epsilon = 2**-10  # Some runtimes refuse 0. With this, the variance and epsilon add up to exactly 1.
    statistics = [row.astype(np.float32) for row in (scale, shift, shift * 0, shift * 0 + (1 - epsilon))]
    return build.like(node, build.op("BatchNormalization", data, *statistics, epsilon=epsilon), *node.inputs[1:])


def _padding(node: ir.Node, spatial: int) -> tuple[ir.Value, list[int], float]:
    """The input of the Pad that feeds the node, what it adds to the spatial axes, and the number it fills in."""
    pad, rank = absorbable(node.inputs[0], "Pad"), spatial + 2
    amounts, axes = ints(pad, "pads", 1) or [], axes_in(ints(pad, "axes", 3) or range(rank), rank)
    if attribute(pad, "mode", "constant") != "constant" or len(amounts) != 2 * len(axes) or min(amounts) < 0:
        raise Unproven
    sides = np.zeros((2, rank), int)
    sides[:, axes] = np.reshape(amounts, (2, -1))
    if sides[:, :2].any():
        raise Unproven
    fill = attribute(pad, "value", 0) if operand(pad, 2) is None else scalar_of(pad.inputs[2])
    return arg(pad), sides[:, 2:].ravel().tolist(), fill


@rule("Conv")
def fold_pad_into_conv(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """Conv(Pad(x) with zeros) -> Conv(x) with more padding"""
    spatial = build.rank(node.inputs[1]) - 2
    data, added, fill = _padding(node, spatial)
    pads = [own + more for own, more in zip(_own_pads(node, spatial), added, strict=True)]
    return build.like(node, data, *node.inputs[1:], pads=pads, auto_pad=None) if fill == 0 else None


@rule("AveragePool", "MaxPool")
def fold_pad_into_pool(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """AveragePool(Pad(x) with zeros), or MaxPool(Pad(x) with what cannot be the maximum) -> the pool, padded"""
    kernel = list(attribute(node, "kernel_shape"))
    data, added, fill = _padding(node, len(kernel))
    own = _own_pads(node, len(kernel))
    pads = [a + b for a, b in zip(own, added, strict=True)]
    plain = (
        len(node.outputs) == 1 and not attribute(node, "ceil_mode", 0) and max(attribute(node, "dilations", [1])) == 1
    )
    if not plain or any(pad >= size for pad, size in zip(pads, kernel * 2, strict=True)):
        return None
    if is_op(node, "MaxPool"):
        loses = fill == -math.inf or (fill <= 0 and producer(data, "Relu", "Sigmoid"))
        return build.like(node, data, pads=pads, auto_pad=None) if loses else None
    if fill != 0 or (any(own) and not attribute(node, "count_include_pad", 0)):
        return None
    return build.like(node, data, pads=pads, auto_pad=None, count_include_pad=1)


def _phase(value: ir.Value | None, build: Rewriter) -> tuple[ir.Value, tuple[int, int], int]:
    """x, the offsets and the step, where the value is x[:, :, row::step, column::step]."""
    cuts: Cuts = {}
    data = value
    while (node := producer(data, "Slice")) is not None and len(cuts) < 2:
        if cuts.keys() & (found := cuts_of(node, build)).keys():
            raise Unproven
        cuts, data = cuts | found, node.inputs[0]
    if data is None or sorted(cuts) != [2, 3] or cuts[2][2] != cuts[3][2]:
        raise Unproven
    for axis, (_, end, _) in cuts.items():
        size = build.dims(data)[axis]
        if end < (size if isinstance(size, int) else TO_THE_END):
            raise Unproven
    return data, (cuts[2][0], cuts[3][0]), cuts[2][2]


def _space_to_depth(value: ir.Value | None, build: Rewriter) -> tuple[ir.Value, list[tuple[int, int]], int]:
    """x, the offsets of each block of channels and the step, where the value holds every phase of x once."""
    node = absorbable(value, "Concat", "SpaceToDepth")
    if is_op(node, "SpaceToDepth"):
        step = attribute(node, "blocksize")
        if attribute(node, "mode", "DCR") != "DCR":
            raise Unproven
        return arg(node), list(product(range(step), range(step))), step
    sources, offsets, steps = zip(*(_phase(part, build) for part in node.inputs), strict=True)
    alike = len(set(sources)) == len(set(steps)) == 1 and attribute(node, "axis") in (1, -3)
    if not alike or steps[0] ** 2 != len(offsets) or sorted(offsets) != list(product(range(steps[0]), repeat=2)):
        raise Unproven
    return sources[0], list(offsets), steps[0]


@rule("Conv", phase=Phase.FOLD)
def fold_space_to_depth_into_conv(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """Conv(Concat(x[::2, ::2], x[1::2, ::2], ...)) or Conv(SpaceToDepth(x)) -> a wider, strided Conv(x)"""
    data, offsets, step = _space_to_depth(node.inputs[0], build)
    shape = _weight_shape(node)
    if len(shape) != 4 or attribute(node, "group", 1) != 1 or max(attribute(node, "dilations", [1])) != 1:
        return None
    pads = [pad * step for pad in _own_pads(node, 2)]
    blocks = np.split(array_of(node.inputs[1]), len(offsets), 1)
    weight = np.empty((*blocks[0].shape[:2], shape[2] * step, shape[3] * step), blocks[0].dtype)
    for (row, column), block in zip(offsets, blocks, strict=True):
        weight[:, :, row::step, column::step] = block
    build.budget.spend(weight.nbytes, [node.inputs[1]])
    strides = [stride * step for stride in attribute(node, "strides", (1, 1))]
    changes = {"kernel_shape": list(weight.shape[2:]), "strides": strides, "pads": pads, "auto_pad": None}
    return build.like(node, data, weight, operand(node, 2), **changes)


def _is_pointwise(conv: ir.Node) -> bool:
    plain = attribute(conv, "group", 1) == 1 and max(attribute(conv, "strides", [1])) == 1
    return plain and math.prod(_weight_shape(conv)[2:]) == 1 and _is_unpadded(conv)


@rule("Conv", phase=Phase.FOLD)
def merge_convs(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """A 1x1 Conv of a Conv, with nothing between -> one Conv, if that is less arithmetic"""
    inner = absorbable(node.inputs[0], "Conv")
    if not _is_pointwise(node) or attribute(inner, "group", 1) != 1:
        return None
    (outputs, middle, *_), shape = _weight_shape(node), _weight_shape(inner)
    taps = math.prod(shape[1:])
    if outputs * taps > middle * (taps + outputs):
        return None
    mix = array_of(node.inputs[1]).reshape(outputs, middle).astype(np.float64)
    weight = narrowed(mix @ array_of(inner.inputs[1]).reshape(middle, taps), node.inputs[1])
    bias = narrowed(mix @ bias_of(inner, middle) + bias_of(node, outputs), node.inputs[1])
    build.budget.spend(weight.nbytes, [node.inputs[1], inner.inputs[1]])
    return build.like(inner, inner.inputs[0], weight.reshape(outputs, *shape[1:]), bias)


@rule("Conv", phase=Phase.MERGE)
def convolve_before_upsampling(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """A 1x1 Conv of an enlarging Resize -> the Resize of that Conv, unless it adds channels"""
    resize = absorbable(node.inputs[0], "Resize", "Upsample")
    (outputs, channels, *_), small, large = (
        _weight_shape(node),
        build.dims(resize.inputs[0]),
        build.dims(node.inputs[0]),
    )
    grows = small != large and small[:2] == large[:2] and all(map(at_least, large, small))
    # Only there do the weights of an interpolation not add up to 1, which the bias needs.
    fills = attribute(resize, "coordinate_transformation_mode") == "tf_crop_and_resize"
    if not _is_pointwise(node) or outputs > channels or not grows or fills:
        return None
    rest: list[Operand] = list(resize.inputs[1:])
    axes = axes_in(attribute(resize, "axes") or range(len(small)), len(small))
    if (sizes := operand(resize, 3)) is not None and build.dims(sizes) != (0,) and 1 in axes:
        rest[2] = build.op("Add", sizes, (np.array(axes, np.int64) == 1) * np.int64(outputs - channels))
    return build.like(resize, build.like(node, resize.inputs[0], *node.inputs[1:]), *rest)
