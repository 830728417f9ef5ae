"""The verdict's test of itself: a stand-in that gives each sample the original's answer to another."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnxhone.measure.parallel import in_parallel
from onnxhone.measure.reference import Reference
from onnxhone.measure.roles import Role
from onnxhone.measure.score import RoleScore, Score
from onnxhone.measure.tally import Tally
from onnxhone.model.tensors import Array

_FIRST_TRIED, _GROWTH = 8, 4


class StandIn(NamedTuple):
    fools: set[int]  # The places of the roles in which it would not fail.
    telling: list[tuple[int, int]]  # Samples, each with the one whose answer it got, the most harmed first.


def _shaped_like(array: Array, like: Array) -> Array:
    if array.ndim != like.ndim or not array.size:
        return np.zeros_like(like)
    for axis, (have, want) in enumerate(zip(array.shape, like.shape, strict=True)):
        array = array if have == want else array.take(np.arange(want) % have, axis)
    return array


def _is_caught(found: RoleScore, allowed: float, share_tried: float) -> bool:
    """Even if it gets all the other samples right."""
    lost = 0 if found.agreement is None else 1 - found.agreement.value
    return (
        lost * share_tried > allowed or any(tally.fault for tally in found.tallies) or bool(found.lost_parts(allowed))
    )


def try_stand_in(reference: Reference, roles: Sequence[Role], allowed: float) -> StandIn:
    count = len(reference.samples)

    def partner(index: int) -> int:
        return (index + count // 2) % count  # Far away, since a stream's neighbours are alike.

    def tally(index: int) -> list[Tally]:
        example, other = reference.example(index), reference.expected(partner(index))
        other = [np.nan_to_num(array) if array.dtype.kind == "f" else array for array in other]
        shaped = list(map(_shaped_like, other, example.answer))
        return [role.judge(example, shaped) for role in roles]

    rows: list[list[Tally]] = []
    fools = {place for place, role in enumerate(roles) if role.must_vary and not role.is_second}
    while len(rows) < count and (fools or not rows):
        rows += in_parallel(tally, range(len(rows), min(max(_GROWTH * len(rows), _FIRST_TRIED), count)))
        score = Score(roles, rows)
        fools = {place for place in fools if not _is_caught(score.by_role[place], allowed, len(rows) / count)}
    return StandIn(fools, [(index, partner(index)) for index in Score(roles, rows).worst_samples() or range(count)])
