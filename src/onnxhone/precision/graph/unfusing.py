"""Fused operators and Einsums, taken apart so that their weights are those of a plain Conv, Gemm or MatMul.

Only such layers have integer and packed kernels. A node that cannot be taken apart still stores its weights narrow.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxhone.model.builder import Builder
from onnxhone.model.graph import RUNTIME_DOMAIN, attribute, operand
from onnxhone.model.operands import Unproven, arg, tensor_of
from onnxhone.model.opsets import opset_of
from onnxhone.precision.graph.layers import einsum_terms
from onnxhone.simplify.matching import use_count

# With the attributes that their parameters fill, in order.
_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Clip": ("min", "max"),
}
_BOUNDS_AS_INPUTS = 11
_SHARED_BY_ATTENTIONS = ("num_heads", "mask_filter_value", "scale", "unidirectional")


def _plain_attributes(node: ir.Node) -> dict[str, Any]:
    return {name: attr for name, attr in node.attributes.items() if not name.startswith("activation")}


def _activated(node: ir.Node, result: ir.Value, build: Builder, model: ir.Model) -> ir.Value:
    kind = attribute(node, "activation")
    if not kind:
        return result
    if kind not in _ACTIVATIONS:
        raise Unproven
    names = _ACTIVATIONS[kind]
    numbers = attribute(node, "activation_params") or [attribute(node, f"activation_{name}") for name in names]
    if kind == "Clip" and opset_of(model) >= _BOUNDS_AS_INPUTS:
        return build.op(kind, result, *map(np.float32, numbers))
    return build.op(kind, result, **dict(zip(names, numbers, strict=False)))


def _conv(node: ir.Node, build: Builder, model: ir.Model) -> ir.Value:
    tensor_of(operand(node, 1))
    result = build.op("Conv", *node.inputs[:3], **_plain_attributes(node))
    return _activated(node, build.op("Add", result, arg(node, 3)) if operand(node, 3) else result, build, model)


def _gemm(node: ir.Node, build: Builder, model: ir.Model) -> ir.Value:
    tensor_of(operand(node, 1))
    return _activated(node, build.op("Gemm", *node.inputs, **_plain_attributes(node)), build, model)


def _matmul(node: ir.Node, build: Builder, model: ir.Model) -> ir.Value:
    moves_data = any(attribute(node, flag) for flag in ("transA", "transBatchA", "transBatchB"))
    if moves_data or len(tensor_of(operand(node, 1)).shape) != 2:
        raise Unproven
    weight = build.op("Transpose", arg(node, 1), perm=[1, 0]) if attribute(node, "transB") else arg(node, 1)
    result, gain = build.op("MatMul", arg(node), weight), attribute(node, "alpha", 1)
    return result if gain == 1 else build.op("Mul", result, np.float32(gain))


def _means_the_same_mask(mask: ir.Value | None) -> bool:
    """Attention also takes masks for each query, and vectors that hold starts as well as lengths."""
    source = mask.producer() if mask else None
    counts = source is not None and source.op_type in ("EmbedLayerNormalization", "ReduceSum")
    return mask is None or len(mask.shape or ()) == 2 or (len(mask.shape or ()) == 1 and counts)


def _attention(node: ir.Node, build: Builder, model: ir.Model) -> ir.Value:
    """The projection, then MultiHeadAttention. The two keep their caches in different layouts."""
    caches = any(operand(node, slot) for slot in (4, 6)) or any(value.name for value in node.outputs[1:])
    if caches or attribute(node, "do_rotary") or not _means_the_same_mask(operand(node, 3)):
        raise Unproven
    widths = attribute(node, "qkv_hidden_sizes") or [tensor_of(operand(node, 1)).shape.numpy()[1] // 3] * 3
    whole = build.op("MatMul", arg(node), arg(node, 1))
    whole = build.op("Add", whole, arg(node, 2)) if operand(node, 2) else whole
    parts = build.split_at_opset(whole, -1, widths, opset_of(model))
    shared = {name: node.attributes.get(name) for name in _SHARED_BY_ATTENTIONS}
    inputs = *parts, None, operand(node, 3), operand(node, 5)
    return build.op("MultiHeadAttention", *inputs, domain=RUNTIME_DOMAIN, **shared)


def _ordered(value: ir.Value, labels: list[str], wanted: list[str], build: Builder) -> ir.Value:
    return value if labels == wanted else build.op("Transpose", value, perm=list(map(labels.index, wanted)))


def _einsum(node: ir.Node, build: Builder, model: ir.Model) -> ir.Value:
    """Where the weight's axes are either summed over or new, it is one matrix."""
    slot, data_axes, weight_axes, result_axes = einsum_terms(node)
    data, weight = arg(node, 1 - slot), arg(node, slot)
    sizes = dict(zip(weight_axes, tensor_of(weight).shape.numpy(), strict=True))
    summed, free = ([axis for axis in data_axes if (axis in sizes) == side] for side in (True, False))
    new = [axis for axis in result_axes if axis not in data_axes]
    if sorted(summed + new) != sorted(sizes) or sorted(free + new) != sorted(result_axes) or not (summed and new):
        raise Unproven
    if any(dim == 1 != sizes.get(axis, 1) for axis, dim in zip(data_axes, data.shape or (), strict=False)):
        raise Unproven  # It broadcasts.
    depth = math.prod(sizes[axis] for axis in summed)
    if use_count(weight) == 1:
        moved = tensor_of(weight).numpy().transpose(list(map(weight_axes.index, summed + new)))
        matrix = build.constant(np.ascontiguousarray(moved).reshape(depth, -1), f"{weight.name}_matrix")
    elif len(sizes) == 2:  # A tied weight stays one tensor.
        matrix = _ordered(weight, weight_axes, summed + new, build)
    else:
        raise Unproven
    kept, rows = [0] * len(free), _ordered(data, data_axes, free + summed, build)
    result = build.op(
        "MatMul", rows if len(summed) == 1 else build.op("Reshape", rows, np.array([*kept, depth])), matrix
    )
    if len(new) > 1:
        result = build.op("Reshape", result, np.array(kept + [sizes[axis] for axis in new]))
    return _ordered(result, free + new, result_axes, build)


# Each gives what replaces the node's only output, or raises `Unproven`.
UNFUSINGS: dict[tuple[str, str], Callable[[ir.Node, Builder, ir.Model], ir.Value]] = {
    ("", "Einsum"): _einsum,
    (RUNTIME_DOMAIN, "Attention"): _attention,
    (RUNTIME_DOMAIN, "FusedConv"): _conv,
    (RUNTIME_DOMAIN, "FusedGemm"): _gemm,
    (RUNTIME_DOMAIN, "FusedMatMul"): _matmul,
}
