"""Gathering the needed tokens for the layers that treat each apart, and spreading them out again for the rest."""

from collections.abc import Hashable, Iterator
from contextlib import suppress
from functools import reduce

import numpy as np
import onnx_ir as ir

from onnxhone.model.graph import attribute, is_op, name_of, reachable, sole_reader
from onnxhone.model.operands import Unproven, arg
from onnxhone.model.shapes.axes import axes_behind
from onnxhone.model.shapes.dims import static
from onnxhone.model.shapes.facts import Knowledge
from onnxhone.model.tensors import Array
from onnxhone.simplify import edits
from onnxhone.simplify.matching import made_by
from onnxhone.simplify.rewriter import Rewriter
from onnxhone.simplify.tokens.needs import Keys, Position, Selected, Unmasked, masks_of
from onnxhone.simplify.tokens.padding import Packable

# A key whose bias is this far below its row's highest has a weight of exactly 0, unless scores differ by thousands.
_HIDDEN = -9000
_HEADS_FIRST = (0, 2, 1, 3)
_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64


def _vector(*numbers: int) -> Array:
    return np.array(numbers, np.int64)


class _Packer:
    def __init__(self, group: Packable, known: Knowledge, build: Rewriter) -> None:
        self.group, self.known, self.build = group, known, build
        self._needs = sorted(group.needs, key=lambda need: (name_of(need.value), type(need).__name__))

    def _rest(self, value: ir.Value) -> list[int]:
        return [size for size in self.known.dims(value)[2:] if isinstance(size, int)]

    def _in_all(self, flags: ir.Value, axes: range) -> ir.Value:
        numbers = self.build.op("Cast", flags, to=_FLOAT)
        return self.build.along("ReduceMin", numbers, axes, keepdims=0) if axes else numbers

    def _hidden(self, need: Keys) -> ir.Value:
        """From the model's own bias, on scores of 0. So a row that is all padding sees whatever it saw before."""
        build, scores = self.build, need.value
        rank, number = len(self.known.dims(scores)), self.known.dtype(scores).numpy()
        bias = build.constant(np.zeros([1] * rank, number))
        for node, slot in need.biasing:
            bias = build.like(node, *node.inputs[:slot], bias, *node.inputs[slot + 1 :])
        below = build.op("Sub", bias, build.along("ReduceMax", bias, [rank - 1]))
        return self._in_all(build.op("Less", below, np.array(_HIDDEN, number)), range(1, rank - 1))

    def _unneeded(self, shape: ir.Value) -> Iterator[ir.Value]:
        """For each need, 1 at the tokens that it does not have and 0 at the others."""
        build, done = self.build, set[Hashable]()
        for need in self._needs:
            if isinstance(need, Keys):
                bias = *((node.op_type, slot) for node, slot in need.biasing), *masks_of(need)
                if bias not in done:
                    done.add(bias)
                    yield self._hidden(need)
            elif isinstance(need, Selected):
                is_open = build.op("Cast", need.gate, to=ir.DataType.BOOL)
                is_shut = is_open if need.where_zero else build.op("Not", is_open)
                yield self._in_all(is_shut, range(2, len(self.known.dims(need.gate))))
            elif isinstance(need, Position):
                length = build.op("Gather", shape, np.int64(1))
                ends = (np.int64(0), length) if need.index >= 0 else (build.op("Neg", length), np.int64(0))
                is_picked = build.op("Equal", build.op("Range", *ends, np.int64(1)), np.int64(need.index))
                yield build.op("Cast", build.op("Not", is_picked), to=_FLOAT)

    def _count(self, firsts: list[ir.Value]) -> None:
        build = self.build
        shapes = [build.op("Slice", build.op("Shape", value), _vector(0), _vector(2)) for value in firsts]
        unneeded = reduce(lambda a, b: build.op("Mul", a, b), self._unneeded(shapes[0]))
        for shape in shapes:
            unneeded = build.op("Expand", unneeded, shape)
        self.needed = build.op("Sub", np.float32(1), unneeded)
        self.shape, ones = build.op("Shape", self.needed), build.op("Cast", self.needed, to=_INT64)
        flat = build.reshape(ones, [-1])
        self.chosen = build.op("NonZero", flat)
        before = build.op("Reshape", build.op("CumSum", flat, np.int64(0), exclusive=1), self.shape)
        # A token that is left out gets a neighbour's values, which nothing reads. They are never another row's.
        latest = build.op("Sub", build.op("Add", before, ones), np.int64(1))
        first = build.op("Gather", before, _vector(0), axis=1)
        self.places = build.op("Where", build.op("Less", latest, first), first, latest)

    def _with_rest(self, start: ir.Value, rest: list[int]) -> ir.Value:
        return self.build.op("Concat", start, _vector(*rest), axis=0) if rest else start

    def _heads(self, turn: ir.Node, view: ir.Node) -> tuple[int, int]:
        """The number and the width of the heads, where a view parts or joins them, and a Transpose is next to it."""
        by_head, whole = (view.inputs[0], view.outputs[0])[:: 1 if view.inputs[0] is turn.outputs[0] else -1]
        dims, behind = self.known.dims(by_head), axes_behind(view, 1, self.known)
        sizes = static(dims[2:])
        if len(dims) != 4 or sizes is None or self.known.dims(whole)[2:] != (sizes[0] * sizes[1],) or behind != {0: 1}:
            raise Unproven
        return sizes[0], sizes[1]

    def _packed_heads(self, value: ir.Value) -> ir.Value:
        """Straight from [batch, heads, tokens, width], which saves the copy that the Transpose makes."""
        build, view = self.build, made_by(value, "Reshape")
        turn = made_by(view.inputs[0], "Transpose")
        if tuple(attribute(turn, "perm", ())) != _HEADS_FIRST:
            raise Unproven
        heads, width = self._heads(turn, view)
        length, chosen = build.op("Gather", self.shape, np.int64(1)), build.along("Unsqueeze", self.chosen, [2])
        earlier_heads = build.op(
            "Add", build.op("Mul", build.op("Div", chosen, length), np.int64(heads - 1)), _vector(*range(heads))
        )
        places = build.op("Add", chosen, build.op("Mul", earlier_heads, length))
        return build.reshape(build.op("Gather", build.reshape(arg(turn), [-1, width]), places), [1, -1, heads * width])

    def _packed(self, value: ir.Value, is_first: bool) -> ir.Value:
        build, rest = self.build, self._rest(value)
        if is_first:
            value = build.op("Expand", value, self._with_rest(self.shape, rest))
        else:
            with suppress(Unproven):
                return self._packed_heads(value)
        return build.op("Gather", build.reshape(value, [-1, *rest]), self.chosen)

    def _spread_heads(self, view: ir.Node) -> None:
        """Straight to [batch, heads, tokens, width]. Runtimes fuse a last Transpose of the keys into their product."""
        build, turn = self.build, sole_reader(view.outputs[0])
        order = (
            tuple(attribute(turn, "perm", ())) if turn and is_op(view, "Reshape") and is_op(turn, "Transpose") else ()
        )
        if turn is None or order not in (_HEADS_FIRST, (0, 2, 3, 1)) or turn.outputs[0].is_graph_output():
            raise Unproven
        heads, width = self._heads(turn, view)
        starts = build.op("Mul", build.along("Unsqueeze", self.places, [1]), np.int64(heads))
        places = build.op("Add", starts, _vector(*range(heads)).reshape(-1, 1))
        spread = build.op("Gather", build.reshape(arg(view), [-1, width]), places)
        spread = spread if order == _HEADS_FIRST else build.op("Transpose", spread, perm=[0, 1, 3, 2])
        turn.outputs[0].replace_all_uses_with(spread)
        edits.remove(turn, cascade=False)
        edits.remove(view, cascade=False)

    def _spread(self, value: ir.Value) -> None:
        build, rest, spread = self.build, self._rest(value), None
        for reader, slot in [use for use in value.uses() if use.node not in self.group.nodes]:
            if is_op(reader, "Shape"):
                cut = _vector(attribute(reader, "start", 0)), _vector(attribute(reader, "end", 2 + len(rest)))
                reader.outputs[0].replace_all_uses_with(build.op("Slice", self._with_rest(self.shape, rest), *cut))
                edits.remove(reader, cascade=False)
                continue
            try:
                self._spread_heads(reader)
            except Unproven:
                spread = spread or build.op("Gather", build.reshape(value, [-1, *rest]), self.places)
                reader.replace_input_with(slot, spread)

    def _blank(self, output: ir.Value) -> None:
        """Ends the output in a node that is not packed, and that leaves zeros at the tokens which were left out."""
        build, extra = self.build, range(2, len(self.known.dims(output)))
        gate = build.op("Cast", self.needed, to=self.known.dtype(output))
        blanked = build.op("Mul", output, build.along("Unsqueeze", gate, extra) if extra else gate)
        blanked.type, blanked.shape, blanked.doc_string = output.type, output.shape, output.doc_string
        blanked.metadata_props.update(output.metadata_props)
        for place, value in enumerate(build.graph.outputs):
            if value is output:
                build.graph.outputs[place] = blanked
        name, output.name = output.name, build.names.fresh(f"{output.name}_unmasked")
        blanked.name = name

    def run(self) -> None:
        nodes = self.group.nodes
        sources = dict.fromkeys(arg(node, slot) for node, slots in nodes.items() for slot in slots)
        later = set(reachable(nodes, ir.Node.successors))
        firsts = [value for value in sources if value.producer() not in later]
        self._count(firsts)
        packed = {value: self._packed(value, value in firsts) for value in sources if value.producer() not in nodes}
        for need in self._needs:
            if isinstance(need, Unmasked):
                self._blank(need.value)
        for node, slots in nodes.items():
            for slot in slots:
                node.replace_input_with(slot, packed.get(arg(node, slot), node.inputs[slot]))
            for value in node.outputs:
                self._spread(value)


def pack(group: Packable, known: Knowledge, build: Rewriter) -> None:
    """The layers keep their names and their outputs', by which plans and --exclude know them."""
    build.prefix = "tokens_"
    _Packer(group, known, build).run()
    build.graph.sort()
