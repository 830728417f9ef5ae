"""From one graph to its variants, in memory."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import onnx_ir as ir

from onnxhone import progress
from onnxhone.errors import OnnxhoneError
from onnxhone.measure.load import Load
from onnxhone.model.contract import Contract
from onnxhone.model.graph import all_nodes
from onnxhone.model.io.load import was_sparse
from onnxhone.model.io.save import Draft
from onnxhone.model.operators import INTEGER_KERNELS
from onnxhone.model.opsets import opset_of, with_opset
from onnxhone.model.shape_specs import parse_shapes
from onnxhone.model.shapes import infer_shapes
from onnxhone.options import Options
from onnxhone.pipeline import fitting
from onnxhone.pipeline.judging import verdict
from onnxhone.pipeline.judging.judge import Judge
from onnxhone.pipeline.notes import no_padding_skipped, padding_offer
from onnxhone.precision import retype
from onnxhone.precision.plan import STATIC, Plan, Settings
from onnxhone.precision.planner import has_wide_weights, opset_needed, quantize
from onnxhone.precision.planning import Quantized, Request
from onnxhone.precision.search.selection import Selection
from onnxhone.precision.variants import Variant
from onnxhone.samples.feeds import Feed, Sample
from onnxhone.simplify import Stats, simplify, simplify_checked
from onnxhone.simplify.driver import MASKED_OUTPUTS, PADDING
from onnxhone.targets.loading import load_fault
from onnxhone.targets.target import Feature, Lowering, Target, combined

_SMALL_CONSTANT = 1024  # Bytes: enough for the arithmetic on shapes.
_PACKING_BYTES = 64 * 1024  # For the nodes that --skip-padding asks for.
_IO_TYPES = {"fp16": ir.DataType.FLOAT16, "fp32": ir.DataType.FLOAT}
_REWRITES = {Lowering.SKIP_PADDING: PADDING, Lowering.FUSE_ROTARY: "fuse_rotary_embedding"}


@dataclass(frozen=True)
class Candidate:
    model: ir.Model
    quantized: Quantized | None = None
    exact: bool = False
    instead: str = ""  # What it is, if not the variant that was asked for.


@dataclass(frozen=True)
class Wishes:
    """What may differ between the variants of one job."""

    options: Options
    plan: Plan | None
    selection: Selection


class Maker:
    def __init__(self, judge: Judge, targets: Sequence[Target]) -> None:
        self.judge, self.subject, self.options = judge, judge.subject, judge.options
        self.targets, self.target = targets, combined(targets)

    def refuse_unfit(self, variant: Variant) -> None:
        """What this graph rules out."""
        name, subject = variant.name, self.subject
        fitting.refuse_dynamic(subject.model, self.target)
        if variant.insists_on == STATIC.name and not subject.dataset.calibration:
            raise OnnxhoneError(f"{name} needs samples to measure ranges on", "give --data, or use int8-dynamic")
        if variant.insists_on == STATIC.name and self.options.check and subject.run.failure:
            raise OnnxhoneError(f"{name} needs to run the model. {subject.run.failure}", "use int8-dynamic")
        if variant.is_integer:
            operators = {node.op_type for node in all_nodes(self.slim[0].graph)}
            quantized = operators & {*INTEGER_KERNELS, "DequantizeLinear"}
            if quantized and not has_wide_weights(self.wide):
                cause = f"the model is quantized already: it has {min(quantized)}"
                raise OnnxhoneError(cause, "start from the fp32 original")
        needed, operator = opset_needed(self.slim[0], variant, has_data=True)
        if variant.insists_on and needed > (self.options.opset or math.inf):
            hint = f"give --opset {needed}, or use int8-weights"
            raise OnnxhoneError(f"{name} needs {operator}, from opset {needed}", hint)

    @property
    def _simplifying(self) -> dict[str, Any]:
        on_cpu = self.target.ort.name.endswith("(CPU)")
        also = [name for lowering, name in _REWRITES.items() if on_cpu and lowering in self.target.lowerings]
        also += [MASKED_OUTPUTS] * (self.options.skip_padding and PADDING in also)
        return {"fixed_shapes": bool(self.options.input_shapes), "skip": self.target.skipped_rules, "also": also}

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
        feeds = self._checked_feeds()
        progress.say("simplifying")
        return simplify_checked(
            subject.model, feeds, opset=self._at_opset, sample_shapes=shapes, ort=subject.ort, **how
        )

    @property
    def is_tailored(self) -> bool:
        """Whether the simplified model has rewrites that only some targets, or some callers, take."""
        return not self.slim[1].rewrites.keys().isdisjoint(self._simplifying["also"])

    @cached_property
    def notes(self) -> list[str]:
        """What holds for all the variants."""
        stats = self.slim[1]
        if self.options.skip_padding and not stats.rewrites.keys() & {PADDING, MASKED_OUTPUTS}:
            return [no_padding_skipped(PADDING in self._simplifying["also"])]
        return (
            [padding_offer(self.subject.model, self.subject.dataset.calibration)] if stats.outputs_hold_padding else []
        )

    def _checked_feeds(self) -> list[Feed]:
        if self.subject.run.failure:
            return []
        self.judge.roles  # noqa: B018  (Samples that the model rejects stop the job here.)
        return [sample.read() for sample in self.subject.dataset.calibration[:1]]

    @cached_property
    def wide(self) -> ir.Model:
        """The simplified model, computing in fp32."""
        model = self.slim[0]
        if retype.needs_widening(model):
            model = retype.widened(model)
            simplify(model, **self._simplifying)
        return model

    @property
    def _samples(self) -> Sequence[Sample]:
        return self.subject.calibration if not self.options.check or self.subject.run.failure is None else ()

    def searches(self, wishes: Wishes) -> bool:
        return bool(self._samples) and wishes.options.search and wishes.plan is None

    def ready_for(self, variant: Variant, least_opset: int = 0) -> ir.Model:
        """The wide model, at an opset that has the variant's forms."""
        model = self.wide
        needed = max(opset_needed(model, variant, bool(self._samples), self.target)[0], least_opset)
        if opset_of(model) < needed and not self.options.opset:
            model = with_opset(model, needed)
            simplify(model, **self._simplifying)
        return model

    def request(self, variant: Variant, wishes: Wishes, aim: float) -> Request:
        options, judge, samples = wishes.options, self.judge, self._samples
        activations = self.target.activation_type
        return Request(
            variant,
            self.target,
            # Without a search, GPTQ is most of the job's time.
            Settings(compensation_span=768 if options.search else 128, activation_type=activations).under(options),
            wishes.selection,
            options.block_size,
            samples,
            wishes.plan,
            not (samples and options.check and judge.random_roles),
            judge.roles if self.searches(wishes) else (),
            lambda: judge.padded_calibration,
            aim,
            options.time_limit,
            may_clip=options.calibration is None,
            load=judge.load if self.searches(wishes) else Load(),
            original=self.subject.model,
        )

    def candidates(self, variant: Variant, wishes: Wishes, aim: float) -> Iterator[Candidate]:
        """The variant, and then what may stand in for it if it is larger than the original."""
        slim, stats = self.slim
        exact = stats.checked and _io_type(wishes) is None
        if variant.widens:
            yield Candidate(self.wide.clone(), exact=exact and self.wide is slim)
            return
        if variant.bits < 32:
            quantized = quantize(self.ready_for(variant), self.request(variant, wishes, aim))
            yield Candidate(quantized.model, quantized)
            changes_type = variant.bits == 16 and self.wide is not slim and not retype.has_half(slim)
            if wishes.plan is not None or changes_type:  # Then size is not what the user is after.
                return
        yield Candidate(slim.clone(), exact=exact, instead="the simplified model" * (variant.bits < 32))
        model, stats = self._simplified(_SMALL_CONSTANT)
        yield Candidate(model, exact=exact and stats.checked, instead="simplified without folding large constants")
        yield Candidate(self._unsimplified(), exact=exact and not self._at_opset, instead="the original graph")

    def write(self, model: ir.Model, variant: Variant, wishes: Wishes, draft: Draft) -> bool:
        """Finishes the model for its target. Says whether its file is no larger than it may be."""
        if (io_type := _io_type(wishes)) is not None:
            retype.convert_interface(model, io_type)
        fitting.finish(model, self.target)
        self.save(model, wishes, draft)
        if draft.size > self.subject.size_bytes and not variant.widens:
            fitting.strip(model, self.subject.as_loaded, self.target)
            self.save(model, wishes, draft)
        allowed = self.subject.size_bytes + _PACKING_BYTES * self.options.skip_padding
        return draft.size - draft.layout_bytes <= allowed or variant.widens

    def save(self, model: ir.Model, wishes: Wishes, draft: Draft) -> None:
        sparse = was_sparse(self.subject.as_loaded) and self.target.has(Feature.RUNTIME_OPERATORS)
        draft.write(model, wishes.options.save_as_external_data, sparse)

    def _contract(self, wishes: Wishes) -> Contract:
        if (io_type := _io_type(wishes)) is None:
            return self.subject.contract
        model = self.subject.model.clone()
        infer_shapes(model)
        retype.convert_interface(model, io_type)
        return Contract.of(model)

    def faults(self, written: ir.Model, wishes: Wishes) -> list[str]:
        """What is wrong with the file, as far as that shows without a run."""
        subject, check = self.subject, self.options.check
        found = fitting.unfit(written, subject.as_loaded, self.targets, will_run=check)
        if check:
            return [*verdict.faults(written, self._contract(wishes), self.judge), *found]
        return list(filter(None, [load_fault(written, lambda: subject.as_loaded, subject.ort), *found]))


def _io_type(wishes: Wishes) -> ir.DataType | None:
    return _IO_TYPES.get(wishes.plan.settings.io_types if wishes.plan else wishes.options.io_types)
