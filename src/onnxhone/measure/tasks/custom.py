"""The user's own measure of a sample's agreement."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnxhone.errors import OnnxhoneError
from onnxhone.measure.tally import ALL_LOST, NOTHING, Tally
from onnxhone.measure.tasks.reading import Example, Reading
from onnxhone.measure.tasks.tensor import Tensor
from onnxhone.model.tensors import Array

Metric = Callable[[list[Array], list[Array]], float]


@dataclass(frozen=True)
class Custom(Reading[Sequence[Array]]):
    task = "custom"

    metric: Metric

    def lines_up(self, ours: Array, theirs: Array) -> bool:
        return True

    def _value(self, expected: Sequence[Array], got: Sequence[Array]) -> float:
        value = self.metric(list(expected), list(got))
        try:
            return float(value)
        except (TypeError, ValueError):
            raise OnnxhoneError(
                f"the task's function returned {value!r:.60}", "return one number, from 0 to 1"
            ) from None

    def compare(self, expected: Example[Sequence[Array]], got: Sequence[Array]) -> Tally:
        value = self._value(expected.answer, got)
        if not math.isfinite(
            value
        ):  # As 0/0 is, on a sample with nothing to find. Otherwise it is the variant's doing.
            return ALL_LOST if math.isfinite(self._value(expected.answer, expected.answer)) else NOTHING
        numeric = [(a, b) for a, b in zip(expected.answer, got, strict=True) if a.dtype.kind == "f"]
        parts = [Tensor().compare(Example(a), b) if a.shape == b.shape else ALL_LOST for a, b in numeric]
        return Tally(min(value, 1), 1, max((part.error / part.weight for part in parts if part.weight), default=0), 1)
