"""Which layers can run on the needed tokens alone."""

from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, reduce

import onnx_ir as ir

from onnxhone.model.graph import constant_tensor, is_op, operand, producer, reachable, subgraphs, upstream
from onnxhone.model.operands import Unproven
from onnxhone.model.shapes import Inference
from onnxhone.model.shapes.axes import axes_behind
from onnxhone.model.shapes.inference import namesakes
from onnxhone.simplify.tokens.needs import BIASING, Keys, Need, masks_of, needs_of, place_in

_FIRST_OPSET = 11  # For CumSum and Range.
_LEAST_SHARE = 0.2  # Of the products' weights. Keys and values alone are less, and would hardly pay for the copies.


@dataclass(frozen=True)
class Packable:
    """Nodes on [batch, tokens, ...] that work as well on [1, needed tokens, ...], and that share those tokens."""

    nodes: dict[ir.Node, list[int]]  # In the graph's order, each with the slots that hold tokens.
    needs: frozenset[Need]


def _weights(nodes: Iterable[ir.Node]) -> int:
    """Of the products among them."""
    operands = (operand(node, 1) for node in nodes if is_op(node, "MatMul"))
    stored = (constant_tensor(turn.inputs[0] if (turn := producer(each, "Transpose")) else each) for each in operands)
    return sum(tensor.size for tensor in stored if tensor is not None)


class Padding:
    def __init__(self, model: ir.Model, fragile: Container[ir.Node]) -> None:
        self._model, self._fragile = model, fragile

    @cached_property
    def known(self) -> Inference:
        """With axes of one name as one, to follow them through Reshapes. The packing still broadcasts."""
        same = {axis: first for first, *others in namesakes(self._model).values() for axis in others}
        known = Inference(self._model, same)
        known.graph(self._model.graph)
        return known

    def _may_apply(self) -> bool:
        """Without the cost of shapes."""
        graph = self._model.graph
        is_masked = any(is_op(node, "Softmax") and producer(node.inputs[0], *BIASING) for node in graph)
        has_bodies = is_masked and any(True for node in graph for _ in subgraphs(node))
        return is_masked and not has_bodies and self._model.opset_imports.get("", 0) >= _FIRST_OPSET

    def _token_slots(self, node: ir.Node) -> list[int]:
        known = self.known
        batches, tokens = (axes_behind(node, axis, known) for axis in (0, 1))
        wanted = {} if known.dims(node.outputs[0])[0] == 1 else dict.fromkeys(tokens, 0)
        rests = (known.dims(value)[2:] for value in (*node.outputs, *(node.inputs[slot] for slot in tokens)))
        is_plain = all(isinstance(size, int) and size for rest in rests for size in rest)
        if set(tokens.values()) != {1} or batches != wanted or not is_plain or is_op(node, "Reshape"):
            raise Unproven
        return list(tokens)

    def _around_layers(self, slots: dict[ir.Node, list[int]], needs: frozenset[Need]) -> Packable:
        """Without what the masks are computed from, and without nodes that would only be more to copy."""
        known, masks = self.known, [mask for need in needs for mask in masks_of(need)]
        early = set(upstream((mask.producer() for mask in masks), ()))
        layers = [node for node in slots if _weights([node]) and node not in early]
        if not layers:
            return Packable({}, needs)
        # The tokens are counted once, so no later input may widen the batch.
        batch, length = known.dims(layers[0].outputs[0])[:2]
        for need in (need for need in needs if isinstance(need, Keys)):
            rank = len(known.dims(need.value))
            sizes = (dims[0] for mask in masks_of(need) if len(dims := known.dims(mask)) == rank)
            batch = reduce(known.symbols.broadcast, sizes, batch)
        sized = ((node, known.dims(node.outputs[0])) for node in slots if node not in early)
        free = {node for node, dims in sized if dims[1] == length and known.symbols.is_broadcast_from(batch, dims[0])}

        def neighbours(node: ir.Node) -> Iterator[ir.Node]:
            return (other for other in (*node.predecessors(), *node.successors()) if other in free)

        joined = set(reachable((layer for layer in layers if layer in free), neighbours))
        return Packable({node: slots[node] for node in slots if node in joined}, needs)

    def packable(self, outputs_are_masked: bool) -> list[Packable]:
        if not self._may_apply():
            return []
        candidates: dict[ir.Node, tuple[list[int], frozenset[Need]]] = {}
        streams: list[frozenset[Need]] = []  # Needs that meet in a value are about the same tokens.
        for node, found in needs_of(self._model.graph, self.known, outputs_are_masked).items():
            with suppress(Unproven):
                if (
                    found
                    and node not in self._fragile
                    and (needs := found.get(place_in(node.outputs[0], 1, self.known)))
                ):
                    candidates[node] = self._token_slots(node), needs
                    met = [stream for stream in streams if stream & needs]
                    streams = [*(stream for stream in streams if stream not in met), needs.union(*met)]
        groups = (
            self._around_layers({node: slots for node, (slots, needs) in candidates.items() if needs <= stream}, stream)
            for stream in streams
            if any(isinstance(need, Keys) for need in stream)
        )
        return [group for group in groups if _weights(group.nodes) > _LEAST_SHARE * _weights(self._model.graph)]
