"""What the forms share while they write one plan into one graph."""

import numpy as np
import onnx_ir as ir

from onnxhone.model.builder import Builder, Names
from onnxhone.model.opsets import opset_of
from onnxhone.model.tensors import Array
from onnxhone.precision.calibrate.ranges import Grids
from onnxhone.precision.graph.layers import Layer, find_layers
from onnxhone.precision.plan import Forms
from onnxhone.precision.weights.once import Once
from onnxhone.precision.weights.store import Rounded, WeightStore


class Emitter:
    def __init__(self, model: ir.Model, forms: Forms, weights: WeightStore, grids: Grids) -> None:
        self.model, self.forms, self.weights, self.grids = model, forms, weights, grids
        self.settings, self.target, self.opset = weights.settings, weights.target, opset_of(model)
        self.names = Names(model.graph)
        self.layers = {key: layer for key, layer in find_layers(model).items() if key in forms}
        self._keys = {layer.node: key for key, layer in self.layers.items()}  # Outputs are renamed as we go.
        self.once = Once()

    def key(self, layer: Layer) -> str:
        return self._keys[layer.node]

    def before(self, node: ir.Node) -> Builder:
        return Builder.before(node, self.names)

    def after(self, value: ir.Value) -> Builder:
        """Inserts where every reader of the value can see the result."""
        graph, node = value.graph, value.producer()
        assert graph is not None
        return Builder(graph, self.names, next(iter(graph), None) if node is None else self._successor(node))

    def _successor(self, node: ir.Node) -> ir.Node:
        """A placeholder right after the node, which nothing reads and which is pruned in the end."""
        assert node.graph is not None
        marker = ir.Node("", "Identity", [], outputs=[ir.Value(name=self.names.fresh("marker"))])
        node.graph.insert_after(node, marker)
        return marker

    def constant(self, content: Array | np.generic, hint: str) -> ir.Value:
        """In the main graph, and stored once however many layers need it."""
        array = np.asarray(content)
        return self.once(
            (array.dtype, array.shape, array.tobytes()),
            lambda: Builder(self.model.graph, self.names).constant(array, hint),
        )

    def rounded(self, layer: Layer, index: int = 0) -> Rounded:
        return self.weights.rounded(self.key(layer), self.forms, index)

    def codes(self, layer: Layer, index: int = 0) -> ir.Value:
        tensor, hint = self.rounded(layer, index).codes, f"{layer.weights[index].source.name}_q"
        return self.once(id(tensor), lambda: Builder(self.model.graph, self.names).constant(tensor, hint))

    def codes_by_column(self, layer: Layer) -> ir.Value:
        """A product's codes as [depth, channels]. Runtimes fold the Transpose when they load the model."""
        codes = self.codes(layer)
        return (
            codes if layer.weight.channel_axes == (1,) else self.before(layer.node).op("Transpose", codes, perm=[1, 0])
        )

    def channel_scales(self, layer: Layer, index: int = 0) -> Array:
        """A vector, or a scalar if the channels share their scale. It includes a Gemm's alpha."""
        scales = self.rounded(layer, index).scales[:, 0] * np.float32(layer.gain)
        return scales if self.settings.per_channel else np.asarray(scales[0])

    def zero_points(self, layer: Layer, shape: tuple[int, ...], index: int = 0) -> ir.Value:
        """Never shared: ONNX Runtime fails on that when it is asked to make the weights unsigned."""
        rounded = self.rounded(layer, index)
        return self.before(layer.node).constant(np.full(shape, rounded.zero_point, rounded.codes.dtype.numpy()), "zero")

    def bias(self, layer: Layer) -> Array | None:
        """The layer's bias, corrected for what rounding the weights loses on average."""
        bias, shortfall = layer.bias(), self.rounded(layer).shortfall
        if shortfall is None or layer.bias_slot is None:
            return bias
        return shortfall if bias is None else bias + shortfall
