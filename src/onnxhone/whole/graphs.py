"""Graphs taken out of others and put together: a merged decoder's branches, and the parts of a model as one."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxhone.model.builder import Builder, Names, make_names_unique
from onnxhone.model.graph import (
    all_graphs,
    all_nodes,
    all_values,
    attribute,
    constant_tensor,
    name_of,
    origins,
    producer,
    reachable,
    set_origins,
    subgraphs,
)
from onnxhone.model.shapes import infer_shapes
from onnxhone.model.tensors import INLINE_BYTES
from onnxhone.simplify.constants import fingerprint
from onnxhone.simplify.surgery import forget_shapes

_BRANCHES = ("else_branch", "then_branch")  # The first step, and those with a cache.
_SHARED_BYTES = INLINE_BYTES // 16  # Smaller constants stay in their branch, where every fusion can see them.
_ENDS = ">"  # Before the name of a part's output, in a joined model.

Head = Callable[[Builder, Mapping[str, ir.Value]], Mapping[str, ir.Value]]


def _reads(node: ir.Node) -> list[ir.Value]:
    """From outside its own bodies."""
    bodies = [graph for body in subgraphs(node) for graph in all_graphs(body)]
    values = (value for reader in (node, *(inner for body in bodies for inner in body)) for value in reader.inputs)
    return [value for value in values if value is not None and not any(value.graph is body for body in bodies)]


def _between(model: ir.Model, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> ir.Model:
    """A copy of what computes the outputs from the inputs, at whatever depth it lies."""
    given = set(inputs)

    def writers(values: Iterable[ir.Value]) -> list[ir.Node]:
        return [node for value in values if value not in given and (node := value.producer())]

    needed = set(reachable(writers(outputs), lambda node: writers(_reads(node))))
    nodes = [node for node in all_nodes(model.graph) if node in needed]
    read = dict.fromkeys([*(value for node in nodes for value in _reads(node)), *outputs])
    weights = [value for value in read if value.is_initializer()]
    view = ir.GraphView(
        inputs, outputs, nodes=nodes, initializers=weights, opset_imports=dict(model.opset_imports), name="part"
    )
    return ir.Model(view.clone(), ir_version=model.ir_version, functions=list(model.functions.values()))


def _dressed(model: ir.Model, like: ir.Model) -> ir.Model:
    """With the other's names, declarations and metadata. Their inputs and outputs correspond in order."""
    ours, theirs = ([*each.graph.inputs, *each.graph.outputs] for each in (model, like))
    names, wanted = Names(model.graph), {value.name for value in theirs}
    for value in list(all_values(model.graph)):
        if value.name in wanted and not any(value is own for own in ours):
            value.name = names.fresh(name_of(value))
    for value, other in zip(ours, theirs, strict=True):
        value.name, value.type, value.shape, value.doc_string = other.name, other.type, other.shape, other.doc_string
    for field in ("doc_string", "producer_name", "producer_version", "domain", "model_version"):
        setattr(model, field, getattr(like, field))
    model.metadata_props.update(like.metadata_props)
    model.graph.name = like.graph.name
    return model


def branches(merged: ir.Model) -> list[ir.Model] | None:
    """A merged decoder's first step and its later ones, each with the inputs that it reads. None if it has no If."""
    graph = merged.graph
    choice = producer(graph.outputs[0], "If")
    if choice is None or list(choice.outputs) != list(graph.outputs):
        return None
    found = []
    for name in _BRANCHES:
        part = _between(merged, list(graph.inputs), list(attribute(choice, name).outputs))
        for value in [value for value in part.graph.inputs if not value.uses() and not value.is_graph_output()]:
            part.graph.inputs.remove(value)
        build = Builder(part.graph, Names(part.graph))
        for place, (value, outer) in enumerate(zip(list(part.graph.outputs), graph.outputs, strict=True)):
            if value.producer() is None:
                part.graph.outputs[place] = build.op("Identity", value)
            own = part.graph.outputs[place]
            own.name, own.type, own.shape = outer.name, outer.type, value.shape or outer.shape
        found.append(part)
    return found


def restricted(part: ir.Model, like: ir.Model) -> ir.Model:
    """A branch with the interface of the file that holds the same step alone."""
    own = {value.name: value for value in (*part.graph.inputs, *part.graph.outputs)}
    inputs = [own.get(value.name) or ir.Value(name=value.name) for value in like.graph.inputs]
    return _dressed(_between(part, inputs, [own[value.name] for value in like.graph.outputs]), like)


class _Loose(NamedTuple):
    """A graph's contents, which belong to no graph."""

    inputs: list[ir.Value]
    outputs: list[ir.Value]
    nodes: list[ir.Node]
    weights: list[ir.Value]

    @classmethod
    def of(cls, graph: ir.Graph) -> "_Loose":
        """Empties the graph."""
        loose = cls(list(graph.inputs), list(graph.outputs), list(graph), list(graph.initializers.values()))
        for held in (graph.inputs, graph.outputs, graph.initializers):
            held.clear()
        graph.remove(loose.nodes)
        return loose

    def sharing(self, shared: dict[Hashable, ir.Value]) -> list[ir.Value]:
        """Its large weights go into `shared`, where equal ones are one. Returns the others."""
        small = []
        for value in self.weights:
            tensor = value.const_value
            if tensor is None or tensor.nbytes < _SHARED_BYTES or any(value is own for own in self.outputs):
                small.append(value)
            elif (first := shared.setdefault(fingerprint(tensor), value)) is not value:
                value.replace_all_uses_with(first)
        return small


def _model_of(graph: ir.Graph, parts: Iterable[ir.Model]) -> ir.Model:
    parts = list(parts)
    for part in parts:
        graph.opset_imports.update(part.opset_imports)
    functions = {key: function for part in parts for key, function in part.functions.items()}
    return ir.Model(graph, ir_version=max(part.ir_version for part in parts), functions=list(functions.values()))


def merged(steps: Sequence[ir.Model], like: ir.Model) -> ir.Model:
    """The inverse of `branches`. What both branches hold is stored once."""
    inputs = {value.name: ir.Value(name=value.name) for value in like.graph.inputs}
    shared: dict[Hashable, ir.Value] = {}
    bodies = []
    for name, step in zip(_BRANCHES, steps, strict=True):
        loose = _Loose.of(step.graph.clone())
        for value in loose.inputs:
            value.replace_all_uses_with(inputs[value.name])
        body = ir.Graph([], loose.outputs, nodes=loose.nodes, initializers=loose.sharing(shared), name=name)
        bodies.append(ir.AttrGraph(name, body))
    original = like.graph.outputs[0].producer()
    assert original is not None and original.inputs[0] is not None
    outputs = [ir.Value(name=value.name) for value in like.graph.outputs]
    choice = ir.Node("", "If", [inputs[original.inputs[0].name]], bodies, outputs=outputs, name=original.name)
    graph = ir.Graph(list(inputs.values()), outputs, nodes=[choice])
    names = Names(graph)
    for value in shared.values():
        value.name = names.fresh(name_of(value))
        graph.register_initializer(value)
    make_names_unique(graph)
    return _dressed(_model_of(graph, steps), like)


def inner_name(part: str, name: str) -> str:
    """In a joined model."""
    return f"{part}:{name}"


def _public(value: ir.Value, name: str, part: str) -> ir.Value:
    """Two parts may give one name to axes that differ."""
    dims = value.shape and [dim if isinstance(dim, int) else dim.value and f"{part}_{dim.value}" for dim in value.shape]
    dims = dims and [None if isinstance(dim, str) and not dim.isidentifier() else dim for dim in dims]
    return ir.Value(name=name, type=value.type, shape=None if value.shape is None else ir.Shape(dims or []))


def joined(parts: Mapping[str, ir.Model], source: Callable[[str, str], str], head: Head) -> ir.Model:
    """One graph in which equal weights are one, and from which `part_of` can take each part back.

    `source(part, input)` names what feeds an input: an earlier part's output by its `inner_name`, or else an input of
    the whole. `head` makes the whole's first outputs from those. The others are only there to keep every part whole.
    """
    graph, known, ends = ir.Graph([], [], nodes=[], name="whole"), dict[str, ir.Value](), list[ir.Value]()
    shared: dict[Hashable, ir.Value] = {}
    for part, model in parts.items():
        own = model.graph.clone()
        names = {value: name_of(value) for value in own.inputs}
        for value in list(all_values(own)):
            value.name = inner_name(part, name_of(value))
        for node in all_nodes(own):
            set_origins(node, origins(node))
            node.name = node.name and inner_name(part, node.name)
        loose = _Loose.of(own)
        for value in loose.inputs:
            if (name := source(part, names[value])) not in known:
                graph.inputs.append(known.setdefault(name, _public(value, name, part)))
            border = ir.Value(name=value.name, type=value.type)
            graph.append(ir.Node("", "Identity", [known[name]], outputs=[border]))
            value.replace_all_uses_with(border)
        for value in loose.sharing(shared):
            graph.register_initializer(value)
        graph.extend(loose.nodes)
        for value in loose.outputs:
            known[name_of(value)] = border = ir.Value(name=_ENDS + name_of(value), type=value.type)
            ends.append(ir.Value(name=f"size{len(ends)}", type=ir.TensorType(ir.DataType.INT64)))
            pair = [
                ir.Node("", "Identity", [value], outputs=[border]),
                ir.Node("", "Size", [border], outputs=ends[-1:]),
            ]
            graph.insert_after(writer, pair) if (writer := value.producer()) else graph.extend(pair)
    for value in shared.values():
        graph.register_initializer(value)
    for name, value in head(Builder(graph, Names(graph)), known).items():
        value.name = name
        graph.outputs.append(value)
    graph.outputs.extend(ends)
    model = _model_of(graph, parts.values())
    forget_shapes(model)
    infer_shapes(model)
    return model


def part_of(whole: ir.Model, part: str, like: ir.Model) -> ir.Model:
    """As it is now, with the interface that it had when it was joined."""
    values = {value.name: value for node in whole.graph for value in node.outputs}
    inputs = [values.get(name := inner_name(part, name_of(each))) or ir.Value(name=name) for each in like.graph.inputs]
    borders = (values[_ENDS + inner_name(part, name_of(value))].producer() for value in like.graph.outputs)
    outputs = [value for border in borders if border is not None and (value := border.inputs[0])]
    model = _between(whole, inputs, outputs)
    names = Names(model.graph)
    for value in list(all_values(model.graph)):
        if name_of(value).startswith(prefix := inner_name(part, "")):
            value.name = names.fresh(name_of(value).removeprefix(prefix))
    for node in all_nodes(model.graph):
        node.name = node.name and names.fresh(node.name.removeprefix(inner_name(part, "")))
    forget_shapes(model)
    return _dressed(model, like)


def large_weights(model: ir.Model) -> set[int]:
    """A hash of a sample of each."""
    tensors = filter(None, map(constant_tensor, all_values(model.graph)))
    return {hash(fingerprint(tensor)) for tensor in tensors if tensor.nbytes >= INLINE_BYTES}
