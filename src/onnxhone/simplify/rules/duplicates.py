"""Computing each thing once."""

from collections.abc import Hashable, Sequence

import numpy as np
import onnx_ir as ir

from onnxhone.model.graph import is_op
from onnxhone.model.operands import Unproven, arg, tensor_of
from onnxhone.model.tensors import DiskTensor
from onnxhone.simplify.constants import fingerprint
from onnxhone.simplify.evaluate import is_random
from onnxhone.simplify.matching import FLOATS, use_count
from onnxhone.simplify.registry import rule
from onnxhone.simplify.rewriter import Rewriter

_Kind = ir.AttributeType


def _attribute_key(attr: ir.Attr) -> Hashable:
    if attr.type in (_Kind.INT, _Kind.STRING):
        return attr.name, attr.value
    if attr.type in (_Kind.INTS, _Kind.STRINGS):
        return attr.name, tuple(attr.value)
    if attr.type in (_Kind.FLOAT, _Kind.FLOATS):
        return attr.name, repr(attr.value)  # Tells 0.0 from -0.0.
    if attr.type == _Kind.TENSOR:
        return attr.name, fingerprint(attr.value)
    raise Unproven


@rule()
def merge_duplicate_nodes(node: ir.Node, build: Rewriter) -> Sequence[ir.Value] | None:
    """Two nodes of the same type, inputs and attributes -> the first, unless they are random"""
    # Some runtimes want a DequantizeLinear for each reader, and an Identity that is left names an output.
    if is_random(node) or is_op(node, "Identity", "DequantizeLinear"):
        return None
    commutes = node.op_type in ("Add", "And", "Equal", "Mul", "Or")
    inputs = frozenset(node.inputs) if commutes else tuple(node.inputs)
    attributes = frozenset(map(_attribute_key, node.attributes.values()))
    present = tuple(bool(value.name) for value in node.outputs)
    first = build.earlier((node.op_type, inputs, attributes, present), node.outputs[0])
    twin = None if first is None else first.producer()
    return None if twin is None else twin.outputs


@rule()
def reuse_shape_values(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """Two tensors that hold the same sizes, however they were computed -> the first"""
    content = build.known.about(node.outputs[0]).content
    if content is None or is_op(node, "Identity") or any(entry is None for entry in content.flat):
        return None
    return build.earlier((build.dtype(node.outputs[0]), content.shape, *content.flat), node.outputs[0])


def _diagonal_sample(matrix: DiskTensor) -> bytes:
    """What a matrix has in common with its transpose, without reading it."""
    shape, width = matrix.shape.numpy(), int(matrix.dtype.itemsize)
    places = (index * (shape[1] + 1) for index in (0, min(shape) // 2, min(shape) - 1))
    return b"".join(matrix.file.read(matrix.start + place * width, width).tobytes() for place in places)


@rule("Gather", "Gemm", "MatMul")
def tie_transposed_weights(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """A product whose large weight is the transpose of an earlier table or weight -> one of Transpose(that)"""
    weight = arg(node, 0 if is_op(node, "Gather") else 1)
    matrix = tensor_of(weight)
    if not isinstance(matrix, DiskTensor) or len(matrix.shape) != 2 or matrix.dtype not in FLOATS:
        return None
    first = build.earlier(("matrix", matrix.dtype, *sorted(matrix.shape.numpy()), _diagonal_sample(matrix)), weight)
    if first is None or is_op(node, "Gather") or not use_count(first):
        return None
    bits = f"u{int(matrix.dtype.itemsize)}"
    if not np.array_equal(tensor_of(first).numpy().view(bits).T, matrix.numpy().view(bits)):
        return None
    return build.like(node, node.inputs[0], build.op("Transpose", first, perm=[1, 0]), *node.inputs[2:])
