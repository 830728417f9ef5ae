"""One model's variants: each is made, written aside, judged, and only then given its name."""

import copy
import math
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxhone import progress
from onnxhone.arguments import listed
from onnxhone.errors import OnnxhoneError
from onnxhone.model.contract import Contract
from onnxhone.model.graph import all_nodes
from onnxhone.model.io.load import Source, load, was_sparse
from onnxhone.model.io.save import Draft
from onnxhone.model.operators import INTEGER_KERNELS
from onnxhone.model.opsets import opset_of, with_opset
from onnxhone.model.shape_specs import parse_shapes
from onnxhone.model.shapes import infer_shapes
from onnxhone.model.tensors import is_being_read
from onnxhone.options import Options
from onnxhone.pipeline import fitting, verdict
from onnxhone.pipeline.judge import Judge
from onnxhone.pipeline.notes import notes_on
from onnxhone.pipeline.outputs.clearing import make_way
from onnxhone.pipeline.outputs.destination import refuse_destination
from onnxhone.pipeline.outputs.shelf import Shelf
from onnxhone.pipeline.previews import previews
from onnxhone.pipeline.results import BuildResult, Measurement, VariantResult
from onnxhone.pipeline.subject import Subject
from onnxhone.precision import retype
from onnxhone.precision.plan import STATIC, Plan, Settings
from onnxhone.precision.planner import has_wide_weights, opset_needed, quantize
from onnxhone.precision.planning import Quantized, Request
from onnxhone.precision.search.selection import Selection
from onnxhone.precision.variants import VARIANTS, Variant
from onnxhone.samples.feeds import Sample
from onnxhone.simplify import Stats, simplify, simplify_checked
from onnxhone.targets.loading import load_fault
from onnxhone.targets.ort import RuntimeFailure, kernels_run
from onnxhone.targets.table import targets_of
from onnxhone.targets.target import Feature, combined

REJECTED, _SKIPPED = "rejected", "the check was skipped"
_SMALL_CONSTANT = 1024  # Bytes: enough for the arithmetic on shapes.
_SECOND_AIM = 1 / 3  # Of the allowed loss. Higher keeps more speed, and fails a second time more often.
_IO_TYPES = {"fp16": ir.DataType.FLOAT16, "fp32": ir.DataType.FLOAT}


@dataclass(frozen=True)
class _Candidate:
    model: ir.Model
    quantized: Quantized | None = None
    exact: bool = False
    instead: str = ""  # What it is, if not the variant that was asked for.


class Job:
    def __init__(self, source: Source, options: Options) -> None:
        self.source, self.options, self.targets = source, options, targets_of(options)
        self.target = combined(self.targets)
        self.plan = self._plan_in(options)
        self.subject = Subject(source, options, self.target.ort)
        self.judge = Judge(self.subject)
        self.selection = Selection.of(self.subject.model, listed(options.exclude), listed(options.include))

    def _plan_in(self, options: Options) -> Plan | None:
        return fitting.fitted_plan(Plan.read(Path(options.plan)), options, self.target) if options.plan else None

    def varied(self, options: Options) -> "Job":
        """A job that keeps the work done so far, for options that differ only in those that are `per_variant`."""
        job = copy.copy(self)
        job.options, job.plan = options, self._plan_in(options)
        job.selection = Selection.of(self.subject.model, listed(options.exclude), listed(options.include))
        return job

    def refuse_impossible(self, variant: Variant, output: Path) -> None:
        """Before any work, and before any file is written."""
        refuse_destination(output, self.source, self.subject.as_loaded)
        fitting.refuse_unfit(variant, self.options, self.target)
        name, subject = variant.name, self.subject
        if self.plan is not None and self.plan.variant != name:
            raise OnnxhoneError(
                f"the plan is for {self.plan.variant}, not {name}", f"ask for {self.plan.variant} alone"
            )
        if variant.insists_on == STATIC.name and not subject.dataset.calibration:
            raise OnnxhoneError(f"{name} needs samples to measure ranges on", "give --data, or use int8-dynamic")
        if variant.insists_on == STATIC.name and self.options.check and subject.run.failure:
            raise OnnxhoneError(f"{name} needs to run the model. {subject.run.failure}", "use int8-dynamic")
        if variant.is_integer:
            operators = {node.op_type for node in all_nodes(self.slim[0].graph)}
            quantized = operators & {*INTEGER_KERNELS, "DequantizeLinear"}
            if quantized and not has_wide_weights(self._wide):
                cause = f"the model is quantized already: it has {min(quantized)}"
                raise OnnxhoneError(cause, "start from the fp32 original")
        needed, operator = opset_needed(self.slim[0], variant, has_data=True)
        if variant.insists_on and needed > (self.options.opset or math.inf):
            hint = f"give --opset {needed}, or use int8-weights"
            raise OnnxhoneError(f"{name} needs {operator}, from opset {needed}", hint)

    @property
    def _simplifying(self) -> dict[str, Any]:
        return {"fixed_shapes": bool(self.options.input_shapes), "skip": self.target.skipped_rules}

    @cached_property
    def _at_opset(self) -> int | None:
        return fitting.opset_for(self.subject.model, self.options, self.target)

    def _unsimplified(self) -> ir.Model:
        return with_opset(self.subject.model, self._at_opset or opset_of(self.subject.model)).clone()

    @cached_property
    def slim(self) -> tuple[ir.Model, Stats]:
        return self._simplified()

    def _simplified(self, size_threshold: int | None = None) -> tuple[ir.Model, Stats]:
        subject, shapes = self.subject, parse_shapes(self.options.sample_shapes)
        how: dict[str, Any] = self._simplifying | {"size_threshold": size_threshold}
        if not self.options.check:
            model = self._unsimplified()
            return model, simplify(model, **how)
        if subject.run.failure is None:
            self.judge.roles  # noqa: B018  (Samples that the model rejects stop the job here.)
        feeds = [sample.read() for sample in subject.dataset.calibration[:1] if subject.run.failure is None]
        progress.say("simplifying")
        return simplify_checked(
            subject.model, feeds, opset=self._at_opset, sample_shapes=shapes, ort=subject.ort, **how
        )

    @cached_property
    def _wide(self) -> ir.Model:
        """The simplified model, computing in fp32."""
        model = self.slim[0]
        if retype.needs_widening(model):
            model = retype.widened(model)
            simplify(model, **self._simplifying)
        return model

    @property
    def _samples(self) -> Sequence[Sample]:
        return self.subject.calibration if not self.options.check or self.subject.run.failure is None else ()

    @property
    def _searches(self) -> bool:
        return bool(self._samples) and self.options.search and self.plan is None

    def _quantize(self, variant: Variant, aim: float) -> Quantized:
        options, judge, model, samples = self.options, self.judge, self._wide, self._samples
        needed, _ = opset_needed(model, variant, bool(samples), self.target)
        if opset_of(model) < needed and not options.opset:
            model = with_opset(model, needed)
            simplify(model, **self._simplifying)
        request = Request(
            variant,
            self.target,
            # Without a search, GPTQ is most of the job's time.
            Settings(compensation_span=768 if options.search else 128).under(options),
            self.selection,
            options.block_size,
            samples,
            self.plan,
            not (samples and options.check and judge.random_roles),
            judge.roles if self._searches else (),
            lambda: judge.padded_calibration,
            aim,
            options.time_limit,
            may_clip=options.calibration is None,
            original=self.subject.model,
        )
        return quantize(model, request)

    @property
    def _io_type(self) -> ir.DataType | None:
        return _IO_TYPES.get(self.plan.settings.io_types if self.plan else self.options.io_types)

    def _candidates(self, variant: Variant, aim: float) -> Iterator[_Candidate]:
        """The variant, and then what may stand in for it if it is larger than the original."""
        slim, stats = self.slim
        exact = stats.checked and self._io_type is None
        if variant.widens:
            yield _Candidate(self._wide.clone(), exact=exact and self._wide is slim)
            return
        if variant.bits < 32:
            quantized = self._quantize(variant, aim)
            yield _Candidate(quantized.model, quantized)
            changes_type = variant.bits == 16 and self._wide is not slim and not retype.has_half(slim)
            if self.plan is not None or changes_type:  # Then size is not what the user is after.
                return
        yield _Candidate(slim.clone(), exact=exact, instead="the simplified model" * (variant.bits < 32))
        model, stats = self._simplified(_SMALL_CONSTANT)
        yield _Candidate(model, exact=exact and stats.checked, instead="simplified without folding large constants")
        yield _Candidate(self._unsimplified(), exact=exact and not self._at_opset, instead="the original graph")

    def _write(self, model: ir.Model, draft: Draft) -> None:
        sparse = was_sparse(self.subject.as_loaded) and self.target.has(Feature.RUNTIME_OPERATORS)
        draft.write(model, self.options.save_as_external_data, sparse)

    def _first_that_fits(self, variant: Variant, aim: float, draft: Draft) -> _Candidate:
        """Leaves it in the draft. Where the options make every candidate larger, it is the smallest."""
        tried = []
        for candidate in self._candidates(variant, aim):
            if self._io_type is not None:
                retype.convert_interface(candidate.model, self._io_type)
            fitting.finish(candidate.model, self.target)
            self._write(candidate.model, draft)
            if draft.size > self.subject.size_bytes and not variant.widens:
                fitting.strip(candidate.model, self.subject.as_loaded, self.target)
                self._write(candidate.model, draft)
            if draft.size - draft.layout_bytes <= self.subject.size_bytes or variant.widens:
                return candidate
            tried.append((draft.size, candidate))
        _, smallest = min(tried, key=lambda pair: pair[0])
        self._write(smallest.model, draft)
        return smallest

    def make(self, variant: Variant, output: Path, shelf: Shelf | None = None) -> VariantResult:
        progress.say(f"making {variant.name}")
        options = self.options
        result = self._attempt(variant, output, shelf, options.min_agreement, is_last=options.time_limit is not None)
        if result is None:
            progress.say("the plan fell short on held-out samples, so searching again for a safer one")
            result = self._attempt(variant, output, shelf, 1 - _SECOND_AIM * (1 - options.min_agreement), is_last=True)
        assert result is not None
        return result

    def _attempt(
        self, variant: Variant, output: Path, shelf: Shelf | None, aim: float, is_last: bool
    ) -> VariantResult | None:
        """None, with nothing written, if a plan that aims at a higher agreement might not fail as this one does."""
        with Draft(output) as draft:
            candidate = self._first_that_fits(variant, aim, draft)
            plan = candidate.quantized.plan if candidate.quantized else None
            size = draft.size / self.subject.size_bytes
            result = VariantResult(variant.name, output, "unverified", _SKIPPED, draft.size, size, plan=plan)
            result = self._judged(result, draft.path, candidate)
            if plan is not None and not is_last and not result.ok and result.accepted_at is not None and self._searches:
                return None
            path = output if result.ok else output.parent / REJECTED / output.name
            plan_path = make_way(
                draft.path,
                path,
                self.source,
                shelf or Shelf(output.parent),
                verified=result.verdict in ("pass", "provisional"),
                lossless=candidate.exact and result.verdict == "pass" and not self.options.input_shapes,
                plan=plan,
            )
            if is_being_read(path):
                self.subject.run.unload()  # It maps the file, which Windows then refuses to replace.
            result = replace(result, path=draft.publish(path.parent), plan_path=plan_path)
        notes = notes_on(result, candidate.quantized, stale=None if result.ok or not output.exists() else output)
        if candidate.instead:
            notes.insert(0, f"{variant.name} would be larger than the original, so this is {candidate.instead}")
        return replace(result, notes=notes, accepting_flags=self._accepting_flags(result))

    def _contract(self) -> Contract:
        if self._io_type is None:
            return self.subject.contract
        model = self.subject.model.clone()
        infer_shapes(model)
        retype.convert_interface(model, self._io_type)
        return Contract.of(model)

    def _faults(self, written: ir.Model) -> list[str]:
        """What is wrong with the file, as far as that shows without a run."""
        subject, check = self.subject, self.options.check
        # A run on another runtime shows more than its rules do.
        unrun = [target for target in self.targets if not check or (not target.child and target.is_timed)]
        found = [fitting.broken_rules(written, subject.as_loaded, target) for target in unrun]
        if check:
            return [*verdict.faults(written, self._contract(), self.judge), *filter(None, found)]
        return list(filter(None, [load_fault(written, lambda: subject.as_loaded, subject.ort), *found]))

    def _judged(self, result: VariantResult, path: Path, candidate: _Candidate) -> VariantResult:
        written = load(path)
        if faults := self._faults(written):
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
            subject.name,
            subject.size_bytes,
            self.options.min_agreement,
            dataset.description,
            len(dataset.calibration),
            len(dataset.held_out),
            variants,
            previews(self.judge) if self.options.check else (),
        )
