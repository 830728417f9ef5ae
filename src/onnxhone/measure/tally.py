"""Per-sample counts of agreement, and what a number of them add up to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from onnxhone.model.tensors import Array

Z = 1.645  # Each end of an interval holds with 95% confidence.
Z_AGAIN = 2.1  # For a second look at more samples, since each look is another chance to pass by luck.
FEWEST_SAMPLES = 4  # Below this, the spread between samples says nothing.


class Parts(NamedTuple):
    """One sample's answers by class or channel."""

    keys: Array
    kept: Array
    total: Array

    @classmethod
    def of(cls, keys: Array, kept: Array) -> "Parts":
        """From single answers, each with its class and the share of it that is kept."""
        distinct, places = np.unique(keys, return_inverse=True)
        return cls(distinct, np.bincount(places.ravel(), kept.ravel()), np.bincount(places.ravel()))


class Tally(NamedTuple):
    """How one sample's answers compare."""

    agreeing: float
    total: float
    error: float  # A smooth, squared error, which adds up over independent causes and which searches can follow.
    weight: float  # error / weight is about the share of the agreement that such a change costs.
    flip_risk: float = 0.0  # Where answers flip: the share of one answer that a change this large could cost.
    parts: Parts | None = None
    fault: str = ""  # What the variant gives, if no other sample can make up for it.
    held: Any = None  # What its reading needs to judge it beside the other samples, as a rank is judged.


ALL_LOST, NOTHING = Tally(0, 1, 1, 1, 1), Tally(0, 0, 0, 0)


def _columns(tallies: Sequence[Tally]) -> Array:
    return np.array([tally[:5] for tally in tallies], np.float64).reshape(-1, 5).T


def smooth_error(tallies: Sequence[Tally], errorless_weight: float = 0) -> float:
    weight = sum(tally.weight for tally in tallies) + errorless_weight
    return sum(tally.error for tally in tallies) / weight if weight else 0.0


@dataclass(frozen=True)
class Agreement:
    """The share of answers kept, with its 90% interval."""

    value: float
    low: float
    high: float
    samples: int

    def samples_to_settle(self, limit: float, tried: int) -> int:
        """About how many would put the whole interval on one side of the limit. Not all `tried` gave an answer."""
        reach = self.value - self.low if self.value >= limit else self.high - self.value
        ratio = reach / max(abs(self.value - limit), (1 - limit) / 10, 1e-6)
        # With nothing lost so far, the interval narrows with the count itself rather than with its root.
        growth = max(ratio ** (1 if self.value == 1 else 2), FEWEST_SAMPLES / self.samples)
        return max(math.ceil(tried * growth), tried + 1)


def standard_error(tallies: Sequence[Tally]) -> float:
    """Of the agreement, from the spread between samples."""
    agreeing, total = _columns(tallies)[:2]
    count, residuals = np.count_nonzero(total), agreeing - total * agreeing.sum() / total.sum()
    return math.sqrt(np.square(residuals).sum() * count / max(int(count) - 1, 1)) / float(total.sum())


def reach(error: float, samples: int, z: float = Z) -> float:
    """Of an interval, to each side, from a standard error. Close to Student's t."""
    return z * (1 + 1.25 / max(samples - 1, 1)) * error


def summarize(tallies: Sequence[Tally], z: float = Z) -> Agreement | None:
    """None where the samples gave no answers to compare."""
    agreeing, total, _, _, risks = _columns(tallies)
    if not total.sum():
        return None
    count, value = int(np.count_nonzero(total)), float(np.clip(agreeing.sum() / total.sum(), 0, 1))
    doubt = reach(standard_error(tallies), count, z)
    low, high = value - doubt, value + doubt
    if flip_risk := float(risks.max()):
        # Flips are rare events: that none was seen does not make the variance zero.
        flips_low, flips_high = wilson(value, float(total.sum()) / flip_risk, z)
        low, high = min(low, flips_low), max(high, flips_high)
    if count < FEWEST_SAMPLES and value < 1:
        low, high = min(low, 1 - 4 * (1 - value)), max(high, 1 - (1 - value) / 4)
    return Agreement(value, max(low, 0.0), min(high, 1.0), count)


def wilson(share: float, trials: float, z: float = Z) -> tuple[float, float]:
    centre = (share * trials + z**2 / 2) / (trials + z**2)
    reach = z * math.sqrt(share * (1 - share) * trials + z**2 / 4) / (trials + z**2)
    return centre - reach, centre + reach
