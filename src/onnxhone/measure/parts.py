"""Classes and channels, each over all the samples: which are lost by more than chance explains."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnxhone.measure.tally import Tally
from onnxhone.model.tensors import Array

_FALSE_ALARMS = 0.05  # The chance that any part at its limit is called lost.
_BISECTIONS = 24


class Totals(NamedTuple):
    keys: Array
    kept: Array
    total: Array
    least_loss: Array  # The share that each has lost at least, allowing for chance.


def _least_loss(loss: Array, trials: Array, surprise: float) -> Array:
    """Chernoff's lower bound, which holds for answers that are kept in part too."""
    loss = loss.clip(1e-12, 1 - 1e-12)
    low, high = np.zeros(len(loss)), loss
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        divergence = loss * np.log(loss / middle) + (1 - loss) * np.log((1 - loss) / (1 - middle))
        too_low = trials * divergence > surprise
        low, high = np.where(too_low, middle, low), np.where(too_low, high, middle)
    return low


def add_up(tallies: Sequence[Tally], unit: float) -> Totals | None:
    """A sample is one trial at most, and less if it holds under `unit` of the part. None if there are no parts."""
    found = [tally.parts for tally in tallies if tally.parts is not None and len(tally.parts.keys)]
    if not found:
        return None
    every_key, each_kept, each_total = (np.concatenate(column) for column in zip(*found, strict=True))
    keys, places = np.unique(every_key, return_inverse=True)
    kept, total, squares = (np.bincount(places, column) for column in (each_kept, each_total, each_total**2.0))
    trials = np.minimum(total / unit, total**2 / np.maximum(squares, 1e-300))
    loss = 1 - np.divide(kept, total, out=np.ones(len(keys)), where=total > 0)
    return Totals(keys, kept, total, _least_loss(loss, trials, np.log(len(keys) / _FALSE_ALARMS)))
