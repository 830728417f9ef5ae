"""Reading the arithmetic that feeds a node as a product or a sum, however the exporter ordered and grouped it."""

import onnx_ir as ir

from onnxhone.model.graph import constant_tensor, is_op, producer
from onnxhone.model.operands import Unproven, arg, scalar_of, tensor_of
from onnxhone.simplify.matching import FLOATS, absorbable, either_way, is_about, is_private
from onnxhone.simplify.rewriter import Rewriter

_MAX_FACTORS = 8


def _is_number(value: ir.Value | None) -> bool:
    tensor = constant_tensor(value)
    return tensor is not None and tensor.size == 1 and tensor.dtype in FLOATS


def factors(node: ir.Node, atom: ir.Value | None = None) -> tuple[float, list[ir.Value]]:
    """A Mul or Div as a number times other values, looking into the products that only it reads, but for `atom`."""
    number, found, pending = 1.0, [], [node]
    for current in pending:
        operands = [arg(current, 0), arg(current, 1)]
        if is_op(current, "Div"):
            if not _is_number(operands[1]) or not scalar_of(operands[1]):
                raise Unproven
            number /= scalar_of(operands.pop())
        for value in operands:
            inner = producer(value, "Mul", "Div")
            is_product = inner is not None and (is_op(inner, "Mul") or _is_number(inner.inputs[1]))
            if _is_number(value):
                number *= scalar_of(value)
            elif inner and is_product and value is not atom and is_private(value) and len(pending) < _MAX_FACTORS:
                pending.append(inner)
            else:
                found.append(value)
    return number, found


def scaled(value: ir.Value | None, by: float, atom: ir.Value | None = None) -> list[ir.Value]:
    """The other factors of a product that only one node reads, and whose number is `by`."""
    number, found = factors(absorbable(value, "Mul", "Div"), atom)
    if not is_about(number, by):
        raise Unproven
    return found


def shifted(value: ir.Value | None, by: float) -> ir.Value:
    """x, where the value is x + `by` and only one node reads it."""
    for data, other in either_way(absorbable(value, "Add")):
        if _is_number(other) and is_about(scalar_of(other), by):
            return data
    raise Unproven


def base_of_power(value: ir.Value, exponent: int) -> ir.Value:
    """x, where the value is Pow(x, exponent) or x times itself, and only one node reads it."""
    node = absorbable(value, "Pow", "Mul")
    if is_op(node, "Pow"):
        if scalar_of(node.inputs[1]) == exponent and len(tensor_of(node.inputs[1]).shape) <= 1:
            return arg(node)
        raise Unproven
    number, found = factors(node)
    if number != 1 or found != found[:1] * exponent:
        raise Unproven
    return found[0]


def same_shape(node: ir.Node, data: ir.Value, build: Rewriter) -> bool:
    """Whether the node gives floats in the shape of `data`, so that no constant on the way has broadcast it."""
    return build.dtype(data) in FLOATS and build.dims(data) == build.dims(node.outputs[0])
