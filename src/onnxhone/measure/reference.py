"""The original's answers on some samples, kept on disk, against which any number of variants can be scored."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from onnxhone import progress
from onnxhone.measure.parallel import in_parallel
from onnxhone.measure.roles import Role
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


@dataclass(frozen=True)
class Reference:
    samples: Sequence[Sample]
    answers: Sequence[Sequence[ir.TensorProtocol]]
    state: Mapping[str, int] = field(default_factory=dict)
    detours: Sequence[Detour] = ()
    original: Run | None = None  # In place of answers, which then take no room: it is run whenever one is wanted.

    @classmethod
    def record(cls, original: Run, samples: Sequence[Sample], state: Mapping[str, int]) -> "Reference":
        answers = answer(original, samples, state, lambda _, outputs: keep(outputs))
        return cls(samples, list(progress.track(answers, "Running the original", len(samples))), state)

    def expected(self, index: int) -> list[Array]:
        if self.original is not None:
            return as_arrays(self.original(self.samples[index].read()))
        arrays = [tensor.numpy() for tensor in self.answers[index]]
        return [np.char.decode(array.astype(bytes)) if array.dtype.kind in "OS" else array for array in arrays]

    def only(self, indices: Sequence[int]) -> "Reference":
        samples, answers = [self.samples[i] for i in indices], [self.answers[i] for i in indices]
        return replace(
            self, samples=samples, answers=answers, detours=self.detours and [self.detours[i] for i in indices]
        )

    def example(self, index: int) -> Example[Sequence[Array]]:
        sample = self.samples[index]
        return Example(self.expected(index), cache(sample.read), sample.query, len(sample.origins) or None)

    def fitted(self, roles: Sequence[Role], *more: "Reference") -> list[Role]:
        """The roles, knowing what comes for free on samples like these and those."""
        places = [(each, index) for each in (self, *more) for index in range(len(each.samples))]
        size = sum(array.nbytes for array in self.expected(0)) + 1
        places = places[: min(max(_FITTED_BYTES // size, _FEWEST_FITTED), _MOST_FITTED)]
        examples = [each.example(index) for each, index in places]
        return list(in_parallel(lambda role: role.fitted(examples), roles))

    def tally(self, roles: Sequence[Role], index: int, got: list[Array]) -> list[Tally]:
        example = self.example(index)
        return [role.judge(example, got) for role in roles]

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
