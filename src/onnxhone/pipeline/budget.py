"""The size and the time that a variant may take."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnxhone.errors import OnnxhoneError
from onnxhone.model.graph import all_values
from onnxhone.options import Options

LADDER = ("slim", "fp16", "int8-weights", "int8", "int4-weights")  # The most faithful first.

_BYTES = {"B": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
_MILLISECONDS = {"us": 1e-3, "ms": 1, "s": 1e3}


def _amount(given: str | float | None, units: Mapping[str, float], flag: str, example: str) -> float | None:
    """A number is in the unit that counts 1."""
    if given is None:
        return None
    amount = math.nan if isinstance(given, str) else given
    if match := re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]+)\s*", str(given).lower()):
        amount = float(match[1]) * {unit.lower(): size for unit, size in units.items()}.get(match[2], math.nan)
    if not 0 < amount < math.inf:
        raise OnnxhoneError(f"{flag} cannot be {given}", f"write it as {example}, in {', '.join(units)}")
    return amount


def float_weights(model: ir.Model) -> int:
    tensors = (value.const_value for value in all_values(model.graph) if value.const_value is not None)
    return sum(tensor.size for tensor in tensors if tensor.dtype == ir.DataType.FLOAT)


@dataclass(frozen=True)
class Budget:
    size_bytes: float | None = None
    milliseconds: float | None = None

    @classmethod
    def of(cls, options: Options) -> "Budget | None":
        size = _amount(options.max_size, _BYTES, "--max-size", "15MB")
        time = _amount(options.max_latency, _MILLISECONDS, "--max-latency", "20ms")
        return cls(size, time) if size or time else None

    def holds(self, size_bytes: int, milliseconds: float | None) -> bool:
        """A time that was not measured is not within it."""
        is_quick = self.milliseconds is None or (milliseconds is not None and milliseconds <= self.milliseconds)
        return is_quick and size_bytes <= (self.size_bytes or math.inf)

    def __str__(self) -> str:
        limits = self.size_bytes and f"{self.size_bytes / 1e6:g} MB", self.milliseconds and f"{self.milliseconds:g} ms"
        return " and ".join(text for text in limits if text)
