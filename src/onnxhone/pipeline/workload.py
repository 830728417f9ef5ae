"""The multiply-adds and the weights of each layer, counted from shapes alone."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnxhone.errors import OnnxhoneError
from onnxhone.model.arithmetic import multiply_adds
from onnxhone.model.builder import Names
from onnxhone.model.graph import constant_tensor, name_of, subgraphs
from onnxhone.model.operands import Unproven
from onnxhone.model.opsets import inline_functions
from onnxhone.model.shapes.inference import inferred
from onnxhone.samples.generated import input_shapes
from onnxhone.simplify.constants import lift_constants
from onnxhone.simplify.surgery import declare_inputs

_DYNAMIC_SIZE = 256  # Suits pictures and texts alike.
_HEAVIEST = 10


@dataclass(frozen=True)
class LayerWork:
    name: str  # Of its first output, as in a plan.
    op: str
    multiply_adds: int | None  # None where a size is only known in a run.
    weight_bytes: int


@dataclass(frozen=True)
class Workload:
    multiply_adds: int
    uncounted: int  # Layers whose multiply-adds are missing from the total.
    input_shapes: dict[str, tuple[int, ...]]
    heaviest: list[LayerWork]  # By the larger of their shares of the multiply-adds and of the weights.


class _Counter:
    def __init__(self, model: ir.Model) -> None:
        self._known = inferred(model, unpadded=True)
        self._made_from: dict[ir.Value, frozenset[ir.Value]] = {}

    def _weights(self, value: ir.Value) -> frozenset[ir.Value]:
        """The stored tensors behind a value that depends on nothing else, such as a dequantized weight."""
        return frozenset([value]) if constant_tensor(value) is not None else self._made_from.get(value, frozenset())

    def _count(self, node: ir.Node) -> int | None:
        try:
            return multiply_adds(node, self._known.sizes)
        except Unproven:
            return None

    def layers(self, graph: ir.Graph) -> list[LayerWork]:
        found = []
        for node in graph:
            found += max(map(self.layers, subgraphs(node)), key=_multiply_adds, default=[])
            operands = [self._weights(value) for value in node.inputs if value is not None]
            weights = frozenset[ir.Value]().union(*operands)
            if all(operands):
                self._made_from |= dict.fromkeys(node.outputs, weights)
                continue
            stored = sum(value.const_value.nbytes for value in weights if value.const_value is not None)
            name = next(filter(None, map(name_of, node.outputs)), "")
            found.append(LayerWork(name, node.op_type, self._count(node), stored))
        return found


def _multiply_adds(layers: Iterable[LayerWork]) -> int:
    return sum(layer.multiply_adds or 0 for layer in layers)


def _size_inputs(model: ir.Model, given: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    declare_inputs(model, given)
    try:
        shapes = input_shapes(model, _DYNAMIC_SIZE)
    except OnnxhoneError:  # An input declares no shape, which only leaves layers uncounted.
        shapes = dict(given)
    for value in model.graph.inputs:
        if name_of(value) in shapes:
            value.shape = ir.Shape(shapes[name_of(value)])
    return shapes


def workload(model: ir.Model, sample_shapes: Mapping[str, tuple[int, ...]]) -> Workload:
    """Of an If the heavier branch counts, and of a loop one turn. It changes the model, since copying is slow."""
    inline_functions(model)
    lift_constants(model.graph, Names(model.graph))
    shapes = _size_inputs(model, sample_shapes)
    layers = _Counter(model).layers(model.graph)
    total, stored = _multiply_adds(layers), sum(layer.weight_bytes for layer in layers)

    def share(layer: LayerWork) -> float:
        return max((layer.multiply_adds or 0) / (total or 1), layer.weight_bytes / (stored or 1))

    heaviest = sorted(filter(share, layers), key=share, reverse=True)[:_HEAVIEST]
    return Workload(total, sum(layer.multiply_adds is None for layer in layers), shapes, heaviest)
