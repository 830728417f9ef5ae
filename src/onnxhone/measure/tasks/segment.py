"""Masks: maps of labels, of competing classes or of independent scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from onnxhone.measure.tally import Parts, Tally
from onnxhone.measure.tasks.classify import Classify
from onnxhone.measure.tasks.drawing import PALETTE, Scene
from onnxhone.measure.tasks.labels import commonest
from onnxhone.measure.tasks.outputs import Output
from onnxhone.measure.tasks.reading import Example, Reading, Task, class_name, sigmoid
from onnxhone.measure.tasks.tensor import plain
from onnxhone.model.tensors import Array

if TYPE_CHECKING:
    from PIL.Image import Image

_CLEAR_LEAD = 0.25  # In logits.
_SPARSELY = 7  # Every so many pixels tell what the background is.


@dataclass(frozen=True)
class Segment(Reading[Array]):
    """The IoU of all that is not background."""

    task = "segment"
    draws = True
    part_unit = 16

    probabilities: bool = False
    axis: int | None = None  # Of the channels.
    rivals: bool = False  # Whether the channels compete for each pixel.
    classes: Sequence[int] = ()
    background: int = 0

    def _labels(self, array: Array) -> Array:
        """An independent channel's pixels have its number plus 1, or 0."""
        if array.dtype.kind != "f":
            return array.astype(np.int64)
        if self.rivals:
            return np.asarray(array.argmax(self.axis))
        inside = array > (0.5 if self.probabilities else 0)
        if self.axis is None:
            return inside.view(np.uint8)
        return np.asarray(np.moveaxis(inside, self.axis, -1) * np.arange(1, array.shape[self.axis] + 1, dtype=np.int32))

    def _smooth_error(self, expected: Array, got: Array) -> float:
        if expected.dtype.kind != "f":
            return float(np.count_nonzero(expected != got))
        if self.rivals and self.axis is not None:
            ours, theirs = (np.moveaxis(array, self.axis, -1) for array in (expected, got))
            return Classify(self.probabilities).compare(Example(ours), theirs).error
        return float(np.nansum(np.square(expected - got if self.probabilities else sigmoid(expected) - sigmoid(got))))

    def fitted(self, examples: Sequence[Example[Array]]) -> Self:
        usual, weight = commonest(self._labels(each.answer).ravel()[::_SPARSELY] for each in examples)
        return replace(self, background=usual) if weight < 1 else self

    def compare(self, expected: Example[Array], got: Array) -> Tally:
        ours, theirs = self._labels(expected.answer).ravel(), self._labels(got).ravel()
        either = np.flatnonzero((ours != self.background) | (theirs != self.background))
        ours, theirs = ours[either], theirs[either]
        same = ours == theirs
        labels = np.concatenate([ours, theirs[~same]]).astype(np.int64)
        kept, shown = np.concatenate([same, np.zeros(len(labels) - len(same))]), labels != self.background
        parts = Parts.of(labels[shown] - (self.axis is not None and not self.rivals), kept[shown])
        weight, error = max(len(either), 1), self._smooth_error(expected.answer, got)
        if len(parts.keys) > 1:  # So that a search sees a small class go.
            losses = (parts.total - parts.kept) / (parts.total + self.part_unit)
            error = max(error, weight * float(np.square(losses).mean()) / self.leeway)
        return Tally(float(same.sum()), len(either), error, weight, 0, parts)

    def describe_part(self, key: int | str, kept: float, total: float, names: Mapping[int, str]) -> str:
        return f"{class_name(key, names)}: {kept:,.0f} of {total:,.0f} pixels kept"

    def confidence(self, answer: Array, names: Mapping[int, str]) -> str:
        return f"a mask of {np.count_nonzero(self._labels(answer) != self.background):,} pixels"

    def draw(self, answer: Array, original: Array, scene: Scene) -> "Image | None":
        from PIL import Image

        labels = self._labels(answer)
        labels = (labels.max(-1) if self.axis is not None and not self.rivals else labels).squeeze()
        labels = labels.reshape(-1, *labels.shape[-2:])[0] if labels.ndim > 1 else labels.reshape(1, -1)
        tint = np.dstack([PALETTE[labels % len(PALETTE)], (labels != self.background) * np.uint8(170)])
        canvas = scene.canvas()
        layer = Image.fromarray(tint).resize(canvas.size, Image.Resampling.NEAREST)
        canvas.paste(layer, mask=layer)
        return canvas


def _is_decided(output: Output) -> bool:
    """Whether one class wins most pixels outright. None does in keypoint heat maps, whose background is all alike."""
    best = np.sort(np.moveaxis(output.arrays[0], output.channel_axis, 1)[:, :, ::4, ::4], axis=1)[:, -2:]
    return bool(np.median(best[:, 1] - best[:, 0]) > _CLEAR_LEAD)


def _recognizes(output: Output) -> bool:
    if not output.is_picture:
        return False
    if not output.is_float:
        return True
    if output.rank < 4:
        return output.ends_in("Sigmoid") and output.is_named("mask|seg|matte|alpha")
    channels, rivals = output.shape[output.channel_axis], output.has_rival_classes(output.channel_axis)
    if rivals or output.is_named("logit|mask|seg"):
        return True
    if channels == 3:  # Colours.
        return False
    return output.ends_in("Sigmoid") or (
        output.is_linear and channels > 1 and channels % 16 != 0 and _is_decided(output)
    )


def _readings(output: Output) -> list[Reading[Array]]:
    """A map that is not a softmax may also be read by its shades, as depth and alpha are."""
    if not output.is_float:
        return [Segment()]
    axis = output.channel_axis if output.rank >= 4 and output.shape[output.channel_axis] > 1 else None
    softmax = axis is not None and output.has_rival_classes(axis)
    classes = () if axis is None else range(output.shape[axis])
    own = Segment(output.is_bounded, axis, softmax or (axis is not None and not output.is_bounded), classes)
    return [own] if softmax else [own, plain(output)]


TASK = Task(20, _recognizes, _readings, fits=lambda output: output.rank >= 2)
