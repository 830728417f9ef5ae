"""Quantization-aware exports: their layers as integers, on the scales that were learned for them."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnxhone.model.builder import Builder, Names
from onnxhone.model.graph import all_nodes, attribute, constant_tensor, is_op, name_of, operand, producer, sole_reader
from onnxhone.model.operands import Unproven, arg, array_of, scalar_of, tensor_of
from onnxhone.model.operators import REARRANGING
from onnxhone.model.opsets import opset_of
from onnxhone.model.tensors import Array
from onnxhone.precision.emit.editing import set_operand, take_over
from onnxhone.precision.emit.static import precedes_quantize
from onnxhone.precision.emit.storage import PER_AXIS_OPSET
from onnxhone.precision.graph.regions import clamp_of
from onnxhone.precision.plan import Settings
from onnxhone.simplify.evaluate import evaluate
from onnxhone.simplify.matching import made_by, use_count
from onnxhone.simplify.rules.affine import AFFINE, read_affine
from onnxhone.targets.target import Target

IsFixed = Callable[[ir.Node], object]

_CODES = (ir.DataType.INT8, ir.DataType.UINT8)
_KEEPING_GRID = (*REARRANGING, "MaxPool", "Relu")


def fake_quantizers(model: ir.Model) -> list[ir.Node]:
    """The QuantizeLinear nodes behind which float weights are stored."""
    return [
        node
        for node in all_nodes(model.graph)
        if is_op(node, "QuantizeLinear") and node.outputs[0].dtype in _CODES and _is_constant(node)
        if all(is_op(reader, "QuantizeLinear", "Shape") for reader in arg(node).consumers())
    ]


def _is_constant(node: ir.Node) -> bool:
    return not node.outputs[0].is_graph_output() and all(constant_tensor(value) for value in node.inputs if value)


def store_codes(model: ir.Model, names: Names, is_fixed: IsFixed) -> None:
    """QuantizeLinear(weight), and the Clip that keeps it to fewer bits -> the codes."""
    pending = fake_quantizers(model)
    for node in pending:
        readers = node.outputs[0].consumers()
        layers = (layer for reader in readers for layer in reader.outputs[0].consumers())
        if _is_constant(node) and not any(map(is_fixed, layers)):
            with suppress(Unproven):
                codes = evaluate(node, opset_of(model))[0]
                assert codes is not None
                stored = Builder.before(node, names).constant(codes, f"{name_of(arg(node))}_q")
                node.outputs[0].replace_all_uses_with(stored)
                pending += [reader for reader in readers if is_op(reader, "Clip")]


@dataclass(frozen=True)
class _Layer:
    """Its result is sum(input codes * `codes`) * `scales` * the input's scale + `bias`."""

    node: ir.Node
    source: ir.Node  # The DequantizeLinear of its input.
    codes: Array  # Signed, with the channels first.
    scales: Array
    bias: Array | None
    result: ir.Value


def _grid(node: ir.Node) -> tuple[float, Array]:
    """The scale and zero point of a Q or DQ that has one of each, for 8-bit codes and fp32."""
    if tensor_of(operand(node, 2)).dtype not in _CODES or tensor_of(node.inputs[1]).dtype != ir.DataType.FLOAT:
        raise Unproven
    return scalar_of(node.inputs[1]), np.array(scalar_of(node.inputs[2]), array_of(node.inputs[2]).dtype)


def _read_layer(node: ir.Node) -> _Layer:
    """Symmetric weights with a scale for each channel, or one for all."""
    source, flip = made_by(node.inputs[0], "DequantizeLinear"), producer(node.inputs[1], "Transpose")
    weight = made_by(flip.inputs[0] if flip else node.inputs[1], "DequantizeLinear")
    _grid(source)
    if (
        tensor_of(weight.inputs[0]).dtype != ir.DataType.INT8
        or use_count(arg(weight)) * use_count(weight.outputs[0]) > 1
    ):
        raise Unproven
    codes, scales = array_of(weight.inputs[0]), array_of(weight.inputs[1])
    is_plain = not attribute(node, "transA") and attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1
    is_matrix = codes.ndim == 2 and (flip is None or tuple(attribute(flip, "perm", (1, 0))) == (1, 0))
    if not (is_plain and is_matrix if not is_op(node, "Conv") else flip is None) or attribute(weight, "block_size"):
        raise Unproven
    axis = 0 if is_op(node, "Conv") else int(bool(flip) == bool(attribute(node, "transB")))
    if (operand(weight, 2) and array_of(weight.inputs[2]).any()) or scales.ndim > 1:
        raise Unproven
    if scales.size > 1 and attribute(weight, "axis", 1) % codes.ndim != axis:
        raise Unproven
    channels, bias = codes.shape[axis], None if operand(node, 2) is None else array_of(node.inputs[2])
    if bias is not None and bias.shape != (channels,):
        raise Unproven
    return _Layer(node, source, np.moveaxis(codes, axis, 0), np.broadcast_to(scales, channels), bias, node.outputs[0])


def _with_affine_steps(layer: _Layer) -> _Layer:
    """Training leaves a Conv's batch norm unfolded. Its gains go into the scales, and their signs into the codes."""
    while is_op(layer.node, "Conv") and (node := sole_reader(layer.result)) and is_op(node, *AFFINE):
        try:
            step = read_affine(node, layer.codes.ndim, 1, len(layer.codes))
        except Unproven:
            break
        signs = np.sign(step.scale).astype(np.int8)
        if layer.codes[signs < 0].min(initial=0) == np.iinfo(np.int8).min:
            break
        layer = replace(
            layer,
            codes=layer.codes * signs.reshape(-1, *[1] * (layer.codes.ndim - 1)),
            scales=(layer.scales * np.where(signs, np.abs(step.scale), 1)).astype(np.float32),
            bias=((0 if layer.bias is None else layer.bias) * step.scale + step.shift).astype(np.float32),
            result=node.outputs[0],
        )
    return layer


def _last_dequantize(value: ir.Value | None) -> ir.Node:
    """The DQ on whose grid the value still lies."""
    while (node := producer(value, *_KEEPING_GRID)) is not None:
        value = node.inputs[0]
    return made_by(value, "DequantizeLinear")


def _restate_grid(value: ir.Value, names: Names) -> None:
    """A kernel takes codes only straight from a DQ. Rounding again on the same grid changes nothing."""
    source, last = _last_dequantize(value), made_by(value, *_KEEPING_GRID)
    _grid(source)
    assert last.graph is not None
    build = Builder(last.graph, names, last)
    quantize = build.node("QuantizeLinear", None, *source.inputs[1:])
    dequantize = build.node("DequantizeLinear", quantize.outputs[0], *source.inputs[1:])
    last.graph.insert_after(last, [quantize, dequantize])
    take_over(value, dequantize.outputs[0], names)
    quantize.replace_input_with(0, value)


def _has_seven_bits(dequantize: ir.Node) -> bool:
    """Whether its codes are clipped to 0..127, as PyTorch does against saturation."""
    with suppress(Unproven):
        if clip := producer(dequantize.inputs[0], "Clip"):
            return _grid(dequantize)[1].dtype == np.uint8 and scalar_of(operand(clip, 2)) <= np.iinfo(np.int8).max
        earlier = _last_dequantize(made_by(dequantize.inputs[0], "QuantizeLinear").inputs[0])
        return _grid(earlier) == _grid(dequantize) and _has_seven_bits(earlier)
    return False


def _exit(layer: _Layer) -> tuple[ir.Node, tuple[int, int]] | None:
    """The Q that alone reads the result, and the codes to which a clamp before it limits that."""
    reader = sole_reader(layer.result)
    bounds = clamp_of(reader)
    quantize = sole_reader(reader.outputs[0]) if reader and bounds else reader
    if quantize is None or not is_op(quantize, "QuantizeLinear"):
        return None
    scale, zero = _grid(quantize)
    limits = np.iinfo(zero.dtype)
    low, high = np.clip(np.rint(np.array(bounds or (-np.inf, np.inf)) / scale) + zero, limits.min, limits.max)
    return quantize, (int(low), int(high))


def _clamps(quantize: ir.Node, bounds: tuple[int, int]) -> bool:
    limits = np.iinfo(_grid(quantize)[1].dtype)
    return bounds != (limits.min, limits.max)


def _runs_fused(layer: _Layer) -> bool:
    """As it is. On x86, the runtime gives up on signed codes that have two readers."""
    ends = [layer.source]
    if is_op(layer.node, "Conv"):
        found = _exit(layer)
        if found is None or layer.result is not layer.node.outputs[0] or _clamps(*found):
            return False
        ends += [reader for reader in found[0].outputs[0].consumers() if is_op(reader, "DequantizeLinear")]
    alone = (use_count(arg(end)) * use_count(end.outputs[0]) == 1 or _grid(end)[1].dtype == np.uint8 for end in ends)
    return all(alone) and not is_op(layer.node, "Gemm")


def _make_unsigned(quantize: ir.Node, names: Names) -> None:
    """The same grid, counted from its lowest code."""
    ends = [quantize, *quantize.outputs[0].consumers()]
    if quantize.outputs[0].is_graph_output() or not all(is_op(end, "DequantizeLinear") for end in ends[1:]):
        return
    zeros = [_grid(end)[1] for end in ends]
    for end, zero in zip(ends, zeros, strict=True) if zeros[0].dtype == np.int8 else ():
        end.replace_input_with(2, Builder.before(end, names).constant(np.uint8(int(zero) + 128), "zero"))
        end.attributes.pop("output_dtype", None)
        quantize.outputs[0].type = ir.TensorType(ir.DataType.UINT8)


def _stored(layer: _Layer, target: Target) -> tuple[Array, int]:
    """The codes and their zero point. Unsigned ones cannot saturate, and keep every bit that was learned."""
    is_depthwise = attribute(layer.node, "group", 1) == len(layer.codes) and layer.codes.shape[1] == 1
    fits = target.weight_limit >= min(np.abs(layer.codes.astype(np.int16)).max(), np.iinfo(np.int8).max)
    if fits or is_depthwise or _has_seven_bits(layer.source):
        return np.ascontiguousarray(layer.codes), 0
    return np.ascontiguousarray(layer.codes.astype(np.int16) + 128, np.uint8), 128


def _write_product(layer: _Layer, build: Builder, target: Target) -> None:
    (codes, zero), (scale, data_zero) = _stored(layer, target), _grid(layer.source)
    weights = np.ascontiguousarray(codes.T), data_zero, codes.dtype.type(zero)
    sums = build.op("Cast", build.op("MatMulInteger", arg(layer.source), *weights), to=ir.DataType.FLOAT)
    result = build.op("Mul", sums, layer.scales * np.float32(scale))
    take_over(layer.result, result if layer.bias is None else build.op("Add", result, layer.bias), build.names)


def _write_conv(layer: _Layer, build: Builder, target: Target) -> None:
    """The integer kernel needs a grid for its result. Without one, the weights are widened once, at load."""
    node, found = layer.node, _exit(layer)
    if found is None:
        if precedes_quantize(layer.result):  # The runtime would round float weights again, on one coarse scale.
            return
        scales = layer.scales.reshape(-1, *[1] * (layer.codes.ndim - 1))
        weight = build.op("Mul", build.op("Cast", layer.codes, to=ir.DataType.FLOAT), scales)
        take_over(layer.result, build.op("Conv", arg(node), weight, layer.bias, **node.attributes), build.names)
        return
    (quantize, bounds), (codes, zero), bias = found, _stored(layer, target), None
    if layer.bias is not None:
        steps = layer.scales * np.float32(_grid(layer.source)[0])
        if not (np.abs(layer.bias) < 2.0**30 * steps).all():
            raise Unproven
        bias = build.op("DequantizeLinear", np.rint(layer.bias / steps.astype(float)).astype(np.int32), steps, axis=0)
    weight = build.op("DequantizeLinear", codes, np.array(layer.scales), np.full(len(codes), zero, codes.dtype), axis=0)
    set_operand(quantize, 0, build.op("Conv", arg(node), weight, bias, **node.attributes))
    if _clamps(quantize, bounds):  # Rounding keeps the order, so the clamp can follow it.
        dtype, after = _grid(quantize)[1].dtype, Builder.before(quantize, build.names)
        unclamped = after.op("QuantizeLinear", *quantize.inputs)
        take_over(quantize.outputs[0], after.op("Clip", unclamped, *(np.array(b, dtype) for b in bounds)), build.names)


def fuse(model: ir.Model, names: Names, target: Target, settings: Settings, is_fixed: IsFixed) -> None:
    """Put each layer in a form that ONNX Runtime runs on an integer kernel. No activation gets another grid."""
    pending = []
    for node in list(all_nodes(model.graph)) if opset_of(model) >= PER_AXIS_OPSET else ():
        if is_op(node, "Conv", "Gemm", "MatMul") and not is_fixed(node):
            with suppress(Unproven):
                _last_dequantize(node.inputs[1])
                _restate_grid(arg(node), names)
            with suppress(Unproven):
                pending += [] if _runs_fused(_with_affine_steps(_read_layer(node))) else [node]
    for node in list(all_nodes(model.graph)) if pending and settings.activation_type == "uint8" else ():
        if is_op(node, "QuantizeLinear"):
            with suppress(Unproven):
                _make_unsigned(node, names)
    for node in pending:
        with suppress(Unproven):
            write = _write_conv if is_op(node, "Conv") else _write_product
            write(_with_affine_steps(_read_layer(node)), Builder.before(node, names), target)
