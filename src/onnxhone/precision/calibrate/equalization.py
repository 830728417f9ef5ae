"""Cross-layer equalization, which keeps a model's function and cost, but leaves it less to lose to quantization.

A tensor's channels are evened out and centred where the node that computes it has constants to absorb that, and the
weights that read it take the inverse. What all of a product's channels share is computed apart, in float.
"""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from onnxhone.model.builder import Builder, Names, Operand
from onnxhone.model.graph import attribute, constant, constant_tensor, is_op, name_of, operand, producer, sole_reader
from onnxhone.model.opsets import opset_of
from onnxhone.model.tensors import Array
from onnxhone.precision.calibrate.smoothquant import Activation, best_divisors, has_dominant_mean, input_energy
from onnxhone.precision.calibrate.statistics import Statistics, moments_key
from onnxhone.precision.emit.editing import prune, set_bias, set_operand, take_over
from onnxhone.precision.graph.layers import Layer, find_layers, sharing
from onnxhone.precision.graph.regions import data_readers

# f(x / s) = f(x) / s for a positive s per channel.
_SCALE_COMMUTES = {
    "conv": ("Relu", "LeakyRelu", "PRelu", "MaxPool", "AveragePool", "GlobalAveragePool"),
    "product": ("Relu", "LeakyRelu", "Reshape"),
}

_Slot = tuple[ir.Node, int]
_Affine = tuple[_Slot, _Slot | None]  # Where the factor and the offset are.


@dataclass
class _Flow:
    """Values whose channels can only be rescaled together, with what writes them and the layers that read them."""

    values: list[ir.Value]
    sources: list[Layer | _Affine] = field(default_factory=list)
    readers: list[Layer] = field(default_factory=list)
    linear: bool = True


def _carried(node: ir.Node, kind: str) -> list[ir.Value | None]:
    """The inputs whose channels' scales pass through the node to its result."""
    if is_op(node, "Add") and kind == "conv":  # A residual connection.
        return list(node.inputs) if all(value and value.producer() for value in node.inputs) else []
    passes = is_op(node, *_SCALE_COMMUTES[kind]) and (node.op_type != "Reshape" or _keeps_last_axis(node))
    return list(node.inputs[:1]) if passes else []


def _follow(start: ir.Value, kind: str, layers: dict[ir.Node, Layer]) -> _Flow | None:
    flow, ends = _Flow([start]), {layer.last: layer for layer in layers.values() if layer.kind == kind}
    for value in flow.values:
        writer = value.producer()
        if writer is None or value.is_graph_output():
            return None
        linked = _carried(writer, kind)
        if not linked:
            source = ends.get(writer) or (_affine_slots(writer) if kind == "product" else None)
            if source is None:
                return None
            flow.sources.append(source)
        for node in data_readers(value):
            layer, uses = layers.get(node), list(node.inputs).count(value)
            if node.graph is not start.graph:
                return None
            if layer and layer.kind == kind and layer.data is value and (layer.groups == 1 or layer.is_depthwise):
                flow.readers.append(layer)
            elif _carried(node, kind).count(value) == uses:
                linked.append(node.outputs[0])
                flow.linear &= node.op_type == "Reshape"
            else:
                return None
        flow.values += [other for other in dict.fromkeys(linked) if other is not None and other not in flow.values]
    return flow if flow.readers else None


def _keeps_last_axis(node: ir.Node) -> bool:
    before, after = (value.shape if value is not None else None for value in (node.inputs[0], node.outputs[0]))
    return bool(before and after and isinstance(before[-1], int) and before[-1] == after[-1])


def _constant_slot(node: ir.Node) -> int | None:
    """Of a Mul or an Add, the operand that is a vector along the last axis. A scalar may be part of a fusion."""
    tensors = [constant_tensor(value) for value in node.inputs]
    return next((slot for slot, tensor in enumerate(tensors) if tensor and len(tensor.shape) == 1 < tensor.size), None)


def _affine_slots(node: ir.Node) -> _Affine | None:
    """Where the factor and the offset are, if the node ends in x * factor + offset along the last axis."""
    if is_op(node, "LayerNormalization", "RMSNormalization") and attribute(node, "axis", -1) == -1:
        if all(value is None or constant_tensor(value) is not None for value in node.inputs[1:]):
            return (node, 1), (node, 2) if node.op_type == "LayerNormalization" else None
    elif is_op(node, "Mul", "Add") and (slot := _constant_slot(node)) is not None:
        if node.op_type == "Mul":
            return (node, slot), None
        scaling = producer(node.inputs[1 - slot], "Mul")
        if scaling and sole_reader(scaling.outputs[0]) is node and (factor := _constant_slot(scaling)) is not None:
            return (scaling, factor), (node, slot)
    return None


class _Equalizer:
    def __init__(self, model: ir.Model, statistics: Statistics, untouchable: Collection[str]) -> None:
        self.model, self.names, layers = model, Names(model.graph), find_layers(model)
        self.statistics = Statistics(dict(statistics.ranges), dict(statistics.moments))
        self.untouchable = {layer.node for key, layer in layers.items() if key in untouchable}
        self.layers = {layer.node: layer for layer in layers.values()}
        self.tied = {
            layer.node: [other.node for other in group] for group in sharing(layers).values() for layer in group
        }

    def even_out(self) -> None:
        kinds = {layer.last: layer.kind for layer in self.layers.values() if layer.kind in _SCALE_COMMUTES}
        done: set[ir.Value] = set()
        for node in list(self.model.graph):
            kind = kinds.get(node) or ("product" if _affine_slots(node) else None)
            flow = _follow(node.outputs[0], kind, self.layers) if kind and node.outputs[0] not in done else None
            if flow is None:
                continue
            done.update(flow.values)
            writers = [source for source in flow.sources if isinstance(source, Layer)]
            free = all(map(self._is_free, [*writers, *flow.readers])) and not any(map(self._lookups, writers))
            if free and self._is_measured(flow, writers):
                self._balance(flow)

    def centre_weights(self) -> None:
        for layer in list(self.layers.values()):
            if (
                layer.node.graph is self.model.graph
                and self._is_free(layer)
                and has_dominant_mean(layer, self.statistics)
            ):
                matrix, build = self._matrix(layer), Builder.before(layer.node, self.names)
                mean = matrix.mean(0)
                self._replace_weight(layer, matrix - mean)
                products = build.op("Mul", layer.data, mean * np.float32(layer.gain))
                self._append(layer.result, "Add", build.with_axes("ReduceSum", products, [-1], opset_of(self.model)))
                for lookup in self._lookups(layer):
                    self._append(lookup.outputs[0], "Add", mean)

    def _lookups(self, layer: Layer) -> list[ir.Node]:
        return [node for node in self.tied[layer.node] if node is not layer.node]

    def _is_free(self, layer: Layer) -> bool:
        """Whether the layer is measured, nothing of it is excluded, and only lookups share its weight."""
        others = [self.layers[node] for node in self._lookups(layer)]
        if any(other.kind != "lookup" or other.weight.channel_axes != layer.weight.channel_axes for other in others):
            return False
        return moments_key(layer) in self.statistics.moments and self.untouchable.isdisjoint(self.tied[layer.node])

    def _is_measured(self, flow: _Flow, writers: list[Layer]) -> bool:
        """Channel by channel, along the axis that the readers see, and with nothing broadcast along it."""
        first, ranges = flow.readers[0], self.statistics.ranges
        known = [ranges[name] for name in map(name_of, flow.values) if name in ranges]
        alike = all(len(layer.weight.shape) == len(first.weight.shape) for layer in writers)
        alike = alike and all(layer.weight.channels == first.input_channels for layer in writers)
        return alike and all(found is found.per_channel(first.channel_axis, first.input_channels) for found in known)

    def _balance(self, flow: _Flow) -> None:
        first, source, known = flow.readers[0], flow.sources[0], self.statistics
        shift = np.zeros(first.input_channels, np.float32)
        if not isinstance(source, Layer) and source[1] is not None and flow.linear:
            mean = known.moments[moments_key(first)].mean[0]
            # A reader with no bias would gain a node, which only a large mean pays for.
            is_large = 2 * np.square(mean).sum() > input_energy(first, known).sum()
            shift = mean if is_large or all(layer.bias_slot for layer in flow.readers) else shift
        inputs = []
        for value in flow.values:
            if found := known.ranges.get(name_of(value)):
                readers = [self.layers[layer.node] for layer in flow.readers if layer.data is value]
                energy = np.maximum(input_energy(readers[0], known) - shift**2, 0) if readers else shift
                inputs.append(Activation(readers, np.maximum(found.high - shift, shift - found.low), energy))
        divisors = best_divisors(inputs)
        if divisors is None and not shift.any():
            return
        divisors = np.ones_like(shift) if divisors is None else divisors
        for source in flow.sources:
            self._divide_results(source, divisors, shift)
        self._update_statistics(flow, divisors, shift)
        for layer in flow.readers:
            self._multiply_inputs(layer, divisors, shift)

    def _update_statistics(self, flow: _Flow, divisors: Array, shift: Array) -> None:
        moments, ranges = self.statistics.moments, self.statistics.ranges
        for key, layer in {moments_key(layer): layer for layer in flow.readers}.items():
            moments[key] = moments[key].transformed(layer.per_weight(divisors), shift[None] if shift.any() else None)
        for name in ranges.keys() & map(name_of, flow.values):
            low, high = ((bound - shift) / divisors for bound in (ranges[name].low, ranges[name].high))
            ranges[name] = replace(ranges[name], low=low, high=high, histogram=None)

    def _divide_results(self, source: Layer | _Affine, divisors: Array, shift: Array) -> None:
        if isinstance(source, Layer):
            bias = source.bias()
            self._replace_weight(source, self._matrix(source) / divisors[:, None])
            if bias is not None:
                set_bias(source, bias / divisors, Builder.before(source.node, self.names))
            return
        for slot, subtracted in zip(source, (np.zeros_like(shift), shift), strict=True):
            if slot is not None:
                stored = constant(operand(*slot))
                content = (-subtracted if stored is None else stored - subtracted) / divisors
                set_operand(*slot, Builder.before(slot[0], self.names).constant(content.astype(np.float32), "balanced"))

    def _multiply_inputs(self, layer: Layer, divisors: Array, shift: Array) -> None:
        matrix, bias = self._matrix(layer), layer.bias()
        self._replace_weight(layer, layer.scaled_by_input(matrix, divisors))
        for lookup in self._lookups(layer):
            self._append(lookup.outputs[0], "Mul", 1 / divisors)
        if shift.any():
            restored = matrix @ shift * np.float32(layer.gain) + (0 if bias is None else bias)
            if layer.bias_slot is None:
                self.layers[layer.node] = replace(
                    self.layers[layer.node], bias_add=self._append(layer.result, "Add", restored)
                )
            else:
                set_bias(layer, restored, Builder.before(layer.node, self.names))

    def _matrix(self, layer: Layer) -> Array:
        weight = self.layers[layer.node].weight
        return weight.as_matrix(weight.tensor.numpy())

    def _replace_weight(self, layer: Layer, matrix: Array) -> None:
        """For the layers tied to it too; any other reader keeps the old one."""
        content = np.ascontiguousarray(layer.weight.from_matrix(matrix))
        source = Builder(self.model.graph, self.names).constant(content, name_of(layer.weight.source))
        assert source.const_value is not None
        for node in self.tied[layer.node]:
            weight = self.layers[node].weight
            direct = node.inputs[weight.slot] is weight.source
            set_operand(
                node, weight.slot, source if direct else Builder.before(node, self.names).op("Transpose", source)
            )
            self.layers[node] = replace(
                self.layers[node], weights=(replace(weight, source=source, tensor=source.const_value),)
            )

    def _append(self, result: ir.Value, op_type: str, other: Operand) -> ir.Node:
        """Combine the result with another operand, under the result's name."""
        node, name = result.producer(), name_of(result)
        assert node is not None and node.graph is not None
        follower = Builder.before(node, self.names).node(op_type, None, other)
        node.graph.insert_after(node, follower)
        take_over(result, follower.outputs[0], self.names)
        follower.replace_input_with(0, result)
        if name in self.statistics.ranges:
            self.statistics.ranges[name_of(result)] = self.statistics.ranges[name]
        return follower


def equalized(
    model: ir.Model, statistics: Statistics, untouchable: Collection[str], activations: bool
) -> tuple[ir.Model, Statistics]:
    """A copy with its statistics, in which the layers with these keys are as they were.

    Channels are evened out only if `activations` are to be quantized.
    """
    equalizer = _Equalizer(model.clone(), statistics, untouchable)
    if activations:
        equalizer.even_out()
    equalizer.centre_weights()
    prune(equalizer.model.graph)
    return equalizer.model, equalizer.statistics
