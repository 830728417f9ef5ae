"""What a model that knows nothing could answer: the mean answer, or its own input."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from onnxhone.measure.tasks.reading import Example
from onnxhone.model.tensors import Array

_ROUNDING = 1e-10  # Of a tensor's energy. What varies less than this is constant.
_INPUT_EXAMPLES, _MOST_INPUTS = 16, 6
_CLEARLY_BETTER = 0.5


class Channels(NamedTuple):
    axis: int | None  # None for a tensor that is all one channel.
    count: int = 1  # type: ignore[assignment]

    def fit(self, array: Array) -> bool:
        return self.axis is None or (array.ndim > 1 and array.shape[self.axis] == self.count)

    def table(self, array: Array) -> Array:
        """[before, channels, after], without a copy."""
        if self.axis == 1:
            return array.reshape(len(array), self.count, -1)
        return array.reshape(-1, self.count, 1)

    def mean(self, array: Array) -> Array:
        return np.asarray(self.table(array).mean((0, 2), dtype=np.float64))

    def mean_square(self, array: Array) -> Array:
        table = self.table(array)
        return np.asarray(np.einsum("bca,bca->c", table, table) * (self.count / array.size))

    def spread_over(self, values: Array, array: Array) -> Array:
        """One value for each channel, in a shape that broadcasts with the array."""
        return values.reshape(-1, *[1] * (array.ndim - 2)) if self.axis == 1 else values.squeeze()


def _finite(array: Array) -> Array:
    return np.nan_to_num(array.astype(np.float64), copy=False, posinf=0, neginf=0)


def _passed_through(source: Array, answer: Array, channels: Channels) -> Array | None:
    """An input at the answer's size, as its nearest neighbours give it. Further channels, such as a mask, are cut."""
    if source.dtype.kind not in "fu" or source.ndim != answer.ndim or not source.size:
        return None
    for axis, (have, want) in enumerate(zip(source.shape, answer.shape, strict=True)):
        is_cut = channels.axis is not None and axis == channels.axis % answer.ndim and have > want
        if have != want:
            source = source.take(np.arange(want) if is_cut else np.arange(want) * have // want, axis)
    return _finite(source)


@dataclass(frozen=True)
class Baseline:
    channels: Channels
    offsets: Array  # For each channel.
    mean: Array | None = None  # For each element, where the answers have one shape.
    source: str = ""  # The input that shows through,
    gains: Array | None = None  # and how much of it in each channel.

    @property
    def is_informed(self) -> bool:
        return bool(self.offsets.any()) or self.mean is not None or self.gains is not None

    def residual(self, example: Example[Array]) -> Array:
        """What is left of the answer for the model to know."""
        answer, channels = _finite(example.answer), self.channels
        if self.mean is not None and self.mean.shape == answer.shape:
            return np.asarray(answer - self.mean)
        if self.gains is not None and (source := example.feed().get(self.source)) is not None:
            passed = _passed_through(source, answer, channels)
            answer = answer if passed is None else answer - passed * channels.spread_over(self.gains, answer)
        return np.asarray(answer - channels.spread_over(self.offsets, answer))

    def energies(self, examples: Sequence[Example[Array]]) -> Array:
        """[examples, channels]"""
        return np.array([self.channels.mean_square(self.residual(example)) for example in examples])


def _from_input(name: str, examples: Sequence[Example[Array]], channels: Channels) -> Baseline | None:
    """The line through each channel's input and answer."""
    sums = np.zeros((4, channels.count))
    for example in examples:
        answer, source = _finite(example.answer), example.feed().get(name)
        if source is None or (passed := _passed_through(source, answer, channels)) is None:
            return None
        sums += [channels.mean(part) for part in (passed, answer, passed * passed, passed * answer)]
    source, answer, squares, products = sums / len(examples)
    variance = squares - source**2
    gains = np.divide(products - source * answer, variance, out=np.zeros(len(variance)), where=variance > 0)
    return Baseline(channels, answer - gains * source, source=name, gains=gains)


def best_baseline(examples: Sequence[Example[Array]], channels: Channels) -> tuple[Baseline, Array]:
    """The one that leaves least, with the energies that it leaves. One that leaves nothing could judge nothing."""
    best = Baseline(channels, np.zeros(channels.count))
    raw = left = best.energies(examples)
    offsets = np.mean([channels.mean(_finite(example.answer)) for example in examples], axis=0)
    means = [replace(best, offsets=offsets)]
    if len({example.answer.shape for example in examples}) == 1 and examples[0].answer.size > channels.count:
        means.append(replace(means[0], mean=np.asarray(sum(_finite(e.answer) for e in examples) / len(examples))))
    for rival in means:
        energies = rival.energies(examples)
        # A mean for each element fits the examples better than it will fit others.
        flattery = 1 if rival.mean is None else (len(examples) + 1) / (len(examples) - 1)
        if _ROUNDING * raw.sum() < flattery * energies.sum() < left.sum():
            best, left = rival, energies
    few = examples[:_INPUT_EXAMPLES]
    names = list(few[0].feed()) if few[0].answer.size > channels.count else []
    for name in names[:_MOST_INPUTS]:
        passing = _from_input(name, few, channels)
        energies = passing.energies(few) if passing else raw[: len(few)]
        if passing and _ROUNDING * raw[: len(few)].sum() < energies.sum() < _CLEARLY_BETTER * left[: len(few)].sum():
            best, left = passing, passing.energies(examples)
    constant = left.sum(0) <= _ROUNDING * raw.sum(0)
    return best, np.where(constant, raw, left)
