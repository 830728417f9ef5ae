"""Integer products whose activations are quantized at run time."""

import numpy as np
import onnx_ir as ir

from onnxhone.model.builder import Operand
from onnxhone.model.graph import RUNTIME_DOMAIN
from onnxhone.model.tensors import Array
from onnxhone.precision.emit.editing import take_over
from onnxhone.precision.emit.emitter import Emitter
from onnxhone.precision.graph.layers import Layer

_SMALLEST_ROW = np.float32(1e-12)


def _quantized_input(
    emit: Emitter, layer: Layer, divisors: Array | None, per_token: bool
) -> tuple[ir.Node, ir.Value | None]:
    """The DynamicQuantizeLinear node, and what each row was divided by."""
    build, data, row_scales = emit.before(layer.node), layer.data, None
    if divisors is not None:
        data = build.op("Mul", data, 1 / divisors)
    if per_token:
        peaks = build.with_axes("ReduceMax", build.op("Abs", data), [-1], emit.opset)
        row_scales = build.op("Add", peaks, emit.constant(_SMALLEST_ROW, "smallest_row"))
        data = build.op("Div", data, row_scales)
    return build.node("DynamicQuantizeLinear", data, outputs=3), row_scales


def write_product(emit: Emitter, layer: Layer) -> None:
    """In exactly the shape that ONNX Runtime fuses into one kernel."""
    form, build = emit.forms[emit.key(layer)], emit.before(layer.node)
    divisors = emit.weights.divisors(emit.key(layer), form)
    shared = ("dynamic", layer.data, layer.node.graph, divisors is None, form.per_token)
    quantize, row_scales = emit.once(shared, lambda: _quantized_input(emit, layer, divisors, form.per_token))
    codes, scale, zero = quantize.outputs
    multiply_codes(emit, layer, codes, zero, build.op("Mul", scale, emit.channel_scales(layer)), row_scales)


def multiply_codes(
    emit: Emitter, layer: Layer, codes: Operand, zero: Operand, steps: Operand, row_scales: ir.Value | None = None
) -> None:
    """Replace the layer by a MatMulInteger, each unit of whose sums is worth `steps`."""
    build, shape = emit.before(layer.node), emit.channel_scales(layer).shape
    weight_zero = emit.zero_points(layer, shape) if emit.rounded(layer).zero_point else None
    sums = build.op("MatMulInteger", codes, emit.codes_by_column(layer), zero, weight_zero)
    result = build.op("Mul", build.op("Cast", sums, to=ir.DataType.FLOAT), steps)
    if row_scales is not None:
        result = build.op("Mul", result, row_scales)
    if (bias := emit.bias(layer)) is not None:
        result = build.op("Add", result, np.array(bias))
    take_over(layer.result, result, emit.names)


def write_lstm(emit: Emitter, layer: Layer) -> None:
    node, build = layer.node, emit.before(layer.node)
    inputs = [*node.inputs, *[None] * (8 - len(node.inputs))]
    for index, weight in enumerate(layer.weights):
        inputs[weight.slot] = build.op("Transpose", emit.codes(layer, index), perm=[0, 2, 1])
        scales = emit.rounded(layer, index).scales.reshape(weight.shape[:2])
        inputs += [build.constant(scales, "scales"), emit.zero_points(layer, scales.shape, index)]
    attributes = {name: attr for name, attr in node.attributes.items() if name != "layout"}
    attributes.setdefault("hidden_size", ir.AttrInt64("hidden_size", layer.weights[1].shape[2]))
    quantized = build.node("DynamicQuantizeLSTM", *inputs, outputs=len(node.outputs), domain=RUNTIME_DOMAIN)
    quantized.attributes.update(attributes)
    for old, new in zip(node.outputs, quantized.outputs, strict=True):
        if old.name:
            take_over(old, new, emit.names)
