"""How much measuring a search may do. Counted in estimated work, not by the clock, so that searches repeat."""

import time
from collections.abc import Mapping

import onnx_ir as ir

from onnxhone.model.graph import weight_bytes
from onnxhone.precision.calibrate.statistics import Statistics
from onnxhone.precision.graph.layers import Layer
from onnxhone.precision.plan import FP32
from onnxhone.precision.search.costs import layer_time
from onnxhone.targets.costs import Costs

_LEAST_SECONDS, _MOST_SECONDS = 64.0, 200.0  # On one core.
_BYTES_A_SECOND_OF_WORK = 300_000  # A larger model gets a longer search.
_SLOW_PASS_SECONDS = 15.0
_OTHER_NODES = 1.4  # A model's time over that of its weighted layers.
_LOADING_BYTES_A_SECOND = 250e6
_CALIBRATION_SHARE, _SENSITIVITY_SHARE = 0.17, 0.45  # Of that time: better ranges, or truer blame.
_FEWEST_CALIBRATING, _FEWEST_PROBING, _MOST_PROBING = 16, 2, 24  # Samples, whatever the time.


class Effort:
    def __init__(self, layer_nanoseconds: Mapping[str, float], model_bytes: int, deadline: float | None) -> None:
        self.layer_seconds = {key: _OTHER_NODES * spent / 1e9 for key, spent in layer_nanoseconds.items()}
        self._forward = sum(self.layer_seconds.values()) + 1e-3
        self._loading = model_bytes / _LOADING_BYTES_A_SECOND + 0.2
        self._seconds = min(max(model_bytes / _BYTES_A_SECOND_OF_WORK, _LEAST_SECONDS), _MOST_SECONDS)
        self._spent = 0.0
        self._deadline = deadline  # On the monotonic clock.

    @classmethod
    def of(
        cls, model: ir.Model, layers: Mapping[str, Layer], statistics: Statistics, costs: Costs, deadline: float | None
    ) -> "Effort":
        times = {key: layer_time(layer, FP32, costs, statistics) for key, layer in layers.items()}
        return cls(times, weight_bytes(model.graph), deadline)

    def calibrating_samples(self, available: int) -> int:
        return min(available, max(int(_CALIBRATION_SHARE * self._seconds / self._forward), _FEWEST_CALIBRATING))

    def is_slow(self, samples: int) -> bool:
        return samples * self._forward > _SLOW_PASS_SECONDS

    def probing_samples(self, units: int) -> int:
        """An average trial runs half the model, and about half the layers get a second one."""
        affordable = _SENSITIVITY_SHARE * self._seconds / (0.75 * units * self._forward + 1e-9)
        return min(max(int(affordable) // 2 * 2, _FEWEST_PROBING), _MOST_PROBING)

    def spend(self, seconds: float, loads: float) -> None:
        self._spent += seconds + 2 * loads * self._loading  # Loading keeps the other cores waiting.

    @property
    def is_late(self) -> bool:
        return self._deadline is not None and time.monotonic() > self._deadline

    @property
    def is_spent(self) -> bool:
        return self.is_late or self._spent > 1.5 * _SENSITIVITY_SHARE * self._seconds
