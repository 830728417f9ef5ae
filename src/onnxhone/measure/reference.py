"""The original's answers on some samples, kept on disk, against which any number of variants can be scored."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from onnxhone import progress
from onnxhone.measure.parallel import in_parallel
from onnxhone.measure.roles import Examples, Mapped, Role
from onnxhone.measure.score import Score
from onnxhone.measure.tally import Tally
from onnxhone.measure.tasks.reading import Example
from onnxhone.model.tensors import Array, store
from onnxhone.samples.feeds import Outputs, Run, Sample, play

R = TypeVar("R")
Watch = Callable[[int, list[Array], list[Tally]], None]
Detour = Callable[[Run], list[Array]]  # Gets a sample's outputs another way than by running it alone.

_FEWEST_FITTED, _MOST_FITTED, _FITTED_BYTES = 8, 256, 2**26


def as_arrays(outputs: Outputs) -> list[Array]:
    """A list of maps becomes a table, other sequences one flat array, and an absent optional output an empty one."""

    def flatten(output: Any) -> Array:
        if isinstance(output, dict):
            return np.array([output[key] for key in sorted(output)], np.float32)
        if isinstance(output, list) and output:
            items = list(map(flatten, output))
            return np.stack(items) if isinstance(output[0], dict) else np.concatenate([item.ravel() for item in items])
        return np.zeros(0) if output is None else np.asarray(output)

    return [flatten(output) for output in outputs]


def answer(
    run: Run, samples: Sequence[Sample], state: Mapping[str, int], digest: Callable[[int, list[Array]], R]
) -> Iterator[R]:
    """`digest(index, outputs)` for each sample, in order."""
    if state:
        return (digest(index, as_arrays(outputs)) for index, (_, outputs) in enumerate(play(run, samples, state)))
    return in_parallel(lambda index: digest(index, as_arrays(run(samples[index].read()))), range(len(samples)))


def _array(kept: ir.TensorProtocol | Array) -> Array:
    if isinstance(kept, np.ndarray):
        return kept
    array = kept.numpy()
    return np.char.decode(array.astype(bytes)) if array.dtype.kind in "OS" else array


@dataclass(frozen=True)
class Reference:
    samples: Sequence[Sample]
    answers: Sequence[Sequence[ir.TensorProtocol | Array]]
    state: Mapping[str, int] = field(default_factory=dict)
    detours: Sequence[Detour] = ()

    @classmethod
    def record(cls, original: Run, samples: Sequence[Sample], state: Mapping[str, int]) -> "Reference":
        answers = answer(original, samples, state, lambda _, outputs: keep(outputs))
        return cls(samples, list(progress.track(answers, "Running the original", len(samples))), state)

    @classmethod
    def live(cls, original: Run, samples: Sequence[Sample]) -> "Reference":
        """One that runs the original whenever an answer is wanted, and so takes no room."""
        return cls(samples, Mapped(lambda sample: as_arrays(original(sample.read())), samples))

    def expected(self, index: int) -> list[Array]:
        return list(map(_array, self.answers[index]))

    def only(self, indices: Sequence[int]) -> "Reference":
        return replace(self, samples=[self.samples[i] for i in indices], answers=[self.answers[i] for i in indices])

    @property
    def examples(self) -> Examples:
        return Mapped(lambda index: Example(self.expected(index), self.samples[index].read), range(len(self.samples)))

    def fitted(self, roles: Sequence[Role], *more: "Reference") -> list[Role]:
        """The roles, knowing what comes for free on samples like these and those."""
        places = [(each, index) for each in (self, *more) for index in range(len(each.samples))]
        size = sum(array.nbytes for array in self.expected(0)) + 1
        places = places[: min(max(_FITTED_BYTES // size, _FEWEST_FITTED), _MOST_FITTED)]
        examples: Examples = [Example(each.expected(index), cache(each.samples[index].read)) for each, index in places]
        return list(in_parallel(lambda role: role.fitted(examples), roles))

    def tally(self, roles: Sequence[Role], index: int, got: list[Array]) -> list[Tally]:
        expected, feed = self.expected(index), cache(self.samples[index].read)
        return [role.compare(expected, got, feed) for role in roles]

    def score(self, run: Run, roles: Sequence[Role], title: str | None = None, watch: Watch | None = None) -> Score:
        """`watch` is also shown each sample's index, outputs and tallies."""

        def digest(index: int, got: list[Array]) -> list[Tally]:
            tallies = self.tally(roles, index, got)
            if watch is not None:
                watch(index, got, tallies)
            return tallies

        if self.detours:
            rows = in_parallel(lambda index: digest(index, self.detours[index](run)), range(len(self.samples)))
        else:
            rows = answer(run, self.samples, self.state, digest)
        return Score(roles, list(rows if title is None else progress.track(rows, title, len(self.samples))))


def keep(outputs: Sequence[Array]) -> list[ir.TensorProtocol]:
    return [store(np.array(array)) for array in outputs]
