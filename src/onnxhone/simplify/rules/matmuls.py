"""Matrix products and their biases."""

import numpy as np
import onnx_ir as ir

from onnxhone.model.graph import attribute, operand, producer
from onnxhone.model.operands import Unproven, arg, array_of, tensor_of
from onnxhone.simplify.matching import FLOATS, absorbable, made_by, with_constant
from onnxhone.simplify.registry import Phase, rule
from onnxhone.simplify.rewriter import Rewriter
from onnxhone.simplify.rules.affine import AFFINE, affine_operand, narrowed, read_affine, rescaled
from onnxhone.simplify.rules.transposes import permutation
from onnxhone.simplify.rules.views import constant_target

_GEMM_DEFAULTS = {"alpha": 1, "beta": 1, "transA": 0, "transB": 0}


def _matrix_shape(value: ir.Value | None) -> tuple[int, ...]:
    weight = tensor_of(value)
    if weight.dtype not in FLOATS or len(weight.shape) != 2:
        raise Unproven
    return tuple(weight.shape.numpy())


@rule("Add")
def fuse_gemm(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """MatMul(matrix, weight) + bias -> Gemm(matrix, weight, bias)"""
    product, bias = with_constant(node)
    matmul = absorbable(product, "MatMul")
    columns = _matrix_shape(matmul.inputs[1])[1]
    if build.rank(matmul.inputs[0]) != 2 or build.dims(bias) not in ((columns,), (1, columns)):
        return None
    return build.op("Gemm", *matmul.inputs, bias)


@rule("Gemm")
def fold_transpose_into_gemm(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """Gemm(Transpose(a), b) -> Gemm(a, b, transA), and likewise for b"""
    for index, flag in enumerate(("transA", "transB")):
        inner = producer(node.inputs[index], "Transpose")
        if inner is not None and permutation(inner, build) == [1, 0]:
            inputs = [*node.inputs[:index], inner.inputs[0], *node.inputs[index + 1 :]]
            return build.like(node, *inputs, **{flag: int(not attribute(node, flag, 0))})
    return None


@rule(*AFFINE, phase=Phase.FOLD)
def fold_affine_into_gemm(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """BatchNormalization, or + - * / a constant for each column, of Gemm or a 2-D MatMul -> one Gemm"""
    gemm = absorbable(affine_operand(node), "Gemm", "MatMul")
    weight, transposed = gemm.inputs[1], attribute(gemm, "transB", 0)
    columns = _matrix_shape(weight)[0 if transposed else 1]
    if build.rank(gemm.outputs[0]) != 2:
        return None
    step = read_affine(node, 2, 1, columns)
    bias = 0 if operand(gemm, 2) is None else array_of(gemm.inputs[2]).astype(np.float64) * attribute(gemm, "beta", 1)
    new_bias = narrowed(bias * step.scale + step.shift, weight)
    build.budget.spend(new_bias.nbytes, [operand(gemm, 2), *node.inputs])
    scaled = rescaled(weight, step.scale[:, None] if transposed else step.scale, build)
    return build.op("Gemm", gemm.inputs[0], scaled, new_bias, **{**gemm.attributes, "beta": None})


@rule("Reshape")
def multiply_without_flattening(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """Reshape(Gemm or MatMul(Reshape(x to a matrix), weight)), back to the axes of x -> MatMul(x, weight) + bias"""
    gemm = absorbable(node.inputs[0], "Gemm", "MatMul")
    rows, columns = _matrix_shape(gemm.inputs[1])
    plain = all(attribute(gemm, name, usual) == usual for name, usual in _GEMM_DEFAULTS.items())
    bias, result = operand(gemm, 2), build.dims(node.outputs[0])
    if not plain or result[-1:] != (columns,) or (bias is not None and build.dims(bias) not in ((columns,), ())):
        return None
    data = arg(made_by(gemm.inputs[0], "Flatten", "Reshape"))
    if build.dims(data) != (*result[:-1], rows):
        # The rows come from several axes, so the Reshape that gathers them stays, and keeps the others apart.
        data = build.reshape(data, constant_target(build.dims(data), (*result[:-1], rows)))
    product = build.op("MatMul", data, gemm.inputs[1])
    return product if bias is None else build.op("Add", product, bias)
