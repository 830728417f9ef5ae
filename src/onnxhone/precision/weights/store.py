"""Each layer's weights in each form, computed once and kept on disk."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxhone.model.graph import name_of
from onnxhone.model.tensors import Array, store
from onnxhone.precision.calibrate.smoothquant import smoothing_divisors
from onnxhone.precision.calibrate.statistics import Moments, Statistics, moments_key
from onnxhone.precision.graph.layers import Layer, Weight, find_layers, sharing
from onnxhone.precision.graph.regions import exits
from onnxhone.precision.plan import Form, Forms, Settings
from onnxhone.precision.weights import rounding
from onnxhone.precision.weights.once import Once
from onnxhone.targets.target import FULL_LIMIT, Lowering, Target

HALF_MAX = 65504.0
MASK_IN_HALF = -32000.0  # Masks as well as the lowest float does, and two of them add up without overflow.
_BIAS_CODES = 2.0**27  # Leaves room in int32 for a clipped input range and for the products.
_WIDE_BIAS_ROOM = 32  # Beside 16-bit activations, a bias has 256 times the codes, of which int32 can spare 8.


@dataclass(frozen=True)
class Rounded:
    """`codes` has the weight's shape; in blocks, unless it is int4, it is [channels, blocks, bytes] and unsigned."""

    codes: ir.TensorProtocol
    scales: Array  # [channels, blocks]
    bits: int
    block: int
    zero_point: int = 0
    shortfall: Array | None = None  # What the bias should make up for.


def to_half(array: Array) -> Array:
    with np.errstate(over="ignore"):
        half = array.astype(np.float16)
    if array.size and array.min() < -HALF_MAX:  # Only attention masks are converted with such values.
        half[(array < -HALF_MAX) & np.isfinite(array)] = MASK_IN_HALF
    return half


class WeightStore:
    def __init__(self, model: ir.Model, statistics: Statistics, settings: Settings, target: Target) -> None:
        self.statistics, self.settings, self.target = statistics, settings, target
        self.layers = find_layers(model)
        self._readers = sharing(self.layers)
        self._once = Once()

    def half(self, value: ir.Value) -> ir.TensorProtocol:
        tensor = value.const_value
        assert tensor is not None
        return self._once(("half", value.name), lambda: store(to_half(tensor.numpy())))

    def divisors(self, key: str, form: Form) -> Array | None:
        """What a smoothed layer's input is divided by. Layers with the same input agree on it."""
        layer = self.layers[key]
        if not form.smooth or moments_key(layer) not in self.statistics.moments:
            return None
        alike = (other for other in self.layers.values() if other.kind == layer.kind and other.groups == layer.groups)
        siblings = [layer, *(other for other in alike if other.data is layer.data and other is not layer)]
        return self._once(
            ("divisors", layer.data.name, layer.kind, layer.groups, form.per_token),
            lambda: smoothing_divisors(siblings, self.statistics, per_token=form.per_token),
        )

    def rounded(self, key: str, forms: Forms, index: int = 0) -> Rounded:
        """A layer's weight as the plan has it. Tied layers get the same object where their forms allow."""
        layer, form = self.layers[key], forms[key]
        weight = layer.weights[index]
        divisors = self.divisors(key, form)
        tied = [layer] if index or divisors is not None else self._readers[name_of(weight.source)]
        tied = [other for other in tied if other.weight.channel_axes == layer.weight.channel_axes]
        on_kernels = [other for other in tied if other.key in forms and forms[other.key].is_integer]
        unsigned = bool(on_kernels) and self.settings.weight_type == "uint8"
        saturates = not unsigned and not all(other.is_depthwise for other in on_kernels)
        limit = self.target.weight_limit if saturates else FULL_LIMIT
        smoothing = None if divisors is None else (key, form.per_token)
        identity = (weight.source.name, weight.channel_axes, form.bits, form.block, limit, unsigned, smoothing)
        return self._once(identity, lambda: self._round(tied, weight, form, limit, unsigned, divisors))

    def _moments(self, tied: list[Layer], divisors: Array | None) -> tuple[Layer, Moments] | None:
        multiplying = [layer for layer in tied if layer.kind != "lookup"]
        if len(multiplying) != 1 or multiplying[0].kind not in ("conv", "product"):
            return None
        moments = self.statistics.moments.get(moments_key(multiplying[0]))
        if moments is None:
            return None
        return multiplying[0], moments if divisors is None else moments.transformed(multiplying[0].per_weight(divisors))

    def _round(
        self, tied: list[Layer], weight: Weight, form: Form, limit: int, unsigned: bool, divisors: Array | None
    ) -> Rounded:
        matrix = weight.as_matrix(weight.tensor.numpy())
        if divisors is not None:
            matrix = tied[0].scaled_by_input(matrix, divisors)
        owner, moments = self._moments(tied, divisors) or (None, None)
        block = form.block or (0 if form.bits == 8 else weight.depth + weight.depth % 2)
        is_standard = form.bits == 4 and Lowering.DEQUANTIZE_BLOCKS in self.target.lowerings
        if block:
            importance = moments.energy.mean(0) if moments else None
            scales = rounding.block_scales(matrix, form.bits, block, importance, positive=is_standard)
        else:
            scales = self._channel_scales(matrix, limit, tied, divisors)
        bounds = (-8, 7) if form.bits == 4 else (-limit, limit)
        shortfall = None
        if owner is None or moments is None:
            codes = rounding.round_nearest(matrix, scales, block, bounds)
        else:
            has_bias = owner.bias_slot is not None
            codes = rounding.round_gptq(matrix, scales, block, bounds, moments, centred=has_bias)
            if has_bias:
                shortfall = rounding.mean_error(matrix, codes, scales, block, moments.mean) * np.float32(owner.gain)
        if is_standard:
            stored: Array = weight.from_matrix(codes).astype(ir.DataType.INT4.numpy())
        elif block:
            stored = rounding.in_blocks(codes, block).view(np.uint8) + np.uint8(1 << form.bits - 1)
            stored = stored if form.bits == 8 else stored[..., 0::2] | stored[..., 1::2] << 4
        else:
            stored = weight.from_matrix(codes.view(np.uint8) + np.uint8(128) if unsigned else codes)
        return Rounded(store(np.ascontiguousarray(stored)), scales, form.bits, block, 128 * unsigned, shortfall)

    def _channel_scales(self, matrix: Array, limit: int, tied: list[Layer], divisors: Array | None) -> Array:
        scales = rounding.channel_scales(matrix, limit)
        for layer in tied:
            # A channel of near-zero weights must not be scaled so finely that its bias overflows int32.
            bias, inputs = layer.bias(), self.statistics.ranges.get(name_of(layer.data))
            if inputs is not None:
                results = self.statistics.ranges.get(name_of(exits(layer.node)[0])) if layer.kind == "conv" else None
                largest = (0 if bias is None else np.abs(bias)[:, None]) + (results.reach.max() if results else 0)
                reach = inputs.reach if divisors is None else inputs.reach.max() / divisors.max()
                step = max(float(reach.max()), 1e-6) / 255
                if bias is not None and Lowering.QUANTIZE_EVERY_NODE in self.target.lowerings:
                    largest = np.maximum(largest, np.abs(bias)[:, None] * _WIDE_BIAS_ROOM)
                scales = np.maximum(scales, largest / (step * layer.gain * _BIAS_CODES), dtype=np.float32)
        return scales if self.settings.per_channel else np.full_like(scales, scales.max())
