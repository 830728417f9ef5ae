"""A model cut into consecutive parts, so that one part can be watched or changed without reloading the rest."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import onnx_ir as ir

from onnxhone.model.graph import all_nodes, constant_tensor, is_op, name_of, subgraphs, weight_bytes
from onnxhone.precision.graph.layers import Layer, key_of
from onnxhone.precision.graph.regions import exits

Tensors = dict[str, Any]

_MOST_STAGES = 16  # More make each trial shorter, and cost a session each.
_LAYERS_A_STAGE = 4
_LIGHT_STAGE_BYTES = 4 * 2**20  # Below this, loading a stage again costs less than another cut.


@dataclass(frozen=True, eq=False)
class Stage:
    model: ir.Model
    keys: frozenset[str]  # Of its nodes, nested ones included.
    needed_later: frozenset[str]

    def feed(self, tensors: Tensors) -> Tensors:
        return {name: tensors[name] for name in map(name_of, self.model.graph.inputs) if name in tensors}

    def named(self, outputs: Sequence[Any]) -> Tensors:
        return dict(zip(map(name_of, self.model.graph.outputs), outputs, strict=True))

    def carry(self, tensors: Tensors, results: Tensors) -> Tensors:
        return {name: tensor for name, tensor in (tensors | results).items() if name in self.needed_later}


def _within(node: ir.Node) -> list[ir.Node]:
    return [node, *(inner for body in subgraphs(node) for inner in all_nodes(body))]


def _reads(node: ir.Node) -> list[ir.Value]:
    """The values of its own graph that the node reads, itself or from inside its bodies."""
    values = (value for inner in _within(node) for value in inner.inputs)
    return [value for value in values if value is not None and value.graph is node.graph]


def _is_weight_view(node: ir.Node) -> bool:
    """Such a node goes into every stage that reads it."""
    views = is_op(node, "Transpose", "Cast", "DequantizeLinear") and not node.outputs[0].is_graph_output()
    return views and all(value is None or constant_tensor(value) is not None for value in node.inputs)


def _cuts(graph: ir.Graph, nodes: list[ir.Node], layers: dict[str, Layer]) -> list[int]:
    """Positions before a layer, evenly spread, at which every value that crosses can be an input."""
    last_read = {value: at for at, node in enumerate(nodes) for value in _reads(node)}
    open_until, possible = 0, []
    for at, node in enumerate(nodes):
        layer = layers.get(key_of(node))
        if layer is not None and at > open_until:
            possible.append(at)
        for value in node.outputs:
            inside_layer = layer is not None and (layer.bias_add is not None or value not in exits(node))
            if value in last_read and (inside_layer or not isinstance(value.type, ir.TensorType)):
                open_until = max(open_until, last_read[value])
    step = max(_LAYERS_A_STAGE, -(-len(possible) // _MOST_STAGES))
    # Every trial in a stage loads its weights again, so heavy layers get short stages.
    most_bytes = max(weight_bytes(graph) // 10, _LIGHT_STAGE_BYTES)
    cuts, count, held = [], 0, 0
    for at in possible:
        size = layers[key_of(nodes[at])].weight.tensor.nbytes
        if count >= step or (count and held + size > most_bytes):
            cuts.append(at)
            count = held = 0
        count, held = count + 1, held + size
    return cuts


def split(model: ir.Model, layers: dict[str, Layer], watched: Collection[str] = ()) -> list[Stage]:
    """The model's stages. Each also puts out the watched values that it computes."""
    graph = model.graph
    nodes = [node for node in graph if not _is_weight_view(node)]
    later = dict.fromkeys(graph.outputs)
    stages: list[Stage] = []
    for start, end in reversed(list(pairwise([0, *_cuts(graph, nodes, layers), len(nodes)]))):
        part = nodes[start:end]
        sources = (value.producer() for node in part for value in _reads(node))
        part = [*dict.fromkeys(node for node in sources if node is not None and _is_weight_view(node)), *part]
        made = dict.fromkeys(value for node in part for value in node.outputs if value.name)
        outputs = [value for value in made if value in later or value.name in watched]
        read = dict.fromkeys(value for node in part for value in _reads(node) if value not in made)
        if not start:  # Outputs that no node computes.
            outputs += [value for value in dict.fromkeys(graph.outputs) if value.producer() is None]
            read |= dict.fromkeys(value for value in outputs if value.producer() is None)
        if not outputs:
            continue
        inputs = [value for value in read if constant_tensor(value) is None]
        view = ir.GraphView(
            inputs,
            outputs,
            nodes=part,
            initializers=[value for value in read if value.is_initializer()],
            opset_imports=dict(graph.opset_imports),
            name="stage",
        )
        stage = ir.Model(view.clone(), ir_version=model.ir_version, functions=list(model.functions.values()))
        for value in (*stage.graph.inputs, *stage.graph.outputs):
            if name_of(value) in map(name_of, graph.outputs):
                value.shape = None  # A declared shape may be wrong, and an input's is enforced.
        keys = frozenset(key_of(inner) for node in part for inner in _within(node))
        stages.append(Stage(stage, keys, frozenset(map(name_of, later))))
        later |= dict.fromkeys(inputs)
    return stages[::-1]
