"""A variant's answers on the held-out samples, drawn until they settle its verdict, and what that verdict says."""

import math
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from onnxhone.measure.metrics.paired import Labelled
from onnxhone.measure.reference import Reference, keep
from onnxhone.measure.roles import NON_NUMBERS, Role
from onnxhone.measure.score import LOST_WHOLE, Score
from onnxhone.measure.stand_in import try_stand_in
from onnxhone.measure.tally import FEWEST_SAMPLES, Z_AGAIN, Tally
from onnxhone.measure.tasks.drawing import Scene, side_by_side
from onnxhone.measure.tasks.reading import Reading
from onnxhone.model.tensors import Array
from onnxhone.pipeline.judging.judge import Judge
from onnxhone.pipeline.judging.remedies import remedy
from onnxhone.pipeline.results import Measurement, OutputResult, SampleResult, Verdict
from onnxhone.samples.feeds import Run, Sample
from onnxhone.samples.pool import count, some

_WORST_SAMPLES = 6
_PARTS_NAMED = 3

Harm = tuple[bool, float, bool, float]


def _drawing(role: Role, reference: Reference, index: int, variant: Reference) -> bytes | None:
    sample = reference.samples[index]
    scene = Scene(sample.read(), sample.picture() if sample.picture else None)
    ours, theirs = role.answer(reference.expected(index)), role.answer(variant.expected(0))
    if role.where is not None and ours.shape != theirs.shape:
        return None
    images = [image for answer in (ours, theirs) if (image := role.reading.draw(answer, ours, scene))]
    return side_by_side(images) if len(images) == 2 else None


class HeldOutCheck:
    """An `exact` variant has been shown to give the original's values already, so it can only fail here."""

    def __init__(self, run: Run, judge: Judge, exact: bool, draws: bool = True) -> None:
        assert judge.held_out is not None
        self._run, self._judge, self._exact, self._roles = run, judge, exact, judge.judging_roles
        self._limit = judge.options.min_agreement
        self._drawn = next((role for role in self._roles if role.reading.draws), None)
        self._places: list[tuple[Reference, int]] = []
        self._worst: dict[int, tuple[Harm, list[Array]]] = {}  # The outputs to draw, by the sample's place.
        self._lock = threading.Lock()
        self._answered = judge.labels.blank() if judge.labels and draws else None
        self._labelled: Labelled | None = None
        self._labels_failure = ""
        self._score = self._look(judge.held_out)
        self._fooled = set() if exact else judge.stand_in.fools
        look = 0
        while draws and self._is_open and (more := judge.further(look)):
            self._score, look = Score(self._roles, [*self._score.rows, *self._look(more).rows], Z_AGAIN), look + 1
            self._fooled = self._fooled and self._fooled & try_stand_in(more, self._roles, 1 - self._limit).fools
        if judge.labels and self._answered:
            self._labelled, self._labels_failure = judge.labels.compare(self._answered, run)

    def _look(self, reference: Reference) -> Score:
        watch = partial(self._watch, len(self._places))
        self._places += [(reference, index) for index in range(len(reference.samples))]
        return reference.score(self._run, self._roles, "Judging on held-out samples", watch)

    def _watch(self, start: int, index: int, got: list[Array], tallies: list[Tally]) -> None:
        if self._answered:
            self._answered.note(self._sample(start + index), got)
        if not self._drawn:
            return
        with self._lock:
            self._worst[start + index] = _harm(tallies), got
            if len(self._worst) > _WORST_SAMPLES:
                del self._worst[min(self._worst, key=lambda place: (self._worst[place][0], -place))]

    def _sample(self, place: int) -> Sample:
        reference, index = self._places[place]
        return reference.samples[index]

    @property
    def _is_open(self) -> bool:
        return not self._judge.random_roles and self._decide()[0] in ("provisional", "unverified")

    def _failure(self) -> str:
        score, allowed = self._score, 1 - self._limit
        if faults := [fault for fault in score.faults() if fault.what in NON_NUMBERS or allowed < LOST_WHOLE]:
            first = min(faults, key=lambda fault: fault.what not in NON_NUMBERS)
            labels = list(
                dict.fromkeys(self._sample(fault.sample).label for fault in faults if fault.what == first.what)
            )
            if first.what in NON_NUMBERS or len(labels) < len(score.rows) / 2:
                where = f"{len(labels)} of {count(len(score.rows), 'sample')}: {some(labels, _PARTS_NAMED)}"
                return f"it gives {first.what} in {first.role.label} on {where}"
        reasons = []
        if (worst := score.worst) is not None and (worst.high < self._limit or faults):
            role = next(each.role for each in score.by_role if each.agreement and each.agreement.value == worst.value)
            guess = f", if {role.label} is read as {role.task} (--task names the right reading)" * role.is_second
            reasons.append(f"it keeps {worst.value:.1%} of the answers{guess}, and {self._limit:.1%} are needed")
        for each in score.by_role:
            if lost := each.lost_parts(allowed):
                rest = f"; {len(lost) - _PARTS_NAMED} more" * (len(lost) > _PARTS_NAMED)
                return ". ".join([*reasons, f"{each.role.label} loses {'; '.join(lost[:_PARTS_NAMED])}{rest}"])
        return "".join(reasons)

    def _decide(self) -> tuple[Verdict, str]:
        score, worst = self._score, self._score.worst
        if failure := ". ".join(filter(None, (self._failure(), self._labels_failure))):
            return "fail", failure
        if self._exact:
            return "pass", ""
        if random := self._judge.random_roles:
            return "unverified", f"the original gives another {random[0].label} on every run"
        own = [each for each in score.by_role if not each.role.is_second]
        silent = [each.role for each in own if each.agreement is None and each.role.must_vary]
        if silent or worst is None:
            where, needs = ", ".join(role.label for role in silent), (silent[0].reading if silent else Reading).needs
            return "unverified", f"no held-out sample gives an answer in {where or 'any output'}; add {needs}"
        fewest = min((each.agreement.samples for each in own if each.agreement), default=0)
        if self._fooled and len(score.rows) >= FEWEST_SAMPLES:
            role = self._roles[min(self._fooled)]
            other_task = ", or name another --task" * (role.task != "tensor")
            return "unverified", (
                f"read as {role.task}, {role.label} is so alike on all the held-out samples that a model which ignores "
                f"its input would pass; add samples with other answers{other_task}"
            )
        if worst.low >= self._limit and fewest >= FEWEST_SAMPLES:
            return "pass", ""
        tried = len(score.rows)
        needed = replace(worst, samples=min(worst.samples, fewest)).samples_to_settle(self._limit, tried)
        return "provisional", f"too few samples to be sure; about {needed} held-out ones would settle it"

    def _accepted_at(self) -> float | None:
        worst = self._score.worst
        faults = {fault.what for fault in self._score.faults()}
        if worst is None or faults.intersection(NON_NUMBERS) or self._labels_failure.startswith("it gives NaN"):
            return None
        highest = min(worst.value, 1 - LOST_WHOLE * bool(faults), *(1 - each.part_loss for each in self._score.by_role))
        if self._labelled and self._labels_failure:
            highest = min(highest, self._labelled.kept)
        return max(math.floor(highest * 1000), 1) / 1000

    def _sample_result(self, place: int) -> SampleResult:
        kept = min((tally.agreeing / tally.total for tally in self._score.rows[place] if tally.total), default=None)
        sample, drawing = self._sample(place), None
        if self._drawn and place in self._worst:
            variant = Reference([sample], [keep(self._worst[place][1])])
            drawing = partial(_drawing, self._drawn, *self._places[place], variant)
        return SampleResult(sample.label, kept, sample.picture, drawing)

    def measurement(self, blank: Measurement, is_half: bool) -> Measurement:
        (verdict, reason), score = self._decide(), self._score
        worst = sorted(range(len(score.rows)), key=lambda place: _harm(score.rows[place]), reverse=True)[
            :_WORST_SAMPLES
        ]
        notes = list(blank.notes)
        if verdict == "fail" and not self._exact:
            reason += remedy(self._judge.subject, self._sample(worst[0]), is_half)
        elif self._is_open and self._judge.dataset.reserve.first(1) and len(score.rows) >= self._judge.most_held_out:
            notes.append(
                f"the draw stopped at its cap of {len(score.rows)} held-out samples; raise --calib-limit for more"
            )
        outputs = [
            OutputResult(
                each.role.label, each.role.task, each.agreement, each.lost_parts(1 - self._limit), each.unseen_classes()
            )
            for each in score.by_role
            if each.agreement or not each.role.is_second or each.lost_parts(1 - self._limit)
        ]
        return replace(
            blank,
            verdict=verdict,
            reason=reason,
            agreement=score.worst if verdict != "unverified" else None,
            outputs=outputs,
            worst_samples=list(map(self._sample_result, worst)),
            notes=notes,
            labelled=self._labelled,
            accepted_at=self._accepted_at() if verdict == "fail" else None,
        )


def _harm(tallies: Sequence[Tally]) -> Harm:
    """A fault comes first, then the answers lost, and then how far the rest moved."""
    lost = sum((each.total - each.agreeing) / max(each.total, 1) for each in tallies)
    moved = sum(each.error / max(each.weight, 1) for each in tallies)
    return any(each.fault for each in tallies), lost, any(each.total for each in tallies), moved
