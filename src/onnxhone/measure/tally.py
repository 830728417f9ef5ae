"""Per-sample counts of agreement, and what a number of them add up to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

Z = 1.645  # Each end of an interval holds with 95% confidence.
FEWEST_SAMPLES = 4  # Below this, the spread between samples says nothing.


class Tally(NamedTuple):
    """How one sample's answers compare."""

    agreeing: float
    total: float
    error: float  # A smooth, squared error, which adds up over independent causes and which searches can follow.
    weight: float  # error / weight is about the share of the agreement that such a change costs.
    stake: float = 0.0  # Where answers flip: the share of one answer that a change this large could cost.


ALL_LOST = Tally(0, 1, 1, 1, 1)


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
    agreeing, total = np.array(tallies, np.float64)[:, :2].T
    count, residuals = np.count_nonzero(total), agreeing - total * agreeing.sum() / total.sum()
    return math.sqrt(np.square(residuals).sum() * count / max(int(count) - 1, 1)) / float(total.sum())


def summarize(tallies: Sequence[Tally]) -> Agreement | None:
    """None where the samples gave no answers to compare."""
    agreeing, total, _, _, stakes = np.array(tallies, np.float64).reshape(-1, len(Tally._fields)).T
    if not total.sum():
        return None
    count, value = int(np.count_nonzero(total)), float(np.clip(agreeing.sum() / total.sum(), 0, 1))
    reach = Z * (1 + 1.25 / max(count - 1, 1)) * standard_error(tallies)  # Close to Student's t.
    low, high = value - reach, value + reach
    if stake := float(stakes.max()):
        # Flips are rare events: that none was seen does not make the variance zero.
        flips_low, flips_high = _wilson(value, float(total.sum()) / stake)
        low, high = min(low, flips_low), max(high, flips_high)
    if count < FEWEST_SAMPLES and value < 1:
        low, high = min(low, 1 - 4 * (1 - value)), max(high, 1 - (1 - value) / 4)
    return Agreement(value, max(low, 0.0), min(high, 1.0), count)


def _wilson(share: float, trials: float) -> tuple[float, float]:
    centre = (share * trials + Z**2 / 2) / (trials + Z**2)
    reach = Z * math.sqrt(share * (1 - share) * trials + Z**2 / 4) / (trials + Z**2)
    return centre - reach, centre + reach
