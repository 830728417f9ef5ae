"""One model's variants: each is made, written aside, judged, and only then given its name."""

import copy
import math
import shlex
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
from onnxhone.model.load import Source, load
from onnxhone.model.opsets import opset_of, with_opset
from onnxhone.model.save import Draft, save_text
from onnxhone.model.shapes import infer_shapes
from onnxhone.model.tensors import is_being_read
from onnxhone.pipeline import fitting, verdict
from onnxhone.pipeline.notes import INTEGER_KERNELS, notes_on
from onnxhone.pipeline.options import Options
from onnxhone.pipeline.original import Original, targets_of
from onnxhone.pipeline.previews import previews
from onnxhone.pipeline.results import BuildResult, Measurement, VariantResult
from onnxhone.precision import retype
from onnxhone.precision.layers import find_layers
from onnxhone.precision.plan import Plan
from onnxhone.precision.planner import Quantized, Request, opset_needed, quantize
from onnxhone.precision.selection import Selection
from onnxhone.simplify import Stats, simplify, simplify_checked
from onnxhone.targets.ort import RuntimeFailure, kernels_run
from onnxhone.targets.runtimes import ONNX_RUNTIME
from onnxhone.targets.table import combined

REJECTED = "rejected"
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


class Job:
    def __init__(self, source: Source, options: Options) -> None:
        self.options, self.targets = options, targets_of(options)
        self.target = combined(self.targets)
        self.plan = Plan.read(Path(options.plan)) if options.plan else None
        self.original = Original(source, options)
        self.selection = Selection.of(self.original.model, listed(options.exclude), listed(options.include))

    def varied(self, options: Options) -> "Job":
        """A job that keeps the work done so far, for options that differ only in VARIANT_OPTIONS."""
        job = copy.copy(self)
        job.options, job.plan = options, Plan.read(Path(options.plan)) if options.plan else None
        job.selection = Selection.of(self.original.model, listed(options.exclude), listed(options.include))
        return job

    def refuse_impossible(self, variant: str) -> None:
        """Before any work, and before any file is written."""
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
            if quantized and not find_layers(self.slim[0]):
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
    def slim(self) -> tuple[ir.Model, Stats]:
        original, options = self.original, self.options
        shapes = options.data_options().sample_shapes
        opset = fitting.opset_for(original.model, options, self.target)
        if not options.check:
            model = with_opset(original.model, opset or opset_of(original.model)).clone()
            return model, simplify(model, **self._simplifying)
        if original.why_not_runnable is None:
            original.roles  # noqa: B018  (Samples that the model rejects stop the job here.)
        feeds = [sample.read() for sample in original.dataset.calibration[:1] if original.why_not_runnable is None]
        progress.say("simplifying")
        return simplify_checked(original.model, feeds, opset=opset, sample_shapes=shapes, **self._simplifying)

    @cached_property
    def _wide(self) -> ir.Model:
        """The simplified model, computing in fp32."""
        model = self.slim[0]
        if retype.has_half(model):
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
        )
        return quantize(model, request)

    def _candidate(self, variant: str) -> _Candidate:
        if variant in ("slim", "fp32"):
            model = self.slim[0] if variant == "slim" else self._wide
            return _Candidate(
                model.clone(), exact=self.slim[1].checked and model is self.slim[0] and self.options.io_types == "keep"
            )
        quantized = self._quantize(variant)
        return _Candidate(quantized.model, quantized)

    def make(self, variant: str, output: Path) -> VariantResult:
        progress.say(f"making {variant}")
        with Draft(output) as draft:
            candidate = self._candidate(variant)
            plan = candidate.quantized.plan if candidate.quantized else None
            contract = self.original.contract
            io_type = _IO_TYPES.get(plan.settings.io_types if plan else self.options.io_types)
            if io_type is not None:
                contract = self._contract_with(io_type)
                retype.convert_interface(candidate.model, io_type)
            fitting.finish(candidate.model, self.target)
            draft.write(candidate.model, self.options.save_as_external_data)
            result = VariantResult(
                variant,
                output,
                "unverified",
                "the check was skipped",
                draft.size,
                draft.size / self.original.size_bytes,
                plan=plan,
            )
            if self.options.check:
                result = self._judged(result, draft.path, candidate, contract)
            folder = output.parent if result.ok else output.parent / REJECTED
            plan_path = folder / f"{output.stem}.plan.json" if plan else None
            if plan and plan_path:
                save_text(plan.to_json(), plan_path)
            if is_being_read(output):
                self.original.unload()
            result = replace(result, path=draft.publish(folder), plan_path=plan_path)
        notes = notes_on(result, candidate.quantized, stale=None if result.ok or not output.exists() else output)
        return replace(result, notes=notes, accepting_flags=self._accepting_flags(result))

    def _contract_with(self, io_type: ir.DataType) -> Contract:
        model = self.original.model.clone()
        infer_shapes(model)
        retype.convert_interface(model, io_type)
        return Contract.of(model)

    def _judged(self, result: VariantResult, path: Path, candidate: _Candidate, contract: Contract) -> VariantResult:
        written = load(path)
        if faults := verdict.faults(written, contract, self.original):
            return replace(result, verdict="fail", reason="; ".join(faults))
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
        if result.ok or not result.agreement or result.agreement >= self.options.min_agreement:
            return ""
        replay = ["--plan", str(result.plan_path)] if result.plan_path else []
        return shlex.join([*replay, "--min-agreement", f"{max(math.floor(result.agreement * 1000), 1) / 1000}"])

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
