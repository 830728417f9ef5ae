"""One model's variants: each is made, written aside, judged, and only then given its name."""

import copy
import math
import shlex
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from onnxhone import progress
from onnxhone.arguments import listed
from onnxhone.errors import OnnxhoneError
from onnxhone.model.io.load import Source, load
from onnxhone.model.io.save import Draft
from onnxhone.model.operators import INTEGER_KERNELS
from onnxhone.model.tensors import is_being_read
from onnxhone.options import Options
from onnxhone.pipeline import fitting
from onnxhone.pipeline.budget import Budget, float_weights
from onnxhone.pipeline.judging import verdict
from onnxhone.pipeline.judging.judge import Judge
from onnxhone.pipeline.judging.previews import previews
from onnxhone.pipeline.maker import Candidate, Maker, Wishes
from onnxhone.pipeline.notes import notes_on
from onnxhone.pipeline.outputs.outlet import Drafts, Outlet
from onnxhone.pipeline.outputs.shelf import Shelf
from onnxhone.pipeline.results import BuildResult, Measurement, VariantResult
from onnxhone.pipeline.subject import Subject
from onnxhone.precision.plan import Plan
from onnxhone.precision.search.selection import Selection
from onnxhone.precision.variants import VARIANTS, Variant
from onnxhone.targets.ort import RuntimeFailure, kernels_run
from onnxhone.targets.releases import oldest_release
from onnxhone.targets.table import targets_of
from onnxhone.targets.target import combined

REJECTED, _SKIPPED = "rejected", "the check was skipped"
_SECOND_AIM = 1 / 3  # Of the allowed loss. Higher keeps more speed, and fails a second time more often.


class Job:
    def __init__(self, graph: Source, options: Options, outlet: Outlet | None = None) -> None:
        self.outlet, self.targets = outlet or Outlet(graph), targets_of(options)
        self.target = combined(self.targets)
        plan = self._plan_in(options)
        self.judge = self._judge_of(graph, options)
        self.subject, self.maker = self.judge.subject, Maker(self.judge, self.targets)
        self.wishes = self._wishes_in(options, plan)

    def _judge_of(self, graph: Source, options: Options) -> Judge:
        return Judge(Subject(graph, options, self.target.ort))

    def _plan_in(self, options: Options) -> Plan | None:
        return fitting.fitted_plan(Plan.read(Path(options.plan)), options, self.target) if options.plan else None

    def _wishes_in(self, options: Options, plan: Plan | None) -> Wishes:
        return Wishes(options, plan, Selection.of(self.subject.model, listed(options.exclude), listed(options.include)))

    @property
    def options(self) -> Options:
        return self.wishes.options

    def varied(self, options: Options) -> "Job":
        """A job that keeps the work done so far, for options that differ only in those that are `per_variant`."""
        job = copy.copy(self)
        job.wishes = self._wishes_in(options, self._plan_in(options))
        return job

    def refuse_impossible(self, variant: Variant, output: Path) -> None:
        """Before any work, and before any file is written."""
        self.outlet.refuse(variant, output, self.subject.as_loaded, self.options)
        fitting.refuse_unfit(variant, self.options, self.target)
        if (
            (budget := Budget.of(self.options))
            and budget.milliseconds
            and not (self.options.check and self.target.is_timed)
        ):
            why = f"there is no {self.target.absent_hardware} here" if self.options.check else "the check is skipped"
            raise OnnxhoneError(f"--max-latency cannot be measured, since {why}", "leave it out")
        if (plan := self.wishes.plan) is not None and plan.variant != variant.name:
            raise OnnxhoneError(f"the plan is for {plan.variant}, not {variant.name}", f"ask for {plan.variant} alone")
        self._refuse_unfit(variant)
        if self.options.check and self.options.batch_size > 1:
            self.judge.load  # noqa: B018  (A model that takes no such batch stops the job here.)

    def worth_trying(self, ladder: list[Variant]) -> list[Variant]:
        """Those that the target takes, and whose weights alone are not over the budget; at least the smallest."""
        taken = []
        for variant in ladder:
            with suppress(OnnxhoneError):
                fitting.refuse_unfit(variant, self.options, self.target)
                taken.append(variant)
        budget, weights = Budget.of(self.options), self._float_weights()
        limit = budget.size_bytes if budget and budget.size_bytes else math.inf
        return [each for each in taken if weights * each.bits / 8 <= limit] or taken[-1:] or ladder

    def _float_weights(self) -> int:
        """How many there are, once simplified."""
        return float_weights(self.maker.slim[0])

    def _refuse_unfit(self, variant: Variant) -> None:
        self.maker.refuse_unfit(variant)

    def _write(self, variant: Variant, aim: float, drafts: Drafts) -> Candidate:
        """The first candidate that fits. Where the options make every one larger, it is the smallest."""
        (draft,), tried = drafts.values(), []
        for candidate in self.maker.candidates(variant, self.wishes, aim):
            if self.maker.write(candidate.model, variant, self.wishes, draft):
                return candidate
            tried.append((draft.size, candidate))
        _, smallest = min(tried, key=lambda pair: pair[0])
        self.maker.save(smallest.model, self.wishes, draft)
        return smallest

    def _loaded_of(self, drafts: Drafts) -> list[Draft]:
        """Those that an application loads, and whose size counts."""
        return list(drafts.values())

    def make(self, variant: Variant, output: Path, shelf: Shelf | None = None) -> VariantResult:
        progress.say(f"making {variant.name}")
        options, shelf = self.options, shelf or Shelf(output.parent)
        result = self._attempt(variant, output, shelf, options.min_agreement, is_last=options.time_limit is not None)
        if result is None:
            progress.say("the plan fell short on held-out samples, so searching again for a safer one")
            result = self._attempt(variant, output, shelf, 1 - _SECOND_AIM * (1 - options.min_agreement), is_last=True)
        assert result is not None
        return result

    def _attempt(self, variant: Variant, output: Path, shelf: Shelf, aim: float, is_last: bool) -> VariantResult | None:
        """None, with nothing written, if a plan that aims at a higher agreement might not fail as this one does."""
        with self.outlet.drafts(variant, output, self.options) as drafts:
            candidate = self._write(variant, aim, drafts)
            plan = candidate.quantized.plan if candidate.quantized else None
            size = sum(draft.size for draft in self._loaded_of(drafts))
            result = VariantResult(
                variant.name, output, "unverified", _SKIPPED, size, size / self.subject.size_bytes, plan=plan
            )
            result = self._judged(result, drafts, candidate)
            may_retry = plan is not None and not is_last and not result.ok and result.accepted_at is not None
            if may_retry and self.maker.searches(self.wishes):
                return None
            budget = Budget.of(self.options)
            if result.ok and budget and not budget.holds(result.size_bytes, result.milliseconds):
                result = replace(result, verdict="fail", reason=f"it is over the budget of {budget}")
            result = replace(result, path=output if result.ok else output.parent / REJECTED / output.name)
            if is_being_read(result.path):
                self.subject.run.unload()  # It maps the file, which Windows then refuses to replace.
            lossless = candidate.exact and result.verdict == "pass" and self._is_general
            result = replace(result, plan_path=self.outlet.publish(drafts, result, shelf, lossless, self.options))
        notes = notes_on(result, candidate.quantized, stale=None if result.ok or not output.exists() else output)
        notes += self._notes()
        if candidate.instead:
            notes.insert(0, f"{variant.name} would be larger than the original, so this is {candidate.instead}")
        return replace(result, notes=notes, accepting_flags=self._accepting_flags(result))

    @property
    def _is_general(self) -> bool:
        """Whether the simplified model can stand in for the original everywhere."""
        return not self.options.input_shapes and not self.maker.is_tailored

    def _notes(self) -> list[str]:
        """What holds for all the variants."""
        return self.maker.notes

    def _judged(self, result: VariantResult, drafts: Drafts, candidate: Candidate) -> VariantResult:
        (path,) = (draft.path for draft in drafts.values())
        written = load(path)
        result = replace(result, oldest_runtime=oldest_release(written))
        if faults := self.maker.faults(written, self.wishes):
            return replace(result, verdict="fail", reason="; ".join(faults))
        if not self.options.check:
            return result
        measurements = [verdict.measure(path, written, self.judge, target, candidate.exact) for target in self.targets]
        worst, reason = verdict.overall(measurements)
        integer_layers = self._integer_layers(path, measurements[0]) if VARIANTS[result.variant].is_integer else None
        return replace(result, verdict=worst, reason=reason, measurements=measurements, integer_layers=integer_layers)

    def _integer_layers(self, path: Path, measurement: Measurement) -> int | None:
        counted = measurement.speedup is not None and not self.target.child
        reference = self.judge.reference if counted else None
        try:
            kernels = kernels_run(path, self.target.ort, reference.samples[0].read()) if reference else None
        except RuntimeFailure:
            return None
        return None if kernels is None else sum(kernels[name] for name in INTEGER_KERNELS)

    def _accepting_flags(self, result: VariantResult) -> str:
        if result.ok or result.accepted_at is None:
            return ""
        replay = ["--plan", str(result.plan_path)] if result.plan_path else []
        return shlex.join([*replay, "--min-agreement", str(result.accepted_at)])

    def summary(self, variants: list[VariantResult]) -> BuildResult:
        subject, dataset = self.subject, self.judge.dataset
        return BuildResult(
            self.outlet.name,
            subject.size_bytes,
            self.options.min_agreement,
            dataset.description,
            len(dataset.calibration),
            len(dataset.held_out),
            variants,
            previews(self.judge) if self.options.check else (),
            load=self.judge.timed if self.options.check else None,
        )
