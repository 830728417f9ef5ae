"""Finding the cheapest plan that holds the agreement, confirmed on the real kernels."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial

import onnx_ir as ir

from onnxhone import progress
from onnxhone.measure.latency import paired_latency
from onnxhone.measure.load import Load
from onnxhone.measure.reference import Reference
from onnxhone.measure.roles import Role
from onnxhone.measure.score import Score
from onnxhone.precision.calibrate.statistics import Statistics
from onnxhone.precision.graph.layers import Layer
from onnxhone.precision.plan import FP16_WEIGHTS, FP32, INT8_WEIGHTS, Form, Forms
from onnxhone.precision.search.candidates import Unit
from onnxhone.precision.search.choice import Choice, Chooser, forms_of
from onnxhone.precision.search.effort import Effort
from onnxhone.precision.search.sensitivity import Apply, Sensitivity
from onnxhone.samples.feeds import Run
from onnxhone.targets.ort import OnnxRuntime, RuntimeFailure
from onnxhone.targets.runtimes import Runtime
from onnxhone.targets.target import Target

Start = Callable[[Runtime | OnnxRuntime, Forms, int], AbstractContextManager[Run]]

_ROUNDS = 5  # Trials after one holds. More would close in on the limit, for a pass over the samples each.
_AIM, _CLOSE_ENOUGH = 0.88, 0.7  # Of the allowed loss. Aiming higher gains speed, and overshoots more often.
_NEGLIGIBLE = 0.04  # Of the allowed error. A group that costs less is not measured layer by layer.
_HOPE = 0.1  # Of the allowed error: what an unmeasured form is taken to cost at most, so that it gets a trial.
_REMEASURINGS = 5  # How often a choice may send for measurements before it must do with estimates.
_WORTH_SWITCHING = 1.03  # A finalist that wins by less may only have been lucky.
_FAR_SAFER = 3  # A finalist with this many times less error is worth what the timing cannot show.
_FAR_OFF, _FEWEST_TO_GIVE_UP = 3, 16  # Times the allowed loss, on at least so many samples.
_PADDING_LEEWAY = 1.5  # The padded batches are few, so their error is noisy.


@dataclass(frozen=True)
class Evidence:
    """What the search may look at."""

    reference: Reference
    roles: Sequence[Role]
    statistics: Statistics
    ort: OnnxRuntime
    padded: Reference | None = None
    load: Load = field(default_factory=Load)
    probed: Reference | None = None  # The answers of the graph that is searched, if it is not the one that is shipped.

    @cached_property
    def fitted_roles(self) -> list[Role]:
        return self.reference.fitted(self.roles)


@dataclass(frozen=True)
class _Trial:
    loss: float
    error: float
    score: Score | None

    @property
    def power(self) -> float:
        """The loss grows with the squared error where flips are rare, and with its root where every edge counts."""
        return 1.0 if self.loss < 2 * self.error else 1.6


def _is_noisier(limit: Form, form: Form) -> bool:
    return form.noise > limit.noise


def winning_place(speedups: Sequence[float], errors: Sequence[float]) -> int:
    """The first, unless another is clearly faster, or is as fast as can be told and far more accurate."""
    fastest = speedups.index(max(speedups)) if max(speedups) >= _WORTH_SWITCHING else 0
    level = [place for place, speedup in enumerate(speedups) if speedup * _WORTH_SWITCHING >= speedups[fastest]]
    safest = min(level, key=errors.__getitem__)
    return safest if speedups[safest] and errors[safest] * _FAR_SAFER < errors[fastest] else fastest


class Search:
    def __init__(
        self,
        model: ir.Model,
        layers: dict[str, Layer],
        apply: Apply,
        evidence: Evidence,
        effort: Effort,
        allowed_loss: float,
        allowed_error: float = math.inf,
        *,
        start: Start | None = None,
    ) -> None:
        """`start` loads a plan as it will be shipped, if that is not as the one graph that `apply` gives."""
        self._start: Start = start or (lambda runtime, forms, threads: runtime.load(apply(model, forms), threads))
        self.model, self.layers, self.apply, self.evidence, self.effort = model, layers, apply, evidence, effort
        self.allowed_loss, self.allowed_error = allowed_loss, allowed_error
        self._tried: dict[tuple[Form, ...], _Trial] = {}
        self._allowed = math.inf  # The estimated error within which the last settled choice was made.
        self.cut_short = False

    def confirm(self, choice: Choice) -> _Trial:
        key = tuple(choice.values())
        if key not in self._tried:
            self._tried[key] = self._run(choice)
        return self._tried[key]

    def _score(self, run: Run) -> Score:
        """Where samples are slow, a plan that is far off on the first few is spared the rest."""
        reference, roles, title = (
            self.evidence.reference,
            self.evidence.fitted_roles,
            f"Trying plan {len(self._tried) + 1}",
        )
        count = len(reference.samples)
        if not self.effort.is_slow(count) or count < 2 * _FEWEST_TO_GIVE_UP:
            return reference.score(run, roles, title)
        few = max(count // 4, _FEWEST_TO_GIVE_UP)
        first = reference.only(range(few)).score(run, roles, title)
        if first.worst and min(first.expected_loss / _FAR_OFF, 1 - first.worst.high) > self.allowed_loss:
            return first
        return Score(roles, [*first.rows, *reference.only(range(few, count)).score(run, roles, title).rows])

    def _run(self, choice: Choice) -> _Trial:
        evidence = self.evidence
        try:
            with self._start(evidence.ort, forms_of(choice), 1) as run:
                score = self._score(run)
                padded = evidence.padded.score(run, evidence.fitted_roles) if evidence.padded else Score([], [])
        except RuntimeFailure:
            return _Trial(1, 1, None)
        losses = (score.expected_loss, padded.error / _PADDING_LEEWAY, any(padded.faults()))
        return _Trial(max(*losses, score.error * self.allowed_loss / self.allowed_error), score.error, score)

    @cached_property
    def sensitivity(self) -> Sensitivity:
        """Measured on the samples that the first plan harmed most for their size, since those tell the layers apart."""
        forms, first = next(iter(self._tried.items()))
        samples = self.evidence.reference.samples[: len(first.score.rows) if first.score else None]
        sizes = [sum(array.size for array in sample.read().values()) for sample in samples]
        order = first.score.worst_samples([max(size, 1) for size in sizes]) if first.score else range(len(sizes))
        count = self.effort.probing_samples(min(sum(form.noise > 0 for form in forms), 2 * len(self.layers) + 8))
        return Sensitivity(
            self.model,
            self.layers,
            self.apply,
            (self.evidence.probed or self.evidence.reference).only(order[:count]),
            self.evidence.fitted_roles,
            self.evidence.statistics,
            self.effort,
            self.evidence.ort,
        )

    @property
    def measured(self) -> dict[Unit, dict[Form, float]]:
        return self.sensitivity.measured if "sensitivity" in vars(self) else {}

    def _estimate(self, choice: Choice) -> float:
        return sum(self.sensitivity.error(unit, form) for unit, form in choice.items())

    def _choose(self, chooser: Chooser, allowed: float) -> Choice:
        """A form may cure a layer's particular trouble, so it gets the benefit of the doubt until it is measured."""
        sensitivity = self.sensitivity

        def hopeful(unit: Unit, form: Form) -> float:
            error = sensitivity.error(unit, form)
            return error if form in sensitivity.measured.get(unit, ()) else min(error, _HOPE * allowed)

        for _ in range(_REMEASURINGS):
            if not sensitivity.measure(chooser.within(hopeful, allowed), _NEGLIGIBLE * allowed):
                break
        return chooser.within(sensitivity.error, allowed)

    def settle(self, chooser: Chooser, choice: Choice) -> Choice:
        """Starting from a choice, close in on the cheapest that holds."""
        best: Choice | None = None
        tried: list[Choice] = []
        while True:
            tried.append(choice)
            loss = self.confirm(choice).loss
            if loss <= self.allowed_loss or not any(form.noise for form in choice.values()):
                best = choice
                if len(tried) == 1 or loss > _CLOSE_ENOUGH * self.allowed_loss:
                    break
            self.cut_short = self.effort.is_late
            if self.cut_short or (best is not None and len(tried) >= _ROUNDS):
                break
            choice = self._choose(chooser, self._next_allowance(tried) if len(tried) < 2 * _ROUNDS else 0)
            if best is not None and choice in tried:
                break
        result = self._safe(chooser) if best is None else best
        self._allowed = self._estimate(result) if self.measured and result != chooser.fastest() else math.inf
        return result

    def _safe(self, chooser: Chooser) -> Choice:
        """With no time left to find the fragile layers, all of them step back together until the plan holds."""
        for limit in (INT8_WEIGHTS, FP16_WEIGHTS):
            choice = chooser.without(partial(_is_noisier, limit)).fastest()
            if self.confirm(choice).loss <= self.allowed_loss:
                return choice
        return dict.fromkeys(chooser.prices, FP32)

    def _next_allowance(self, tried: Sequence[Choice]) -> float:
        """The estimated error at which the loss should come out just under what is allowed."""
        last = self.confirm(tried[-1])
        ratio = min(_AIM * self.allowed_loss / max(last.loss, 1e-12), 4)
        if len(tried) == 1:
            wanted = last.error * ratio**last.power
            self.sensitivity.measure(tried[0], _NEGLIGIBLE * wanted)
            # A ruinous plan's error saturates, so it says little about how far the estimates overshoot.
            scaled = self._estimate(tried[0]) * min(ratio**last.power, 0.8)
            return float(scaled if last.error < 0.1 else min(scaled, 2 * wanted))
        points = [(self._estimate(choice) + 1e-30, self.confirm(choice).loss + 1e-12) for choice in tried]
        (first, first_loss), (estimate, loss) = points[0], points[-1]
        slope = math.log(first_loss / loss) / math.log(first / estimate) if first > 1.5 * estimate else 1
        allowed: float = estimate * ratio ** (1 / min(max(slope, 0.4), 1))
        holds = max((at for at, loss in points if loss <= self.allowed_loss), default=0)
        fails = min(at for at, loss in points if loss > self.allowed_loss)
        if not holds:  # Each miss makes the next step bolder.
            return min(allowed, fails * 0.8 ** (len(tried) - 1))
        return allowed if 1.05 * holds < allowed < 0.9 * fails else math.sqrt(holds * fails)

    def fastest_of(self, settled: Choice, rivals: Sequence[Chooser], target: Target) -> Choice:
        """Estimates of cost are rough, so a few plans that other estimates favour are timed against the settled one."""
        if self.effort.is_late:
            return settled
        finalists = {tuple(settled.values()): (settled, rivals[0])} if rivals else {}
        for chooser in rivals:
            choice = (
                chooser.fastest()
                if math.isinf(self._allowed)
                else chooser.within(self.sensitivity.error, self._allowed)
            )
            finalists.setdefault(tuple(choice.values()), (choice, chooser))
        if len(finalists) < 2:
            return settled
        choices = [choice for choice, _ in finalists.values()]
        errors = [self._estimate(choice) if self.measured else 0 for choice in choices]
        if not (place := winning_place(self._speedups(choices, target), errors)):
            return settled
        choice, chooser = list(finalists.values())[place]
        winner = self.settle(chooser, choice)
        if (self.cut_short and winner != choice) or self.confirm(winner).loss > self.allowed_loss:
            return settled
        if winner == choice:
            return winner
        # It gave up layers since it was timed.
        return winner if self._speedups([settled, winner], target)[1] >= 1 else settled

    def _speedups(self, choices: Sequence[Choice], target: Target) -> list[float]:
        """Relative to one of them. A plan that the runtime cannot run gets 0, and loses to any that it can."""
        load = self.evidence.load
        feed, runs = load.feed(self.evidence.reference.samples), {}
        with ExitStack() as loaded:
            for index, choice in enumerate(progress.track(choices, "Timing the finalists")):
                with suppress(RuntimeFailure):
                    run = loaded.enter_context(self._start(target.runtime, forms_of(choice), load.threads))
                    run(feed)
                    runs[index] = run
            try:
                timed = dict(zip(runs, paired_latency(list(runs.values()), feed), strict=True)) if runs else {}
            except RuntimeFailure:
                timed = {}
        bonus = 1 if 0 in timed else _WORTH_SWITCHING
        return [bonus * timed[index].speedup if index in timed else 0 for index in range(len(choices))]
