"""What a rule works with: the facts about the graph, and a way to add to it."""

import time
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxhone.errors import OnnxhoneError
from onnxhone.model.builder import Builder, Names, Operand
from onnxhone.model.graph import all_nodes, all_values, name_of, origins, set_origins, weight_bytes
from onnxhone.model.operands import Unproven
from onnxhone.model.shapes import Inference
from onnxhone.model.shapes.dims import Dims
from onnxhone.simplify.matching import use_count

FOLDING_SECONDS = 60.0
_NODE_BYTES = 64  # What the file saves on the node that a constant replaces.


class FoldingLimit:
    """How many bytes new constants may add to the file: a little each time, and a fiftieth of it in all."""

    def __init__(self, model: ir.Model, largest: int | None) -> None:
        weights = weight_bytes(model.graph)
        self._largest = largest
        # A power of two, so that simplifying the result again draws the same line.
        self._each = max(2048, 1 << (weights // 256).bit_length())
        self._left = (weights + _NODE_BYTES * sum(1 for _ in all_nodes(model.graph))) // 50
        self._seconds = 0.0

    @contextmanager
    def folding(self) -> Iterator[None]:
        """Each fold is quick, but a file can ask for any number."""
        if self._seconds > FOLDING_SECONDS:
            raise OnnxhoneError(
                f"computing the model's constants takes more than {FOLDING_SECONDS:g} s",
                "leave them to the runtime, with slim --skip-optimizations constant_folding",
            )
        start = time.monotonic()
        try:
            yield
        finally:
            self._seconds += time.monotonic() - start

    def check(self, added: int, replaced: Sequence[ir.Value | None], folded: bool = False) -> int:
        """What new constants that stand in for `replaced` would cost. Raises `Unproven` if that is too much."""
        freed = sum(
            value.const_value.nbytes
            for value in set(replaced)
            if value is not None and value.const_value is not None and use_count(value) <= replaced.count(value)
        )
        growth = added - freed
        cost = max(growth - _NODE_BYTES, min(growth, 0))
        if cost > min(self._each, self._left) or (folded and self._largest is not None and added > self._largest):
            raise Unproven
        return cost

    def spend(self, added: int, replaced: Sequence[ir.Value | None], folded: bool = False) -> None:
        self._left -= self.check(added, replaced, folded)


@dataclass
class Sweep:
    """What lasts for one pass over the model."""

    known: Inference
    budget: FoldingLimit
    fixed_shapes: bool
    scopes: list[ir.Graph] = field(default_factory=list)
    visited: set[ir.Node] = field(default_factory=set)
    seen: dict[Hashable, ir.Value] = field(default_factory=dict)


class Rewriter(Builder):
    """Inserts nodes before the one being rewritten. A question that has no certain answer raises `Unproven`."""

    def __init__(self, graph: ir.Graph, names: Names, sweep: Sweep) -> None:
        super().__init__(graph, names)
        self._sweep = sweep
        self.known, self.budget, self.opset = sweep.known, sweep.budget, sweep.known.opset
        self.fixed_shapes = sweep.fixed_shapes
        self.added: list[ir.Node] = []
        self.also_replaced: list[tuple[ir.Value, ir.Value]] = []

    def dims(self, value: ir.Value | None) -> Dims:
        """The value's sizes: numbers, or expressions that are equal only if the sizes always are."""
        return self.known.dims(value)

    def rank(self, value: ir.Value | None) -> int:
        return len(self.known.dims(value))

    def dtype(self, value: ir.Value | None) -> ir.DataType:
        return self.known.dtype(value)

    def node(self, op_type: str, *inputs: Operand, outputs: int = 1, domain: str = "", **attributes: Any) -> ir.Node:
        node = super().node(op_type, *inputs, outputs=outputs, domain=domain, **attributes)
        self.added.append(node)
        return node

    def like(self, node: ir.Node, *inputs: Operand, **changes: Any) -> ir.Value:
        """A node of the same type and attributes on other inputs. An attribute changed to None is dropped."""
        return self.op(node.op_type, *inputs, **{**node.attributes, **changes})

    def along(self, op_type: str, data: ir.Value, axes: Sequence[int], **attributes: Any) -> ir.Value:
        return self.with_axes(op_type, data, axes, self.opset, **attributes)

    def reshape(self, data: ir.Value, target: Sequence[int]) -> ir.Value:
        return self.op("Reshape", data, np.array(target, np.int64))

    def split(self, data: ir.Value, axis: int, sizes: Sequence[int]) -> Sequence[ir.Value]:
        return self.split_at_opset(data, axis, sizes, self.opset)

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Also replace an output of one of `later_readers`, if the rule succeeds."""
        self.also_replaced.append((old, new))

    def later_readers(self, value: ir.Value) -> list[ir.Node]:
        """The nodes after this one in its graph that read the value, in an order that depends only on the graph."""
        found = (node for node in value.consumers() if node.graph is self.graph and node not in self._sweep.visited)
        return sorted(found, key=lambda node: name_of(node.outputs[0]))

    def earlier(self, key: Hashable, value: ir.Value) -> ir.Value | None:
        """The value that was first offered under this key, if it is still in scope."""
        first = self._sweep.seen.get(key)
        if first is not None and first is not value and first.graph in self._sweep.scopes:
            return first
        self._sweep.seen[key] = value
        return None

    def is_behind(self, node: ir.Node) -> bool:
        """Whether the sweep has reached the node: it comes before this one, or is in one of its bodies."""
        return node in self._sweep.visited

    def body(self, name: str | None) -> "Rewriter":
        """A rewriter that fills a new, empty graph, to become the body of a new node."""
        return Rewriter(ir.Graph([], [], nodes=[], name=name), self.names, self._sweep)

    def inline(self, body: ir.Graph, bound: Mapping[ir.Value, ir.Value]) -> list[ir.Value]:
        """Insert a copy of a body's nodes, and return its outputs. `bound` replaces its inputs or what it captures."""
        copy = body.clone(allow_outer_scope_values=True)
        bound = {**bound, **{new: bound[old] for old, new in zip(body.inputs, copy.inputs, strict=True)}}
        outputs = [bound.get(value, value) for value in copy.outputs]
        copy.outputs.clear()
        for value in list(all_values(copy)):
            value.name = self.names.fresh(name_of(value))
        for node in all_nodes(copy):
            set_origins(node, origins(node))
            node.name = self.names.fresh(node.name or node.op_type)
            for index, operand in enumerate(node.inputs):
                if operand is not None and operand in bound:
                    node.replace_input_with(index, bound[operand])
        for name in list(copy.initializers):
            self.graph.register_initializer(copy.initializers.pop(name))
        nodes = list(copy)
        copy.remove(nodes)
        if self.anchor is None:
            self.graph.extend(nodes)
        else:
            self.graph.insert_before(self.anchor, nodes)
        self.added += nodes
        return outputs
