"""A variant's tallies on many samples, and what they come to."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from onnxhone.measure.parts import Totals, add_up
from onnxhone.measure.roles import Role
from onnxhone.measure.tally import Agreement, Tally, Z, smooth_error, standard_error, summarize
from onnxhone.measure.tasks.reading import class_name

_ANSWERS_IN_FAVOUR = 8.0
_MANY_ANSWERS = 300
LOST_WHOLE = 0.5  # A part that loses more gets no leeway.


class Fault(NamedTuple):
    sample: int
    role: Role
    what: str


@dataclass(frozen=True)
class RoleScore:
    role: Role
    tallies: Sequence[Tally]  # For each sample.
    z: float = Z

    @cached_property
    def agreement(self) -> Agreement | None:
        return summarize(self.tallies, self.z)

    @cached_property
    def _totals(self) -> Totals | None:
        return add_up(self.tallies, self.role.reading.part_unit)

    @cached_property
    def part_loss(self) -> float:
        """The least loss that would have to be allowed for no class or channel to count as lost."""
        worst = 0.0 if self._totals is None else float(self._totals.least_loss.max())
        return worst if worst > LOST_WHOLE else worst / self.role.reading.leeway

    def lost_parts(self, allowed: float) -> list[str]:
        """In words, the worst first."""
        if (totals := self._totals) is None:
            return []
        limit = max(min(allowed * self.role.reading.leeway, LOST_WHOLE), allowed, 1e-6)
        lost = np.flatnonzero(totals.least_loss > limit)
        return [
            self.role.reading.describe_part(totals.keys[at].item(), totals.kept[at], totals.total[at], self.role.names)
            for at in lost[np.argsort(-totals.least_loss[lost], kind="stable")]
        ]

    def unseen_classes(self) -> list[str]:
        seen = set() if self._totals is None else set(self._totals.keys.tolist())
        return [
            class_name(key, self.role.names) for key in self.role.reading.classes or self._named() if key not in seen
        ]

    def _named(self) -> Sequence[int]:
        """A list of detections does not show how many classes there are."""
        return sorted(self.role.names) if self.role.task == "detect" else ()

    @property
    def plain_error(self) -> float:
        """For a handful of samples, in which one faint answer that wavers must not pass for a broken model."""
        if not self.role.reading.flips_are_rare:
            return smooth_error(self.tallies)
        agreeing, total = sum(tally.agreeing for tally in self.tallies), sum(tally.total for tally in self.tallies)
        return float(
            max(smooth_error(self.tallies, _ANSWERS_IN_FAVOUR), (total - agreeing) / (total + _ANSWERS_IN_FAVOUR))
        )

    @property
    def expected_loss(self) -> float:
        """A cautious estimate of the agreement that would be lost on other samples."""
        smooth = smooth_error(self.tallies)
        if self.agreement is None:
            return smooth
        counted, doubt = 1 - self.agreement.value, standard_error(self.tallies)
        if not self.role.reading.flips_are_rare:
            return counted + doubt / 2
        if sum(tally.total for tally in self.tallies) < _MANY_ANSWERS:
            return max(smooth, (smooth + counted) / 2)
        # There are enough answers for the count to correct the smooth error, which errs on the high side.
        return max(smooth / 2, min(max(smooth, counted), counted + 2 * doubt))


class Score:
    def __init__(self, roles: Sequence[Role], rows: Sequence[Sequence[Tally]], z: float = Z) -> None:
        """A row has one sample's tally for each role."""
        columns = [role.reading.together([row[at] for row in rows]) for at, role in enumerate(roles)]
        self.rows = [[column[at] for column in columns] for at in range(len(rows))]
        self.by_role = [RoleScore(role, column, z) for role, column in zip(roles, columns, strict=True)]

    @property
    def worst(self) -> Agreement | None:
        found = [each.agreement for each in self.by_role if each.agreement is not None]
        if not found:
            return None
        lowest = min(found, key=lambda agreement: agreement.value)
        return Agreement(lowest.value, min(a.low for a in found), min(a.high for a in found), lowest.samples)

    def faults(self) -> Iterator[Fault]:
        for sample, row in enumerate(self.rows):
            for each, tally in zip(self.by_role, row, strict=True):
                if tally.fault:
                    yield Fault(sample, each.role, tally.fault)

    @property
    def error(self) -> float:
        return max((smooth_error(each.tallies) for each in self.by_role), default=0.0)

    @property
    def plain_error(self) -> float:
        return max((each.plain_error for each in self.by_role), default=0.0)

    @property
    def expected_loss(self) -> float:
        """What a search must keep within the budget: all that the verdict will look at."""
        losses = [loss for each in self.by_role for loss in (each.expected_loss, each.part_loss)]
        return max([0.0, *losses, float(any(self.faults()))])

    def worst_samples(self, sizes: Sequence[int] | int = 1) -> list[int]:
        """The samples' indices: those with a fault, and then those that add most to the error."""
        shares = [
            np.array([tally.error / weight + 1e9 * bool(tally.fault) for tally in each.tallies])
            for each in self.by_role
            for weight in [sum(tally.weight for tally in each.tallies) or 1]
        ]
        return list(np.argsort(-np.sum(shares, axis=0) / sizes, kind="stable").tolist()) if shares else []
