"""How much a node computes, counted from shapes alone."""

import math
from collections.abc import Callable
from functools import partial

import onnx_ir as ir

from onnxhone.model.graph import RUNTIME_DOMAIN, attribute, is_op, operand
from onnxhone.model.operands import Unproven

_STEPS_A_TAP = 32  # Pools do not vectorize as products do.

Shape = Callable[[int], tuple[int, ...]]  # Of a node's input, or of its output for -1.


def _conv(node: ir.Node, shape: Shape, weight: int = 1, positions: int = -1) -> int:
    return math.prod(shape(positions)) * math.prod(shape(weight)[1:])


def _matmul(node: ir.Node, shape: Shape) -> int:
    return math.prod(shape(-1)) * shape(0)[-1]


def _rows_times_weight(node: ir.Node, shape: Shape) -> int:
    """For ONNX Runtime's own operators, whose outputs have no inferred shape."""
    return math.prod(shape(0)) * int(attribute(node, "N") or shape(1)[-1])


def _recurrent(node: ir.Node, shape: Shape) -> int:
    return math.prod(shape(0)[:2]) * (math.prod(shape(1)) + math.prod(shape(2)))


def _einsum(node: ir.Node, shape: Shape) -> int:
    terms = attribute(node, "equation", "").replace(" ", "").partition("->")[0].split(",")
    sizes: dict[str | int, int] = {}
    for slot, term in enumerate(terms):
        before, _, after = term.partition("...")
        dims = shape(slot)
        axes: list[str | int] = [*before, *range(len(before) + len(after) - len(dims), 0), *after]
        sizes |= {axis: max(size, sizes.get(axis, 0)) for axis, size in zip(axes, dims, strict=True)}
    return math.prod(sizes.values()) if len(terms) > 1 else 0


def _attention(node: ir.Node, shape: Shape) -> int:
    keys = shape(1)[-2] + (shape(4)[-2] if operand(node, 4) else 0)
    return (math.prod(shape(0)) + math.prod(shape(-1))) * keys


def _unknown(node: ir.Node, shape: Shape) -> int:
    raise Unproven


_COUNTERS: dict[tuple[str, str], Callable[[ir.Node, Shape], int]] = {
    **{("", op): _conv for op in ("Conv", "ConvInteger", "DeformConv")},
    ("", "QLinearConv"): partial(_conv, weight=3),
    ("", "ConvTranspose"): partial(_conv, positions=0),
    **{("", op): _matmul for op in ("MatMul", "MatMulInteger", "QLinearMatMul")},
    ("", "Gemm"): lambda node, shape: math.prod(shape(0)) * shape(-1)[-1],
    **{("", op): _recurrent for op in ("LSTM", "GRU", "RNN")},
    ("", "Einsum"): _einsum,
    ("", "Attention"): _attention,
    **{
        (RUNTIME_DOMAIN, op): _rows_times_weight
        for op in ("MatMulNBits", "DynamicQuantizeMatMul", "MatMulIntegerToFloat")
    },
    (RUNTIME_DOMAIN, "DynamicQuantizeLSTM"): _recurrent,
    **{(RUNTIME_DOMAIN, op): _unknown for op in ("FusedConv", "FusedGemm", "FusedMatMul", "QGemm")},
    **{
        (RUNTIME_DOMAIN, op): _unknown
        for op in ("Attention", "QAttention", "MultiHeadAttention", "GroupQueryAttention")
    },
}


def multiply_adds(node: ir.Node, shape_of: Callable[[ir.Value | None], tuple[int, ...]]) -> int:
    """Raises `Unproven` if a shape is unknown or does not fit the node."""
    counter = _COUNTERS.get((node.domain, node.op_type))
    if counter is None:
        return 0
    try:
        return counter(node, lambda slot: shape_of(node.outputs[0] if slot < 0 else operand(node, slot)))
    except (IndexError, ValueError, TypeError):
        raise Unproven from None


def steps(node: ir.Node, shape_of: Callable[[ir.Value | None], tuple[int, ...]]) -> int:
    """The multiply-adds, or as many as would take the time of a pool."""
    if is_op(node, "AveragePool", "LpPool", "MaxPool"):
        return _STEPS_A_TAP * math.prod((*shape_of(node.outputs[0]), *attribute(node, "kernel_shape", ())))
    return multiply_adds(node, shape_of)
