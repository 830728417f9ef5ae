"""What can be seen of a model's output: how the graph ends in it, and the values that it takes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import onnx_ir as ir

from onnxhone.measure.hints import Hints
from onnxhone.model.graph import attribute, constant_tensor, is_op, name_of, producer, upstream
from onnxhone.model.operators import LINEAR, PASSING, SHAPE_READERS
from onnxhone.model.tensors import Array

_PICKING = ("ArgMax", "ArgMin", "TopK", "NonZero", "NonMaxSuppression", "Multinomial")
_SMALLEST_PICTURE = 16
_MOST_GRADES = 10  # Fewer different integers are classes, such as stars.


def last_computation(value: ir.Value) -> ir.Node | None:
    node = value.producer()
    while node is not None and is_op(node, *PASSING, "Resize") and node.inputs[0] is not None:
        node = node.inputs[0].producer()
    return node


def _is_linear(node: ir.Node | None) -> bool:
    """Whether the node is a linear layer, or adds the bias of one."""
    if node is not None and is_op(node, "Add") and any(constant_tensor(value) is not None for value in node.inputs):
        return any(producer(value, *LINEAR) for value in node.inputs)
    return node is not None and is_op(node, *LINEAR)


@dataclass(frozen=True)
class Output:
    value: ir.Value
    arrays: Sequence[Array]  # The original's, on a few samples.
    reads_text: bool = False  # Whether the model has no float input.
    reads_pairs: bool = False  # Of texts.
    has_queries: bool = False  # Whether the samples are known to be a query and a candidate each.
    hints: Hints = field(default_factory=Hints)

    @property
    def name(self) -> str:
        return name_of(self.value)

    def is_named(self, pattern: str) -> bool:
        return re.search(pattern, self.name, re.IGNORECASE) is not None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.arrays[0].shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return self.arrays[0].dtype.kind == "f"

    @property
    def is_regular(self) -> bool:
        """Whether it always has the same axes, and never is empty."""
        return self.rank > 0 and all(array.size and array.ndim == self.rank for array in self.arrays)

    def has_fixed(self, axis: int) -> bool:
        declared = self.value.shape
        dim = declared[axis] if declared is not None and len(declared) == self.rank else None
        if isinstance(dim, int):
            return True
        graph = self.value.graph
        if (
            dim is not None and dim.value and any(dim in (each.shape or ()) for each in graph.inputs)
            if graph
            else False
        ):
            return False
        return len({array.shape[axis] for array in self.arrays}) == 1

    @cached_property
    def last(self) -> ir.Node | None:
        return last_computation(self.value)

    def ends_in(self, *op_types: str) -> bool:
        return self.last is not None and is_op(self.last, *op_types)

    @property
    def is_linear(self) -> bool:
        return _is_linear(self.last)

    @property
    def is_raw_head(self) -> bool:
        """Whether linear layers make all of it."""
        parts = self.last.inputs if self.last is not None and self.ends_in("Concat") else [self.value]
        return all(part is not None and _is_linear(last_computation(part)) for part in parts)

    @cached_property
    def channel_axis(self) -> int:
        """Of a map: the last for [batch, height, width, channels], as TensorFlow's are, and else the second."""
        if self.rank != 4 or not self.is_float or min(self.shape[1:3]) < _SMALLEST_PICTURE:
            return 1
        transposes = (node for node in upstream([self.value.producer()], LINEAR) if is_op(node, "Transpose"))
        moved = any(list(attribute(node, "perm", ())) == [0, 2, 3, 1] for node in transposes)
        return -1 if moved or self.shape[3] < _SMALLEST_PICTURE else 1

    @property
    def is_picture(self) -> bool:
        sides = self.shape[1:3] if self.channel_axis == -1 else self.shape[-2:]
        return self.rank >= 3 and min(sides) >= _SMALLEST_PICTURE and not self.reads_text

    @cached_property
    def is_bounded(self) -> bool:
        """Whether its values could be probabilities."""
        return self.is_float and all(
            array.min(initial=0) >= 0 and array.max(initial=0) <= 1.001 for array in self.arrays
        )

    def sums_to_one(self, axis: int) -> bool:
        fits = self.is_bounded and self.shape[axis] > 1
        return fits and all(np.allclose(array.sum(axis), 1, atol=0.01) for array in self.arrays)

    def has_rival_classes(self, axis: int) -> bool:
        """Whether it is a softmax, as one node or spelt out."""
        return self.ends_in("Softmax", "LogSoftmax") or self.sums_to_one(axis)

    @cached_property
    def is_picked(self) -> bool:
        return any(
            is_op(node, *_PICKING) or node.domain == "ai.onnx.ml" for node in upstream([self.value.producer()], LINEAR)
        )

    @cached_property
    def is_quantity(self) -> bool:
        """Whether it is integers that floats were rounded to, as shades and sound are."""
        if self.arrays[0].dtype.kind not in "iu" or self.is_picked:
            return False
        casts = (node for node in upstream([self.value.producer()], LINEAR) if is_op(node, "Cast", "QuantizeLinear"))
        is_rounded = any(
            source.dtype and source.dtype.is_floating_point() for node in casts for source in node.inputs[:1] if source
        )
        return is_rounded and len(np.unique(np.concatenate([array.ravel() for array in self.arrays]))) > _MOST_GRADES

    @cached_property
    def must_vary(self) -> bool:
        """Anchors follow no input's values, and lengths no layer."""
        nodes = [node for node in upstream([self.value.producer()], SHAPE_READERS) if not is_op(node, *SHAPE_READERS)]
        if any(is_op(node, "If", "Loop", "Scan") for node in nodes):
            return True
        read = [self.value, *(value for node in nodes for value in node.inputs if value is not None)]
        has_floats = any(value.dtype is None or value.dtype.is_floating_point() for value in read)
        return has_floats and any(value.is_graph_input() for value in read)
