"""Simplifying with proof: the result is run against the original, and a rule that breaks it is left out."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence

import onnx_ir as ir

from onnxhone import progress
from onnxhone.arguments import listed
from onnxhone.errors import OnnxhoneError
from onnxhone.model.contract import checker_complaint, freeze_weight_inputs
from onnxhone.model.limits import check_demands
from onnxhone.model.opsets import with_opset
from onnxhone.samples.feeds import Feed, Outputs
from onnxhone.samples.generated import generate
from onnxhone.simplify.driver import STEPS
from onnxhone.simplify.registry import RULES
from onnxhone.simplify.run import Stats, simplify
from onnxhone.simplify.verify import Reference, name_random_nodes, with_seeds
from onnxhone.targets.ort import Session

# Lengths and batch sizes to try, until enough have run. Many models need a multiple of 32, and some a long input.
_SIZES = ((5, 2), (1, 1), (32, 1), (64, 2), (96, 1), (224, 1), (256, 2), (512, 1), (576, 2), (640, 1))
_ENOUGH = 3
_PATIENCE_SECONDS = 1  # A model that is slower than this is run at two sizes.


class CheckFailed(OnnxhoneError):
    """The simplified model differs from the original, and leaving out rules does not cure it."""


class _CannotRun(OnnxhoneError):
    """The original does not load here, or accepts none of the generated inputs."""


def _reference(
    model: ir.Model, feeds: Iterable[Feed], shapes: Mapping[str, tuple[int, ...]], arrays: Feed
) -> Reference:
    """The model's outputs on the given feeds, and on generated ones at the first few sizes that it accepts."""
    try:
        session = Session(with_seeds(model), optimize=False)
    except OnnxhoneError as error:
        raise _CannotRun(error.cause) from None
    ran: list[tuple[Feed, Outputs]] = [(feed, session.run(feed)) for feed in feeds]
    shapes = {**shapes, **{name: array.shape for name, array in arrays.items()}}
    tried: list[list[tuple[int, ...]]] = []
    given, failure, deadline = len(ran), None, time.monotonic() + _PATIENCE_SECONDS
    for seed, (size, batch) in enumerate(_SIZES):
        try:
            feed = generate(model, size, seed, shapes, batch) | arrays
            form = [array.shape for array in feed.values()]
            # A model of fixed size gets a second feed, unless it is large or the feed would be the same.
            varies = len(arrays) < len(feed) and sum(array.size for array in feed.values()) < 2**16
            if tried.count(form) < 1 + varies:
                tried.append(form)
                ran.append((feed, session.run(feed)))
        except OnnxhoneError as error:
            failure = failure or error
        if len(ran) - given >= (1 if given else _ENOUGH - (time.monotonic() > deadline)):
            break
    if failure is not None and not ran:
        if shapes:
            raise OnnxhoneError(f"the inputs for the check do not fit: {failure.cause}", failure.hint)
        raise _CannotRun(failure.cause)
    return Reference(model, [feed for feed, _ in ran], [outputs for _, outputs in ran])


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
    size_threshold: int | None = None,
    fixed_shapes: bool = False,
    opset: int | None = None,
    sample_shapes: Mapping[str, tuple[int, ...]] | None = None,
    sample_arrays: Feed | None = None,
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
        copy = start.clone()
        return copy, simplify(copy, skip=[*skipped, *without], size_threshold=size_threshold, fixed_shapes=fixed_shapes)

    def complaint(candidate: ir.Model) -> str | None:
        invalid = checker_complaint(candidate)
        if invalid is not None and checker_complaint(model) is None:
            return f"the ONNX checker rejects it: {invalid}"
        return None if reference is None else reference.complaint(candidate)

    result, stats = attempt(())
    reference, why_unchecked = None, ""
    try:
        reference = _reference(model, feeds or (), sample_shapes or {}, sample_arrays or {})
    except _CannotRun as error:
        why_unchecked = error.cause
        progress.say(f"the simplified model is unchecked, since the original does not run here: {why_unchecked}")
    everything = [*STEPS, *RULES]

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
