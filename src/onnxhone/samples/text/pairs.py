"""Where the two texts of a pair lie among a feed's tokens."""

from typing import NamedTuple

import numpy as np

from onnxhone.model.tensors import Array
from onnxhone.samples.feeds import Feed
from onnxhone.samples.inputs import role_of


class Pair(NamedTuple):
    start: int  # The first position that is not padding.
    first: bytes  # The tokens before the second text.
    second: Array  # The second text's positions, without separators. All the real ones, if there is one text.

    @property
    def has_two(self) -> bool:
        return bool(self.first)


def _pair(ids: Array, mask: Array, types: Array) -> Pair:
    real = np.flatnonzero(mask) if mask.any() else np.arange(len(ids))
    separators = real[ids[real] == ids[real[-1]]]  # Each text ends in one.
    after = real[(real > separators[0]) & (ids[real] != ids[real[-1]])]
    typed = real[types[real] == 1]
    second = (np.intersect1d(after, typed) if len(after) else typed) if len(typed) else after
    if not len(second):
        return Pair(int(real[0]), b"", real)
    return Pair(int(real[0]), ids[real[0] : second[0]].tobytes(), second)


def pairs_in(feed: Feed) -> list[Pair]:
    """For each row. Nothing, if the feed has no input that is named as token ids."""
    by_role = {role_of(name): np.atleast_2d(array) for name, array in feed.items()}
    if (ids := by_role.get("ids")) is None or ids.ndim != 2 or not ids.size:
        return []
    mask, types = (
        found if (found := by_role.get(role)) is not None and found.shape == ids.shape else np.full(ids.shape, absent)
        for role, absent in (("mask", 1), ("types", 0))
    )
    return list(map(_pair, ids, mask, types))
