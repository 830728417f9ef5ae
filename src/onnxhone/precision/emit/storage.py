"""Narrow weights with float activations."""

import numpy as np
import onnx_ir as ir

from onnxhone.model.builder import Builder
from onnxhone.model.graph import RUNTIME_DOMAIN, name_of
from onnxhone.precision.emit.editing import set_bias, set_operand, take_over
from onnxhone.precision.emit.emitter import Emitter
from onnxhone.precision.graph.layers import Layer, Weight
from onnxhone.precision.weights.store import Rounded
from onnxhone.targets.target import Feature, Lowering

PER_AXIS_OPSET, BLOCKS_OPSET = 13, 21
_INTEGER_ACTIVATIONS = 4  # MatMulNBits's accuracy level; the others are several times slower.
_NIBBLES = np.stack([np.arange(256) % 16 - 8, np.arange(256) // 16 - 8], axis=1).astype(np.float32)


def _widened(emit: Emitter, build: Builder, rounded: Rounded, codes: ir.Value) -> ir.Value:
    """The codes as signed floats. Four-bit ones gain a last axis, for the two in each byte."""
    if rounded.bits == 4:
        return build.op("Gather", emit.constant(_NIBBLES, "nibbles"), build.op("Cast", codes, to=ir.DataType.INT32))
    wide, offset = build.op("Cast", codes, to=ir.DataType.FLOAT), 128 if rounded.block else rounded.zero_point
    return build.op("Sub", wide, emit.constant(np.float32(offset), "offset")) if offset else wide


def _block_scales(emit: Emitter, build: Builder, rounded: Rounded) -> ir.Value:
    """Shaped to broadcast over widened blocks, and stored once with a tied product's."""
    trailing = [1] * (2 if rounded.bits == 4 else 1)
    return build.op("Reshape", emit.constant(rounded.scales, "scales"), np.array([*rounded.scales.shape, *trailing]))


def _joined(
    emit: Emitter, build: Builder, blocks: ir.Value, leading: ir.Value, rounded: Rounded, depth: int
) -> ir.Value:
    """Scaled blocks as rows of `depth` weights."""
    padded = rounded.scales.shape[1] * rounded.block
    rows = build.op("Reshape", blocks, build.op("Concat", leading, np.array([padded]), axis=0))
    return (
        rows
        if padded == depth
        else build.op("Gather", rows, emit.constant(np.arange(depth, dtype=np.int32), "depth"), axis=-1)
    )


def _restored(emit: Emitter, layer: Layer, index: int) -> ir.Value:
    """The weight in float. ONNX Runtime folds Cast and Mul at load, but would run a DequantizeLinear every time."""
    weight, rounded, build = layer.weights[index], emit.rounded(layer, index), emit.before(layer.node)
    if rounded.codes.dtype == ir.DataType.INT4:
        axis = 1 - weight.channel_axes[0]
        scales = np.ascontiguousarray(rounded.scales if axis else rounded.scales.T)
        return build.op("DequantizeLinear", emit.codes(layer, index), scales, axis=axis, block_size=rounded.block)
    per_axis = not rounded.block and len(weight.channel_axes) == 1 and emit.opset >= PER_AXIS_OPSET
    if Lowering.DEQUANTIZE_WEIGHTS in emit.target.lowerings and per_axis:
        scales = rounded.scales.ravel()
        operands = (
            emit.codes(layer, index),
            emit.constant(scales, "scales"),
            emit.zero_points(layer, scales.shape, index),
        )
        return build.op("DequantizeLinear", *operands, axis=weight.channel_axes[0])
    wide = _widened(emit, build, rounded, emit.codes(layer, index))
    if not rounded.block:
        shape = [size if axis in weight.channel_axes else 1 for axis, size in enumerate(weight.shape)]
        return build.op("Mul", wide, emit.constant(rounded.scales.reshape(shape), "scales"))
    blocks = build.op("Mul", wide, _block_scales(emit, build, rounded))
    matrix = _joined(emit, build, blocks, build.constant(np.array([weight.channels])), rounded, weight.depth)
    order = [*weight.channel_axes, *(axis for axis in range(len(weight.shape)) if axis not in weight.channel_axes)]
    moved = build.op("Reshape", matrix, np.array([weight.shape[axis] for axis in order]))
    return moved if order == sorted(order) else build.op("Transpose", moved, perm=np.argsort(order).tolist())


def _connect(emit: Emitter, layer: Layer, weight: Weight, restored: ir.Value) -> None:
    if layer.node.inputs[weight.slot] is not weight.source:
        restored = emit.before(layer.node).op("Transpose", restored, perm=[1, 0])
    set_operand(layer.node, weight.slot, restored)


def write_stored(emit: Emitter, layer: Layer) -> None:
    """Integer weights that are widened once, at load."""
    for index, weight in enumerate(layer.weights):
        identity = ("restored", id(emit.rounded(layer, index)), layer.node.graph)
        _connect(emit, layer, weight, emit.once(identity, lambda: _restored(emit, layer, index)))  # noqa: B023
    if emit.rounded(layer).shortfall is not None and (bias := emit.bias(layer)) is not None:
        set_bias(layer, bias, emit.before(layer.node))


def write_pointwise(emit: Emitter, layer: Layer) -> None:
    """A product as a convolution over its rows, if it has a matrix or a batch of them, and its weights to itself."""
    rounded, weight, rank = emit.rounded(layer), layer.weight, len(layer.data.shape or ())
    if rank not in (2, 3) or rounded.block or len(weight.source.uses()) > 1 or emit.opset < PER_AXIS_OPSET:
        write_stored(emit, layer)
        return
    build, bias, kernel = emit.before(layer.node), emit.bias(layer), [1] * (4 - rank)
    codes = np.ascontiguousarray(weight.as_matrix(rounded.codes.numpy())).reshape(weight.channels, -1, *kernel)
    scales = rounded.scales.ravel() * np.float32(layer.gain)
    filters = build.op("DequantizeLinear", codes, scales, emit.zero_points(layer, scales.shape), axis=0)

    def convolve(data: ir.Value) -> ir.Value:
        return build.op("Conv", data, filters, None if bias is None else np.array(bias), kernel_shape=kernel)

    if rank == 2:
        result = build.op("Flatten", convolve(build.op("Reshape", layer.data, np.array([-1, weight.depth, 1, 1]))))
    else:
        result = build.op("Transpose", convolve(build.op("Transpose", layer.data, perm=[0, 2, 1])), perm=[0, 2, 1])
    take_over(layer.result, result, emit.names)


def write_lookup(emit: Emitter, layer: Layer) -> None:
    """Only the rows that are looked up are widened."""
    rounded, build, indices = emit.rounded(layer), emit.before(layer.node), layer.data
    wide = _widened(emit, build, rounded, build.op("Gather", emit.codes(layer), indices))
    scales = _block_scales(emit, build, rounded) if rounded.block else emit.constant(rounded.scales, "scales")
    rows = build.op("Mul", wide, build.op("Gather", scales, indices))
    if rounded.block:
        rows = _joined(emit, build, rows, build.op("Shape", indices), rounded, layer.weight.depth)
    take_over(layer.result, rows, emit.names)


def write_packed(emit: Emitter, layer: Layer) -> None:
    """ONNX Runtime's MatMulNBits, which multiplies by the blocks as they are stored."""
    rounded, build, bias = emit.rounded(layer), emit.before(layer.node), emit.bias(layer)
    biases = None if bias is None else build.constant(np.array(bias), f"{name_of(layer.weight.source)}_bias")
    is_inside = emit.target.has(Feature.PACKED_BIAS)
    result = build.op(
        "MatMulNBits",
        layer.data,
        emit.codes(layer),
        emit.constant(rounded.scales * np.float32(layer.gain), "scales"),
        None,
        None,
        biases if is_inside else None,
        domain=RUNTIME_DOMAIN,
        K=layer.weight.depth,
        N=layer.weight.channels,
        bits=rounded.bits,
        block_size=rounded.block,
        accuracy_level=_INTEGER_ACTIVATIONS,
    )
    take_over(layer.result, result if is_inside or biases is None else build.op("Add", result, biases), emit.names)
