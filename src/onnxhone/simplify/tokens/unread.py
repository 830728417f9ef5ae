"""Taking one position before the layers that treat each position apart, rather than after them."""

from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxhone.model.graph import constant_tensor, is_op, name_of, producer
from onnxhone.model.kernels import TO_THE_END
from onnxhone.model.operands import Unproven, arg, tensor_of
from onnxhone.model.operators import LINEAR
from onnxhone.model.shapes.axes import Behind, axes_behind, picked_position
from onnxhone.model.shapes.dims import Dim, Dims
from onnxhone.simplify.matching import use_count
from onnxhone.simplify.rewriter import Rewriter
from onnxhone.simplify.rules.slices import slice_of
from onnxhone.simplify.rules.views import constant_target, wildcard_of

_ENDS = (0, -1)  # An axis that is broadcast has these positions too.


def _with_size(dims: Dims, axis: int, size: Dim) -> Dims:
    return (*dims[:axis], size, *dims[axis + 1 :])


@dataclass
class _Region:
    """The nodes whose outputs are read only by `pick` and by each other, and so only at one position."""

    pick: ir.Node
    position: int
    build: Rewriter
    behind: dict[ir.Node, Behind]
    targets: dict[ir.Node, list[int]] = field(default_factory=dict)  # Of its Reshapes, once the axis is short.

    def _axis_read(self, node: ir.Node) -> int:
        axes = {self.behind.get(use.node, {}).get(use.idx) for value in node.outputs for use in value.uses()}
        axis = axes.pop() if len(axes) == 1 else None
        if axis is None or any(value.is_graph_output() for value in node.outputs):
            raise Unproven
        return axis

    def add(self, node: ir.Node) -> None:
        """Raises `Unproven` if it has to stay as it is."""
        build, axis = self.build, self._axis_read(node)
        behind, result = axes_behind(node, axis, build.known), build.dims(node.outputs[0])
        is_broadcast = any(build.dims(node.inputs[slot])[at] != result[axis] for slot, at in behind.items())
        cuts_weight = is_op(node, *LINEAR) and any(constant_tensor(node.inputs[slot]) is not None for slot in behind)
        # A runtime finds its integer kernels by the DequantizeLinear just before a layer.
        is_quantized = any(producer(value, "DequantizeLinear") for value in node.inputs)
        if (is_broadcast and self.position not in _ENDS) or cuts_weight or is_quantized or not behind:
            raise Unproven
        if is_op(node, "Reshape"):
            # A Gather fails where the axis is too short, but a Slice leaves it empty.
            size = build.dims(self.pick.inputs[0])[picked_position(self.pick, build.known)[0]]
            is_there = is_op(self.pick, "Gather") or (isinstance(size, int) and -size <= self.position < size)
            short = 1 if is_there else build.known.symbols.named("picked", self.pick)
            source = _with_size(build.dims(node.inputs[0]), behind[0], short)
            self.targets[node] = constant_target(source, _with_size(result, axis, short), wildcard_of(node, build))
        self.behind[node] = behind

    def _picked(self, value: ir.Value, axis: int) -> ir.Value:
        if is_op(self.pick, "Gather"):
            return self.build.op("Gather", value, np.array([self.position], np.int64), axis=axis)
        return slice_of(value, {axis: (self.position, self.position + 1 or TO_THE_END, 1)}, self.build)

    def narrow(self) -> None:
        """The nodes keep their names and their outputs', by which plans and --exclude know them."""
        build, pick, picked = self.build, self.pick, dict[tuple[ir.Value, int], ir.Value]()
        for node in [node for node in build.graph if node in self.behind]:
            build.anchor, build.prefix = node, f"{name_of(node.outputs[0])}_"
            for slot, axis in self.behind[node].items():
                if (value := arg(node, slot)).producer() not in self.behind:
                    if (value, axis) not in picked:
                        picked[value, axis] = self._picked(value, axis)
                    node.replace_input_with(slot, picked[value, axis])
            if node in self.targets:
                node.attributes.pop("allowzero", None)
                node.replace_input_with(1, build.constant(np.array(self.targets[node], np.int64)))
        if is_op(pick, "Slice"):
            pick.op_type = "Identity"
            pick.attributes.clear()
            pick.resize_inputs(1)
        elif self.position:
            pick.replace_input_with(1, build.constant(np.zeros(tensor_of(pick.inputs[1]).shape.numpy(), np.int64)))


def _region_before(pick: ir.Node, build: Rewriter, fixed: Container[ir.Node]) -> _Region:
    axis, position = picked_position(pick, build.known)
    data = arg(pick)
    if build.dims(data)[axis] == 1 or use_count(data) > 1 or not build.dtype(data).is_floating_point():
        raise Unproven
    region, pending = _Region(pick, position, build, {pick: {0: axis}}), [data.producer()]
    for node in pending:  # A node is offered again by each of its readers, and joins after the last.
        if node is not None and node.graph is pick.graph and node not in region.behind and node not in fixed:
            with suppress(Unproven):
                region.add(node)
                pending += [arg(node, slot).producer() for slot in region.behind[node]]
    if not any(is_op(node, *LINEAR) for node in region.behind):
        raise Unproven
    return region


def skip_unread_positions(build: Rewriter, fixed: set[ir.Node]) -> int:
    """How many regions were narrowed. Their nodes join those that are `fixed`, since their shapes are out of date."""
    count = 0
    for node in [node for node in build.graph if is_op(node, "Gather", "Slice")]:
        with suppress(Unproven):
            region = _region_before(node, build, fixed)
            region.narrow()
            fixed.update(region.behind)
            count += 1
    return count
