"""Every node between a DQ and a Q, with 8-bit or 16-bit activations as its form says."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxhone.model.builder import Builder
from onnxhone.model.graph import attribute, constant, constant_tensor, is_op, operand, producer, sole_reader
from onnxhone.model.operands import arg, array_of
from onnxhone.model.operators import LINEAR
from onnxhone.model.tensors import Array
from onnxhone.precision.calibrate.ranges import STEPS, WIDE_STEPS, Grid
from onnxhone.precision.emit.editing import set_bias, set_operand, take_over
from onnxhone.precision.emit.emitter import Emitter
from onnxhone.precision.graph.layers import Layer, key_of
from onnxhone.precision.graph.npu import AFFINE, KEEPING_SCALE, data_slots, is_float, whole_numbers
from onnxhone.precision.graph.regions import exits
from onnxhone.precision.plan import STATIC, WIDE_STATIC

_STEPS = {STATIC.name: STEPS, WIDE_STATIC.name: WIDE_STEPS}
_TYPES: dict[int, type[np.uint8 | np.uint16]] = {STEPS: np.uint8, WIDE_STEPS: np.uint16}
_LARGEST_BIAS = 2**31 - 2**20


class _Codes(NamedTuple):
    grid: Grid
    steps: int


class _Writer:
    def __init__(self, emit: Emitter) -> None:
        self.emit, self.layers = emit, {layer.node: layer for layer in emit.layers.values()}
        forms = {node: emit.forms.get(key_of(node)) for node in emit.model.graph}
        self.steps = {node: _STEPS[form.name] for node, form in forms.items() if form and form.name in _STEPS}
        self.exact = whole_numbers(emit.model.graph)
        self.codes: dict[ir.Value, _Codes] = {}  # Of each DequantizeLinear's result.

    def write(self) -> None:
        for node, steps in self.steps.items():
            layer = self.layers.get(node)
            if not any(value.uses() or value.is_graph_output() for value in node.outputs):
                continue  # A clamp that a range has taken the place of.
            if layer is not None and layer.kind == "lookup":
                self._write_lookup(layer, steps)
                continue
            weighted = layer is not None and (layer.kind in ("conv", "product") or _has_channels(layer))
            is_affine = node.op_type in AFFINE and (weighted or constant_tensor(operand(node, 1)) is not None)
            for slot in data_slots(node)[: 1 if is_affine else None]:
                is_weight = is_op(node, *LINEAR) and constant_tensor(node.inputs[slot]) is not None
                node.replace_input_with(slot, self._read(arg(node, slot), STEPS if is_weight else steps, node))
            if is_affine:
                self._write_bias(node, self._write_weights(layer) if layer and weighted else self._write_factors(node))
            self._leave(node, steps)

    def _parameters(self, codes: _Codes) -> tuple[ir.Value, ir.Value]:
        scale, zero = np.float32(codes.grid.scale), _TYPES[codes.steps](codes.grid.zero)
        return self.emit.constant(scale, "scale"), self.emit.constant(zero, "zero")

    def _dequantize(self, build: Builder, stored: ir.Value, codes: _Codes) -> ir.Value:
        result = build.op("DequantizeLinear", stored, *self._parameters(codes))
        self.codes[result] = codes
        return result

    def _pair(self, build: Builder, value: ir.Value, codes: _Codes) -> ir.Value:
        return self._dequantize(build, build.op("QuantizeLinear", value, *self._parameters(codes)), codes)

    def _constant(self, build: Builder, array: Array, steps: int, grid: Grid | None = None) -> ir.Value:
        grid = grid or Grid.covering(*_extent(array), steps, narrowest=1e-30)
        stored = (np.rint(array / grid.scale) + grid.zero).clip(0, steps).astype(_TYPES[steps])
        return self._dequantize(build, build.constant(stored, "codes"), _Codes(grid, steps))

    def _measured(self, value: ir.Value, steps: int) -> _Codes:
        grid = self.emit.grids.whole(value, steps)
        if value.name in self.exact and grid.scale <= 1:  # In steps of one, with the spare codes on both sides.
            grid = Grid(1, round(grid.zero * grid.scale + steps * (1 - grid.scale) / 2))
        return _Codes(grid, steps)

    def _read(self, value: ir.Value, steps: int, reader: ir.Node) -> ir.Value:
        """The value at this width. A scale that was learned in training is kept."""
        known, build = self.codes.get(value), self.emit.before(reader)
        if (known.steps == steps) if known else producer(value, "DequantizeLinear"):
            return value
        in_ones = reader.outputs[0].name in self.exact

        def convert() -> ir.Value:
            if (array := constant(value)) is not None:
                number = array.item() if in_ones else np.inf  # Beside steps of one, the NPU loses far finer ones.
                return self._constant(
                    build, array, steps, Grid(1, round(max(-number, 0))) if abs(number) <= steps else None
                )
            if known and known.steps < steps and value.name not in self.exact:
                ratio = steps // known.steps
                return self._pair(build, value, _Codes(Grid(known.grid.scale / ratio, known.grid.zero * ratio), steps))
            return self._pair(build, value, self._measured(value, steps))

        return self.emit.once(("at width", value, steps, in_ones), convert)

    def _exit_codes(self, node: ir.Node, value: ir.Value, steps: int) -> _Codes:
        if node.op_type in KEEPING_SCALE and (known := self.codes.get(arg(node))):
            return known
        if is_op(node, "Sigmoid"):  # The NPU's kernel has this scale built in.
            return _Codes(Grid(1 / (steps + 1), 0), steps)
        if is_op(node, "HardSigmoid", "Softmax"):
            return _Codes(Grid(1 / steps, 0), steps)
        return self._measured(value, steps)

    def _leave(self, node: ir.Node, steps: int) -> None:
        """Quantize the node's results, for all their readers."""
        raws = [value for value in node.outputs if value.name]
        for raw, value in zip(raws, exits(node), strict=True):
            if value is not raw and self.steps.get(value.producer() or node) != steps:  # The clamp has another form.
                value = raw
            if is_float(raw) and not ((reader := sole_reader(value)) and is_op(reader, "QuantizeLinear")):
                build, codes = self.emit.after(raw), self._exit_codes(node, value, steps)
                quantize = build.node("QuantizeLinear", None, *self._parameters(codes))
                take_over(value, self._dequantize(build, quantize.outputs[0], codes), self.emit.names)
                quantize.replace_input_with(0, raw)

    def _write_weights(self, layer: Layer) -> Array:
        """Gives their scales."""
        emit, node, build = self.emit, layer.node, self.emit.before(layer.node)
        scales, bias = emit.channel_scales(layer), emit.bias(layer)
        axis = 1 if is_op(node, "MatMul") else layer.weight.channel_axes[0]
        codes = emit.codes_by_column(layer) if is_op(node, "MatMul") else emit.codes(layer)
        operands = codes, emit.constant(scales, "scales"), emit.zero_points(layer, scales.shape)
        set_operand(node, 1, build.op("DequantizeLinear", *operands, axis=axis if scales.ndim else None))
        if is_op(node, "Gemm"):
            node.attributes.pop("alpha", None)
            node.attributes["transB"] = ir.AttrInt64("transB", 1 - axis)
        if bias is not None:
            set_bias(layer, np.array(bias), build)
        return scales

    def _write_factors(self, node: ir.Node) -> Array:
        """Weights with one scale, which this gives. The NPU takes 16-bit ones only around zero."""
        factors, bias, data = array_of(node.inputs[1]), constant(operand(node, 2)), self.codes.get(arg(node))
        steps = STEPS if is_op(node, *LINEAR) else self.steps[node]
        (low, high), middle = _extent(factors), (steps + 1) // 2
        grid = Grid.covering(low, high) if steps == STEPS else Grid(max(-low, high, 1e-6) / (middle - 1), middle)
        finest = 0 if bias is None or data is None else float(np.abs(bias).max()) / (data.grid.scale * _LARGEST_BIAS)
        grid = grid._replace(scale=max(grid.scale, finest))
        set_operand(node, 1, self._constant(self.emit.before(node), factors, steps, grid))
        return np.asarray(grid.scale, np.float32)

    def _write_bias(self, node: ir.Node, scales: Array) -> None:
        bias, data = constant(operand(node, 2)), self.codes.get(arg(node))
        if bias is not None and data is not None:
            steps, build = np.asarray(scales * np.float32(data.grid.scale)), self.emit.before(node)
            stored = np.rint(bias / steps.astype(float)).clip(-_LARGEST_BIAS, _LARGEST_BIAS).astype(np.int32)
            set_operand(node, 2, build.op("DequantizeLinear", stored, steps, axis=0 if steps.ndim else None))

    def _write_lookup(self, layer: Layer, steps: int) -> None:
        """A tensor has one scale here, so the rows' scales are a second table."""
        emit, build, indices = self.emit, self.emit.before(layer.node), layer.data
        unit = emit.constant(np.float32(1), "scale"), emit.zero_points(layer, ())
        rows = build.op("Gather", build.op("DequantizeLinear", emit.codes(layer), *unit), indices)
        rows = build.op("DequantizeLinear", build.op("QuantizeLinear", rows, *unit), *unit)
        table = self._constant(build, emit.rounded(layer).scales, WIDE_STEPS)
        scales = self._pair(build, build.op("Gather", table, indices), self.codes[table])
        wide = self._pair(build, rows, _Codes(Grid(1 / 256, 2**15), WIDE_STEPS))
        reach = float(emit.rounded(layer).scales.max()) * 128  # Rows that no sample looked up must fit too.
        result = build.op("Mul", wide, scales)
        for width in dict.fromkeys((WIDE_STEPS, steps)):
            result = self._pair(build, result, _Codes(Grid.covering(-reach, reach, width), width))
        take_over(layer.result, result, emit.names)


def _extent(array: Array) -> tuple[float, float]:
    finite = array[np.isfinite(array)]
    return float(finite.min(initial=0)), float(finite.max(initial=0))


def _has_channels(layer: Layer) -> bool:
    return is_op(layer.node, "ConvTranspose") and attribute(layer.node, "group", 1) == 1


def write_every_node(emit: Emitter, layers: Sequence[Layer]) -> None:
    _Writer(emit).write()
