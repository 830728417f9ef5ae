"""The variants of a model of several graphs."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import onnx_ir as ir
from threadpoolctl import threadpool_limits

from onnxhone.errors import OnnxhoneError
from onnxhone.model.graph import name_of
from onnxhone.model.io.load import Source, load
from onnxhone.model.io.save import Draft
from onnxhone.model.opsets import opset_of
from onnxhone.options import Options
from onnxhone.pipeline.budget import float_weights
from onnxhone.pipeline.job import Job
from onnxhone.pipeline.judging import verdict
from onnxhone.pipeline.judging.judge import Judge
from onnxhone.pipeline.maker import Candidate, Maker, Wishes
from onnxhone.pipeline.outputs.outlet import Drafts, Outlet
from onnxhone.pipeline.results import VariantResult
from onnxhone.precision.planning import Quantized, Request
from onnxhone.precision.variants import VARIANTS, Variant
from onnxhone.samples.decoding import cache_slot
from onnxhone.samples.feeds import Feed
from onnxhone.targets import releases
from onnxhone.targets.target import Feature
from onnxhone.whole.assembly import Assembly, AssemblyJudge, in_use
from onnxhone.whole.files.folder import ENCODER, TEXT, Folder
from onnxhone.whole.files.layouts import TRANSFORMERS_JS
from onnxhone.whole.graphs import inner_name
from onnxhone.whole.planning import WholePlanner
from onnxhone.whole.verdict import Written, measure

Parts = Mapping[str, ir.Model]


class Kind(NamedTuple):
    """Of a model of several graphs."""

    subject: type[Assembly]
    judge: Callable[[Any], AssemblyJudge]


class _PartMaker(Maker):
    def _checked_feeds(self) -> list[Feed]:
        """The whole has taken the samples already."""
        return [sample.read() for sample in self.subject.dataset.calibration[:1] if not self.subject.run.failure]

    def request(self, variant: Variant, wishes: Wishes, aim: float) -> Request:
        """No application reads a cache, and what is wrong in it shows in the logits."""
        usual, outputs = super().request(variant, wishes, aim), self.subject.model.graph.outputs
        read = [role for role in usual.roles if all(cache_slot(name_of(outputs[at])) is None for at in role.outputs)]
        return replace(usual, roles=read)


def _wishes_of(part: str, wishes: Wishes) -> Wishes:
    if wishes.plan is None:
        return wishes
    start = inner_name(part, "")
    layers = {key.removeprefix(start): layer for key, layer in wishes.plan.layers.items() if key.startswith(start)}
    return replace(wishes, plan=replace(wishes.plan, layers=layers))


def _as_one(candidates: Mapping[str, Candidate]) -> Candidate:
    first, exact = next(iter(candidates.values())), all(each.exact for each in candidates.values())
    if first.quantized is None:
        return replace(first, exact=exact)
    made = {part: each.quantized for part, each in candidates.items() if each.quantized}
    layers = {inner_name(part, key): layer for part, each in made.items() for key, layer in each.plan.layers.items()}
    plan = replace(first.quantized.plan, layers=layers, graph_hash="-".join(q.plan.graph_hash for q in made.values()))
    return Candidate(first.model, Quantized(first.model, plan, any(each.cut_short for each in made.values())))


class WholeJob(Job):
    subject: Assembly
    judge: AssemblyJudge

    def __init__(self, kind: Kind, folder: Folder, options: Options, outlet: Outlet) -> None:
        self._kind, self._folder = kind, folder
        super().__init__(folder.location, options, outlet)
        makers = {
            each: _PartMaker(Judge(each), self.targets)
            for each in {*self.subject.parts.values(), *self.subject.files.values()}
        }
        self._parts = {name: makers[part] for name, part in self.subject.parts.items()}
        self._files = {role: makers[file] for role, file in self.subject.files.items()}

    def _judge_of(self, graph: Source, options: Options) -> Judge:
        return self._kind.judge(self._kind.subject(self._folder, options, self.target.ort))

    def _refuse_unfit(self, variant: Variant) -> None:
        if not self.target.has(Feature.DYNAMIC_SHAPES):
            raise OnnxhoneError(f"{self.target.name} takes one graph at a time", "pass each .onnx file alone")
        for maker in self._parts.values():
            maker.refuse_unfit(variant)

    def _float_weights(self) -> int:
        return sum(float_weights(self._parts[name].slim[0]) for name in self.subject.leading)

    def _searched(self, variant: Variant, aim: float) -> tuple[Candidate, Parts]:
        opset = max(opset_of(maker.ready_for(variant)) for maker in self._parts.values())
        parts = {name: maker.ready_for(variant, opset) for name, maker in self._parts.items()}
        may_pack = self.options.layout != TRANSFORMERS_JS  # Its version 3 has no 8-bit kernel for that.
        with threadpool_limits(1, "blas"):
            planner = WholePlanner(self.subject, parts, self.maker.request(variant, self.wishes, aim), may_pack)
            quantized = planner.run()
            return Candidate(quantized.model, quantized), planner.parts_of(quantized.model, quantized.plan.forms)

    def _candidates(self, variant: Variant, aim: float) -> Iterator[tuple[Candidate, Parts]]:
        """fp16 rounds a weight alike wherever it is, so each part is searched alone, on its share of the budget."""
        if variant.is_integer:
            yield self._searched(variant, aim)
            if self.wishes.plan is not None:
                return
        own, share = VARIANTS["slim"] if variant.is_integer else variant, 1 - (1 - aim) / len(self._parts)
        each = (maker.candidates(own, _wishes_of(name, self.wishes), share) for name, maker in self._parts.items())
        for candidates in zip(*each, strict=False):
            whole = _as_one(by_part := dict(zip(self._parts, candidates, strict=True)))
            instead = whole.instead or "the simplified model" * variant.is_integer
            yield replace(whole, instead=instead), {name: candidate.model for name, candidate in by_part.items()}

    def _loaded_of(self, drafts: Drafts) -> list[Draft]:
        return [drafts[role] for role in in_use(drafts)]

    def _write(self, variant: Variant, aim: float, drafts: Drafts) -> Candidate:
        for candidate, parts in self._candidates(variant, aim):
            for role, draft in drafts.items():
                self._files[role].write(self.subject.file_of(role, parts), variant, self.wishes, draft)
            if (
                variant.widens
                or sum(each.size - each.layout_bytes for each in self._loaded_of(drafts)) <= self.subject.size_bytes
            ):
                return candidate
        return candidate

    @property
    def _is_general(self) -> bool:
        return not any(maker.is_tailored for maker in self._parts.values())

    def _notes(self) -> list[str]:
        """They are about padding, which only a graph that reads whole texts can skip."""
        return [note for name, maker in self._parts.items() if name in (ENCODER, TEXT) for note in maker.notes]

    def _judged(self, result: VariantResult, drafts: Drafts, candidate: Candidate) -> VariantResult:
        files = {role: Written(draft.path, load(draft.path)) for role, draft in drafts.items()}
        faults = [
            f"in {drafts[role].path.name}, {fault}"
            for role, file in files.items()
            for fault in self._files[role].faults(file.model, self.wishes)
        ]
        oldest = [releases.oldest_release(file.model) for file in files.values()]
        result = replace(result, oldest_runtime=max(filter(None, oldest), key=releases.parse) if all(oldest) else None)
        if faults:
            return replace(result, verdict="fail", reason="; ".join(faults))
        if not self.options.check:
            return result
        measurements = [measure(files, self.judge, target, candidate.exact) for target in self.targets]
        worst, reason = verdict.overall(measurements)
        return replace(result, verdict=worst, reason=reason, measurements=measurements)
