"""Chains of arithmetic, casts and reductions."""

import math

import numpy as np
import onnx_ir as ir

from onnxhone.model.graph import attribute, is_op, producer
from onnxhone.model.operands import arg, array_of, axes_in, ints, tensor_of
from onnxhone.model.shapes.dims import at_least, product
from onnxhone.model.shapes.operators import COMPARISONS, REDUCTIONS, reduced_axes
from onnxhone.simplify.matching import FLOATS, absorbable, either_way, is_private, made_by, with_constant
from onnxhone.simplify.registry import Phase, rule
from onnxhone.simplify.rewriter import Rewriter

_Type = ir.DataType
_STEPS = ("Cast", "Ceil", "Floor", "Mod", "Round", "Sign", *COMPARISONS)


def _feeds_a_step(node: ir.Node) -> bool:
    """Whether a reader could turn a change in the last digit into a whole unit."""
    return any(is_op(reader, *_STEPS) for reader in node.outputs[0].consumers())


def _fits_in_one(a: ir.Value, b: ir.Value) -> bool:
    """Whether the two constants combine into one no larger than either."""
    first, second = tensor_of(a), tensor_of(b)
    return math.prod(np.broadcast_shapes(first.shape.numpy(), second.shape.numpy())) <= max(first.size, second.size)


@rule("Div", "Mul", phase=Phase.FOLD)
def merge_scales(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """(x * a) * b -> x * (a * b), and likewise with Div, for moderate constants"""
    middle, second = with_constant(node)
    inner = absorbable(middle, "Div", "Mul")
    data, first = with_constant(inner)
    if build.dtype(data) not in (_Type.FLOAT, _Type.DOUBLE) or not _fits_in_one(first, second) or _feeds_a_step(node):
        return None
    a, b = array_of(first).astype(np.float64), array_of(second).astype(np.float64)
    if not all(((np.abs(scale) > 2**-20) & (np.abs(scale) < 2**20)).all() for scale in (a, b)):
        return None
    scale = (a if is_op(inner, "Mul") else 1 / a) * (b if is_op(node, "Mul") else 1 / b)
    merged = np.asarray(scale, build.dtype(data).numpy())
    build.budget.spend(merged.nbytes, [first, second])
    return build.op("Mul", data, merged)


@rule("Add", "Sub", phase=Phase.FOLD)
def merge_shifts(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """(x + a) + b -> x + (a + b), and likewise with Sub, unless one constant would swallow the other or x"""
    middle, second = with_constant(node)
    inner = absorbable(middle, "Add", "Sub")
    data, first = with_constant(inner)
    dtype = build.dtype(data)
    if dtype not in (_Type.FLOAT, _Type.DOUBLE, _Type.INT32, _Type.INT64) or not _fits_in_one(first, second):
        return None
    a, b = (array_of(value) * (1 if is_op(step, "Add") else -1) for value, step in ((first, inner), (second, node)))
    if dtype in FLOATS:
        small, large = sorted(float(np.abs(shift).max(initial=0)) for shift in (a, b))
        if not large <= min(64, small * 4096) or _feeds_a_step(node):
            return None
    merged = np.asarray(np.add(a, b), dtype.numpy())
    build.budget.spend(merged.nbytes, [first, second])
    return build.op("Add", data, merged)


@rule("Add", phase=Phase.FOLD)
def fold_residual_into_gate(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """x + x * gate -> x * (gate + 1), for a sigmoid gate that is smaller than x"""
    for data, gated in either_way(node):
        if (mul := producer(gated, "Mul")) is None or data not in mul.inputs or not is_private(gated):
            continue
        gate = arg(mul, int(mul.inputs[0] is data))
        smaller = build.dims(gate) != build.dims(data) == build.dims(gated)
        if smaller and producer(gate, "HardSigmoid", "Sigmoid") and build.dtype(data) == _Type.FLOAT:
            return build.op("Mul", data, build.op("Add", gate, np.float32(1)))
    return None


# The types that hold every value of another exactly.
_WIDER = {
    _Type.BOOL: {_Type.INT8, _Type.UINT8, _Type.INT32, _Type.INT64, _Type.FLOAT16, _Type.FLOAT, _Type.DOUBLE},
    _Type.INT8: {_Type.INT16, _Type.INT32, _Type.INT64, _Type.FLOAT16, _Type.FLOAT, _Type.DOUBLE},
    _Type.UINT8: {_Type.INT16, _Type.INT32, _Type.INT64, _Type.FLOAT16, _Type.FLOAT, _Type.DOUBLE},
    _Type.INT16: {_Type.INT32, _Type.INT64, _Type.FLOAT, _Type.DOUBLE},
    _Type.INT32: {_Type.INT64, _Type.DOUBLE},
    _Type.FLOAT16: {_Type.FLOAT, _Type.DOUBLE},
    _Type.BFLOAT16: {_Type.FLOAT, _Type.DOUBLE},
    _Type.FLOAT: {_Type.DOUBLE},
}


@rule("Cast")
def merge_casts(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """Cast(Cast(x)), through a type that holds x exactly -> Cast(x)"""
    data = arg(made_by(node.inputs[0], "Cast"))
    source, middle, target = build.dtype(data), build.dtype(node.inputs[0]), build.dtype(node.outputs[0])
    # An integer that is out of range wraps round, while a float does what the processor likes.
    detour = source.is_integer() and middle.is_floating_point() and target.is_integer() and target != source
    ordinary = target in _WIDER or target in (_Type.INT64, _Type.DOUBLE)
    return build.like(node, data) if middle in _WIDER.get(source, ()) and ordinary and not detour else None


@rule("Where")
def swap_negated_where(node: ir.Node, build: Rewriter) -> ir.Value:
    """Where(Not(c), x, y) -> Where(c, y, x)"""
    return build.op("Where", absorbable(node.inputs[0], "Not").inputs[0], node.inputs[2], node.inputs[1])


@rule("Unsqueeze")
def keep_reduced_axes(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """Unsqueeze(Reduce(x, axes, keepdims=0), axes) -> Reduce(x, axes, keepdims=1)"""
    inner = absorbable(node.inputs[0], *REDUCTIONS)
    rank = build.rank(inner.inputs[0])
    if attribute(inner, "keepdims", 1) or build.rank(node.outputs[0]) != rank:
        return None
    restored = sorted(axes_in(ints(node, "axes", 1) or (), rank)) == sorted(reduced_axes(inner, rank))
    return build.like(inner, *inner.inputs, keepdims=1) if restored else None


@rule("Squeeze")
def drop_reduced_axes(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """Squeeze(Reduce(x, axes, keepdims=1), axes) -> Reduce(x, axes, keepdims=0)"""
    inner = absorbable(node.inputs[0], *REDUCTIONS)
    rank = build.rank(inner.inputs[0])
    axes = sorted(axes_in(ints(node, "axes", 1) or (), rank))
    dropped = attribute(inner, "keepdims", 1) and axes and axes == sorted(reduced_axes(inner, rank))
    return build.like(inner, *inner.inputs, keepdims=0) if dropped else None


@rule("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum")
def merge_reductions(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """ReduceSum(ReduceSum(x, a), b) -> ReduceSum(x, a and b), and likewise Mean, Min and Max, for floats"""
    inner = absorbable(node.inputs[0], node.op_type)
    data, keeps = arg(inner), attribute(node, "keepdims", 1)
    if build.dtype(data) not in (_Type.FLOAT, _Type.DOUBLE) or attribute(inner, "keepdims", 1) != keeps:
        return None
    first = reduced_axes(inner, build.rank(data))
    left = [axis for axis in range(build.rank(data)) if keeps or axis not in first]
    axes = sorted({*first, *(left[axis] for axis in reduced_axes(node, len(left)))})
    # The mean of nothing is not the mean of means of nothing.
    if not axes or (is_op(node, "ReduceMean") and not at_least(product(build.dims(data)[axis] for axis in axes), 1)):
        return None
    return build.along(node.op_type, data, axes, keepdims=keeps)
