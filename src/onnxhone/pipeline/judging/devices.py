"""A verdict for a GPU or an NPU: its rules, where its nodes ran, and an emulator's word on the CPU's answers."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxhone import progress
from onnxhone.measure.differences import relative_error
from onnxhone.measure.reference import Reference
from onnxhone.measure.roles import NON_NUMBERS
from onnxhone.measure.score import Score
from onnxhone.model.graph import all_nodes, constant_tensor
from onnxhone.model.shapes import infer_shapes
from onnxhone.model.tensors import Array
from onnxhone.pipeline.judging.held_out import HeldOutCheck
from onnxhone.pipeline.judging.judge import Judge
from onnxhone.pipeline.results import DeviceRun, Measurement
from onnxhone.pipeline.running import adapted
from onnxhone.precision.retype import truly_half
from onnxhone.samples.feeds import Run
from onnxhone.samples.pool import count
from onnxhone.targets.child import Untried
from onnxhone.targets.ort import RuntimeFailure, Session
from onnxhone.targets.releases import too_new
from onnxhone.targets.rules import FALLS_BACK, Finding
from onnxhone.targets.runtimes import Runtime, greeting_of
from onnxhone.targets.target import Target

_SAMPLES, _CANDIDATES = 4, 32  # Those that are emulated, and those among which they are picked.
_WORK = 2e10  # Multiply-adds, past which fewer are: an emulator may take a second for each billion.
_RUINED = 0.5  # An error that a few samples are enough to fail a file on.
# Two runtimes round a few values differently, and those tip others, so a file errs as much on each but not alike.
# Over the CPU's squared error, and in shares of the allowed loss, an emulator's may be:
_TENSOR_LEEWAY, _TENSOR_FLOOR = 1.5, 0.01
_TASK_LEEWAY, _TASK_FLOOR = 2.0, 0.05


def _notes(target: Target, findings: Iterable[Finding]) -> list[str]:
    hardware = target.absent_hardware
    return [f"not run on {hardware}", *filter(None, [target.remedy]), *(f"on {hardware}, {each}" for each in findings)]


def by_rules(blank: Measurement, model: ir.Model, target: Target) -> Measurement:
    """What is known before any run. An emulator shows what is rejected or slow better than a rule does."""
    if fault := too_new(model, target.release):
        return replace(blank, verdict="fail", reason=fault)
    if not (hardware := target.absent_hardware):
        return blank
    findings = target.rules.findings(model) if target.device else []
    fatal = ("wrong",) if target.emulator else ("wrong", "rejected")
    if grave := [str(finding) for finding in findings if finding.effect in fatal]:
        reason = f"it breaks the rules of {hardware}. {'; '.join(grave)}"
        return replace(blank, verdict="fail", reason=reason, notes=_notes(target, ()))
    return replace(blank, notes=_notes(target, findings))


def _guesses(model: ir.Model, target: Target) -> list[str]:
    """The notes that a run makes needless."""
    findings = (each for each in target.rules.findings(model) if each.effect != "slow" or each.reason == FALLS_BACK)
    return _notes(target, findings)


def _computes_in_half(model: ir.Model) -> bool:
    """Weights that are only stored so are widened on the CPU, at load."""
    typed = model.clone()
    infer_shapes(typed)
    values = (value for node in all_nodes(typed.graph) for value in (*node.inputs, *node.outputs) if value is not None)
    return any(value.dtype == ir.DataType.FLOAT16 and constant_tensor(value) is None for value in values)


def _telling(reference: Reference, predicted: Run, judge: Judge) -> Reference:
    """A few samples, first those that give answers to compare. With a state, they must follow each other."""
    first = reference.only(range(min(len(reference.samples), _SAMPLES if reference.state else _CANDIDATES)))
    silence = [sum(not tally.total for tally in row) for row in first.score(predicted, judge.judging_roles).rows]
    wanted = min(max(judge.subject.affordable(first.samples[0], _WORK), 1), _SAMPLES)
    return first.only(sorted(np.argsort(silence, kind="stable")[:wanted].tolist()))


class _Errors(NamedTuple):
    score: Score
    squares: Array  # Each steady output's mean squared error, as a plain tensor.


def _errors(reference: Reference, run: Run, judge: Judge, title: str | None = None) -> _Errors:
    outputs, squares = sorted({index for role in judge.roles for index in role.outputs}), {}

    def watch(index: int, got: list[Array], _: object) -> None:
        expected = reference.expected(index)
        squares[index] = [relative_error(expected[at], got[at]) ** 2 for at in outputs]

    return _Errors(reference.score(run, judge.judging_roles, title, watch), np.mean(list(squares.values()), axis=0))


def _is_as_predicted(emulated: _Errors, predicted: _Errors, allowed: float) -> bool:
    return (
        not any(emulated.score.faults())
        and emulated.score.error <= _TASK_LEEWAY * predicted.score.error + _TASK_FLOOR * allowed
        and bool(np.all(emulated.squares <= _TENSOR_LEEWAY * predicted.squares + _TENSOR_FLOOR * allowed))
    )


def _confirmed(found: Measurement, run: Run, model: ir.Model, judge: Judge, target: Target) -> tuple[Measurement, int]:
    """With the number of samples that ran. Where the CPU predicted otherwise, its figures are dropped."""
    reference, where = judge.reference, f"an emulator of {target.absent_hardware}"
    assert reference is not None and target.emulator is not None
    on_cpu = adapted(Session(truly_half(model) or model, target.ort, threads=1).run, model, judge.subject.model)
    few, allowed = _telling(reference, on_cpu, judge), 1 - judge.options.min_agreement
    emulated, predicted = _errors(few, run, judge, "Confirming on the emulator"), _errors(few, on_cpu, judge)
    samples = count(len(few.samples), "sample" if judge.held_out else "generated input")
    if _is_as_predicted(emulated, predicted, allowed):
        return replace(found, notes=[f"{where} gave the CPU's answers on {samples}"]), len(few.samples)
    blank = Measurement(target.name, f"{target.emulator.name}, emulated", "unverified", milliseconds=found.milliseconds)
    fault, differs = next(emulated.score.faults(), None), f"{where} did not give the CPU's answers"
    if emulated.score.plain_error > max(_RUINED, 2 * allowed) or (fault and fault.what in NON_NUMBERS):
        reason = f"{where} gives {fault.what if fault else 'gross errors'} on {samples}"
        return replace(blank, verdict="fail", reason=reason), len(few.samples)
    if judge.held_out is None:
        return replace(blank, reason=f"{differs} on {samples}; give --data"), len(few.samples)
    progress.say(f"{differs}, so it runs all the held-out samples")
    blank = replace(
        blank, notes=[f"{differs}, so the agreement is its own, on {count(len(reference.samples), 'sample')}"]
    )
    return HeldOutCheck(run, judge, exact=False, draws=False).measurement(blank, is_half=False), len(reference.samples)


def _fallback_note(on_cpu: Mapping[str, int], hardware: str) -> str:
    listed = ", ".join(f"{number} {op_type}" for op_type, number in sorted(on_cpu.items(), key=lambda pair: -pair[1]))
    return f"on {hardware}, these nodes fall back to the CPU: {listed}" if on_cpu else f"every node runs on {hardware}"


def _on(
    device: Runtime, found: Measurement, path: Path | ir.Model, model: ir.Model, judge: Judge, target: Target
) -> Measurement:
    assert target.hardware is not None
    hardware, samples = target.hardware.name, len(judge.dataset.held_out)
    with device.session(path) as session:
        assert session.placement is not None
        on_device, on_cpu = session.placement
        if not on_device:
            reason = f"{device.title} left every node to the CPU"
            return replace(found, verdict="unverified", reason=reason, speedup=None, notes=[f"not run on {hardware}"])
        if target.emulator:
            needless = _guesses(model, target)
            others = [note for note in found.notes if note not in needless]
            found, samples = _confirmed(found, adapted(session.run, model, judge.subject.model), model, judge, target)
            found = replace(found, notes=[*found.notes, *others])
    ran = DeviceRun(device.name, target.emulator is not None, samples, on_device, on_cpu)
    return replace(found, device=ran, notes=[*found.notes, _fallback_note(on_cpu, hardware)])


def _unemulated(found: Measurement, model: ir.Model, target: Target, why: str) -> Measurement:
    """Its rules are then all that is known of the device."""
    assert target.hardware is not None
    ruled = by_rules(found, model, replace(target, emulator=None, remedy=why))
    ruled = replace(ruled, notes=list(dict.fromkeys([*ruled.notes, *found.notes])))
    is_unproven = target.hardware.is_required and ruled.verdict != "fail"
    return replace(ruled, verdict="unverified", reason=why) if is_unproven else ruled


def on_device(found: Measurement, path: Path | ir.Model, model: ir.Model, judge: Judge, target: Target) -> Measurement:
    """A measurement, completed by the target's device or its emulator. A file that has failed needs neither."""
    device = (target.emulator or target.child) if target.device else None
    if device is None or found.verdict == "fail":
        return found
    if judge.reference is None:
        return _unemulated(found, model, target, "there is no input to run it on") if target.emulator else found
    if target.emulator and not greeting_of(device).has_half and _computes_in_half(model):
        return _unemulated(found, model, target, f"{device.name} has no fp16")
    try:
        with np.errstate(all="ignore"):
            return _on(device, found, path, model, judge, target)
    except RuntimeFailure as failure:
        if target.emulator and isinstance(failure, Untried):
            return _unemulated(found, model, target, failure.cause)
        return Measurement(target.name, device.name, "fail", failure.cause)
