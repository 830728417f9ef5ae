"""Output types and shapes of the operators that ONNX Runtime's optimizers leave in a file."""

from collections.abc import Callable

import onnx_ir as ir

from onnxhone.model.graph import attribute
from onnxhone.model.shapes.dims import Dims
from onnxhone.model.shapes.facts import Facts, Knowledge
from onnxhone.model.shapes.operators import conv_shape, gemm_shape

Infer = Callable[[ir.Node, Knowledge], list[Facts]]


def _like_input(node: ir.Node, known: Knowledge) -> list[Facts]:
    """A skip normalization gives its sum fourth, after two statistics."""
    first = known.about(node.inputs[0])
    return [Facts(first.type, first.dims), Facts(), Facts(), Facts(first.type, first.dims)]


def _shaped(shape_of: Callable[[ir.Node, Knowledge], Dims | None]) -> Infer:
    return lambda node, known: [Facts(known.about(node.inputs[0]).type, shape_of(node, known))]


def _attention(node: ir.Node, known: Knowledge) -> list[Facts]:
    """The result, and then the caches."""
    first, width = known.about(node.inputs[0]), None
    if node.op_type == "Attention":
        whole = known.sizes(node.inputs[1])[1]
        width = attribute(node, "qkv_hidden_sizes", [whole // 3])[-1]
    dims = (*first.dims[:2], known.size(width)) if first.dims else None
    return [Facts(first.type, dims), Facts(first.type), Facts(first.type)]


def _embedding(node: ir.Node, known: Knowledge) -> list[Facts]:
    ids, kind = known.dims(node.inputs[0]), known.about(node.inputs[2]).type
    dims = (*ids, known.dims(node.inputs[2])[1])
    return [Facts(kind, dims), Facts(ir.TensorType(ir.DataType.INT32), ids[:1]), Facts(kind, dims)]


FUSED_SHAPES: dict[str, Infer] = {
    **dict.fromkeys(("BiasAdd", "BiasGelu", "FastGelu", "Gelu", "GroupNorm", "QuickGelu"), _like_input),
    **dict.fromkeys(("RotaryEmbedding", "SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), _like_input),
    **dict.fromkeys(("Attention", "GroupQueryAttention", "MultiHeadAttention"), _attention),
    "EmbedLayerNormalization": _embedding,
    "FusedConv": _shaped(conv_shape),
    "FusedGemm": _shaped(gemm_shape),
    "FusedMatMul": _shaped(lambda node, known: None),
}
