"""What a model that knows nothing could answer: the mean answer, or its own input."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from onnxhone.measure.tasks.reading import Example
from onnxhone.model.tensors import Array

_ROUNDING = 1e-10  # Of a tensor's energy. What varies less than this is constant.
_INPUT_EXAMPLES, _MOST_INPUTS = 16, 6
_MOST_COLOURS, _FEWEST_POSITIONS = 4, 16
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


def _planes(array: Array) -> Array:
    """A view as [batch, colours, positions...], whatever the layout."""
    array = np.atleast_2d(array)
    array = array.squeeze(tuple(axis for axis in range(1, array.ndim) if array.shape[axis] == 1))
    if array.ndim > 2 and min(array.shape[1], array.shape[-1]) <= _MOST_COLOURS:
        return array if array.shape[1] <= _MOST_COLOURS else np.moveaxis(array, -1, 1)
    return array[:, None]


def _nearest(array: Array, axis: int, size: int) -> Array:
    return np.asarray(array.take(np.arange(size) * array.shape[axis] // size, axis))


def _linear(array: Array, axis: int, size: int) -> Array:
    last = array.shape[axis] - 1
    before, share = np.divmod(((np.arange(size) + 0.5) * (last + 1) / size - 0.5).clip(0, last), 1)
    left, right = (array.take(np.minimum(before.astype(int) + step, last), axis) for step in (0, 1))
    return np.asarray(left + (right - left) * share.reshape(-1, *[1] * (array.ndim - axis - 1)))


def _middle(array: Array, axis: int, size: int) -> Array:
    return np.asarray(array.take(np.arange(size) + (array.shape[axis] - size) // 2, axis, mode="clip"))


@dataclass(frozen=True)
class _Passage:
    """An input as it shows through: at the answer's size, with one of its colours scaled into each of the answer's."""

    name: str
    resize: Callable[[Array, int, int], Array]
    colours: Array = field(default_factory=lambda: np.zeros(0, int))
    lines: Array = field(default_factory=lambda: np.zeros((2, 0)))  # Each colour's gain and offset.
    bounds: tuple[float, float] = (-np.inf, np.inf)

    def source(self, example: Example[Array], planes: Array) -> Array | None:
        given = example.feed().get(self.name)
        if given is None or given.dtype.kind not in "fiu" or not given.size:
            return None
        source = _planes(_finite(given))
        if source.ndim != planes.ndim or len(source) != len(planes):
            return None
        for axis in range(2, planes.ndim):
            source = (
                source if source.shape[axis] == planes.shape[axis] else self.resize(source, axis, planes.shape[axis])
            )
        return source

    def fitted(self, examples: Sequence[Example[Array]]) -> "_Passage | None":
        moments = []
        for example in examples:
            planes = _planes(_finite(example.answer))
            if (source := self.source(example, planes)) is None:
                return None
            rows = np.concatenate([np.ones_like(planes[:, :1]), planes, source], axis=1).swapaxes(0, 1)
            rows = rows.reshape(len(rows), -1)
            moments.append(rows @ rows.T / rows.shape[1])
        if len({each.shape for each in moments}) > 1:
            return None
        products, count = np.mean(moments, axis=0), planes.shape[1]
        means = products[0, 1:]
        covariance = products[1:, 1:] - np.outer(means, means)
        gains = covariance[:count, count:] / np.maximum(covariance.diagonal()[count:], 1e-300)
        colours = (gains * covariance[:count, count:]).argmax(1)
        gains = gains[np.arange(count), colours]
        bounds = min(each.answer.min() for each in examples), max(each.answer.max() for each in examples)
        # A bound that every answer reaches is a clamp's.
        low, high = (
            b if all((each.answer == b).any() for each in examples) else far
            for b, far in zip(bounds, self.bounds, strict=True)
        )
        return replace(
            self,
            colours=colours,
            lines=np.array([gains, means[:count] - gains * means[count:][colours]]),
            bounds=(low, high),
        )

    def subtract(self, example: Example[Array], answer: Array) -> bool:
        """In place. False if the input does not fit."""
        planes = _planes(answer)
        source = self.source(example, planes)
        if source is None or len(self.colours) != planes.shape[1] or self.colours.max() >= source.shape[1]:
            return False
        gains, offsets = self.lines.reshape(2, -1, *[1] * (planes.ndim - 2))
        planes -= (source[:, self.colours] * gains + offsets).clip(*self.bounds)
        return True


@dataclass(frozen=True)
class Baseline:
    channels: Channels
    offsets: Array  # For each channel.
    mean: Array | None = None  # For each element, where the answers have one shape.
    passage: _Passage | None = None

    @property
    def is_informed(self) -> bool:
        return bool(self.offsets.any()) or self.mean is not None or self.passage is not None

    def residual(self, example: Example[Array]) -> Array:
        """What is left of the answer for the model to know."""
        answer, channels = _finite(example.answer), self.channels
        if self.mean is not None and self.mean.shape == answer.shape:
            return np.asarray(answer - self.mean)
        if self.passage is not None and self.passage.subtract(example, answer):
            return answer
        return np.asarray(answer - channels.spread_over(self.offsets, answer))

    def energies(self, examples: Sequence[Example[Array]]) -> Array:
        """[examples, channels]"""
        return np.array([self.channels.mean_square(self.residual(example)) for example in examples])


def _passages(examples: Sequence[Example[Array]]) -> Iterator[_Passage]:
    planes = _planes(examples[0].answer)
    for name, array in (
        list(examples[0].feed().items())[:_MOST_INPUTS] if planes[0, 0].size >= _FEWEST_POSITIONS else ()
    ):
        same_size = array.size and _planes(array).shape[2:] == planes.shape[2:]
        for resize in [_nearest] if same_size else [_nearest, _linear, _middle]:
            if passage := _Passage(name, resize).fitted(examples):
                yield passage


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
    bar = _CLEARLY_BETTER * left[: len(few)].sum()
    for passage in _passages(few):
        rival = replace(means[0], passage=passage)
        if _ROUNDING * raw[: len(few)].sum() < (energy := rival.energies(few).sum()) < bar:
            best, left, bar = rival, rival.energies(examples), energy
    constant = left.sum(0) <= _ROUNDING * raw.sum(0)
    return best, np.where(constant, raw, left)
