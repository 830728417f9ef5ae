"""Questions about a graph that every layer asks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import onnx_ir as ir

from onnxhone.model.tensors import Array

RUNTIME_DOMAIN = "com.microsoft"  # ONNX Runtime's own operators.

T = TypeVar("T")
_ORIGINS = "origins"
_BODIES = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for attr in node.attributes.data.values():  # The plain dictionary, as this is the hottest loop.
        if attr.type in _BODIES and not attr.is_ref():
            yield from attr.value if attr.type == ir.AttributeType.GRAPHS else [attr.value]


def all_graphs(graph: ir.Graph) -> Iterator[ir.Graph]:
    """The graph and every graph nested in it, outermost first."""
    yield graph
    for node in graph:
        for body in subgraphs(node):
            yield from all_graphs(body)


def all_nodes(graph: ir.Graph) -> Iterator[ir.Node]:
    return (node for scope in all_graphs(graph) for node in scope)


def all_values(graph: ir.Graph) -> Iterator[ir.Value]:
    """Every value that the graph or one nested in it defines, once."""
    for scope in all_graphs(graph):
        yield from scope.inputs
        yield from (value for value in scope.initializers.values() if not value.is_graph_input())
        yield from (value for node in scope for value in node.outputs if value.name)


def reachable(starts: Iterable[T], step: Callable[[T], Iterable[T]]) -> list[T]:
    """The starts and all that the steps lead to, each once, the nearest first."""
    found = list(seen := dict.fromkeys(starts))
    for item in found:
        fresh = dict.fromkeys(other for other in step(item) if other not in seen)
        seen |= fresh
        found += fresh
    return found


def upstream(starts: Iterable[ir.Node | None], stop_at: Sequence[str]) -> list[ir.Node]:
    """The nodes and those that feed them, as far back as these operators."""
    nodes = (node for node in starts if node is not None)
    return reachable(nodes, lambda node: () if is_op(node, *stop_at) else node.predecessors())


def name_of(value: ir.Value) -> str:
    return value.name or ""


def is_op(node: ir.Node, *op_types: str) -> bool:
    """Whether the node is one of these standard operators, and not a namesake from another domain."""
    return node.op_type in op_types and not node.domain


def operand(node: ir.Node, index: int) -> ir.Value | None:
    """An input of the node, or None where it is omitted."""
    return node.inputs[index] if index < len(node.inputs) else None


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    attr = node.attributes.get(name)
    return default if attr is None else attr.value


def producer(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The node that computes the value, if it is one of these standard operators."""
    node = value.producer() if value is not None else None
    return node if node is not None and is_op(node, *op_types) else None


def sole_reader(value: ir.Value) -> ir.Node | None:
    """The only node that reads the value, if it is in the same graph and nothing else can see the value."""
    readers = value.consumers()
    if len(readers) != 1 or value.is_graph_output() or readers[0].graph is not value.graph:
        return None
    return readers[0]


def constant_tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The value's fixed content, unread. An initializer that callers may override has none."""
    return None if value is None or value.is_graph_input() else value.const_value


def constant(value: ir.Value | None) -> Array | None:
    """The value's fixed content. Large weights are read from disk on each call."""
    tensor = constant_tensor(value)
    return None if tensor is None else tensor.numpy()


def weight_bytes(graph: ir.Graph) -> int:
    values = (value for scope in all_graphs(graph) for value in scope.initializers.values())
    return sum(value.const_value.nbytes for value in values if value.const_value is not None)


def required_inputs(model: ir.Model) -> list[ir.Value]:
    """The inputs that a caller must feed."""
    return [value for value in model.graph.inputs if value.const_value is None]


def origins(node: ir.Node) -> frozenset[str]:
    """The names, in the user's file, of the nodes that this one stands for."""
    known: frozenset[str] | None = node.meta.get(_ORIGINS)
    return frozenset([node.name] if node.name else []) if known is None else known


def set_origins(node: ir.Node, names: frozenset[str]) -> None:
    node.meta[_ORIGINS] = names
