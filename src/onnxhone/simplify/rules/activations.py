"""Activation functions that the exporter spelt out."""

import math
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import onnx_ir as ir

from onnxhone.model.graph import attribute, is_op, operand, producer
from onnxhone.model.operands import Unproven, arg, scalar_of
from onnxhone.simplify.matching import absorbable, either_way, is_about, with_constant
from onnxhone.simplify.registry import rule
from onnxhone.simplify.rewriter import Rewriter
from onnxhone.simplify.rules.formulas import base_of_power, factors, same_shape, scaled, shifted

# ONNX Runtime has no double-precision kernels for the fused operators.
_FUSABLE = (ir.DataType.FLOAT, ir.DataType.FLOAT16)


def _gated(node: ir.Node, build: Rewriter, by: float) -> Iterator[tuple[ir.Value, ir.Value]]:
    """Each way to read the node as `by` * x * gate."""
    number, found = factors(node)
    if len(found) == 2 and is_about(number, by):
        for data, gate in (found, found[::-1]):
            if build.dtype(data) in _FUSABLE and same_shape(node, data, build):
                yield data, gate


def _bounds(node: ir.Node, build: Rewriter) -> tuple[ir.Value, float, float]:
    """A Relu, Clip, Min or Max as its operand and the bounds to which it clamps that."""
    if is_op(node, "Relu"):
        return arg(node), 0, math.inf
    if is_op(node, "Clip"):
        low, high = (
            attribute(node, name, default) if operand(node, index) is None else scalar_of(node.inputs[index])
            for index, name, default in ((1, "min", -math.inf), (2, "max", math.inf))
        )
        data = arg(node)
    else:
        data, limit = with_constant(node)
        low, high = (scalar_of(limit), math.inf) if is_op(node, "Max") else (-math.inf, scalar_of(limit))
        if build.rank(limit) and build.rank(limit) > build.rank(data):
            raise Unproven
    if not low <= high:  # Also if one is NaN.
        raise Unproven
    return data, low, high


def _relu6_of_shift(gate: ir.Value, build: Rewriter) -> ir.Value:
    data, *bounds = _bounds(absorbable(gate, "Clip"), build)
    if bounds != [0, 6]:
        raise Unproven
    return shifted(data, 3)


def _hard_sigmoid(data: ir.Value, build: Rewriter) -> ir.Value:
    return build.op("HardSigmoid", data, alpha=1 / 6, beta=0.5)


@rule("Div", "Mul")
def fuse_hard_swish(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """x * Clip(x + 3, 0, 6) / 6 -> x * HardSigmoid(x)"""
    for data, gate in _gated(node, build, 1 / 6):
        if producer(gate, "Clip") and _relu6_of_shift(gate, build) is data:
            return build.op("Mul", data, _hard_sigmoid(data, build))
    return None


@rule("Div", "Mul")
def fuse_hard_sigmoid(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """Clip(x + 3, 0, 6) / 6 -> HardSigmoid(x)"""
    if not any(producer(value, "Clip") for value in node.inputs):
        return None
    number, found = factors(node)
    if len(found) != 1 or not is_about(number, 1 / 6):
        return None
    data = _relu6_of_shift(found[0], build)
    return _hard_sigmoid(data, build) if build.dtype(data) in _FUSABLE and same_shape(node, data, build) else None


@rule("Mul", opset=14)
def use_hard_swish(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """x * HardSigmoid(x, alpha=1/6, beta=0.5) -> HardSwish(x)"""
    for data, gate in either_way(node):
        if (inner := producer(gate, "HardSigmoid")) and absorbable(gate, "HardSigmoid").inputs[0] is data:
            fits = is_about(attribute(inner, "alpha", 0.2), 1 / 6) and attribute(inner, "beta", 0.5) == 0.5
            return build.op("HardSwish", data) if fits else None
    return None


def _is_tanh_argument(value: ir.Value, data: ir.Value) -> bool:
    """Whether the value is sqrt(2/pi) * (x + 0.044715 * x**3), or that with x taken out of the bracket."""
    found = scaled(value, math.sqrt(2 / math.pi), data)
    if len(found) == 2 and data in found:
        bracket = found[found[0] is data]
        return scaled(shifted(bracket, 1), 0.044715, data) == [data, data]
    for linear, cubic in either_way(absorbable(found[0], "Add")) if len(found) == 1 else ():
        if linear is data:
            cube = scaled(cubic, 0.044715, data)
            return cube == [data] * 3 or (len(cube) == 1 and base_of_power(cube[0], 3) is data)
    return False


@rule("Div", "Mul", opset=20)
def fuse_gelu(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """0.5 * x * (1 + Erf(x / sqrt(2))) -> Gelu(x), and likewise its approximation by Tanh"""
    for data, gate in _gated(node, build, 0.5):
        with suppress(Unproven):
            curve = absorbable(shifted(gate, 1), "Erf", "Tanh")
            if is_op(curve, "Erf") and scaled(curve.inputs[0], math.sqrt(0.5), data) == [data]:
                return build.op("Gelu", data)
            if is_op(curve, "Tanh") and _is_tanh_argument(arg(curve), data):
                return build.op("Gelu", data, approximate="tanh")
    return None


_CLAMPS = ("Clip", "Max", "Min", "Relu")


@rule(*_CLAMPS)
def merge_clamps(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """Two of Relu, Clip, Min and Max with constant bounds -> one Clip"""
    middle, low, high = _bounds(node, build)
    data, *inner = _bounds(absorbable(middle, *_CLAMPS), build)
    dtype = build.dtype(data)
    low, high = (min(max(bound, low), high) for bound in inner)
    # Without a bound, Clip still turns an infinity into the largest float.
    if dtype not in _FUSABLE or math.isinf(low) or math.isinf(high):
        return None
    if build.opset < 11:
        return build.op("Clip", data, min=float(low), max=float(high))
    return build.op("Clip", data, *(np.array(bound, dtype.numpy()) for bound in (low, high)))
