"""Judging a file as written: does it load, keep the contract, and give the original's answers, and how fast."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxhone.measure.latency import paired_latency
from onnxhone.measure.neighbours import NEAREST, Neighbours
from onnxhone.measure.reference import Reference, Score
from onnxhone.measure.tally import FEWEST_SAMPLES
from onnxhone.model import hub
from onnxhone.model.contract import Contract, checker_complaint
from onnxhone.model.graph import name_of
from onnxhone.model.shapes import infer_shapes
from onnxhone.pipeline.original import Original
from onnxhone.pipeline.results import Measurement, OutputResult, SampleResult, Verdict
from onnxhone.precision.retype import has_half, widened
from onnxhone.samples.feeds import Feed, Outputs, Run
from onnxhone.targets.ort import RuntimeFailure
from onnxhone.targets.runtimes import ONNX_RUNTIME, Runtime
from onnxhone.targets.table import Target

_GROSS_ERROR = 0.25
_VARIATION_LEEWAY, _VARIATION_FLOOR = 5, 0.05  # So few samples can only show that a shape breaks the variant.
_WORST_SAMPLES = 6
SEVERITY: Sequence[Verdict] = ("pass", "provisional", "unverified", "fail")


def adapted(run: Run, model: ir.Model, original: ir.Model) -> Run:
    """Take and give the original's types, where an option changed them."""
    inputs = {name_of(value): value.dtype for value in model.graph.inputs}
    feeds = {
        name: dtype.numpy()
        for value in original.graph.inputs
        if (dtype := inputs.get(name := name_of(value))) is not None and dtype != value.dtype
    }

    def converting(feed: Feed) -> Outputs:
        return run({name: array.astype(feeds[name]) if name in feeds else array for name, array in feed.items()})

    return converting if feeds else run


def truly_half(model: ir.Model) -> ir.Model | None:
    """The model with every fp16 value really rounded, which ONNX Runtime's CPU kernels would skip."""
    typed = model.clone()
    infer_shapes(typed)
    return widened(typed, keep_rounding=True) if has_half(typed) else None


def _decide(score: Score, original: Original) -> tuple[Verdict, str]:
    limit, worst = original.options.min_agreement, score.worst
    if worst is not None and worst.high < limit:
        return "fail", f"it keeps {worst.value:.1%} of the answers, and {limit:.1%} are needed"
    if random := original.random_roles:
        return "unverified", f"the original gives another {random[0].label} on every run"
    silent = [role.label for role, found in zip(score.roles, score.agreements, strict=True) if found is None]
    if silent or worst is None:
        return "unverified", f"no held-out sample gives an answer in {', '.join(silent)}; add some that do"
    if worst.low >= limit and worst.samples >= FEWEST_SAMPLES:
        return "pass", ""
    needed = worst.samples_to_settle(limit, len(score.tallies[0]))
    return "provisional", f"too few samples to be sure; about {needed} held-out ones would settle it"


def _worst_samples(score: Score, reference: Reference) -> list[SampleResult]:
    def agreement(index: int) -> float | None:
        return min(
            (tallies[index].agreeing / tallies[index].total for tallies in score.tallies if tallies[index].total),
            default=None,
        )

    samples = {index: reference.samples[index] for index in score.worst_samples()[:_WORST_SAMPLES]}
    return [SampleResult(sample.label, agreement(index), sample.picture) for index, sample in samples.items()]


def _answers(run: Run, original: Original, blank: Measurement, exact: bool) -> Measurement:
    if original.held_out is None:
        if original.generated is not None and original.generated.score(run, original.roles).plain_error > _GROSS_ERROR:
            return replace(
                blank, verdict="fail", reason="it gives NaN or gross errors on generated inputs; try it with --data"
            )
        reason = (
            "there are no held-out samples; give --data"
            if original.generated
            else "there is no --data, and the original takes no generated input"
        )
        return replace(blank, verdict="pass" if exact else "unverified", reason="" if exact else reason)
    neighbours = Neighbours(original.held_out, () if exact else original.roles)
    score = original.held_out.score(run, original.roles, "Judging on held-out samples", neighbours.watch)
    if (kept := neighbours.kept()) is not None:
        note = f"it keeps {kept:.1%} of each sample's {NEAREST} nearest neighbours"
        blank = replace(blank, notes=[*blank.notes, note])
    verdict, reason = _decide(score, original)
    if exact and verdict != "fail":
        verdict, reason = "pass", ""
    return replace(
        blank,
        verdict=verdict,
        reason=reason,
        agreement=score.worst if verdict != "unverified" else None,
        outputs=[
            OutputResult(role.label, role.task, found)
            for role, found in zip(score.roles, score.agreements, strict=True)
        ],
        worst_samples=_worst_samples(score, original.held_out),
    )


def _variation_fault(run: Run, original: Original, where: str) -> str | None:
    allowed = max(_VARIATION_LEEWAY * (1 - original.options.min_agreement), _VARIATION_FLOOR)
    try:
        error = original.variations[where].score(run, original.roles).plain_error
    except RuntimeFailure as failure:
        return f"it does not run {where}. {failure.cause}"
    return f"its answers differ {where}" if error > (allowed if original.held_out else _GROSS_ERROR) else None


def _original_on(runtime: Runtime, original: Original, threads: int, loaded: ExitStack) -> Run | None:
    """None if it does not run there."""
    if runtime is ONNX_RUNTIME and threads == 1:
        return original.run
    location, reference = original.location, original.held_out or original.generated
    stored = original.as_loaded if location is None or hub.is_on_hub(location) else Path(location)
    try:
        run = loaded.enter_context(runtime.load(stored, threads))
        if reference is not None:
            run(typical_feed(reference))
    except RuntimeFailure:
        return None
    return run


def _run_on(
    target: Target, path: Path | ir.Model, model: ir.Model, original: Original, blank: Measurement, exact: bool
) -> Measurement:
    runtime, threads, native = target.runtime, original.options.threads, target.runtime is ONNX_RUNTIME
    reference = original.held_out or original.generated
    with ExitStack() as loaded:

        def start(stored: Path | ir.Model, threads: int = 1) -> Run:
            return adapted(loaded.enter_context(runtime.load(stored, threads)), model, original.model)

        as_written = start(path)
        rounded = truly_half(model) if native and not exact else None
        run = as_written if rounded is None else start(rounded)
        with np.errstate(all="ignore"):
            found = _answers(run, original, blank, exact)
        base = _original_on(runtime, original, threads, loaded)
        for where, each in product(original.variations, dict.fromkeys((run, as_written))):
            if found.verdict != "fail" and (fault := _variation_fault(each, original, where)):
                if native or (base is not None and not _variation_fault(base, original, where)):
                    found = replace(found, verdict="fail", reason=fault)
                else:
                    note = f"on {runtime.title}, neither it nor the original works {where}"
                    found = replace(found, notes=[*found.notes, note])
        if reference is None:
            return found
        timed = as_written if threads == 1 else start(path, threads)
        latency = paired_latency([timed] if base is None else [base, timed], typical_feed(reference))[-1]
    if base is None:
        found = replace(found, notes=[*found.notes, f"the original does not run on {runtime.title}"])
    speedup = latency.speedup if base is not None and target.is_timed else None
    return replace(found, speedup=speedup, milliseconds=latency.milliseconds)


def measure(
    path: Path | ir.Model, model: ir.Model, original: Original, target: Target, exact: bool = False
) -> Measurement:
    """`model` is what the file holds. An `exact` one has been shown to give the original's values already."""
    absent = [f"not run on {target.needs}"] if target.needs and not target.is_here() else []
    blank = Measurement(target.name, target.runtime.name, "unverified", notes=absent)
    if not target.is_timed:  # Its rules are all that we have of it.
        findings = target.rules.findings(model)
        if grave := [str(finding) for finding in findings if finding.effect != "slow"]:
            return replace(blank, verdict="fail", reason=f"it breaks {target.needs}'s rules. {'; '.join(grave)}")
        blank = replace(blank, notes=[*absent, *(f"on {target.needs}, {finding}" for finding in findings)])
    if original.why_not_runnable:
        return replace(blank, reason=f"the original does not run here. {original.why_not_runnable}")
    try:
        return _run_on(target, path, model, original, blank, exact)
    except RuntimeFailure as failure:
        with ExitStack() as loaded:
            alike = _original_on(target.runtime, original, 1, loaded) is None
        notes = [f"the original does not run on {target.runtime.title} either"] * alike
        return replace(blank, verdict="fail", reason=failure.cause, notes=[*blank.notes, *notes])


def faults(model: ir.Model, contract: Contract, original: Original) -> list[str]:
    """What is wrong with the model before it is even run."""
    found = contract.breaks(model)
    if (complaint := checker_complaint(model)) and original.passes_checker:
        found.append(f"the ONNX checker rejects it: {complaint}")
    return found


def overall(measurements: Sequence[Measurement]) -> tuple[Verdict, str]:
    """The worst of the targets' verdicts, with its reason."""
    worst = max(measurements, key=lambda found: SEVERITY.index(found.verdict))
    where = f"on {worst.target}, " if worst.reason and len(measurements) > 1 else ""
    return worst.verdict, where + worst.reason


def typical_feed(reference: Reference) -> Feed:
    """Of the first few samples, the one of median size."""
    feeds = sorted(
        (sample.read() for sample in reference.samples[:9]), key=lambda feed: sum(array.size for array in feed.values())
    )
    return feeds[len(feeds) // 2]
