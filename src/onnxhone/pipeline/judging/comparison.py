"""Any tool's output, judged against its original as a variant is."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx
import onnx_ir as ir

from onnxhone.measure.differences import OutputError, output_errors
from onnxhone.measure.layer_errors import LayerErrors, layer_errors
from onnxhone.model.graph import name_of, required_inputs
from onnxhone.model.io import hub
from onnxhone.model.io.load import Source, load
from onnxhone.model.io.save import stored_size
from onnxhone.model.limits import check_demands
from onnxhone.pipeline.judging import verdict
from onnxhone.pipeline.judging.judge import Judge
from onnxhone.pipeline.results import Judged, Measurement, Timed, Verdict
from onnxhone.pipeline.running import adapted
from onnxhone.precision.retype import truly_half
from onnxhone.targets.ort import RuntimeFailure
from onnxhone.targets.target import Target

NOT_RUN = "it was not run, since its interface does not line up with the original's"
_LAYER_SAMPLES = 4


@dataclass(frozen=True)
class Comparison(Judged):
    model: str
    verdict: Verdict
    reason: str
    faults: Sequence[str]  # Breaks of the contract, and what the ONNX checker rejects.
    size_bytes: int
    size: float  # Over the original's.
    measurements: Sequence[Measurement] = ()  # One for each target.
    errors: Sequence[OutputError] = ()
    layers: LayerErrors | None = None
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class CompareResult:
    model: str
    size_bytes: int
    min_agreement: float
    data: str
    samples: int
    comparisons: Sequence[Comparison]
    load: Timed | None = None

    @property
    def ok(self) -> bool:
        return all(comparison.ok for comparison in self.comparisons)


def lines_up(model: ir.Model, original: ir.Model) -> bool:
    """Whether the model takes the same feeds, and each of its outputs can be held against the original's."""

    def inputs(each: ir.Model) -> set[str]:
        return set(map(name_of, required_inputs(each)))

    def kinds(each: ir.Model) -> list[tuple[type, bool]]:
        return [(type(value.type), value.dtype == ir.DataType.STRING) for value in each.graph.outputs]

    ours, theirs = ([name_of(value) for value in each.graph.outputs] for each in (original, model))
    moved = any(a != b and b in ours for a, b in zip(ours, theirs, strict=False))
    return inputs(model) == inputs(original) and kinds(model) == kinds(original) and not moved


def concluded(found: Comparison, measurements: Sequence[Measurement]) -> Comparison:
    """A fault fails it, whatever its answers."""
    (outcome, reason), faults = verdict.overall(measurements), found.faults
    reasons = [*faults, reason] if outcome == "fail" or not faults else faults
    found = replace(found, verdict="fail" if faults else outcome, reason="; ".join(reasons), measurements=measurements)
    return replace(found, notes=[note for each in measurements for note in each.notes])


class Other:
    """Read at once, so that a mistyped name stops the job before any work."""

    def __init__(self, source: Source, number: int) -> None:
        self.model = load(source)
        check_demands(self.model)
        self.size_bytes = stored_size(self.model)
        self._stored: Path | ir.Model = self.model
        self.name = f"model {number}"
        if not isinstance(source, onnx.ModelProto):
            self.name = str(source)
            self._stored = self.model if hub.is_on_hub(source) else Path(source)

    def against(self, judge: Judge, targets: Sequence[Target], layers: bool) -> Comparison:
        faults = verdict.faults(self.model, judge.subject.contract, judge)
        size = self.size_bytes / judge.subject.size_bytes
        found = Comparison(self.name, "fail", "; ".join(faults), faults, self.size_bytes, size)
        if not lines_up(self.model, judge.subject.model):
            return replace(found, notes=[NOT_RUN])
        measurements = [verdict.measure(self._stored, self.model, judge, each) for each in targets]
        found = concluded(found, measurements)
        return found if measurements[0].milliseconds is None else self._with_errors(found, judge, targets[0], layers)

    def _with_errors(self, found: Comparison, judge: Judge, target: Target, layers: bool) -> Comparison:
        reference = judge.reference
        assert reference is not None  # The model was timed on it.
        model = truly_half(self.model) or self.model
        names = [name_of(value) for value in judge.subject.model.graph.outputs]
        try:
            with target.runtime.load(self._stored if target.child else model) as run:
                errors = output_errors(names, reference, adapted(run, model, judge.subject.model))
            found = replace(found, errors=errors)
            if layers:
                feeds = [sample.read() for sample in reference.samples[:_LAYER_SAMPLES]]
                found = replace(found, layers=layer_errors(judge.subject.model, model, feeds, target.ort))
        except RuntimeFailure as failure:
            return replace(found, notes=[*found.notes, f"its tensors could not be compared. {failure.cause}"])
        return found
