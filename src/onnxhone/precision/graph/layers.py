"""The nodes that have weights, and how each reads them."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import onnx_ir as ir

from onnxhone.model.graph import (
    RUNTIME_DOMAIN,
    all_nodes,
    attribute,
    constant,
    constant_tensor,
    is_op,
    name_of,
    operand,
    producer,
    sole_reader,
)
from onnxhone.model.operands import Unproven, arg, tensor_of
from onnxhone.model.operators import REARRANGING
from onnxhone.model.tensors import Array

# conv, product and recurrent layers have integer kernels; a lookup reads only some rows; the rest only store weights.
Kind = Literal["conv", "product", "recurrent", "lookup", "stored"]

_NARROWEST_TABLE = 4  # A narrower row saves less than its scale costs.
_SMALLEST_SLICED_TABLE = 16384  # A smaller one saves too little to risk its exactness.

# The weights of ONNX Runtime's own operators: each slot, with the axes of its channels.
_RUNTIME_WEIGHTS: dict[str, dict[int, tuple[int, ...]]] = {
    **{op: {1: (1,)} for op in ("Attention", "DecoderMaskedSelfAttention", "PackedAttention")},
    **{op: {1: (0,)} for op in ("Conv", "FusedConv", "NhwcConv", "NhwcFusedConv")},
    "ConvTransposeWithDynamicPads": {1: (1,)},
    "DecoderAttention": {2: (1,), 3: (1,)},
    "EmbedLayerNormalization": {2: (0,), 3: (0,), 4: (0,)},
    "LongformerAttention": {1: (1,), 4: (1,)},
    "MoE": {2: (0, 1), 4: (0, 1), 6: (0, 1)},
}


@dataclass(frozen=True)
class Weight:
    slot: int
    source: ir.Value
    tensor: ir.TensorProtocol
    channel_axes: tuple[int, ...]  # Of the stored tensor: each position along them has its own scale.

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape.numpy())

    @property
    def channels(self) -> int:
        return math.prod(self.shape[axis] for axis in self.channel_axes)

    @property
    def depth(self) -> int:
        return self.tensor.size // self.channels

    def as_matrix(self, array: Array) -> Array:
        """An array of this weight's shape, with a row for each channel."""
        return np.moveaxis(array, self.channel_axes, range(len(self.channel_axes))).reshape(self.channels, self.depth)

    def from_matrix(self, matrix: Array) -> Array:
        others = [size for axis, size in enumerate(self.shape) if axis not in self.channel_axes]
        moved = matrix.reshape(*(self.shape[axis] for axis in self.channel_axes), *others)
        return np.moveaxis(moved, range(len(self.channel_axes)), self.channel_axes)


@dataclass(frozen=True, eq=False)
class Layer:
    node: ir.Node
    kind: Kind
    weights: tuple[Weight, ...]
    bias_add: ir.Node | None = None  # The Add that follows a MatMul.

    @property
    def key(self) -> str:
        return key_of(self.node)

    @property
    def weight(self) -> Weight:
        return self.weights[0]

    @property
    def data(self) -> ir.Value:
        value = self.node.inputs[1 if self.kind == "lookup" else 0]
        assert value is not None
        return value

    @property
    def last(self) -> ir.Node:
        return self.bias_add or self.node

    @property
    def result(self) -> ir.Value:
        return self.last.outputs[0]

    @property
    def groups(self) -> int:
        return int(attribute(self.node, "group", 1)) if self.kind == "conv" else 1

    @property
    def input_channels(self) -> int:
        return self.weight.shape[1] * self.groups if self.kind == "conv" else self.weight.depth

    @property
    def channel_axis(self) -> int:
        """Of its input and its result."""
        return 1 if self.kind == "conv" else -1

    def per_weight(self, vector: Array) -> Array:
        """A value for each input channel, as [groups, depth]."""
        return np.repeat(vector, math.prod(self.weight.shape[2:])).reshape(self.groups, -1)

    def scaled_by_input(self, matrix: Array, factors: Array) -> Array:
        return np.reshape(
            matrix.reshape(self.groups, -1, matrix.shape[1]) * self.per_weight(factors)[:, None], matrix.shape
        )

    @property
    def is_view(self) -> bool:
        """Whether it only hands its weight on, to be computed with elsewhere."""
        return is_op(self.node, *REARRANGING)

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.groups == self.weight.channels and self.weight.shape[1] == 1

    @property
    def gain(self) -> float:
        return float(attribute(self.node, "alpha", 1)) if self.kind == "product" else 1.0

    @property
    def bias_slot(self) -> tuple[ir.Node, int] | None:
        """Where a conv's or a product's bias is, or can go."""
        if self.bias_add is not None:
            return self.bias_add, int(self.bias_add.inputs[0] is self.node.outputs[0])
        return (self.node, 2) if self.kind in ("conv", "product") and not is_op(self.node, "MatMul") else None

    def bias(self) -> Array | None:
        """What is added to each channel."""
        stored = constant(operand(*self.bias_slot)) if self.bias_slot else None
        if stored is None:
            return None
        return np.broadcast_to(stored.ravel() * np.float32(attribute(self.node, "beta", 1)), self.weight.channels)


def key_of(node: ir.Node) -> str:
    return next((value.name for value in node.outputs if value.name), "")


def _weight(node: ir.Node, slot: int, *axes: int) -> Weight | None:
    """The float constant that the node reads in this slot: directly or, as tied weights are, through a Transpose."""
    value = operand(node, slot)
    transpose = producer(value, "Transpose")
    source = transpose.inputs[0] if transpose else value
    tensor = constant_tensor(source)
    if (
        source is None
        or tensor is None
        or tensor.dtype != ir.DataType.FLOAT
        or len(tensor.shape) < 2
        or not tensor.size
    ):
        return None
    rank = len(tensor.shape)
    if transpose and (rank != 2 or tuple(attribute(transpose, "perm", (1, 0))) != (1, 0)):
        return None
    return Weight(slot, source, tensor, tuple((~axis if transpose else axis) % rank for axis in axes))


def _is_channel_vector(value: ir.Value | None, channels: int, most_rank: int) -> bool:
    tensor = constant_tensor(value)
    if tensor is None or len(tensor.shape) > most_rank:
        return False
    return tensor.size == 1 or tensor.size == channels == tensor.shape[-1]


def _conv(node: ir.Node) -> Layer | None:
    weight, bias = _weight(node, 1, 0), operand(node, 2)
    has_kernel = bias is None or constant_tensor(bias) is not None
    return Layer(node, "conv" if has_kernel else "stored", (weight,)) if weight else None


def _stored(node: ir.Node, slot: int, axis: int) -> Layer | None:
    weight = _weight(node, slot, axis)
    return Layer(node, "stored", (weight,)) if weight else None


def _matmul(node: ir.Node) -> Layer | None:
    weight = _weight(node, 1, -1)
    if weight is None or len(weight.shape) != 2:
        return _stored(node, 1, -1) or _stored(node, 0, -2)
    add = sole_reader(node.outputs[0])
    biased = add and is_op(add, "Add") and any(_is_channel_vector(value, weight.channels, 1) for value in add.inputs)
    return Layer(node, "product", (weight,), add if biased else None)


def _gemm(node: ir.Node) -> Layer | None:
    weight, bias = _weight(node, 1, 0 if attribute(node, "transB") else 1), operand(node, 2)
    if weight is None:
        return _stored(node, 0, 1 if attribute(node, "transA") else 0)
    plain = not attribute(node, "transA") and attribute(node, "alpha", 1) > 0
    plain = plain and (bias is None or _is_channel_vector(bias, weight.channels, 2))
    return Layer(node, "product" if plain else "stored", (weight,))


def _recurrent(node: ir.Node) -> Layer | None:
    weights = tuple(weight for slot in (1, 2) if (weight := _weight(node, slot, 0, 1)))
    has_kernel = is_op(node, "LSTM") and len(weights) == 2 and not attribute(node, "layout")
    return Layer(node, "recurrent" if has_kernel else "stored", weights) if weights else None


def _gather(node: ir.Node) -> Layer | None:
    weight = _weight(node, 0, 0)
    if weight is None or weight.source is not node.inputs[0] or weight.depth < _NARROWEST_TABLE:
        return None
    return (
        Layer(node, "lookup", (weight,)) if len(weight.shape) == 2 and attribute(node, "axis", 0) in (0, -2) else None
    )


def _slice(node: ir.Node) -> Layer | None:
    layer = _stored(node, 0, -2)
    return layer if layer and layer.weight.tensor.size >= _SMALLEST_SLICED_TABLE and layer.weight.depth >= 64 else None


def einsum_terms(node: ir.Node) -> tuple[int, list[str], list[str], list[str]]:
    """Of an Einsum of data and a constant: the constant's slot, and the axes of the data, of it and of the result."""
    operands, arrow, result = attribute(node, "equation").replace(" ", "").partition("->")
    terms, slot = operands.split(","), int(constant_tensor(operand(node, 1)) is not None)
    if len(terms) != 2 or "..." in terms[slot] or len(terms[slot]) != len(tensor_of(operand(node, slot)).shape):
        raise Unproven
    data, shape = terms[1 - slot], arg(node, 1 - slot).shape
    if not arrow:
        result = "..." * ("..." in data) + "".join(
            sorted(c for c in operands if c.isalpha() and operands.count(c) == 1)
        )
    if "..." in data and shape is None:
        raise Unproven
    unnamed = "0123456789"[: len(shape or ()) - len(data.replace("...", ""))] if "..." in data else ""
    axes = [list(term.replace("...", unnamed)) for term in (data, terms[slot], result)]
    if any(len(set(term)) < len(term) for term in axes):
        raise Unproven
    return slot, axes[0], axes[1], axes[2]


def _einsum(node: ir.Node) -> Layer | None:
    with suppress(Unproven):
        slot, _, axes, result = einsum_terms(node)
        kept = [index for index, axis in enumerate(axes) if axis in result]
        weight = _weight(node, slot, *kept) if 0 < len(kept) < len(axes) else None
        return Layer(node, "stored", (weight,)) if weight else None
    return None


def _fused(node: ir.Node) -> Layer | None:
    if node.op_type in ("FusedGemm", "FusedMatMul"):
        return _stored(node, 1, -2 if attribute(node, "transB") else -1)
    slots = _RUNTIME_WEIGHTS.get(node.op_type, {}).items()
    weights = tuple(weight for slot, axes in slots if (weight := _weight(node, slot, *axes)))
    return Layer(node, "stored", weights) if weights else None


_READERS: dict[str, Callable[[ir.Node], Layer | None]] = {
    "Conv": _conv,
    "ConvTranspose": lambda node: _stored(node, 1, 1),
    "MatMul": _matmul,
    "Gemm": _gemm,
    "LSTM": _recurrent,
    "GRU": _recurrent,
    "RNN": _recurrent,
    "Gather": _gather,
    "Slice": _slice,
    "Einsum": _einsum,
}


def _layer(node: ir.Node) -> Layer | None:
    if node.domain.startswith(RUNTIME_DOMAIN):
        return _fused(node)
    return _READERS[node.op_type](node) if is_op(node, *_READERS) else None


def _other_reader(node: ir.Node, layers: dict[ir.Node, Layer], weights: dict[ir.Value, Weight]) -> Layer | None:
    """A node that would keep a layer's weight in float beside its narrow copy, or a view that hides it from one."""
    slot = next((slot for slot, value in enumerate(node.inputs) if value in weights), None)
    is_view = is_op(node, *REARRANGING) and constant_tensor(node.inputs[0]) is not None
    if slot is None and not is_view:
        return None
    readers = node.outputs[0].consumers()
    if slot is None:
        axis = attribute(node, "perm", [-1])[0] if is_op(node, "Transpose") else 0
        return _stored(node, 0, axis) if any(is_op(reader, *_READERS) for reader in readers) else None
    weight = weights[arg(node, slot)]
    seen_through = is_view and all(
        reader in layers and any(other.source is weight.source for other in layers[reader].weights)
        for reader in readers
    )
    if (seen_through and not node.outputs[0].is_graph_output()) or is_op(node, "Shape", "Size"):
        return None
    return Layer(node, "stored", (replace(weight, slot=slot),))


def find_layers(model: ir.Model) -> dict[str, Layer]:
    """The weighted layers of every scope, by key."""
    nodes = list(all_nodes(model.graph))
    layers = {node: layer for node in nodes if (layer := _layer(node))}
    weights = {weight.source: weight for layer in layers.values() for weight in layer.weights}
    found = (layers.get(node) or _other_reader(node, layers, weights) for node in nodes)
    return {layer.key: layer for layer in found if layer is not None}


def sharing(layers: dict[str, Layer]) -> dict[str, list[Layer]]:
    """The layers that read each stored weight, by its name."""
    readers: dict[str, list[Layer]] = {}
    for layer in layers.values():
        readers.setdefault(name_of(layer.weight.source), []).append(layer)
    return readers
