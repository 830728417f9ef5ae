"""Simplifying with proof: the result is run against the original, and a rule that breaks it is left out."""

from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence

import onnx_ir as ir

from onnxhone import progress
from onnxhone.arguments import listed
from onnxhone.errors import OnnxhoneError
from onnxhone.model.contract import checker_complaint, freeze_weight_inputs
from onnxhone.model.legacy import legacy_nodes
from onnxhone.model.limits import check_demands
from onnxhone.model.opsets import with_opset
from onnxhone.samples.feeds import Feed
from onnxhone.simplify.check.trials import Shapes, Trials, masks_in
from onnxhone.simplify.check.verify import Expected, name_random_nodes, with_seeds
from onnxhone.simplify.driver import DEAD_NODES, EQUAL_CONSTANTS, MASKED_OUTPUTS, PADDING, UNREAD_POSITIONS
from onnxhone.simplify.registry import RULES
from onnxhone.simplify.run import Stats, simplify
from onnxhone.targets.ort import OnnxRuntime, Session


class CheckFailed(OnnxhoneError):
    """The simplified model differs from the original, and leaving out rules does not cure it."""


class _CannotRun(OnnxhoneError):
    """The original does not load here, or accepts none of the generated inputs."""


def _reference(
    model: ir.Model,
    ort: OnnxRuntime,
    feeds: Sequence[Feed],
    shapes: Shapes,
    arrays: Feed,
    applied: Container[str],
    optimize: bool,
) -> Expected:
    """The model's outputs on the given feeds, and on generated ones that it accepts."""
    try:
        session = Session(with_seeds(model), ort, optimize=optimize)
    except OnnxhoneError as error:
        raise _CannotRun(error.cause) from None
    ran = [(feed, session.run(feed)) for feed in feeds]
    trials = Trials(model, session, shapes, arrays)
    trials.at_usual_sizes(has_samples=bool(ran))
    if trials.ran:
        trials.at_a_larger_size()
        trials.with_namesakes_apart()
        if PADDING in applied or MASKED_OUTPUTS in applied:
            trials.with_padding()
    elif trials.failure is not None and not ran:
        if shapes or arrays:
            raise OnnxhoneError(f"the inputs for the check do not fit: {trials.failure.cause}", trials.failure.hint)
        raise _CannotRun(trials.failure.cause)
    ran += trials.ran
    masks = masks_in(model) if MASKED_OUTPUTS in applied else []
    return Expected(model, [feed for feed, _ in ran], [outputs for _, outputs in ran], ort, masks)


def _any_reference(
    model: ir.Model, ort: OnnxRuntime, feeds: Sequence[Feed], shapes: Shapes, arrays: Feed, applied: Container[str]
) -> Expected:
    """Some old forms run only where the runtime's optimizer fuses them away."""
    try:
        return _reference(model, ort, feeds, shapes, arrays, applied, optimize=False)
    except OnnxhoneError:
        if not legacy_nodes(model):
            raise
    return _reference(model, ort, feeds, shapes, arrays, applied, optimize=True)


def _first_guilty(suspects: Sequence[str], fails_with: Callable[[Sequence[str]], bool]) -> str:
    """The rule whose addition to those before it first breaks the model, given that all of them do."""
    good, bad = 0, len(suspects)
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (good, middle) if fails_with(suspects[:middle]) else (middle, bad)
    return suspects[bad - 1]


def simplify_checked(
    model: ir.Model,
    feeds: Iterable[Feed] | None = None,
    *,
    skip: Iterable[str] = (),
    also: Collection[str] = (),
    size_threshold: int | None = None,
    fixed_shapes: bool = False,
    opset: int | None = None,
    sample_shapes: Mapping[str, tuple[int, ...]] | None = None,
    sample_arrays: Feed | None = None,
    ort: OnnxRuntime | None = None,
) -> tuple[ir.Model, Stats]:
    """A simplified copy that gives the model's outputs on `feeds` and on generated inputs.

    The copy is at `opset`, if that is given.
    `sample_shapes` and `sample_arrays` fix the shapes or the contents of some of the generated inputs. If the model
    itself cannot run here, the copy is returned unchecked, and the stats say why.
    """
    model, skipped = model.clone(), listed(skip)
    if model.ir_version < 4:
        freeze_weight_inputs(model)
    check_demands(model)
    name_random_nodes(model)
    start = model if opset is None else with_opset(model, opset)

    def attempt(without: Iterable[str]) -> tuple[ir.Model, Stats]:
        copy, skip = start.clone(), [*skipped, *without]
        return copy, simplify(copy, skip=skip, also=also, size_threshold=size_threshold, fixed_shapes=fixed_shapes)

    def complaint(candidate: ir.Model) -> str | None:
        invalid = checker_complaint(candidate)
        if invalid is not None and checker_complaint(model) is None:
            return f"the ONNX checker rejects it: {invalid}"
        return None if reference is None else reference.complaint(candidate)

    result, stats = attempt(())
    reference, why_unchecked = None, ""
    try:
        reference = _any_reference(
            model, ort or OnnxRuntime(), list(feeds or ()), sample_shapes or {}, sample_arrays or {}, stats.rewrites
        )
    except _CannotRun as error:
        why_unchecked = error.cause
        progress.say(f"the simplified model is unchecked, since the original does not run here: {why_unchecked}")
    everything = [DEAD_NODES, EQUAL_CONSTANTS, *RULES, UNREAD_POSITIONS, PADDING, MASKED_OUTPUTS]  # As they apply.

    def fails_with(kept: Sequence[str]) -> bool:
        return complaint(attempt(set(everything) - set(kept))[0]) is not None

    left_out: list[str] = []
    while (fault := complaint(result)) is not None:
        if not left_out and fails_with(()):
            raise CheckFailed(f"even with every rule left out, {fault}", "to write it anyway, pass --no-model-check")
        suspects = [name for name in everything if name in stats.rewrites]
        left_out.append(_first_guilty(suspects, fails_with))
        progress.say(f"left out the rule {left_out[-1]}, since with it {fault}")
        result, stats = attempt(left_out)
    stats.checked, stats.why_unchecked, stats.left_out = reference is not None, why_unchecked, tuple(left_out)
    return result, stats
