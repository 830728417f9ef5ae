"""A metric of two models on the same samples, and whether the second is worse."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxhone.measure.tally import reach

WORD_ERRORS = "wer"  # The one of which less is better.


@dataclass(frozen=True)
class Labelled:
    metric: str
    original: float
    variant: float
    low: float  # The 90% interval of variant - original.
    high: float
    samples: int

    @property
    def drop(self) -> float:
        return (self.original - self.variant) * (-1 if self.metric == WORD_ERRORS else 1)

    @property
    def kept(self) -> float:
        """Of what the original gets right."""
        right = 1 - self.original if self.metric == WORD_ERRORS else self.original
        return 1 - self.drop / right if right > 0 else float(self.drop <= 0)

    def failure(self, min_agreement: float) -> str:
        """Why the variant fails, if its drop is beyond both chance and the budget."""
        is_sure = self.low > 0 if self.metric == WORD_ERRORS else self.high < 0
        if not is_sure or self.kept >= min_agreement:
            return ""
        change = f"{self.metric} goes from {self.original:.3f} to {self.variant:.3f}"
        return f"its {change}, which is worse by more than both chance and --min-agreement allow"

    def __str__(self) -> str:
        return (
            f"{self.metric} {self.variant:.3f}, and the original's {self.original:.3f}, "
            f"on {self.samples} labelled samples (a difference of {self.low:+.3f} to {self.high:+.3f})"
        )


def paired(
    metric: str, original: Sequence[float], variant: Sequence[float], totals: Sequence[float] | None = None
) -> Labelled:
    """Of a metric that is the sum of the samples' values over the sum of their totals, which are 1 by default."""
    sizes = np.ones(len(original)) if totals is None else np.array(totals)
    changes, total = np.subtract(variant, original, dtype=float), float(sizes.sum()) or 1
    change = float(changes.sum()) / total
    # One more answer might have changed, so that none seen to change does not make the variance zero.
    doubt = reach(math.sqrt(np.square(changes - change * sizes).sum() + 1) / total, len(sizes))
    return Labelled(metric, sum(original) / total, sum(variant) / total, change - doubt, change + doubt, len(sizes))
