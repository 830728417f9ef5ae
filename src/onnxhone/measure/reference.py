"""The original's answers on some samples, kept on disk, against which any number of variants can be scored."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from onnxhone import progress
from onnxhone.measure.parallel import in_parallel
from onnxhone.measure.roles import Role
from onnxhone.measure.tally import Agreement, Tally, smooth_error, standard_error, summarize
from onnxhone.model.tensors import Array, store
from onnxhone.samples.feeds import Outputs, Run, Sample, play

R = TypeVar("R")
Watch = Callable[[int, list[Array]], None]

_ANSWERS_IN_FAVOUR = 8.0
_MANY_ANSWERS = 300


def as_arrays(outputs: Outputs) -> list[Array]:
    """Sequence outputs become one flat array, and absent optional ones an empty one."""

    def flatten(output: Any) -> Array:
        if isinstance(output, list):
            return np.concatenate([flatten(item).ravel() for item in output]) if output else np.zeros(0)
        return np.zeros(0) if output is None else np.asarray(output)

    return [flatten(output) for output in outputs]


def answer(
    run: Run, samples: Sequence[Sample], state: Mapping[str, int], digest: Callable[[int, list[Array]], R]
) -> Iterator[R]:
    """`digest(index, outputs)` for each sample, in order."""
    if state:
        return (digest(index, as_arrays(outputs)) for index, (_, outputs) in enumerate(play(run, samples, state)))
    return in_parallel(lambda index: digest(index, as_arrays(run(samples[index].read()))), range(len(samples)))


@dataclass(frozen=True)
class Score:
    """How a variant's answers compare, for each role and sample."""

    roles: Sequence[Role]
    tallies: Sequence[Sequence[Tally]]

    @property
    def agreements(self) -> list[Agreement | None]:
        return [summarize(tallies) for tallies in self.tallies]

    @property
    def worst(self) -> Agreement | None:
        found = [agreement for agreement in self.agreements if agreement is not None]
        if not found:
            return None
        lowest = min(found, key=lambda agreement: agreement.value)
        return Agreement(lowest.value, min(a.low for a in found), min(a.high for a in found), lowest.samples)

    @property
    def error(self) -> float:
        return max(map(smooth_error, self.tallies), default=0.0)

    @property
    def plain_error(self) -> float:
        """For a handful of samples, in which one faint answer that wavers must not pass for a broken model."""
        errors = [0.0]
        for role, tallies in zip(self.roles, self.tallies, strict=True):
            errors.append(smooth_error(tallies, _ANSWERS_IN_FAVOUR * role.flips_are_rare))
            if role.flips_are_rare:
                agreeing, total = (sum(column) for column in list(zip(*tallies, strict=True))[:2])
                errors.append((total - agreeing) / (total + _ANSWERS_IN_FAVOUR))
        return max(errors)

    @property
    def expected_loss(self) -> float:
        """A cautious estimate of the agreement that would be lost on other samples."""
        losses = [0.0]
        for role, tallies, agreement in zip(self.roles, self.tallies, self.agreements, strict=True):
            smooth = smooth_error(tallies)
            if agreement is None:
                losses.append(smooth)
                continue
            counted, doubt = 1 - agreement.value, standard_error(tallies)
            if not role.flips_are_rare:
                losses.append(counted + doubt / 2)
            elif sum(tally.total for tally in tallies) < _MANY_ANSWERS:
                losses.append(max(smooth, (smooth + counted) / 2))
            else:  # Enough answers for the count to correct the smooth error, which errs on the high side.
                losses.append(max(smooth / 2, min(max(smooth, counted), counted + 2 * doubt)))
        return max(losses)

    def worst_samples(self, sizes: Sequence[int] | int = 1) -> list[int]:
        """The samples' indices, those that add most to the error first."""
        shares = [
            np.array([tally.error for tally in tallies]) / (sum(tally.weight for tally in tallies) or 1)
            for tallies in self.tallies
        ]
        return list(np.argsort(-np.sum(shares, axis=0) / sizes, kind="stable").tolist()) if shares else []


@dataclass(frozen=True)
class Reference:
    samples: Sequence[Sample]
    answers: Sequence[Sequence[ir.TensorProtocol]]
    state: Mapping[str, int] = field(default_factory=dict)
    padded: bool = False  # The answers hold only the leading part of each output, which is not padding.

    @classmethod
    def record(cls, original: Run, samples: Sequence[Sample], state: Mapping[str, int]) -> "Reference":
        answers = answer(original, samples, state, lambda _, outputs: keep(outputs))
        return cls(samples, list(progress.track(answers, "Running the original", len(samples))), state)

    def expected(self, index: int) -> list[Array]:
        arrays = [tensor.numpy() for tensor in self.answers[index]]
        return [np.char.decode(array.astype(bytes)) if array.dtype.kind in "OS" else array for array in arrays]

    def only(self, indices: Sequence[int]) -> "Reference":
        return replace(self, samples=[self.samples[i] for i in indices], answers=[self.answers[i] for i in indices])

    def examples(self, most: int = 8) -> list[list[Array]]:
        return [self.expected(index) for index in range(min(most, len(self.samples)))]

    def tally(self, roles: Sequence[Role], index: int, got: list[Array]) -> list[Tally]:
        expected = self.expected(index)
        got = leading_parts(got, expected) if self.padded else got
        with np.errstate(all="ignore"):  # A broken variant's infinities are counted, not warned about.
            return [role.compare(expected, got) for role in roles]

    def score(self, run: Run, roles: Sequence[Role], title: str | None = None, watch: Watch | None = None) -> Score:
        """`watch` is also shown each sample's index and outputs."""

        def digest(index: int, got: list[Array]) -> list[Tally]:
            if watch is not None:
                watch(index, got)
            return self.tally(roles, index, got)

        rows = answer(run, self.samples, self.state, digest)
        watched = rows if title is None else progress.track(rows, title, len(self.samples))
        return Score(roles, list(zip(*watched, strict=True)))


def leading_parts(outputs: Sequence[Array], like: Sequence[Array]) -> list[Array]:
    return [a[tuple(map(slice, b.shape))] if a.ndim == b.ndim else a for a, b in zip(outputs, like, strict=True)]


def keep(outputs: Sequence[Array]) -> list[ir.TensorProtocol]:
    return [store(np.array(array)) for array in outputs]
