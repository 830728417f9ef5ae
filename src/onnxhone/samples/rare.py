"""The samples that a random draw is likely to miss: those with extreme values, and those of rare classes."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from itertools import zip_longest
from typing import NamedTuple, Protocol

import numpy as np

from onnxhone.samples.feeds import Extent, Group, Sample, flat

_OF_A_KIND = 8  # Enough for calibration to know a kind, and for the verdict to miss it.
_FAR = 6  # Robust standard deviations.
_LEAST_SPREAD = 0.05  # Of a typical range, or size. Photographs all reach black and white.
_RARE = 1 / 32  # A draw of 256 has fewer than eight.


class Traits(NamedTuple):
    """Of the original's answer to a sample."""

    extents: Mapping[str, Extent] = {}
    classes: Collection[Hashable] = ()


class Surveyor(Protocol):
    def affordable(self, typical: Sample) -> int:
        """How many such samples the original can be run on, to look for rare ones."""

    def traits(self, samples: Sequence[Sample]) -> Sequence[Traits]: ...


def _extremes(extents: Sequence[Mapping[str, Extent]]) -> list[list[int]]:
    """For each way in which samples stand out, those that do, the farthest first."""
    kinds = []
    for name in extents[0] if extents else ():
        table = np.array([each.get(name, extents[0][name]) for each in extents], np.float64)
        table[~np.isfinite(table).all(1)] = np.nan_to_num(table[0], posinf=0, neginf=0)  # These are no help to ranges.
        offsets = table - (middle := np.median(table, axis=0))
        scale = np.array([*[middle[1] - middle[0] or abs(middle[2])] * 3, 4 * middle[3]])
        spread = np.maximum(1.48 * np.median(np.abs(offsets), axis=0), _LEAST_SPREAD * scale)
        for distances in (*(offsets / np.maximum(spread, 1e-30)).T, *(offsets / -np.maximum(spread, 1e-30)).T):
            kinds.append([at for at in np.argsort(-distances, kind="stable").tolist() if distances[at] > _FAR])
    return kinds


def _rare_classes(traits: Sequence[Traits]) -> list[list[int]]:
    showing = defaultdict(list)
    for at, found in enumerate(traits):
        for key in found.classes:
            showing[key].append(at)
    return sorted((places for places in showing.values() if len(places) < _RARE * len(traits)), key=len, reverse=True)


def pick_rare(samples: Sequence[Sample], traits: Sequence[Traits], most: int) -> tuple[list[int], list[int]]:
    """The places of up to `most` samples, dealt into two hands so that each has every kind."""
    kinds = [*_extremes([sample.extents for sample in samples]), *_extremes([found.extents for found in traits])]
    dealt: dict[int, int] = {}
    hands_by_kind = []
    for kind in (*kinds, *_rare_classes(traits)):
        own = kind[:_OF_A_KIND]
        hands_by_kind.append(list(zip(own[::2], [*own[1::2], -1], strict=False)))
    for pair in (pair for turn in zip_longest(*hands_by_kind) for pair in turn if pair):
        known = next((dealt[at] ^ hand for hand, at in enumerate(pair) if at in dealt), 0)
        for hand, at in enumerate(pair):
            if at >= 0 and len(dealt) < most:
                dealt.setdefault(at, hand ^ known)
    return [at for at in dealt if not dealt[at]], [at for at in dealt if dealt[at]]


def woven(ordinary: Sequence[Group], rare: Sequence[Group]) -> list[Sample]:
    """A slow model uses only the first samples, so the rare ones come early: every third."""
    merged = list(ordinary)
    for place, group in enumerate(rare):
        merged.insert(3 * place + 1, group)
    return flat(merged)
