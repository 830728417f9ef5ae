"""One model's variants: each is made, written aside, judged, and only then given its name."""

import copy
import math
import shlex
from collections.abc import Iterator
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
from onnxhone.model.opsets import opset_of, with_opset
from onnxhone.model.shapes import infer_shapes
from onnxhone.model.tensors import is_being_read
from onnxhone.options import Options
from onnxhone.pipeline import fitting, verdict
from onnxhone.pipeline.notes import INTEGER_KERNELS, notes_on
from onnxhone.pipeline.original import Original, targets_of
from onnxhone.pipeline.outputs.clearing import make_way
from onnxhone.pipeline.outputs.destination import refuse_destination
from onnxhone.pipeline.outputs.shelf import Shelf
from onnxhone.pipeline.previews import previews
from onnxhone.pipeline.results import BuildResult, Measurement, VariantResult
from onnxhone.precision import retype
from onnxhone.precision.plan import Plan
from onnxhone.precision.planner import Quantized, Request, has_wide_weights, opset_needed, quantize
from onnxhone.precision.replay import fitted
from onnxhone.precision.search.selection import Selection
from onnxhone.simplify import Stats, simplify, simplify_checked
from onnxhone.targets.loading import load_fault
from onnxhone.targets.ort import RuntimeFailure, kernels_run
from onnxhone.targets.runtimes import ONNX_RUNTIME
from onnxhone.targets.table import combined

REJECTED = "rejected"
_SMALL_CONSTANT = 1024  # Bytes: enough for the arithmetic on shapes.
_IO_TYPES = {"fp16": ir.DataType.FLOAT16, "fp32": ir.DataType.FLOAT}
# These bear on neither the samples, the original's answers nor the simplified model.
VARIANT_OPTIONS = (
    *("exclude", "include", "activation_type", "weight_type", "per_channel", "format", "calibration", "block_size"),
    *("search", "time_limit", "plan", "io_types", "save_as_external_data"),
)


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
        self.original = Original(source, options)
        self.selection = Selection.of(self.original.model, listed(options.exclude), listed(options.include))

    def _plan_in(self, options: Options) -> Plan | None:
        return fitting.fitted_plan(Plan.read(Path(options.plan)), options, self.target) if options.plan else None

    def varied(self, options: Options) -> "Job":
        """A job that keeps the work done so far, for options that differ only in VARIANT_OPTIONS."""
        job = copy.copy(self)
        job.options, job.plan = options, self._plan_in(options)
        job.selection = Selection.of(self.original.model, listed(options.exclude), listed(options.include))
        return job

    def refuse_impossible(self, variant: str, output: Path) -> None:
        """Before any work, and before any file is written."""
        refuse_destination(output, self.source, self.original.as_loaded)
        fitting.refuse_unfit(variant, self.options, self.target)
        if self.plan is not None and self.plan.variant != variant:
            raise OnnxhoneError(
                f"the plan is for {self.plan.variant}, not {variant}", f"ask for {self.plan.variant} alone"
            )
        if variant == "int8-static" and not self.original.dataset.calibration:
            raise OnnxhoneError("int8-static needs samples to measure ranges on", "give --data, or use int8-dynamic")
        if variant == "int8-static" and self.options.check and self.original.why_not_runnable:
            raise OnnxhoneError(
                f"int8-static needs to run the model. {self.original.why_not_runnable}", "use int8-dynamic"
            )
        if variant.startswith("int"):
            operators = {node.op_type for node in all_nodes(self.slim[0].graph)}
            quantized = operators & {*INTEGER_KERNELS, "DequantizeLinear"}
            if quantized and not has_wide_weights(self._wide):
                raise OnnxhoneError(
                    f"the model is quantized already: it has {min(quantized)}", "start from the fp32 original"
                )
        needed, operator = opset_needed(self.slim[0], variant, has_data=True)
        if variant in ("int8-static", "int8-dynamic") and needed > (self.options.opset or math.inf):
            raise OnnxhoneError(
                f"{variant} needs {operator}, from opset {needed}", f"give --opset {needed}, or use int8-weights"
            )

    @property
    def _simplifying(self) -> dict[str, Any]:
        return {"fixed_shapes": bool(self.options.input_shapes), "skip": self.target.skipped_rules}

    @cached_property
    def _at_opset(self) -> int | None:
        return fitting.opset_for(self.original.model, self.options, self.target)

    def _unsimplified(self) -> ir.Model:
        return with_opset(self.original.model, self._at_opset or opset_of(self.original.model)).clone()

    @cached_property
    def slim(self) -> tuple[ir.Model, Stats]:
        return self._simplified()

    def _simplified(self, size_threshold: int | None = None) -> tuple[ir.Model, Stats]:
        original, shapes = self.original, self.options.data_options().sample_shapes
        how: dict[str, Any] = self._simplifying | {"size_threshold": size_threshold}
        if not self.options.check:
            model = self._unsimplified()
            return model, simplify(model, **how)
        if original.why_not_runnable is None:
            original.roles  # noqa: B018  (Samples that the model rejects stop the job here.)
        feeds = [sample.read() for sample in original.dataset.calibration[:1] if original.why_not_runnable is None]
        progress.say("simplifying")
        return simplify_checked(original.model, feeds, opset=self._at_opset, sample_shapes=shapes, **how)

    @cached_property
    def _wide(self) -> ir.Model:
        """The simplified model, computing in fp32."""
        model = self.slim[0]
        if retype.needs_widening(model):
            model = retype.widened(model)
            simplify(model, **self._simplifying)
        return model

    def _quantize(self, variant: str) -> Quantized:
        options, original, model = self.options, self.original, self._wide
        runnable = not options.check or original.why_not_runnable is None
        samples = original.calibration if runnable else ()
        needed, _ = opset_needed(model, variant, bool(samples), self.target)
        if opset_of(model) < needed and not options.opset:
            model = with_opset(model, needed)
            simplify(model, **self._simplifying)
        if self.plan is not None:
            fitting.refuse_unfit_plan(fitted(self.plan, original.model, model), model, self.target, self.selection)
        searching = bool(samples) and options.search and self.plan is None
        request = Request(
            variant,
            self.target,
            options.settings(),
            self.selection,
            options.block_size,
            samples,
            self.plan,
            not (samples and options.check and original.random_roles),
            original.roles if searching else (),
            lambda: original.padded_calibration,
            options.min_agreement,
            options.time_limit,
            may_clip=options.calibration is None,
            original=original.model,
        )
        return quantize(model, request)

    @property
    def _io_type(self) -> ir.DataType | None:
        return _IO_TYPES.get(self.plan.settings.io_types if self.plan else self.options.io_types)

    def _candidates(self, variant: str) -> Iterator[_Candidate]:
        """The variant, and then what may stand in for it if it is larger than the original."""
        slim, stats = self.slim
        exact = stats.checked and self._io_type is None
        if variant == "fp32":
            yield _Candidate(self._wide.clone(), exact=exact and self._wide is slim)
            return
        if variant != "slim":
            quantized = self._quantize(variant)
            yield _Candidate(quantized.model, quantized)
            changes_type = variant == "fp16" and self._wide is not slim and not retype.has_half(slim)
            if self.plan is not None or changes_type:  # Then size is not what the user is after.
                return
        yield _Candidate(slim.clone(), exact=exact, instead="" if variant == "slim" else "the simplified model")
        model, stats = self._simplified(_SMALL_CONSTANT)
        yield _Candidate(model, exact=exact and stats.checked, instead="simplified without folding large constants")
        yield _Candidate(self._unsimplified(), exact=exact and not self._at_opset, instead="the original graph")

    def _write(self, model: ir.Model, draft: Draft) -> None:
        sparse = was_sparse(self.original.as_loaded) and self.target.runtime_operators
        draft.write(model, self.options.save_as_external_data, sparse)

    def _first_that_fits(self, variant: str, draft: Draft) -> _Candidate:
        """Leaves it in the draft. Where the options make every candidate larger, it is the smallest."""
        tried = []
        for candidate in self._candidates(variant):
            if self._io_type is not None:
                retype.convert_interface(candidate.model, self._io_type)
            fitting.finish(candidate.model, self.target)
            self._write(candidate.model, draft)
            if draft.size > self.original.size_bytes and variant != "fp32":
                fitting.strip(candidate.model, self.original.as_loaded, self.target)
                self._write(candidate.model, draft)
            if draft.size - draft.layout_bytes <= self.original.size_bytes or variant == "fp32":
                return candidate
            tried.append((draft.size, candidate))
        _, smallest = min(tried, key=lambda pair: pair[0])
        self._write(smallest.model, draft)
        return smallest

    def make(self, variant: str, output: Path, shelf: Shelf | None = None) -> VariantResult:
        progress.say(f"making {variant}")
        with Draft(output) as draft:
            candidate = self._first_that_fits(variant, draft)
            plan = candidate.quantized.plan if candidate.quantized else None
            size = draft.size / self.original.size_bytes
            result = VariantResult(variant, output, "unverified", "the check was skipped", draft.size, size, plan=plan)
            result = self._judged(result, draft.path, candidate)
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
                self.original.unload()
            result = replace(result, path=draft.publish(path.parent), plan_path=plan_path)
        notes = notes_on(result, candidate.quantized, stale=None if result.ok or not output.exists() else output)
        if candidate.instead:
            notes.insert(0, f"{variant} would be larger than the original, so this is {candidate.instead}")
        return replace(result, notes=notes, accepting_flags=self._accepting_flags(result))

    def _contract(self) -> Contract:
        if self._io_type is None:
            return self.original.contract
        model = self.original.model.clone()
        infer_shapes(model)
        retype.convert_interface(model, self._io_type)
        return Contract.of(model)

    def _faults(self, written: ir.Model) -> list[str]:
        """What is wrong with the file, as far as that shows without a run."""
        original, check = self.original, self.options.check
        # A run on another runtime shows more than its rules do.
        unrun = [target for target in self.targets if not check or (target.runtime is ONNX_RUNTIME and target.is_timed)]
        found = [fitting.broken_rules(written, original.as_loaded, target) for target in unrun]
        if check:
            return [*verdict.faults(written, self._contract(), original), *filter(None, found)]
        return list(filter(None, [load_fault(written, lambda: original.as_loaded), *found]))

    def _judged(self, result: VariantResult, path: Path, candidate: _Candidate) -> VariantResult:
        written = load(path)
        if faults := self._faults(written):
            return replace(result, verdict="fail", reason="; ".join(faults))
        if not self.options.check:
            return result
        measurements = [
            verdict.measure(path, written, self.original, target, candidate.exact) for target in self.targets
        ]
        worst, reason = verdict.overall(measurements)
        integer_layers = self._integer_layers(path, measurements[0]) if result.variant.startswith("int") else None
        return replace(result, verdict=worst, reason=reason, measurements=measurements, integer_layers=integer_layers)

    def _integer_layers(self, path: Path, measurement: Measurement) -> int | None:
        counted = measurement.speedup is not None and self.targets[0].runtime is ONNX_RUNTIME
        reference = self.original.held_out or self.original.generated if counted else None
        try:
            kernels = kernels_run(path, reference.samples[0].read()) if reference else None
        except RuntimeFailure:
            return None
        return None if kernels is None else sum(kernels[name] for name in INTEGER_KERNELS)

    def _accepting_flags(self, result: VariantResult) -> str:
        if result.ok or result.accepted_at is None:
            return ""
        replay = ["--plan", str(result.plan_path)] if result.plan_path else []
        return shlex.join([*replay, "--min-agreement", str(result.accepted_at)])

    def summary(self, variants: list[VariantResult]) -> BuildResult:
        original, dataset = self.original, self.original.dataset
        return BuildResult(
            original.name,
            original.size_bytes,
            self.options.min_agreement,
            dataset.description,
            len(dataset.calibration),
            len(dataset.held_out),
            variants,
            previews(original) if self.options.check else (),
        )
