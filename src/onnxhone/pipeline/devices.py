"""A verdict for a GPU or an NPU: its rules, where its nodes ran, and an emulator's word on the CPU's answers."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxhone import progress
from onnxhone.measure.differences import relative_error
from onnxhone.measure.reference import Reference
from onnxhone.measure.score import Score
from onnxhone.model.graph import all_nodes, constant_tensor
from onnxhone.model.shapes import infer_shapes
from onnxhone.model.tensors import Array
from onnxhone.pipeline.held_out import HeldOutCheck
from onnxhone.pipeline.judge import Judge
from onnxhone.pipeline.results import DeviceRun, Measurement
from onnxhone.pipeline.running import adapted
from onnxhone.precision.retype import truly_half
from onnxhone.samples.feeds import Run
from onnxhone.samples.pool import count
from onnxhone.targets.ort import RuntimeFailure, Session
from onnxhone.targets.releases import too_new
from onnxhone.targets.runtimes import Runtime, greeting_of
from onnxhone.targets.target import Target

_SAMPLES, _CANDIDATES = 4, 32  # Those that are emulated, and those among which they are picked.
# Two runtimes round a few values differently, and those tip others, so a file errs as much on each but not alike.
# Over the CPU's squared error, and in shares of the allowed loss, an emulator's may be:
_TENSOR_LEEWAY, _TENSOR_FLOOR = 1.5, 0.01
_TASK_LEEWAY, _TASK_FLOOR = 2.0, 0.05


def by_rules(blank: Measurement, model: ir.Model, target: Target) -> Measurement:
    """What is known before any run. An emulator shows what is rejected or slow better than a rule does."""
    if fault := too_new(model, target.release):
        return replace(blank, verdict="fail", reason=fault)
    if not (hardware := target.absent_hardware):
        return blank
    findings = target.rules.findings(model) if target.device else []
    notes = [f"not run on {hardware}", *filter(None, [target.remedy])]
    fatal = ("wrong",) if target.emulator else ("wrong", "rejected")
    if grave := [str(finding) for finding in findings if finding.effect in fatal]:
        return replace(blank, verdict="fail", reason=f"it breaks {hardware}'s rules. {'; '.join(grave)}", notes=notes)
    return replace(blank, notes=[*notes, *(f"on {hardware}, {finding}" for finding in findings)])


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
    return first.only(sorted(np.argsort(silence, kind="stable")[:_SAMPLES].tolist()))


def _errors(reference: Reference, run: Run, judge: Judge, title: str | None = None) -> tuple[Score, Array]:
    """With each steady output's mean squared error, as a plain tensor."""
    outputs, squares = sorted({index for role in judge.roles for index in role.outputs}), {}

    def watch(index: int, got: list[Array], _: object) -> None:
        expected = reference.expected(index)
        squares[index] = [relative_error(expected[at], got[at]) ** 2 for at in outputs]

    return reference.score(run, judge.judging_roles, title, watch), np.mean(list(squares.values()), axis=0)


def _is_as_predicted(few: Reference, emulated: Run, predicted: Run, judge: Judge) -> bool:
    allowed = 1 - judge.options.min_agreement
    ours, our_squares = _errors(few, predicted, judge)
    theirs, their_squares = _errors(few, emulated, judge, "Confirming on the emulator")
    return (
        not any(theirs.faults())
        and theirs.error <= _TASK_LEEWAY * ours.error + _TASK_FLOOR * allowed
        and bool(np.all(their_squares <= _TENSOR_LEEWAY * our_squares + _TENSOR_FLOOR * allowed))
    )


def _confirmed(found: Measurement, run: Run, model: ir.Model, judge: Judge, target: Target) -> tuple[Measurement, int]:
    """With the number of samples that ran. Where the CPU predicted otherwise, its figures are dropped."""
    reference, where = judge.reference, f"an emulator of {target.absent_hardware}"
    assert reference is not None and target.emulator is not None
    predicted = adapted(Session(truly_half(model) or model, target.ort, threads=1).run, model, judge.subject.model)
    few = _telling(reference, predicted, judge)
    if _is_as_predicted(few, run, predicted, judge):
        samples = count(len(few.samples), "sample" if judge.held_out else "generated input")
        return replace(found, notes=[f"{where} gave the CPU's answers on {samples}"]), len(few.samples)
    differs = f"{where} did not give the CPU's answers"
    if judge.held_out is None:
        return replace(found, verdict="unverified", reason=f"{differs}; give --data", notes=[]), len(few.samples)
    progress.say(f"{differs}, so it runs all the held-out samples")
    note = f"{differs}, so the agreement is its own, on {count(len(reference.samples), 'sample')}"
    blank = Measurement(target.name, f"{target.emulator.name}, emulated", "unverified", notes=[note])
    blank = replace(blank, milliseconds=found.milliseconds)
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
            others = [note for note in found.notes if note not in by_rules(found, model, target).notes]
            found, samples = _confirmed(found, adapted(session.run, model, judge.subject.model), model, judge, target)
            found = replace(found, notes=[*found.notes, *others])
    ran = DeviceRun(device.name, target.emulator is not None, samples, on_device, on_cpu)
    return replace(found, device=ran, notes=[*found.notes, _fallback_note(on_cpu, hardware)])


def on_device(found: Measurement, path: Path | ir.Model, model: ir.Model, judge: Judge, target: Target) -> Measurement:
    """A measurement, completed by the target's device or its emulator. A file that has failed needs neither."""
    device = (target.emulator or target.child) if target.device else None
    if device is None or found.verdict == "fail" or judge.reference is None:
        return found
    if target.emulator and not greeting_of(device).has_half and _computes_in_half(model):
        return by_rules(found, model, replace(target, emulator=None, remedy=f"{device.name} has no fp16"))
    try:
        with np.errstate(all="ignore"):
            return _on(device, found, path, model, judge, target)
    except RuntimeFailure as failure:
        return Measurement(target.name, device.name, "fail", failure.cause)
