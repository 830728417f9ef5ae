"""Judging several files as the one model that they make."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxhone.pipeline.judging import devices, verdict
from onnxhone.pipeline.results import Measurement
from onnxhone.pipeline.running import adapted
from onnxhone.precision.retype import has_half, truly_half
from onnxhone.targets.ort import RuntimeFailure
from onnxhone.targets.target import Target
from onnxhone.whole.assembly import AssemblyJudge, Graph, Graphs, in_use

SPLIT = "with its split decoder"


class Written(NamedTuple):
    stored: Path | ir.Model
    model: ir.Model


Files = Mapping[str, Written]  # By role.


class _Trial:
    def __init__(self, files: Files, judge: AssemblyJudge, target: Target, open_: ExitStack) -> None:
        self._files, self._judge, self._target, self._open = files, judge, target, open_
        self._used = {role: files[role] for role in in_use(files)}

    def _load(self, files: Files, threads: int = 1) -> Graphs:
        originals, runtime = self._judge.subject.files, self._target.runtime
        return {
            role: Graph.of(
                adapted(
                    self._open.enter_context(runtime.load(stored, threads)),
                    model,
                    originals[role].model if role in originals else model,
                ),
                model,
            )
            for role, (stored, model) in files.items()
        }

    def original(self) -> Graphs | None:
        """None if it does not run there."""
        subject, threads, feed = self._judge.subject, self._judge.options.threads, self._judge.timing_feed
        if not self._target.child and threads == 1:
            return subject.originals
        models = {role: subject.files[role].run.model for role in subject.originals}
        try:
            loaded = self._load({role: Written(model, model) for role, model in models.items()}, threads)
            if feed is not None:
                subject.wired(loaded)(feed)
        except RuntimeFailure:
            return None
        return loaded

    def _with_split(self, judged: Graphs) -> Graphs:
        return {**judged, **self._load({role: file for role, file in self._files.items() if role not in judged})}

    def _variation_fault(self, judged: Graphs) -> str | None:
        judge = self._judge
        for where in judge.variations:
            if where == SPLIT and len(self._used) == len(self._files):
                continue
            run = judge.subject.wired(self._with_split(judged) if where == SPLIT else judged)
            if fault := verdict.variation_fault(run, judge, where):
                return fault
        return None

    def measurement(self, blank: Measurement, exact: bool, is_ours: bool) -> Measurement:
        judge, target = self._judge, self._target
        as_written = self._load(self._used)
        halves = {} if exact or target.child else {role: truly_half(each.model) for role, each in self._used.items()}
        judged = {**as_written, **self._load({role: Written(half, half) for role, half in halves.items() if half})}
        with np.errstate(all="ignore"):
            if judge.held_out is None:
                found = verdict.without_data(judge.subject.wired(judged), judge, blank, exact)
            else:
                is_half = not exact and any(has_half(each.model) for each in self._used.values())
                found = judge.held_out_check(judged, blank, exact, is_half)
                # Ours are the merged decoder's own branches, and need only be seen to run.
                if not is_ours and found.verdict != "fail" and len(self._used) < len(self._files):
                    other = judge.held_out_check(self._with_split(judged), blank, exact, is_half)
                    other = replace(other, reason=other.reason and f"{SPLIT}, {other.reason}")
                    found = max(found, other, key=lambda each: verdict.SEVERITY.index(each.verdict))
            if found.verdict != "fail" and (fault := self._variation_fault(judged)):
                found = replace(found, verdict="fail", reason=fault)
        if judge.timing_feed is None:
            return found
        base, threads = self.original(), judge.options.threads
        timed = as_written if threads == 1 else self._load(self._used, threads)
        found = judge.with_times(found, [timed] if base is None else [base, timed], judge.timing_feed)
        if base is None:
            found = replace(found, notes=[*found.notes, f"the original does not run on {target.runtime.title}"])
        return found if base is not None and target.is_timed else replace(found, speedup=None)


def measure(
    files: Files, judge: AssemblyJudge, target: Target, exact: bool = False, is_ours: bool = True
) -> Measurement:
    if target.emulator:
        target = replace(target, emulator=None, remedy="a model of several graphs is not run on an emulator")
    blank = Measurement(target.name, target.runtime.name, "unverified")
    ruled = [devices.by_rules(blank, file.model, target) for file in files.values()]
    if broken := next((each for each in ruled if each.verdict == "fail"), None):
        return broken
    blank = replace(blank, notes=list(dict.fromkeys(note for each in ruled for note in each.notes)))
    if judge.subject.run.failure:
        return replace(blank, reason=f"the original does not run here. {judge.subject.run.failure}")
    try:
        with ExitStack() as open_:
            found = _Trial(files, judge, target, open_).measurement(blank, exact, is_ours)
    except RuntimeFailure as failure:
        with ExitStack() as open_:
            alike = _Trial(files, judge, target, open_).original() is None
        notes = [f"the original does not run on {target.runtime.title} either"] * alike
        return replace(blank, verdict="fail", reason=failure.cause, notes=[*blank.notes, *notes])
    for role in in_use(files):
        found = devices.on_device(found, *files[role], judge, target)
    return found
