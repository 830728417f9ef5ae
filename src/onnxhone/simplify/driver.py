"""The one loop that applies rules: forward sweeps, inferring shapes as they go, until nothing changes."""

from collections import Counter
from collections.abc import Hashable, Sequence

import onnx_ir as ir

from onnxhone.errors import OnnxhoneError
from onnxhone.model.builder import Names
from onnxhone.model.contract import checker_complaint
from onnxhone.model.graph import (
    all_graphs,
    all_nodes,
    constant_tensor,
    is_op,
    name_of,
    operand,
    origins,
    producer,
    set_origins,
)
from onnxhone.model.operands import Unproven
from onnxhone.model.shapes import Inference
from onnxhone.model.shapes.forced import forced_axes
from onnxhone.simplify import edits
from onnxhone.simplify.constants import fingerprint, lift_constants
from onnxhone.simplify.fragile import fragile_nodes
from onnxhone.simplify.matching import use_count
from onnxhone.simplify.registry import Phase, Rule
from onnxhone.simplify.rewriter import FoldingLimit, Rewriter, Sweep
from onnxhone.simplify.tokens.packing import pack
from onnxhone.simplify.tokens.padding import Padding
from onnxhone.simplify.tokens.unread import skip_unread_positions

# What the driver does itself. These can be skipped by name, like rules.
DEAD_NODES, EQUAL_CONSTANTS = "remove_dead_nodes", "merge_equal_constants"
UNREAD_POSITIONS, PADDING, MASKED_OUTPUTS = "skip_unread_positions", "skip_padding", "skip_masked_outputs"
STEPS = {
    DEAD_NODES: "A node on which no output depends -> nothing",
    EQUAL_CONSTANTS: "Constants of the same type, shape and bits -> one constant",
    UNREAD_POSITIONS: "Gather or Slice of one position, after layers that treat each apart -> those layers on that one",
    PADDING: "Layers that treat each token apart -> those on the tokens that outputs depend on, for some targets",
    MASKED_OUTPUTS: "The same under `--skip-padding` -> zeros in the outputs at masked tokens",
}
OPTIONAL_STEPS = (PADDING, MASKED_OUTPUTS)

# Limits that only rules which undo each other reach.
_MAX_SWEEPS, _MAX_REWRITES_OF_A_NODE = 24, 48


def _is_zero_point_of_weight(value: ir.Value, node: ir.Node) -> bool:
    """ONNX Runtime fails on a shared one when it is asked to make the weights unsigned."""
    if not is_op(node, "DequantizeLinear", "QuantizeLinear") or value is not operand(node, 2):
        return False
    return constant_tensor((producer(node.inputs[0], "QuantizeLinear") or node).inputs[0]) is not None


class Driver:
    def __init__(
        self, model: ir.Model, rules: Sequence[Rule], steps: set[str], size_threshold: int | None, fixed_shapes: bool
    ) -> None:
        self._model, self._rules, self._steps = model, rules, steps
        self._names = Names(model.graph)
        lift_constants(model.graph, self._names)
        self._sweep = Sweep(Inference(model), FoldingLimit(model, size_threshold), fixed_shapes)
        self._fingerprints: dict[ir.Value, Hashable] = {}
        self._by_op: dict[str, list[Rule]] = {}
        self._stage = Phase.CLEAN
        self._may_be_forced = True
        self._fragile = fragile_nodes(model.graph)
        self.rewrites: Counter[str] = Counter()
        self.outputs_hold_padding = False

    def run(self) -> None:
        """Rewrite the model, and write its shapes."""
        self._name_nodes()
        for index in range(_MAX_SWEEPS):
            self._stage, self._by_op = Phase(min(index, max(Phase))), {}
            before = self.rewrites.total()
            self._run_sweep()
            is_settled = self._stage == max(Phase) and self.rewrites.total() == before
            # These need the final shapes and layers, and one more sweep after them.
            if is_settled and (index + 1 == _MAX_SWEEPS or not (self._skip_unread() or self._skip_padding())):
                break
        self._name_nodes()
        # Other shapes would let the runtime fuse, and so round, differently.
        declared = [(value, value.shape) for node in self._fragile for value in node.outputs]
        self._sweep.known.write()
        for value, shape in declared:
            value.shape = shape

    def _skip_unread(self) -> bool:
        graphs, fixed = list(all_graphs(self._model.graph)) * (UNREAD_POSITIONS in self._steps), set(self._fragile)
        if count := sum(skip_unread_positions(Rewriter(graph, self._names, self._sweep), fixed) for graph in graphs):
            self.rewrites[UNREAD_POSITIONS] += count
        return bool(count)

    def _skip_padding(self) -> bool:
        """Packs one group of layers, since the next may read its results."""
        if self._steps.isdisjoint(OPTIONAL_STEPS):
            return False
        padding, step = Padding(self._model, self._fragile), PADDING
        most = padding.packable(outputs_are_masked=True)
        groups = most and padding.packable(outputs_are_masked=False)
        if sum(len(group.nodes) for group in most) > sum(len(group.nodes) for group in groups):
            self.outputs_hold_padding = MASKED_OUTPUTS not in self._steps
            groups, step = (groups, step) if self.outputs_hold_padding else (most, MASKED_OUTPUTS)
        if not groups or step not in self._steps:
            return False
        pack(groups[0], padding.known, Rewriter(self._model.graph, self._names, self._sweep))
        self.rewrites[step] += 1
        return True

    def _name_nodes(self) -> None:
        """Runtimes refuse two nodes of one name. Naming those that have none would only grow the file."""
        taken = set()
        for node in all_nodes(self._model.graph):
            if node.name and node.name in taken:
                set_origins(node, origins(node))
                node.name = self._names.fresh(node.name)
            taken.add(node.name)

    def _run_sweep(self) -> None:
        root = self._model.graph
        if DEAD_NODES in self._steps and (dead := edits.remove_dead_nodes(root)):
            self.rewrites[DEAD_NODES] += dead
        # A graph that forces no axes to agree is not asked again.
        same = forced_axes(self._model) if self._may_be_forced else {}
        self._may_be_forced = bool(same)
        self._sweep = Sweep(Inference(self._model, same), self._sweep.budget, self._sweep.fixed_shapes)
        self._sweep_graph(root)
        edits.remove_unread_initializers(root)

    def _sweep_graph(self, graph: ir.Graph) -> None:
        build = Rewriter(graph, self._names, self._sweep)
        self._sweep.scopes.append(graph)
        for first in list(graph):
            pending = [(first, 0)]
            while pending:
                node, depth = pending.pop()
                if node.graph is graph:
                    added = self._visit(node, build, depth < _MAX_REWRITES_OF_A_NODE)
                    pending += [(new, depth + 1) for new in reversed(added)]
        self._sweep.scopes.pop()

    def _visit(self, node: ir.Node, build: Rewriter, may_rewrite: bool) -> list[ir.Node]:
        """Apply the first rule that fits, and return the nodes that it added."""
        self._sweep.visited.add(node)
        if EQUAL_CONSTANTS in self._steps:
            self._share_constants(node, build)
        self._sweep.known.node(node, self._sweep_graph)
        if node in self._fragile and any(value and constant_tensor(value) is None for value in node.inputs):
            return []
        for rule in self._rules_for(node) if may_rewrite else ():
            build.anchor, build.prefix = node, f"{name_of(node.outputs[0]) or node.name}_"
            try:
                result = rule.apply(node, build)
            except Unproven:
                result = None
            except (ArithmeticError, LookupError, TypeError, ValueError, AttributeError) as error:
                if invalid := checker_complaint(self._model):
                    raise OnnxhoneError(f"the model is invalid: {invalid}", "export it again") from error
                raise OnnxhoneError(
                    f"the rule {rule.name} failed on node {node.name or node.outputs[0].name!r}: "
                    f"{type(error).__name__}: {error}",
                    f"leave the rule out with --skip-fusion-patterns {rule.name}",
                ) from error
            if result is not None:
                self.rewrites[rule.name] += 1
                return self._commit(node, [result] if isinstance(result, ir.Value) else result, build)
            while build.added:
                edits.remove(build.added.pop(), cascade=False)
            build.also_replaced.clear()
        return []

    def _rules_for(self, node: ir.Node) -> list[Rule]:
        op = f"{node.domain}::{node.op_type}" if node.domain else node.op_type
        if op not in self._by_op:
            self._by_op[op] = [
                rule
                for rule in self._rules
                if rule.phase <= self._stage and (op in rule.op_types or not (rule.op_types or node.domain))
            ]
        return self._by_op[op]

    def _share_constants(self, node: ir.Node, build: Rewriter) -> None:
        for value in node.inputs:
            tensor = constant_tensor(value)
            if value is None or tensor is None or value.is_graph_output() or _is_zero_point_of_weight(value, node):
                continue
            if value not in self._fingerprints:
                self._fingerprints[value] = fingerprint(tensor)
            twin = build.earlier(self._fingerprints[value], value)
            if twin is not None and use_count(value):
                value.replace_all_uses_with(twin)
                self.rewrites[EQUAL_CONSTANTS] += 1

    def _commit(self, node: ir.Node, results: Sequence[ir.Value | None], build: Rewriter) -> list[ir.Node]:
        has_bodies = is_op(node, "If", "Loop")  # Nodes that come out of them have names of their own.
        pairs = [*zip(node.outputs, results, strict=False), *build.also_replaced]
        unnamed = {value for added in build.added for value in added.outputs}
        for old, new in pairs:
            if new is None or not use_count(old):
                continue
            if old.is_graph_output() and not edits.can_become_output(new, old, self._sweep.known):
                new = build.op("Identity", new)
            is_new = new in unnamed or (new.is_initializer() and new not in self._fingerprints and not use_count(new))
            unnamed.discard(new)
            edits.redirect(old, new, self._names, is_new)
        if not edits.is_dead(node):
            raise OnnxhoneError(f"a rule left an output of node {node.name!r} without a replacement", "return them all")
        added, build.added, build.also_replaced = build.added, [], []
        roots = dict.fromkeys(source for old, _ in pairs if (source := old.producer()) and edits.is_dead(source))
        removed = [gone for root in roots for gone in edits.remove(root)]
        if not has_bodies:
            self._inherit([new for new in added if new.graph is not None], removed)
        return added

    def _inherit(self, added: list[ir.Node], removed: list[ir.Node]) -> None:
        """Give new nodes the names of those they stand for, leaving out the arithmetic on shapes."""
        if not added:
            return
        facts = self._sweep.known.about
        removed = removed[:1] + [node for node in removed[1:] if facts(node.outputs[0]).content is None]
        names = frozenset[str]().union(*map(origins, removed))
        for node in reversed(added):
            set_origins(node, names)
            namesake = next((old for old in removed if old.op_type == node.op_type), None)
            if namesake is not None:
                removed.remove(namesake)
                node.name, node.doc_string = namesake.name, namesake.doc_string
                node.metadata_props.update(namesake.metadata_props)
