"""Nodes that scale and shift each channel by constants, and folding those into weights."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxhone.model.graph import attribute, constant_tensor, is_op, operand
from onnxhone.model.operands import Unproven, arg, array_of, tensor_of
from onnxhone.model.tensors import Array
from onnxhone.simplify.matching import FLOATS, with_constant
from onnxhone.simplify.rewriter import Rewriter

AFFINE = ("Add", "BatchNormalization", "Div", "Mul", "Sub")


@dataclass(frozen=True)
class Affine:
    """x * scale + shift, with a number for each channel, in double precision."""

    scale: Array
    shift: Array

    @property
    def scales(self) -> bool:
        return bool((self.scale != 1).any())


def affine_operand(node: ir.Node) -> ir.Value:
    """The input of one of `AFFINE` that is not a constant."""
    if is_op(node, "Sub") and constant_tensor(node.inputs[0]) is not None:
        return arg(node, 1)
    return arg(node) if is_op(node, "BatchNormalization") else with_constant(node)[0]


def _per_channel(value: ir.Value | None, rank: int, axis: int, channels: int) -> Array:
    tensor = tensor_of(value)
    shape = [1] * (rank - len(tensor.shape)) + list(tensor.shape.numpy())
    if (
        tensor.dtype not in FLOATS
        or len(shape) > rank
        or shape[axis] != tensor.size
        or tensor.size not in (1, channels)
    ):
        raise Unproven
    return np.broadcast_to(tensor.numpy().astype(np.float64).ravel(), channels)


def _batch_norm(node: ir.Node, axis: int, channels: int) -> Affine:
    if axis != 1 or len(node.outputs) > 1 or attribute(node, "training_mode", 0) or not attribute(node, "spatial", 1):
        raise Unproven
    gain, bias, mean, variance = (_per_channel(operand(node, index), 1, 0, channels) for index in range(1, 5))
    scale = gain / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
    return Affine(scale, bias - mean * scale)


def read_affine(node: ir.Node, rank: int, axis: int, channels: int) -> Affine:
    """What the node does to each channel of its operand, which has that rank and that many channels on `axis`."""
    with np.errstate(all="ignore"):
        if is_op(node, "BatchNormalization"):
            found = _batch_norm(node, axis, channels)
        else:
            comes_first = node.inputs[0] is affine_operand(node)
            other, ones = _per_channel(node.inputs[int(comes_first)], rank, axis, channels), np.ones(channels)
            if is_op(node, "Mul", "Div"):
                found = Affine(other if is_op(node, "Mul") else 1 / other, ones * 0)
            elif is_op(node, "Add"):
                found = Affine(ones, other)
            else:
                found = Affine(ones, -other) if comes_first else Affine(-ones, other)
    if not (np.isfinite(found.scale).all() and np.isfinite(found.shift).all()):
        raise Unproven
    return found


def narrowed(array: Array, like: ir.Value | None) -> Array:
    """The array in the type of the constant `like`, if nothing overflows and it does not vanish."""
    dtype = tensor_of(like).dtype.numpy()
    with np.errstate(all="ignore"):
        result = array.astype(dtype, copy=False)
    largest = max(array.max(initial=0), -array.min(initial=0))
    if not largest <= np.finfo(dtype).max or 0 < largest < np.finfo(dtype).tiny * 16:
        raise Unproven
    return result


def bias_of(layer: ir.Node, channels: int) -> Array:
    """The bias of a Conv or ConvTranspose, in double precision."""
    return np.zeros(channels) if operand(layer, 2) is None else _per_channel(layer.inputs[2], 1, 0, channels)


def rescaled(weight: ir.Value | None, scale: Array, build: Rewriter) -> ir.Value | Array | None:
    """The weight times a scale that broadcasts to it. One that others read too is copied only if it is small."""
    if not (scale != 1).any():
        return weight
    array = array_of(weight)
    with np.errstate(all="ignore"):  # Single precision is enough for one product, in half the memory.
        product = array * scale.astype(np.promote_types(array.dtype, np.float32))
    if scale.any() and not product.any() and array.any():
        raise Unproven
    result = narrowed(product, weight)
    build.budget.spend(result.nbytes, [weight])
    return result
