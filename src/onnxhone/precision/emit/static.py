"""Integer layers with calibrated activations, and the Q/DQ placement that follows from them."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from onnxhone.model.builder import Builder
from onnxhone.model.graph import attribute, constant, is_op, producer, sole_reader, upstream
from onnxhone.model.operators import HEAVY
from onnxhone.model.tensors import Array
from onnxhone.precision.calibrate.ranges import STEPS, Grid
from onnxhone.precision.emit.dynamic import multiply_codes
from onnxhone.precision.emit.editing import set_bias, set_operand, take_over
from onnxhone.precision.emit.emitter import Emitter
from onnxhone.precision.graph.layers import Layer
from onnxhone.precision.graph.regions import MOVING, UNIT_RANGE, activations, data_readers, exits, links
from onnxhone.targets.target import Lowering

_UNIT, _CODES = Grid(1 / STEPS, 0), Grid(1, 0)
_HARD_SWISH_GATE = (1 / 6, 0.5)
_REQUANTIZED_AT_LOAD = ("Conv", "ConvTranspose", "Gemm")
_LAYOUT_CHANGES = ("Transpose", "DequantizeLinear")  # Integer convolutions run with their channels last.
_TRANSPARENT = (*MOVING, "Squeeze", "Unsqueeze", "Relu", "Clip")


class _Placement:
    def __init__(self, emit: Emitter, layers: Sequence[Layer]) -> None:
        self.emit, self.layers = emit, {layer.node: layer for layer in layers}
        self.smoothed = {layer for layer in layers if emit.forms[emit.key(layer)].smooth}
        convs = [layer for layer in layers if layer.kind == "conv" and layer not in self.smoothed]
        between = links(emit.model.graph, convs, emit.target.integer_ops, barred=emit.forms)
        self.integer = {*(layer.node for layer in convs), *between}
        self.dequantized: dict[ir.Value, ir.Value] = {}
        self.grids: dict[ir.Value, Grid] = {}  # Of each DequantizeLinear's result.

    def write(self) -> None:
        for node in [node for node in self.emit.model.graph if node in self.integer or node in self.layers]:
            if (layer := self.layers.get(node)) in self.smoothed and layer is not None:
                node.replace_input_with(0, self._entering_smoothed(layer))
                (self._write_smoothed_conv if layer.kind == "conv" else self._write_layer)(layer)
                continue
            for slot, value in enumerate(node.inputs):
                if value is not None and value in activations(node) and value not in self.grids:
                    node.replace_input_with(slot, self._entering(value, node))
            if node in self.layers:
                self._write_layer(self.layers[node])
            else:
                self._write_link(node)
        self._keep_float_layers_float()

    def _parameters(self, grid: Grid | Sequence[Grid]) -> tuple[ir.Value, ir.Value]:
        """The scale and the zero point, of a tensor or of each of its channels."""
        scale, zero = np.array(grid).T
        zero = zero.astype(np.uint8) if self.emit.settings.activation_type == "uint8" else (zero - 128).astype(np.int8)
        return self.emit.constant(scale.astype(np.float32), "scale"), self.emit.constant(zero, "zero")

    def _dequantize(self, build: Builder, codes: ir.Value, grid: Grid) -> ir.Value:
        result = build.op("DequantizeLinear", codes, *self._parameters(grid))
        self.grids[result] = grid
        return result

    def _pair(self, build: Builder, value: ir.Value, grid: Grid, read_as: Grid | None = None) -> ir.Value:
        return self._dequantize(build, build.op("QuantizeLinear", value, *self._parameters(grid)), read_as or grid)

    def _entering(self, value: ir.Value, reader: ir.Node) -> ir.Value:
        """A float value as the integer nodes read it. Float readers keep the exact one."""
        if value not in self.dequantized:
            self.dequantized[value] = self._pair(self.emit.before(reader), value, self.emit.grids.whole(value))
        return self.dequantized[value]

    def _exit_grid(self, node: ir.Node, value: ir.Value) -> Grid:
        if node.op_type in MOVING:
            return self.grids[activations(node)[0]]
        if node.op_type in UNIT_RANGE:
            return _UNIT
        readers, own = data_readers(value), self.emit.grids.whole(value)
        if (
            len(readers) == 1
            and readers[0] in self.integer
            and is_op(readers[0], "Concat")
            and not value.is_graph_output()
        ):
            joint = self.emit.grids.whole(readers[0].outputs[0])  # Rounding once, and the Concat only copies.
            return joint if value in node.outputs or (producer(value, "Relu") and not joint.zero) else own
        return own

    def _leave(self, node: ir.Node) -> None:
        """Quantize the node's results, for all their readers."""
        for raw, value in zip([output for output in node.outputs if output.name], exits(node), strict=True):
            build, grid = self.emit.after(raw), self._exit_grid(node, value)
            quantize = build.node("QuantizeLinear", None, *self._parameters(grid))
            take_over(value, self._dequantize(build, quantize.outputs[0], grid), self.emit.names)
            quantize.replace_input_with(0, raw)

    def _scalar(self, build: Builder, number: float) -> ir.Value:
        grid = Grid(abs(number) / STEPS or 1, STEPS if number < 0 else 0)
        code = Grid(1, STEPS - grid.zero if number else 0)
        return self._dequantize(build, self._parameters(code)[1], grid)

    def _gate(self, build: Builder, value: ir.Value, slope: float, offset: float) -> ir.Value:
        """HardSigmoid has no integer kernel, but it is only a shift that saturates, read at another scale."""
        shifted = build.op("Add", value, self._scalar(build, offset / slope))
        return self._pair(build, shifted, Grid(1 / (slope * STEPS), 0), read_as=_UNIT)

    def _write_link(self, node: ir.Node) -> None:
        build, data, result = self.emit.before(node), activations(node)[0], node.outputs[0]
        if is_op(node, "HardSigmoid"):
            gate = self._gate(build, data, attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5))
            take_over(result, gate, self.emit.names)
        elif is_op(node, "HardSwish"):
            product = build.op("Mul", data, self._gate(build, data, *_HARD_SWISH_GATE))
            take_over(result, self._pair(build, product, self._exit_grid(node, result)), self.emit.names)
        else:
            for slot, value in enumerate(node.inputs if is_op(node, "Add", "Mul") else ()):
                if (number := constant(value)) is not None:
                    node.replace_input_with(slot, self._scalar(build, number.item()))
            self._leave(node)

    def _write_layer(self, layer: Layer) -> None:
        scales, bias = self.emit.channel_scales(layer), self.emit.bias(layer)
        if layer.kind == "conv":
            (old,) = exits(layer.node)
            grid = self._exit_grid(layer.node, old)
            self._replace_conv(layer, scales, bias, grid, lambda build, codes: self._dequantize(build, codes, grid))
        elif Lowering.MULTIPLY_CODES in self.emit.target.lowerings:
            codes, _, zero = _codes_of(layer.data)
            multiply_codes(self.emit, layer, codes, zero, np.asarray(scales * np.float32(self.grids[layer.data].scale)))
        elif self.emit.settings.format == "qoperator":
            self._write_matmul_operator(layer, scales, bias)
        else:  # A product's kernel gives floats directly.
            self._dequantize_weights(layer, scales, bias)
            reader = sole_reader(layer.result)
            if reader is not None and is_op(reader, "Add") and is_op(layer.last, "MatMul"):
                reader.op_type = "Sum"  # ONNX Runtime would make the two a Gemm, and run that in float.

    def _entering_smoothed(self, layer: Layer) -> ir.Value:
        """The layer's input with each channel divided: by a Q per channel, or else by a Mul."""
        emit, data, key = self.emit, layer.data, self.emit.key(layer)
        divisors = emit.weights.divisors(key, emit.forms[key])
        if divisors is None:
            return data if data in self.grids else self._entering(data, layer.node)

        def enter() -> ir.Value:
            build, grid = emit.before(layer.node), emit.grids.divided(data, divisors, layer.channel_axis)
            if layer.kind == "product" or _may_be_channels_last(data):
                factors = (1 / divisors).reshape(-1, *[1] * (len(layer.weight.shape) - 2))
                return self._pair(build, build.op("Mul", data, factors), grid)
            channels = [Grid(grid.scale * divisor, grid.zero) for divisor in divisors.tolist()]
            return self._dequantize(build, build.op("QuantizeLinear", data, *self._parameters(channels), axis=1), grid)

        return emit.once(("smoothed", data, id(divisors)), enter)

    def _write_smoothed_conv(self, layer: Layer) -> None:
        """Between float neighbours, each channel can have its own grid at no cost.

        The Q before the layer and the DQ after it work per channel. The kernel sees one grid on either side, and the
        difference goes into its weights, their scales and its bias.
        """
        emit = self.emit
        grids, bias = emit.grids.per_channel(exits(layer.node)[0], layer.weight.channels), emit.bias(layer)
        steps, zeros = np.array(grids, np.float32).T
        self._replace_conv(
            layer,
            emit.channel_scales(layer) / steps,
            (0 if bias is None else bias) / steps + zeros,
            _CODES,
            lambda build, codes: build.op("DequantizeLinear", codes, *self._parameters(grids), axis=1),
        )

    def _replace_conv(
        self, layer: Layer, scales: Array, bias: Array | None, grid: Grid, read: Callable[[Builder, ir.Value], ir.Value]
    ) -> None:
        """Make the convolution give codes on the grid, and its readers `read` those."""
        node, (old,) = layer.node, exits(layer.node)
        build = self.emit.after(node.outputs[0])
        if self.emit.settings.format == "qoperator":
            weight, biases = self._weight(layer, self.emit.codes(layer), scales), self._bias(layer, scales, bias)
            codes = build.node("QLinearConv", *_codes_of(layer.data), *weight, *self._parameters(grid), *biases[:1])
            codes.attributes.update(node.attributes)
        else:
            self._dequantize_weights(layer, scales, bias)
            codes = build.node("QuantizeLinear", None, *self._parameters(grid))
        take_over(old, read(build, codes.outputs[0]), self.emit.names)
        if codes.inputs[0] is None:
            codes.replace_input_with(0, node.outputs[0])

    def _weight(self, layer: Layer, codes: ir.Value, scales: Array) -> tuple[ir.Value, ir.Value, ir.Value]:
        return codes, self.emit.constant(scales, "scales"), self.emit.zero_points(layer, scales.shape)

    def _bias(self, layer: Layer, scales: Array, bias: Array | None) -> list[Array]:
        """Its codes and their scales, if there is a bias."""
        steps = np.asarray(scales * np.float32(self.grids[layer.data].scale))
        return (
            [] if bias is None else [np.rint(bias / steps.astype(float)).clip(-(2**30), 2**30).astype(np.int32), steps]
        )

    def _dequantize_weights(self, layer: Layer, scales: Array, bias: Array | None) -> None:
        emit, node, build = self.emit, layer.node, self.emit.before(layer.node)
        codes, axis = (
            (emit.codes_by_column(layer), 1)
            if is_op(node, "MatMul")
            else (emit.codes(layer), layer.weight.channel_axes[0])
        )
        weight = build.op("DequantizeLinear", *self._weight(layer, codes, scales), axis=axis if scales.ndim else None)
        set_operand(node, 1, weight)
        if is_op(node, "Gemm"):
            node.attributes.pop("alpha", None)
            node.attributes["transB"] = ir.AttrInt64("transB", 1 - axis)
        if biases := self._bias(layer, scales, bias):
            set_bias(layer, build.op("DequantizeLinear", *biases, axis=0 if scales.ndim else None), build)

    def _write_matmul_operator(self, layer: Layer, scales: Array, bias: Array | None) -> None:
        """QLinearMatMul takes no bias, so its result's range is widened by that."""
        build, grid = self.emit.before(layer.node), self.emit.grids.whole(layer.result)
        if bias is not None:
            low, high = -grid.zero * grid.scale, (STEPS - grid.zero) * grid.scale
            grid = Grid.covering(low - float(bias.max()), high - float(bias.min()))
        weight = self._weight(layer, self.emit.codes_by_column(layer), scales)
        result = self._dequantize(
            build, build.op("QLinearMatMul", *_codes_of(layer.data), *weight, *self._parameters(grid)), grid
        )
        take_over(layer.result, result if bias is None else build.op("Add", result, np.array(bias)), self.emit.names)

    def _keep_float_layers_float(self) -> None:
        """ONNX Runtime coarsely quantizes any layer between a DQ and a Q, unless an activation is in the way."""
        for node in list(self.emit.model.graph):
            if (
                is_op(node, *_REQUANTIZED_AT_LOAD)
                and node not in self.layers
                and _follows_dequantize(node)
                and precedes_quantize(node.outputs[0])
            ):
                result = node.outputs[0]
                barrier = self.emit.after(result).node("LeakyRelu", None, alpha=1.0)  # It fuses, at no cost.
                take_over(result, barrier.outputs[0], self.emit.names)
                set_operand(barrier, 0, result)


def _codes_of(dequantized: ir.Value) -> Sequence[ir.Value | None]:
    """With their scale and zero point."""
    node = producer(dequantized, "DequantizeLinear")
    assert node is not None
    return node.inputs


def _may_be_channels_last(value: ir.Value) -> bool:
    """ONNX Runtime carries that layout on to the next layer, and there a Q per channel is slower than the layer."""
    sources = upstream([value.producer()], stop_at=(*HEAVY, *_LAYOUT_CHANGES))
    return any(is_op(node, *_LAYOUT_CHANGES) for node in sources)


def _follows_dequantize(node: ir.Node) -> bool:
    source = producer(node.inputs[0], "DequantizeLinear", *_TRANSPARENT)
    return source is not None and (source.op_type == "DequantizeLinear" or _follows_dequantize(source))


def precedes_quantize(value: ir.Value) -> bool:
    return any(
        is_op(reader, "QuantizeLinear") or (is_op(reader, *_TRANSPARENT) and precedes_quantize(reader.outputs[0]))
        for reader in value.consumers()
    )


def write_static(emit: Emitter, layers: Sequence[Layer]) -> None:
    if layers:
        _Placement(emit, layers).write()
