"""Which nodes can run on integers around statically quantized convolutions."""

import math
from collections.abc import Container, Iterable, Mapping

import onnx_ir as ir

from onnxhone.model.graph import attribute, constant_tensor, is_op, operand, sole_reader
from onnxhone.model.operands import Unproven, arg, scalar_of, tensor_of
from onnxhone.model.operators import REARRANGING, SELECTING, SHAPE_READERS
from onnxhone.precision.graph.layers import Layer, key_of

# They only select or move the values of their first input, so its scale serves their outputs too.
MOVING = frozenset((*SELECTING, *REARRANGING)) - {"Squeeze", "Unsqueeze"}
UNIT_RANGE = frozenset(("Sigmoid", "HardSigmoid"))
_BOUND_SLOTS = {"Relu": (0, 0), "Clip": (1, 2), "Max": (1, 0), "Min": (0, 1)}  # 0 for no such bound.


def activations(node: ir.Node) -> list[ir.Value]:
    """The inputs that carry data, as opposed to weights, scalars and sizes."""
    inputs = node.inputs if is_op(node, "Add", "Mul", "Concat") else node.inputs[:1]
    return [value for value in inputs if value is not None and constant_tensor(value) is None]


def data_readers(value: ir.Value) -> list[ir.Node]:
    return [node for node in value.consumers() if not is_op(node, *SHAPE_READERS)]


def _adds_axes(bound: ir.Value, data: ir.Value) -> bool:
    return len(tensor_of(bound).shape) > len(data.shape or ())


def clamp_of(node: ir.Node | None) -> tuple[float, float] | None:
    """The constant bounds of a Relu, Clip, Min or Max, if zero is within them."""
    if node is None or not is_op(node, "Relu", "Clip", "Min", "Max") or node.attributes:
        return None
    low, high = (operand(node, slot) if slot else None for slot in _BOUND_SLOTS[node.op_type])
    try:
        if is_op(node, "Min", "Max") and (len(node.inputs) != 2 or _adds_axes(arg(node, 1), arg(node))):
            return None
        floor = 0 if is_op(node, "Relu") else -math.inf if low is None else scalar_of(low)
        ceiling = math.inf if high is None else scalar_of(high)
    except Unproven:
        return None
    return (floor, ceiling) if floor <= 0 <= ceiling and floor < ceiling else None


def exits(node: ir.Node) -> list[ir.Value]:
    """The values to quantize after an integer node. A clamp that follows it is left to the range to apply."""
    reader = sole_reader(node.outputs[0])
    if reader is not None and is_op(node, "Conv", "Add", "LeakyRelu") and clamp_of(reader):
        return [reader.outputs[0]]
    return [value for value in node.outputs if value.name]


def _can_join(node: ir.Node, integer_ops: Mapping[str, float]) -> bool:
    if node.domain or node.op_type not in integer_ops or not activations(node):
        return False
    if any(value.dtype != ir.DataType.FLOAT for value in (*activations(node), *node.outputs) if value.name):
        return False
    if is_op(node, "Add", "Mul", "Concat"):
        constants = [tensor for tensor in map(constant_tensor, node.inputs) if tensor is not None]
        return all(tensor.size == 1 and node.op_type != "Concat" for tensor in constants)
    if is_op(node, "Resize"):
        crops = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
        return attribute(node, "mode", "nearest") == "nearest" and not crops
    return not is_op(node, "HardSigmoid") or attribute(node, "alpha", 0.2) > 0


def links(
    graph: ir.Graph, convs: Iterable[Layer], integer_ops: Mapping[str, float], barred: Container[str] = ()
) -> list[ir.Node]:
    """The nodes between these convolutions that can run on integers too, in the graph's order.

    A link leads from one convolution to another, so a decode tail or a mask is never one, and it makes no value
    lose precision that would otherwise have kept it. Nodes whose keys are `barred` stay in float.
    """
    fixed = {layer.node for layer in convs}
    quantized_anyway = {value for node in fixed for value in activations(node)}
    joined = [node for node in graph if key_of(node) not in barred and _can_join(node, integer_ops)]
    while True:
        produced = {value for node in fixed for value in exits(node)}
        fed = []
        for node in joined:
            inputs = activations(node)
            if any(value in produced for value in inputs) and all(
                value in produced or value in quantized_anyway for value in inputs
            ):
                fed.append(node)
                produced.update(exits(node))
        integer = set(fixed)
        for node in reversed(fed):
            if any(reader in integer for value in exits(node) for reader in value.consumers()):
                integer.add(node)
        kept = [node for node in fed if node in integer]
        if len(kept) == len(joined):
            return kept
        joined = kept
