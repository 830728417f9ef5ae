"""What plain numbers may stand for though nothing says so: decisions, places or vectors to search by."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from onnxhone.measure.tally import NOTHING, Parts, Tally
from onnxhone.measure.tasks.baselines import Channels
from onnxhone.measure.tasks.detect.boxes import plausible_boxes
from onnxhone.measure.tasks.embed import NARROWEST, Embed
from onnxhone.measure.tasks.keypoints import Coordinates
from onnxhone.measure.tasks.multilabel import Multilabel
from onnxhone.measure.tasks.outputs import Output
from onnxhone.measure.tasks.reading import Example, Reading, class_name
from onnxhone.model.tensors import Array

_QUIET, _RARELY = -2, 0.05  # A logit, and the share of a rare channel's values that may lie above it.
_MINORITY = 0.2
_MOST_CLASSES = 1024
_FEWEST_EXAMPLES = 8
_APART = 0.8  # The correlation up to which two directions of movement are not one level that rises and falls.


@dataclass(frozen=True)
class RareLogits(Reading[Array]):
    """Channels of a raw head that lie far below zero nearly everywhere. What is read of them is where they do not."""

    task = "multilabel"
    flips_are_rare = True

    channels: Channels
    rare: Array | None = None

    def fitted(self, examples: Sequence[Example[Array]]) -> Self:
        tables = [
            self.channels.table(each.answer) for each in examples if each.answer.size and self.channels.fit(each.answer)
        ]
        shares = np.mean([(table > _QUIET).mean((0, 2)) for table in tables] or [1], axis=0)
        return replace(self, rare=np.flatnonzero(shares < _RARELY))

    def compare(self, expected: Example[Array], got: Array) -> Tally:
        if self.rare is None or not len(self.rare) or not self.channels.fit(got):
            return NOTHING
        ours, theirs = (self.channels.table(each)[:, self.rare].swapaxes(1, 2) for each in (expected.answer, got))
        stirring = (np.maximum(ours, theirs) > _QUIET).any(2)
        if not stirring.any():
            return NOTHING
        tally = Multilabel(probabilities=False).compare(Example(ours[stirring]), theirs[stirring])
        return tally._replace(parts=tally.parts and tally.parts._replace(keys=self.rare[tally.parts.keys]))

    def describe_part(self, key: int | str, kept: float, total: float, names: Mapping[int, str]) -> str:
        return f"channel {key}: {kept:,.0f} of {total:,.0f} peaks above zero kept"


@dataclass(frozen=True)
class Decisions(Reading[Array]):
    """How often each channel wins, and lies above zero. Noise makes what is rare commoner, and clipping removes it."""

    task = "classify"
    flips_are_rare = True
    leeway = 40

    channels: Channels
    rare: Array | None = None

    def _counts(self, array: Array) -> Array:
        """A lone channel's "win" is to lie below zero."""
        table = self.channels.table(array)
        above = (table > 0).sum((0, 2))
        wins = np.bincount(table.argmax(1).ravel(), minlength=len(above)) if len(above) > 1 else table.size - above
        return np.concatenate([wins, above])

    def fitted(self, examples: Sequence[Example[Array]]) -> Self:
        counts = [self._counts(each.answer) for each in examples if each.answer.size and self.channels.fit(each.answer)]
        places = sum(each.answer.size for each in examples) / self.channels.count
        return replace(self, rare=np.sum(counts, axis=0) < _MINORITY * places) if counts else self

    def compare(self, expected: Example[Array], got: Array) -> Tally:
        if not self.channels.fit(got):
            return NOTHING
        ours, theirs = self._counts(expected.answer), self._counts(got)
        keys = np.flatnonzero((ours + theirs) * (1 if self.rare is None else self.rare))
        return NOTHING._replace(parts=Parts(keys, theirs[keys], ours[keys]))

    def describe_part(self, key: int | str, kept: float, total: float, names: Mapping[int, str]) -> str:
        is_sign, channel = divmod(int(key), self.channels.count)
        what = f"channel {channel} above zero" if is_sign and self.channels.count > 1 else class_name(key, names)
        return f"{what}: {kept:,.0f} of {total:,.0f} kept"


@dataclass(frozen=True)
class MovingPoints(Reading[Array]):
    """Coordinates of one object: they move together, in two directions, and further than they lie apart."""

    task = "keypoints"

    found: Coordinates | None = None

    def fitted(self, examples: Sequence[Example[Array]]) -> Self:
        widths = {example.answer.shape[-1] for example in examples}
        for stride in (2, 3) if len(widths) == 1 and len(examples) >= _FEWEST_EXAMPLES else ():
            if min(widths) % stride == 0 and min(widths) > stride:
                points = np.concatenate([Coordinates(stride).points(each.answer)[..., :2] for each in examples])
                centres = points.mean(1)
                if (centres.std(0) > 2 * points.std(1).mean(0)).all() and abs(np.corrcoef(centres.T)[0, 1]) < _APART:
                    return replace(self, found=Coordinates(stride))
        return self

    def compare(self, expected: Example[Array], got: Array) -> Tally:
        return NOTHING if self.found is None or got.shape[-1] % self.found.stride else self.found.compare(expected, got)


def hidden_meanings(output: Output, channels: Channels) -> list[Reading[Array]]:
    found = plausible_boxes(output)
    if output.is_raw_head or output.is_named("logit"):
        found.append(RareLogits(channels))
    if channels.count <= _MOST_CLASSES and not output.is_named("present|past|cache|state"):
        found.append(Decisions(channels))
    if output.rank in (2, 3) and output.has_fixed(-1):
        found.append(MovingPoints())
    if output.rank == 2 and output.has_fixed(-1) and output.shape[-1] >= NARROWEST:
        found.append(Embed())
    return found
