"""Reading a node's arguments, whichever form its opset gives them. What is not known raises `Unproven`."""

from collections.abc import Iterable

import onnx_ir as ir

from onnxhone.model.graph import attribute, constant, constant_tensor, operand, producer
from onnxhone.model.tensors import Array


class Unproven(Exception):
    """A fact that was asked for is not known before the model runs, so whatever needed it is declined."""


def arg(node: ir.Node, index: int = 0) -> ir.Value:
    """An input that must be present."""
    value = operand(node, index)
    if value is None:
        raise Unproven
    return value


def tensor_of(value: ir.Value | None) -> ir.TensorProtocol:
    """The fixed content of a value that must have one, unread."""
    tensor = constant_tensor(value)
    if tensor is None:
        raise Unproven
    return tensor


def array_of(value: ir.Value | None) -> Array:
    return tensor_of(value).numpy()


def scalar_of(value: ir.Value | None) -> float:
    """The number in a constant of one element, of any rank."""
    tensor = tensor_of(value)
    if tensor.size != 1:
        raise Unproven
    return tensor.numpy().item()  # type: ignore[no-any-return]


def ints(node: ir.Node, name: str, index: int) -> list[int] | None:
    """A list that older opsets pass as the attribute `name`, and newer ones as an input. None if it is omitted."""
    if name in node.attributes:
        return list(node.attributes[name].value)
    value = operand(node, index)
    return None if value is None else [int(item) for item in array_of(value).ravel().tolist()]


def axis_in(axis: int, rank: int) -> int:
    """The axis counted from the front."""
    if not -rank <= axis < rank:
        raise Unproven
    return axis % rank


def axes_in(axes: Iterable[int], rank: int) -> list[int]:
    found = [axis_in(axis, rank) for axis in axes]
    if len(set(found)) != len(found):
        raise Unproven
    return found


def never_stops_early(node: ir.Node) -> bool:
    """Whether a Loop takes all its turns."""
    body = attribute(node, "body")
    if node.inputs[1] is not None and not scalar_of(node.inputs[1]):
        return False
    copy = producer(body.outputs[0], "Identity")
    going_on = body.outputs[0] if copy is None else arg(copy)
    fixed = constant(going_on)
    return going_on is body.inputs[1] or (fixed is not None and bool(fixed.all()))
