"""Judging a file as written: does it load, keep the contract, and give the original's answers, and how fast."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxhone.measure.latency import paired_latency
from onnxhone.measure.roles import NON_NUMBERS
from onnxhone.model.contract import Contract, checker_complaint
from onnxhone.model.io import hub
from onnxhone.pipeline.judging import devices
from onnxhone.pipeline.judging.held_out import HeldOutCheck
from onnxhone.pipeline.judging.judge import Judge
from onnxhone.pipeline.results import Measurement, Verdict
from onnxhone.pipeline.running import adapted
from onnxhone.precision.retype import has_half, truly_half
from onnxhone.samples.feeds import Run
from onnxhone.targets.ort import RuntimeFailure
from onnxhone.targets.target import Target

_GROSS_ERROR = 0.25
_VARIATION_LEEWAY, _VARIATION_FLOOR = 5, 0.05  # So few samples can only show that a shape breaks the variant.
_UNOPTIMIZED = "judged and timed with ONNX Runtime's graph optimizations off, as the original needs"
SEVERITY: Sequence[Verdict] = ("pass", "provisional", "unverified", "fail")


def without_data(run: Run, judge: Judge, blank: Measurement, exact: bool) -> Measurement:
    if judge.generated is not None:
        score = judge.generated.score(run, judge.judging_roles)
        if (fault := next(score.faults(), None)) or score.plain_error > _GROSS_ERROR:
            found = fault.what if fault else "gross errors"
            return replace(blank, verdict="fail", reason=f"it gives {found} on generated inputs; try it with --data")
    reason = (
        "there are no held-out samples; give --data"
        if judge.generated
        else "there is no --data, and the original takes no generated input"
    )
    return replace(blank, verdict="pass" if exact else "unverified", reason="" if exact else reason)


def variation_fault(run: Run, judge: Judge, where: str) -> str | None:
    allowed = max(_VARIATION_LEEWAY * (1 - judge.options.min_agreement), _VARIATION_FLOOR)
    try:
        score = judge.variations[where].score(run, judge.judging_roles)
    except RuntimeFailure as failure:
        return f"it does not run {where}. {failure.cause}"
    if non_number := next((fault.what for fault in score.faults() if fault.what in NON_NUMBERS), None):
        return f"it gives {non_number} {where}"
    return f"its answers differ {where}" if score.plain_error > (allowed if judge.held_out else _GROSS_ERROR) else None


def _original_on(target: Target, judge: Judge, threads: int, loaded: ExitStack) -> Run | None:
    """None if it does not run there."""
    subject = judge.subject
    if not target.child and threads == 1:
        return subject.run
    model, location = subject.run.model, subject.location
    is_as_stored = target.child and model is subject.as_loaded and location and not hub.is_on_hub(location)
    try:
        stored = Path(location) if is_as_stored and location else model
        run = adapted(loaded.enter_context(target.runtime.load(stored, threads)), model, subject.model)
        if judge.timing_feed is not None:
            run(judge.timing_feed)
    except RuntimeFailure:
        return None
    return run


def _run_on(
    target: Target, path: Path | ir.Model, model: ir.Model, judge: Judge, blank: Measurement, exact: bool
) -> Measurement:
    runtime, threads, native = target.runtime, judge.options.threads, not target.child
    with ExitStack() as loaded:

        def start(stored: Path | ir.Model, threads: int = 1) -> Run:
            return adapted(loaded.enter_context(runtime.load(stored, threads)), model, judge.subject.model)

        as_written = start(path)
        rounded = truly_half(model) if native and not exact else None
        run = as_written if rounded is None else start(rounded)
        with np.errstate(all="ignore"):
            if judge.held_out is None:
                found = without_data(run, judge, blank, exact)
            else:
                found = HeldOutCheck(run, judge, exact).measurement(blank, is_half=not exact and has_half(model))
        base = _original_on(target, judge, threads, loaded)
        for where, each in product(judge.variations, dict.fromkeys((run, as_written))):
            if found.verdict != "fail" and (fault := variation_fault(each, judge, where)):
                if native or (base is not None and not variation_fault(base, judge, where)):
                    found = replace(found, verdict="fail", reason=fault)
                else:
                    note = f"on {runtime.title}, neither it nor the original works {where}"
                    found = replace(found, notes=[*found.notes, note])
        if judge.timing_feed is None:
            return found
        timed = as_written if threads == 1 else start(path, threads)
        latency = paired_latency([timed] if base is None else [base, timed], judge.timing_feed)[-1]
    if base is None:
        found = replace(found, notes=[*found.notes, f"the original does not run on {runtime.title}"])
    speedup = latency.speedup if base is not None and target.is_timed else None
    return replace(found, speedup=speedup, milliseconds=latency.milliseconds, timing_noise=latency.noise)


def measure(path: Path | ir.Model, model: ir.Model, judge: Judge, target: Target, exact: bool = False) -> Measurement:
    """`model` is what the file holds. An `exact` one has been shown to give the original's values already."""
    blank = devices.by_rules(Measurement(target.name, target.runtime.name, "unverified"), model, target)
    if blank.verdict == "fail":
        return blank
    if judge.subject.run.failure:
        return replace(blank, reason=f"the original does not run here. {judge.subject.run.failure}")
    try:
        found = devices.on_device(_run_on(target, path, model, judge, blank, exact), path, model, judge, target)
        unoptimized = not (target.ort.optimize or target.child)
        return replace(found, notes=[*found.notes, *[_UNOPTIMIZED] * unoptimized])
    except RuntimeFailure as failure:
        with ExitStack() as loaded:
            alike = _original_on(target, judge, 1, loaded) is None
        notes = [f"the original does not run on {target.runtime.title} either"] * alike
        return replace(blank, verdict="fail", reason=failure.cause, notes=[*blank.notes, *notes])


def faults(model: ir.Model, contract: Contract, judge: Judge) -> list[str]:
    """What is wrong with the model before it is even run."""
    found = contract.breaks(model)
    if (complaint := checker_complaint(model)) and judge.subject.passes_checker:
        found.append(f"the ONNX checker rejects it: {complaint}")
    return found


def overall(measurements: Sequence[Measurement]) -> tuple[Verdict, str]:
    """The worst of the targets' verdicts, with its reason."""
    worst = max(measurements, key=lambda found: SEVERITY.index(found.verdict))
    where = f"on {worst.target}, " if worst.reason and len(measurements) > 1 else ""
    return worst.verdict, where + worst.reason
