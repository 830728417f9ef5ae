"""Normalizations that the exporter spelt out."""

import onnx_ir as ir

from onnxhone.model.graph import attribute, is_op, producer
from onnxhone.model.operands import Unproven, arg, array_of, scalar_of, tensor_of
from onnxhone.model.shapes.operators import reduced_axes
from onnxhone.simplify.matching import absorbable, either_way, made_by, use_count, with_constant
from onnxhone.simplify.registry import rule
from onnxhone.simplify.rewriter import Rewriter
from onnxhone.simplify.rules.formulas import base_of_power, same_shape


def _first_reduced_axis(mean: ir.Node, build: Rewriter) -> int:
    """Counted from the end, for a mean over the last axes that keeps them."""
    rank = build.rank(mean.inputs[0])
    axes = sorted(reduced_axes(mean, rank))
    if not axes or axes != list(range(axes[0], rank)) or not attribute(mean, "keepdims", 1):
        raise Unproven
    return axes[0] - rank


def _over_root_mean_square(value: ir.Value, build: Rewriter) -> tuple[ir.Value, int, float]:
    """x, the first axis and epsilon, where the value is x / Sqrt(ReduceMean(x**2) + epsilon)."""
    node = absorbable(value, "Div", "Mul")
    for data, root in either_way(node):
        if is_op(node, "Mul"):
            if not producer(root, "Div", "Reciprocal"):
                continue
            inverse = absorbable(root, "Div", "Reciprocal")
            if is_op(inverse, "Div") and scalar_of(inverse.inputs[0]) != 1:
                continue
            root = arg(inverse, len(inverse.inputs) - 1)
        variance, epsilon = with_constant(absorbable(absorbable(root, "Sqrt").inputs[0], "Add"))
        mean = absorbable(variance, "ReduceMean")
        if base_of_power(arg(mean), 2) is data and build.dtype(data) == ir.DataType.FLOAT:
            return data, _first_reduced_axis(mean, build), float(scalar_of(epsilon))
    raise Unproven


def _parameter(value: ir.Value, data: ir.Value, axis: int, build: Rewriter) -> ir.Value:
    """A scale or bias in the shape of the normalized axes."""
    wanted, shape = build.dims(data)[axis:], tuple(tensor_of(value).shape.numpy())
    if shape[axis:] != wanted or any(size != 1 for size in shape[:axis]):
        raise Unproven
    return value if shape == wanted else build.constant(array_of(value).reshape(shape[axis:]))


def _uncentred(centred: ir.Value, axis: int, build: Rewriter) -> ir.Value:
    """x, where the value is x - ReduceMean(x) and only the normalization reads it."""
    difference = made_by(centred, "Sub")
    mean = absorbable(difference.inputs[1], "ReduceMean")
    alone = len(centred.consumers()) == 2 and use_count(centred) == len(centred.uses())
    if not alone or mean.inputs[0] is not difference.inputs[0] or _first_reduced_axis(mean, build) != axis:
        raise Unproven
    return arg(mean)


@rule("Mul", opset=17)
def fuse_layer_norm(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """d / Sqrt(ReduceMean(d**2) + epsilon) * scale, with d = x - ReduceMean(x) -> LayerNormalization(x, scale)"""
    normalized, scale = with_constant(node)
    centred, axis, epsilon = _over_root_mean_square(normalized, build)
    data = _uncentred(centred, axis, build)
    if not same_shape(node, data, build):
        return None
    return build.op("LayerNormalization", data, _parameter(scale, data, axis, build), axis=axis, epsilon=epsilon)


@rule("Add", opset=17)
def fold_bias_into_layer_norm(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """LayerNormalization(x, scale) + bias -> LayerNormalization(x, scale, bias)"""
    normalized, bias = with_constant(node)
    norm = absorbable(normalized, "LayerNormalization")
    if any(norm.inputs[2:]) or len(norm.outputs) > 1 or not same_shape(node, normalized, build):
        return None
    rank = build.rank(normalized)
    axis = attribute(norm, "axis", -1) % rank - rank
    return build.like(norm, *norm.inputs[:2], _parameter(bias, normalized, axis, build))


@rule("Mul", opset=23)
def fuse_rms_norm(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """x / Sqrt(ReduceMean(x**2) + epsilon) * scale -> RMSNormalization(x, scale)"""
    normalized, scale = with_constant(node)
    data, axis, epsilon = _over_root_mean_square(normalized, build)
    if not same_shape(node, data, build):
        return None
    return build.op("RMSNormalization", data, _parameter(scale, data, axis, build), axis=axis, epsilon=epsilon)
