"""Following types, shapes and shape arithmetic through a graph and its bodies, node by node."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import onnx
import onnx_ir as ir

from onnxhone.model.graph import RUNTIME_DOMAIN, all_graphs, all_nodes, attribute, is_op, subgraphs
from onnxhone.model.operands import Unproven, arg, axis_in
from onnxhone.model.shapes.contents import CONTENTS
from onnxhone.model.shapes.dims import Dim, Dims, Symbols, product, symbol
from onnxhone.model.shapes.facts import MAX_CONTENT, WITH_CONTENT, Facts, Knowledge
from onnxhone.model.shapes.fallback import infer_with_onnx, schema_of
from onnxhone.model.shapes.fused import FUSED_SHAPES
from onnxhone.model.shapes.operators import infer_common

Visit = Callable[[ir.Graph], None]
Axis = tuple[ir.Value, int]  # Of one of the model's inputs.

OLDEST_OPSET = 7  # Before it, operators broadcast by other rules.

# Exporters write these for "any size", so two of them need not be equal.
_PLACEHOLDER = re.compile(r"\W*|-?\d+|none|null|unk|unknown|dyn|dynamic|any", re.IGNORECASE)
# A branch that never runs may hold nodes that do not fit their inputs.
_ILL_FORMED = (Unproven, IndexError, ValueError, TypeError, ArithmeticError)


def is_placeholder(name: str | None) -> bool:
    return _PLACEHOLDER.fullmatch(name or "") is not None


def namesakes(model: ir.Model) -> dict[str, list[Axis]]:
    """The dynamic axes of the inputs, by their names."""
    found: dict[str, list[Axis]] = {}
    for value in (value for value in model.graph.inputs if type(value.type) is ir.TensorType):
        for index, dim in enumerate(value.shape or ()):
            if not isinstance(dim, int) and not is_placeholder(dim.value):
                found.setdefault(str(dim.value), []).append((value, index))
    return found


def _lists_tokens(node: ir.Node) -> bool:
    """Whether it gives the places of the flags that a CumSum numbers."""
    return is_op(node, "NonZero") and any(is_op(reader, "CumSum") for reader in arg(node).consumers())


class Inference(Knowledge):
    """Starts from the declared inputs and believes no other declared shape.

    Axes that share a name each have a size of their own, except those that `same` maps to an earlier one. For
    estimates of work, `unpadded` supposes that a model which skips padding finds none.
    """

    def __init__(self, model: ir.Model, same: Mapping[Axis, Axis] | None = None, unpadded: bool = False) -> None:
        self._model, self._unpadded = model, unpadded
        graph = model.graph
        declared = [*graph.inputs, *graph.outputs]
        declared += [value for node in all_nodes(graph) if node.domain for value in node.outputs]
        taken = (str(dim) for value in declared for dim in value.shape or () if not isinstance(dim, int))
        super().__init__(model.opset_imports.get("", 0), Symbols(taken))
        sizes: dict[Axis, Dim] = {}
        for name, (first, *others) in namesakes(model).items():
            sizes[first] = symbol(name)
            for axis in others:
                sizes[axis] = sizes[same[axis]] if same and axis in same else self.symbols.fresh()
        for value in graph.inputs:
            self.facts[value] = Facts(value.type)
            if value.shape is not None and type(value.type) is ir.TensorType:
                self.facts[value].dims = tuple(
                    dim if isinstance(dim, int) and dim >= 0 else self.size(sizes.get((value, index)))
                    for index, dim in enumerate(value.shape)
                )

    def graph(self, graph: ir.Graph) -> None:
        for node in graph:
            self.node(node, self.graph)

    def node(self, node: ir.Node, visit: Visit) -> None:
        """Learn the facts of the node's outputs. `visit` is called once on each body, and must infer its nodes."""
        found = self._outputs(node, visit)
        for index, value in enumerate(node.outputs):
            facts = self.facts[value] = found[index] if index < len(found) else Facts()
            facts.type = facts.type or value.type
            if facts.dims and any(isinstance(dim, int) and not 0 <= dim < 2**63 for dim in facts.dims):
                facts.dims = None
        if node.op_type in CONTENTS and not node.domain and self.opset >= OLDEST_OPSET:
            self._follow_content(node)

    def _outputs(self, node: ir.Node, visit: Visit) -> list[Facts]:
        if bodies := list(subgraphs(node)):
            return self._control_flow(node, bodies, visit)
        with suppress(*_ILL_FORMED):
            if self._unpadded and _lists_tokens(node):
                return [Facts(ir.TensorType(ir.DataType.INT64), (1, product(self.dims(node.inputs[0]))))]
            if not node.domain and self.opset >= OLDEST_OPSET:
                return infer_common(node, self)
            if node.domain == RUNTIME_DOMAIN and node.op_type in FUSED_SHAPES:
                return FUSED_SHAPES[node.op_type](node, self)
        schema = self._schema(node)
        found = [] if schema is None else infer_with_onnx(node, schema, self)
        if found or schema is None or not node.inputs or node.inputs[0] is None:
            return found
        same_type = bool(schema.inputs) and schema.inputs[0].type_str == schema.outputs[0].type_str
        return [Facts(self.about(node.inputs[0]).type)] if same_type else []

    def _schema(self, node: ir.Node) -> onnx.defs.OpSchema | None:
        return schema_of(node.op_type, node.domain, self._model.opset_imports.get(node.domain))

    def _follow_content(self, node: ir.Node) -> None:
        facts = self.facts[node.outputs[0]]
        if facts.dims is None or facts.type is None or facts.type.dtype not in WITH_CONTENT:
            return
        if len(facts.dims) > 2 or not all(isinstance(dim, int) and dim <= MAX_CONTENT for dim in facts.dims):
            return
        try:
            content = CONTENTS[node.op_type](node, self)
        except _ILL_FORMED:
            return
        if content.shape == facts.dims:
            facts.content = content

    def _control_flow(self, node: ir.Node, bodies: list[ir.Graph], visit: Visit) -> list[Facts]:
        if is_op(node, "If") and len(bodies) == 2:
            for body in bodies:
                visit(body)
            return [self._either(*map(self.about, pair)) for pair in zip(*(b.outputs for b in bodies), strict=False)]
        if is_op(node, "Loop") and len(bodies[0].inputs) == len(node.inputs):
            return self._loop(node, bodies[0], visit)
        if is_op(node, "Scan") and self.opset >= 9 and len(bodies[0].inputs) == len(node.inputs):
            return self._scan(node, bodies[0], visit)
        for body in bodies:
            self.facts.update({value: Facts(value.type) for value in body.inputs})
            visit(body)
        return []

    def _either(self, a: Facts, b: Facts) -> Facts:
        """What holds for a value that is one of two."""
        if a.dims is None or b.dims is None or len(a.dims) != len(b.dims):
            return Facts(a.type if a.type == b.type else None)
        dims = tuple(x if x == y else self.symbols.fresh() for x, y in zip(a.dims, b.dims, strict=True))
        return Facts(a.type or b.type, dims)

    def _settle(self, body: ir.Graph, first: Sequence[ir.Value | None], skipped: tuple[int, int]) -> list[Facts]:
        """What holds for the carried values in every iteration: their first shapes, less what the body changes."""
        inputs, outputs = body.inputs[skipped[0] :], body.outputs[skipped[1] :]
        start = [self.about(value) for value in first]
        carried = [Facts(value.type or facts.type, facts.dims) for value, facts in zip(inputs, start, strict=False)]
        free: set[tuple[int, int]] = set()
        while True:
            self.facts.update(zip(inputs, carried, strict=False))
            self.graph(body)
            settled = True
            for index, (facts, output) in enumerate(zip(carried, outputs, strict=False)):
                after = self.about(output).dims
                if facts.dims is None:
                    continue
                if after is None or len(after) != len(facts.dims):
                    facts.dims, settled = None, False
                    continue
                changed = {(index, axis) for axis, dim in enumerate(facts.dims) if dim != after[axis]} - free
                facts.dims = tuple(
                    self.symbols.fresh() if (index, axis) in changed else dim for axis, dim in enumerate(facts.dims)
                )
                free, settled = free | changed, settled and not changed
            if settled:
                return [self._either(facts, before) for facts, before in zip(carried, start, strict=False)]

    def _stacked(self, value: ir.Value) -> Facts:
        """A scan output. With no iterations, runtimes make up its sizes."""
        facts = self.about(value)
        rank = None if facts.dims is None else len(facts.dims) + 1
        return Facts(facts.type, None if rank is None else tuple(self.symbols.fresh() for _ in range(rank)))

    def _loop(self, node: ir.Node, body: ir.Graph, visit: Visit) -> list[Facts]:
        counter, condition = body.inputs[:2]
        # The runtime gives the counter the rank that the body declares.
        dims: Dims | None = None if counter.shape is None else (1,) * len(counter.shape)
        self.facts[counter] = Facts(ir.TensorType(ir.DataType.INT64), dims)
        self.facts[condition] = Facts(ir.TensorType(ir.DataType.BOOL))
        carried = self._settle(body, node.inputs[2:], (2, 1))
        visit(body)
        return carried + [self._stacked(value) for value in body.outputs[1 + len(carried) :]]

    def _scan(self, node: ir.Node, body: ir.Graph, visit: Visit) -> list[Facts]:
        scanned = attribute(node, "num_scan_inputs", 0)
        states, axes = len(node.inputs) - scanned, attribute(node, "scan_input_axes") or [0] * scanned
        for value, source, axis in zip(body.inputs[states:], node.inputs[states:], axes, strict=False):
            facts = self.facts[value] = Facts(value.type or self.about(source).type)
            dims = self.about(source).dims
            if dims and -len(dims) <= axis < len(dims):
                facts.dims = tuple(dim for index, dim in enumerate(dims) if index != axis_in(axis, len(dims)))
        carried = self._settle(body, node.inputs[:states], (0, 0))
        visit(body)
        return carried + [self._stacked(value) for value in body.outputs[states:]]

    def write(self) -> None:
        """Record the facts on the intermediates. The model's declared inputs and outputs are left alone."""
        root = self._model.graph
        shapes: dict[Dims, list[int | str]] = {}
        for graph in all_graphs(root):
            for value in graph.inputs if graph is not root else ():
                value.type = value.type or self.about(value).type
            for node in graph:
                for value in node.outputs:
                    if graph is root and value.is_graph_output():
                        continue
                    facts = self.about(value)
                    # A copy, since setting a value's dtype changes its type in place.
                    value.type = ir.TensorType(facts.type.dtype) if type(facts.type) is ir.TensorType else facts.type
                    if facts.dims is not None and facts.type is not None:
                        if facts.dims not in shapes:
                            shapes[facts.dims] = [dim if isinstance(dim, int) else str(dim) for dim in facts.dims]
                        value.shape = ir.Shape(shapes[facts.dims])
                    elif not node.domain:  # Only its author knows the shapes of a custom operator.
                        value.shape = None


def inferred(model: ir.Model, unpadded: bool = False) -> Inference:
    inference = Inference(model, unpadded=unpadded)
    inference.graph(model.graph)
    return inference


def infer_shapes(model: ir.Model, unpadded: bool = False) -> None:
    """Rewrite the types and shapes of the model's intermediates, in every scope."""
    inferred(model, unpadded).write()
