"""What is known about each value before the model runs."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxhone.model.graph import constant_tensor
from onnxhone.model.operands import Unproven
from onnxhone.model.shapes.dims import Dim, Dims, Symbols, static
from onnxhone.model.tensors import Array

MAX_CONTENT = 64
WITH_CONTENT = frozenset({ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL})


@dataclass(slots=True)
class Facts:
    type: ir.TypeProtocol | None = None
    dims: Dims | None = None
    content: Array | None = None  # Of a small integer tensor: objects that are each a Dim, or None where unknown.


def _of_constant(tensor: ir.TensorProtocol) -> Facts:
    return Facts(ir.TensorType(tensor.dtype), tuple(tensor.shape.numpy()))


class Knowledge:
    """The facts so far. Asking for one that is missing raises `Unproven`."""

    def __init__(self, opset: int, symbols: Symbols) -> None:
        self.opset, self.symbols = opset, symbols
        self.facts: dict[ir.Value, Facts] = {}

    def about(self, value: ir.Value | None) -> Facts:
        if value is None:
            raise Unproven
        facts = self.facts.get(value)
        if facts is None:
            tensor = constant_tensor(value)
            if tensor is None:
                return Facts()
            facts = self.facts[value] = _of_constant(tensor)
        return facts

    def dims(self, value: ir.Value | None) -> Dims:
        dims = self.about(value).dims
        if dims is None:
            raise Unproven
        return dims

    def sizes(self, value: ir.Value | None) -> tuple[int, ...]:
        """The shape, if it is all numbers."""
        sizes = static(self.dims(value))
        if sizes is None:
            raise Unproven
        return tuple(sizes)

    def dtype(self, value: ir.Value | None) -> ir.DataType:
        kind = self.about(value).type
        if type(kind) is not ir.TensorType:
            raise Unproven
        return kind.dtype

    def content(self, value: ir.Value | None) -> Array:
        """The elements of a small integer tensor, with None for those that are unknown."""
        facts = self.about(value)
        if facts.content is not None:
            return facts.content
        shape = static(self.dims(value))
        if shape is None or math.prod(shape) > MAX_CONTENT or self.dtype(value) not in WITH_CONTENT:
            raise Unproven
        tensor = constant_tensor(value)
        if tensor is None:
            return np.full(shape, None, object)
        facts.content = tensor.numpy().astype(np.int64).astype(object)
        return facts.content

    def entries(self, value: ir.Value | None) -> list[Dim | None]:
        return list(self.content(value).ravel())

    def size(self, entry: Dim | None) -> Dim:
        """An entry of a shape tensor as a size: a new symbol if it is unknown."""
        return self.symbols.fresh() if entry is None else entry
