"""Adding nodes and constants to a graph, under names that are unique in the whole model."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxhone.model.graph import all_graphs, all_nodes, all_values, name_of, origins, set_origins
from onnxhone.model.operands import Unproven
from onnxhone.model.tensors import Array, store

Operand = ir.Value | Array | np.generic | None
_AXES_AS_INPUT = {"ReduceSum": 13, "Squeeze": 13, "Unsqueeze": 13}  # The other reductions: 18.
_SPLIT_AS_INPUT = 13
_LONGEST_HINT = 80  # TensorFlow Lite joins the names of all that it fused, and each use of a name is stored.


class Names:
    """Hands out names that no value or node of the graph has, in any scope."""

    def __init__(self, graph: ir.Graph) -> None:
        self.root = graph
        self._taken = {value.name for value in all_values(graph)} | {node.name for node in all_nodes(graph)}
        self._suffixes: Counter[str] = Counter()

    def fresh(self, hint: str) -> str:
        name = hint
        while name in self._taken:
            self._suffixes[hint] += 1
            name = f"{hint}_{self._suffixes[hint]}"
        self._taken.add(name)
        return name


def make_names_unique(graph: ir.Graph) -> None:
    """Rename inner values that share a name with any other, so that a name identifies a tensor."""
    if len(list(all_graphs(graph))) == 1:
        return
    names, seen = Names(graph), set()
    for value in list(all_values(graph)):
        if value.name in seen:
            value.name = names.fresh(value.name or "")
        seen.add(value.name)


def expose(graph: ir.Graph, names: Names, values: Iterable[ir.Value]) -> list[str]:
    """Add an output for each value, and return their names. The values keep theirs, and their readers."""
    start, build = len(graph.outputs), Builder(graph, names)
    for value in values:
        graph.outputs.append(build.op("Identity", value))
        graph.outputs[-1].type = value.type
    return [name_of(value) for value in graph.outputs[start:]]


class Builder:
    """Inserts nodes into a graph before `anchor`, or at its end."""

    def __init__(self, graph: ir.Graph, names: Names, anchor: ir.Node | None = None, prefix: str = "") -> None:
        self.graph, self.names, self.anchor, self.prefix = graph, names, anchor, prefix
        self._made: list[ir.Node] = []

    @staticmethod
    def before(node: ir.Node, names: Names) -> "Builder":
        assert node.graph is not None
        return Builder(node.graph, names, node)

    def stand_in(self, make: Callable[[], ir.Value]) -> bool:
        """Give the anchor's first output, with its name, to what `make` builds. False if that raises `Unproven`."""
        assert self.anchor is not None
        old, self._made = self.anchor.outputs[0], []
        try:
            new = make()
        except Unproven:
            self.graph.remove(self._made, safe=True)
            return False
        for node in self._made:
            set_origins(node, origins(self.anchor))
        new.name, new.type, new.shape, new.doc_string = old.name, old.type, old.shape, old.doc_string
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        self.graph.remove(self.anchor, safe=True)
        return True

    def _name(self, hint: str) -> str:
        return self.names.fresh((self.prefix + hint)[-_LONGEST_HINT:])

    def constant(self, content: Array | np.generic | ir.TensorProtocol, hint: str = "constant") -> ir.Value:
        tensor = store(np.asarray(content)) if isinstance(content, np.ndarray | np.generic) else content
        value = ir.Value(
            name=self._name(hint),
            type=ir.TensorType(tensor.dtype),
            shape=ir.Shape(tensor.shape.numpy()),
            const_value=tensor,
        )
        self.graph.register_initializer(value)
        return value

    def node(self, op_type: str, *inputs: Operand, outputs: int = 1, domain: str = "", **attributes: Any) -> ir.Node:
        """Insert a node. Arrays among the inputs become constants; attributes that are None are left out."""
        values = [item if item is None or isinstance(item, ir.Value) else self.constant(item) for item in inputs]
        while values and values[-1] is None:
            values.pop()
        results = [ir.Value(name=self._name(op_type)) for _ in range(outputs)]
        attrs = ir.convenience.convert_attributes({key: item for key, item in attributes.items() if item is not None})
        node = ir.Node(domain, op_type, values, attrs, outputs=results, name=results[0].name)
        if domain:  # Only the main graph's imports are saved.
            self.names.root.opset_imports.setdefault(domain, 1)
        if self.anchor is None:
            self.graph.append(node)
        else:
            self.graph.insert_before(self.anchor, node)
        self._made.append(node)
        return node

    def op(self, op_type: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        """Insert a node with one output, and return that."""
        return self.node(op_type, *inputs, **attributes).outputs[0]

    def split_at_opset(self, data: ir.Value, axis: int, sizes: Sequence[int], opset: int) -> Sequence[ir.Value]:
        if opset >= _SPLIT_AS_INPUT:
            return self.node("Split", data, np.array(sizes, np.int64), outputs=len(sizes), axis=axis).outputs
        return self.node("Split", data, outputs=len(sizes), axis=axis, split=list(sizes)).outputs

    def with_axes(self, op_type: str, data: ir.Value, axes: Sequence[int], opset: int, **attributes: Any) -> ir.Value:
        """A Squeeze, Unsqueeze or reduction, with its axes in the form that the opset wants."""
        if opset >= _AXES_AS_INPUT.get(op_type, 18):
            return self.op(op_type, data, np.array(axes, np.int64), **attributes)
        return self.op(op_type, data, axes=list(axes), **attributes)
