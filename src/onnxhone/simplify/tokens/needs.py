"""At which tokens each value is needed, worked out backwards from the outputs.

No mask is recognized here. A need names the tensors from which a run can tell the positions, whatever they hold.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import onnx_ir as ir

from onnxhone.model.graph import constant, constant_tensor, is_op, producer, reachable
from onnxhone.model.operands import Unproven, arg, array_of
from onnxhone.model.operators import HEAVY, SHAPE_READERS
from onnxhone.model.shapes.axes import axes_behind, picked_position, softmax_axes
from onnxhone.model.shapes.facts import Knowledge
from onnxhone.simplify.matching import FLOATS

# The slots in which a score may go on to a Softmax. None of these moves its result by more than the score does.
BIASING = {"Add": (0, 1), "Max": (0, 1), "Min": (0, 1), "Sub": (0,), "Where": (1, 2)}
_LARGEST_TERM = 1000


@dataclass(frozen=True)
class Need:
    value: ir.Value  # The result that needs the tokens.


@dataclass(frozen=True)
class Keys(Need):
    """The tokens that some query of a Softmax attends to."""

    biasing: tuple[tuple[ir.Node, int], ...]  # From the scores on, each with the slot that they fill.


@dataclass(frozen=True)
class Position(Need):
    index: int


@dataclass(frozen=True)
class Selected(Need):
    """The tokens at which a Mul or a Where lets a value through, as in pooling."""

    gate: ir.Value
    where_zero: bool


class Unmasked(Need):
    """The caller reads an output only at the tokens that attention sees."""


Place = tuple[int | None, int]  # The axes of the batch, if that is not 1, and of the tokens.
Needs = dict[Place, frozenset[Need]]  # A value matters only where each entry has a need. With no entry, it all does.


def place_in(value: ir.Value, axis: int, known: Knowledge) -> Place:
    return None if known.dims(value)[0] == 1 else 0, axis


def _computed_from_layers(graph: ir.Graph) -> set[ir.Value]:
    def step(node: ir.Node) -> Iterator[ir.Node]:
        return (reader for reader in node.successors() if not is_op(reader, *SHAPE_READERS))

    layers = (node for node in graph if is_op(node, *HEAVY))
    return {value for node in reachable(layers, step) for value in node.outputs}


class _Analysis:
    def __init__(self, graph: ir.Graph, known: Knowledge) -> None:
        self.known, self._data = known, _computed_from_layers(graph)
        self.needs: dict[ir.Value, Needs] = {}

    def _keys(self, softmax: ir.Node) -> Keys:
        scores, biasing = arg(softmax), list[tuple[ir.Node, int]]()
        rank = len(self.known.dims(scores))
        while (node := producer(scores, *BIASING)) is not None:
            slots = [slot for slot, value in enumerate(node.inputs) if value in self._data]
            if len(slots) != 1 or slots[0] not in BIASING[node.op_type]:
                break
            biasing.insert(0, (node, slots[0]))
            scores = arg(node, slots[0])
        need = Keys(softmax.outputs[0], tuple(biasing))
        is_masked = any(constant_tensor(mask) is None for mask in masks_of(need))
        if not is_masked or rank < 3 or list(softmax_axes(softmax, self.known)) != [rank - 1]:
            raise Unproven
        if not all(map(self._is_moderate, reachable([scores], self._terms))):
            raise Unproven  # An earlier mask could outweigh these.
        return need

    def _terms(self, value: ir.Value) -> Iterator[ir.Value]:
        """One step back from the scores towards the products that give them."""
        node = value.producer()
        if node is not None and value in self._data and not is_op(node, *HEAVY):
            terms = (each for each in node.inputs if each is not None)
            yield from (term for term in terms if self.known.dtype(term).is_floating_point())

    def _is_moderate(self, term: ir.Value) -> bool:
        return term in self._data or bool((abs(array_of(term)) < _LARGEST_TERM).all())

    def _softmax_before(self, weights: ir.Value) -> ir.Node:
        """Through what keeps a zero at zero, such as the guard against rows that see nothing."""
        while (node := producer(weights, "Cast", "Where")) is not None:
            zeros = [(fill := constant(value)) is not None and not fill.any() for value in node.inputs[1:]]
            if is_op(node, "Where") and sum(zeros) != 1:
                raise Unproven
            weights = arg(node, 1 + zeros.index(False) if zeros else 0)
        softmax = producer(weights, "Softmax")
        if softmax is None:
            raise Unproven
        return softmax

    def _gate(self, node: ir.Node, slot: int) -> Selected:
        is_where = is_op(node, "Where")
        gate, rank = arg(node, 0 if is_where else 1 - slot), len(self.known.dims(node.outputs[0]))
        # Its shape may have been taken from the last layer, before which it would then not be known.
        while not is_where and (inner := producer(gate, "Cast", "Expand")) is not None:
            gate = arg(inner)
        dims = self.known.dims(gate)
        if gate in self._data or constant_tensor(gate) is not None or len(dims) != rank or rank < 2 or dims[1] == 1:
            raise Unproven
        return Selected(node.outputs[0], gate, is_where and slot == 2)

    def _own_need(self, node: ir.Node, slot: int) -> tuple[Place, Need]:
        """What the node ignores of an input, even if all of its own result is needed."""
        known, value = self.known, arg(node, slot)
        dims, result = known.dims(value), known.dims(node.outputs[0])
        if is_op(node, "Softmax"):
            return place_in(value, len(dims) - 1, known), self._keys(node)
        if is_op(node, "Gather", "Slice") and slot == 0:
            axis, index = picked_position(node, known)
            if axis:
                return place_in(value, axis, known), Position(node.outputs[0], index)
        elif len(dims) == len(result) > 1 and (dims[0] == 1) == (result[0] == 1):
            if is_op(node, "MatMul") and slot == 1:
                keys = self._keys(self._softmax_before(arg(node)))
                if len(known.dims(keys.value)) == len(dims):
                    return place_in(value, len(dims) - 2, known), keys
            elif is_op(node, "Mul") or (is_op(node, "Where") and slot):
                return place_in(value, 1, known), self._gate(node, slot)
        raise Unproven

    def _of_inputs(self, node: ir.Node) -> list[Needs]:
        found: list[Needs] = [{} for _ in node.inputs]
        for (batch, axis), needs in self.of_result(node).items():
            with suppress(Unproven):
                batches = {} if batch is None else axes_behind(node, batch, self.known)
                for slot, at in axes_behind(node, axis, self.known).items():
                    if batch is None or slot in batches:
                        found[slot][batches.get(slot), at] = needs
        for slot, value in enumerate(node.inputs):
            with suppress(Unproven):
                if value in self._data:
                    place, need = self._own_need(node, slot)
                    found[slot].setdefault(place, frozenset([need]))
        return found

    def of_result(self, node: ir.Node) -> Needs:
        return _both([self.needs[value] for value in node.outputs if value in self.needs])

    def read(self, value: ir.Value, needs: Needs) -> None:
        self.needs[value] = _both([self.needs.get(value, needs), needs])

    def visit(self, node: ir.Node) -> None:
        """After all of its readers."""
        if not is_op(node, "Shape") or node.outputs[0].is_graph_output():
            for value, needs in zip(node.inputs, self._of_inputs(node), strict=True):
                if value is not None:
                    self.read(value, needs)


def _both(readings: list[Needs]) -> Needs:
    places = [place for place in (readings[0] if readings else ()) if all(place in each for each in readings)]
    return {place: frozenset[Need]().union(*(each[place] for each in readings)) for place in places}


def masks_of(need: Need) -> list[ir.Value]:
    """The tensors that say which tokens these are."""
    if isinstance(need, Keys):
        return [arg(node, slot) for node, scores in need.biasing for slot in range(len(node.inputs)) if slot != scores]
    return [need.gate] if isinstance(need, Selected) else []


def needs_of(graph: ir.Graph, known: Knowledge, outputs_are_masked: bool) -> dict[ir.Node, Needs]:
    """Of each node's results. The graph must have no bodies, whose reads are not followed."""
    analysis = _Analysis(graph, known)
    for value in graph.outputs:
        needs: Needs = {}
        with suppress(Unproven):
            if outputs_are_masked and len(known.dims(value)) > 1 and known.dtype(value) in FLOATS:
                needs[place_in(value, 1, known)] = frozenset([Unmasked(value)])
        analysis.read(value, needs)
    for node in reversed(graph):
        analysis.visit(node)
    return {node: analysis.of_result(node) for node in graph}
