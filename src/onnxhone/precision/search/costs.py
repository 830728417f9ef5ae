"""Each layer's time in each form, estimated from its arithmetic, its bytes and the target's table."""

import math

import onnx_ir as ir

from onnxhone.model.graph import is_op, name_of
from onnxhone.precision.calibrate.statistics import Statistics
from onnxhone.precision.graph.layers import Layer
from onnxhone.precision.graph.regions import exits
from onnxhone.precision.plan import FP32, Form
from onnxhone.targets.costs import Costs

_ASSUMED_EXTENT = 8  # Of a dynamic dimension that no sample has sized.
_COPYING_A_RUN = 5.0  # Nanoseconds.
_READING_ROWS = ("EmbedLayerNormalization", "Slice")
_REGISTER = 16  # Channels that an integer kernel handles at once.


def size_of(value: ir.Value | None, statistics: Statistics) -> float:
    """Values in an average sample: as measured, as the shape says, or else as in the producer's input."""
    if value is None:
        return 0
    if found := statistics.ranges.get(name_of(value)):
        return found.size
    dims, source = list(value.shape or [None]), value.producer()
    if not all(isinstance(dim, int) for dim in dims) and statistics.ranges and source is not None and source.inputs:
        return size_of(source.inputs[0], statistics) / len(source.outputs)
    return math.prod(dim if isinstance(dim, int) and dim >= 0 else _ASSUMED_EXTENT for dim in dims)


def stored_bytes(layer: Layer, form: Form) -> float:
    weights = sum(weight.tensor.size for weight in layer.weights)
    scales = 0 if form.bits > 8 else weights / (form.block or layer.weight.depth)
    return weights * form.bits / 8 + 4 * scales


def layer_time(layer: Layer, form: Form, costs: Costs, statistics: Statistics) -> float:
    """Nanoseconds, without the conversions around a static convolution."""
    if layer.kind == "lookup" or layer.node.op_type in _READING_ROWS or layer.is_view or len(layer.node.inputs) < 2:
        return 0
    inputs, weight = size_of(layer.node.inputs[layer.weight.slot == 0], statistics), layer.weight
    weights = sum(each.tensor.size for each in layer.weights)
    if layer.kind == "conv":
        outputs = size_of(exits(layer.node)[0], statistics)
        macs = outputs * weight.depth
    else:
        per_row = weight.shape[0] if is_op(layer.node, "ConvTranspose") else weight.depth
        macs = max(inputs / per_row, 1) * weights
        outputs = macs / weight.depth
    reading = weights * costs.weight_byte * (form.bits / 8 if form.is_integer or form.packed else 4)
    borders = (inputs + outputs) * costs.border + 4 * costs.node if form.smooth and layer.kind == "conv" else 0
    return costs.node + reading + borders + _arithmetic(layer, form, costs, macs, inputs, outputs)


def _arithmetic(layer: Layer, form: Form, costs: Costs, macs: float, inputs: float, outputs: float) -> float:
    if form.packed:
        return macs * costs.packed_mac[form.bits] + inputs * costs.border
    if not form.is_integer:
        return (
            macs * (costs.float_depthwise_tap if layer.is_depthwise else costs.float_mac) + outputs * costs.float_output
        )
    if layer.is_depthwise:
        thin = layer.groups % _REGISTER or layer.groups <= _REGISTER
        return macs * costs.integer_depthwise_tap * (costs.thin_penalty if thin else 1)
    if layer.kind == "conv":
        channels = layer.weight.channels // layer.groups
        padding = math.ceil(channels / _REGISTER) * _REGISTER / channels
        time = macs * costs.integer_mac * padding + outputs * costs.integer_output
        # With few input channels, or in groups, the patches are first copied out, a run of values at a time.
        runs = math.prod(layer.weight.shape[2 : -1 if layer.groups == 1 else None])
        gathers = layer.weight.shape[1] % 4 or layer.groups > 1
        return time + (outputs / channels * runs * _COPYING_A_RUN * costs.thin_penalty if gathers else 0)
    passes = inputs * (1 + 0.6 * form.smooth + 2 * form.per_token) + outputs * 0.6 * form.per_token
    nodes = 1 + form.smooth + 5 * form.per_token
    return macs * costs.integer_product_mac + passes * costs.border + outputs * costs.elementwise + nodes * costs.node


def eager_time(layer: Layer, form: Form, costs: Costs, statistics: Statistics) -> float:
    """As if an integer kernel always paid, for variants that name their form."""
    time = layer_time(layer, form, costs, statistics)
    if not form.is_integer:
        return time
    plain = layer_time(layer, Form(form.name), costs, statistics)
    wide = layer_time(layer, FP32, costs, statistics)
    return wide * (0.9 - 0.5 * plain / time)  # The more an option costs, the nearer to float.
