"""What a model's inputs accept, and the few harmless ways to make an array fit one."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxhone.errors import OnnxhoneError
from onnxhone.model.graph import name_of
from onnxhone.model.tensors import Array

Shape = tuple[int, ...]

# The first pattern that matches the whole of an input's name, in lower case, gives its role.
_ROLES = {
    "types": r"(token_type|segment|type)_ids(:0)?",
    "positions": r"position_ids",
    "cache_positions": r"cache_position",
    "mask": r"(.*_)?(attention|attn|input)_mask(:0)?|mask",
    "pixel_mask": r"pixel_mask",
    "ids": r"input_(word_)?ids(:0)?|(token_)?ids|tokens",
    "past": r"past[_.].*",
    "cache_switch": r"use_cache_branch",
}
TOKEN_ROLES = ("ids", "mask", "types", "positions", "cache_positions")  # These have a value for each token.
# Names of a first axis that counts the parts of one sample, and not samples.
_NOT_BATCH = re.compile(r"seq|token|len|time|frame|height|width|node|edge|point", re.IGNORECASE)
# The kinds of element that a kind may become. Integers do not become floats: raw pixels would pass for normalized.
_CASTS = {"f": "fV", "V": "fV", "i": "iub", "u": "iub", "b": "iub", "U": "O", "S": "O"}


def role_of(name: str) -> str | None:
    return next((role for role, names in _ROLES.items() if re.fullmatch(names, name.lower())), None)


@dataclass(frozen=True)
class Input:
    name: str
    dtype: np.dtype[Any]
    dims: tuple[int | str, ...] | None  # A string is a dynamic axis. None if even the rank is unknown.
    required: bool = True

    def __str__(self) -> str:
        return _describe(self.dtype, self.dims)

    @cached_property
    def role(self) -> str | None:
        return role_of(self.name)

    @property
    def rank(self) -> int | None:
        return None if self.dims is None else len(self.dims)

    @property
    def has_dynamic_batch(self) -> bool:
        first = self.dims[0] if self.dims else None
        return isinstance(first, str) and ("batch" in first.lower() or not _NOT_BATCH.search(first))

    @property
    def cache_axis(self) -> int | None:
        """Along which a decoder's past grows."""
        dynamic = [axis for axis in range(1, self.rank or 0) if self.size(axis) is None]
        return dynamic[-1] if dynamic and self.role == "past" else None

    def size(self, axis: int) -> int | None:
        """The length of an axis, where it is fixed."""
        dim = self.dims[axis] if self.dims and -len(self.dims) <= axis < len(self.dims) else None
        return dim if isinstance(dim, int) else None

    def accepts(self, shape: Shape) -> bool:
        if self.dims is None:
            return True
        return len(shape) == len(self.dims) and all(self.size(axis) in (None, n) for axis, n in enumerate(shape))

    def fit(self, array: Array, label: str) -> Array:
        """The array in this input's type and shape."""
        batched = array if self.accepts(array.shape) else array[None]
        if not self.accepts(batched.shape):
            raise self._misfit(array, label, self._shape_hint(array.shape))
        fitted = cast(batched, self.dtype)
        if fitted is None:
            raise self._misfit(array, label, f"convert it to {_describe(self.dtype, None)} as your application does")
        return np.asarray(fitted, order="C")

    def _shape_hint(self, shape: Shape) -> str:
        if len(shape) >= 3:
            first, last = (*shape[:-3], shape[-1], *shape[-3:-1]), (*shape[:-3], *shape[-2:], shape[-3])
            for moved, side in ((first, "before"), (last, "after")):
                if self.accepts(moved) or self.accepts((1, *moved)):
                    return f"transpose it: the model takes the channels {side} the height and width"
        return "give each sample the shape that your application feeds the model"

    def _misfit(self, array: Array, label: str, hint: str) -> OnnxhoneError:
        found = _describe(array.dtype, array.shape)
        return OnnxhoneError(f"{label}: input {self.name!r} takes {self}, but got {found}", hint)


def _describe(dtype: np.dtype[Any], dims: tuple[int | str, ...] | None) -> str:
    kind = "string" if dtype.kind in "OSU" else dtype.name
    return kind if dims is None else f"{kind}[{','.join(map(str, dims))}]"


def cast(array: Array, dtype: np.dtype[Any]) -> Array | None:
    """The array in another type, or None if that would change its meaning."""
    if array.dtype == dtype:
        return array
    if dtype.kind not in _CASTS.get(array.dtype.kind, "") or array.dtype.names:
        return None
    if dtype.kind == "O":
        return (np.char.decode(array, "utf-8", "replace") if array.dtype.kind == "S" else array).astype(object)
    try:
        with np.errstate(over="raise"):
            result = array.astype(dtype)
    except FloatingPointError:
        return None
    return result if dtype.kind in "fV" or np.array_equal(result, array) else None


def _dim(dim: int | ir.SymbolicDim) -> int | str:
    if isinstance(dim, int):
        return dim if dim >= 0 else "?"
    return dim.value or "?"


def inputs_of(model: ir.Model) -> dict[str, Input]:
    """The model's tensor inputs, in order."""
    return {
        name_of(value): Input(
            name_of(value),
            value.type.dtype.numpy(),
            None if value.shape is None else tuple(map(_dim, value.shape)),
            value.const_value is None,
        )
        for value in model.graph.inputs
        if isinstance(value.type, ir.TensorType)
    }
