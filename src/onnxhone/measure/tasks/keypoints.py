"""Keypoints, as the peaks of maps or of bins, or as coordinates. Each counts by its OKS."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from onnxhone.measure.tally import Parts, Tally
from onnxhone.measure.tasks.drawing import Scene, colour
from onnxhone.measure.tasks.outputs import Output
from onnxhone.measure.tasks.reading import Example, Reading, Task, closeness
from onnxhone.measure.tasks.tensor import plain
from onnxhone.model.tensors import Array

if TYPE_CHECKING:
    from PIL.Image import Image

_NAMES = r"key_?point|kpts?\b|kps|heat_?map|simcc|landmark|joint|(\b|_)pose(\b|_)"
FALLOFF = 0.1  # Of the object's side. COCO's range from 0.05 for the eyes to 0.21 for the hips.
PLACE_COST = 2.0  # Agreement lost per squared loss of OKS.
_OBJECT_SHARE = 0.6  # Of a map's side, as crops around a person are cut.
_FEWEST_POINTS, _FEWEST_UNNAMED, _FEWEST_BINS = 3, 5, 16
_SHARP_PEAK = 4  # Its height above the median, over the deepest dip below it.
_STRIDES = (2, 3, 4, 5)  # Numbers to a point, in a flat list.


def _tally(kept: Array, weights: Array, error: Array) -> Tally:
    """Each is [objects, keypoints]."""
    total, keys = float(weights.sum()), np.arange(kept.shape[1])
    parts = Parts(keys, (kept * weights).sum(0), weights.sum(0))
    return Tally(float(parts.kept.sum()), total, float((error * weights).sum()), total, 0, parts)


class _Keypoints(Reading[Array]):
    task = "keypoints"
    draws = True

    def places(self, answer: Array, scene: Scene) -> Array | None:
        """[points, 2], in 0..1."""
        raise NotImplementedError

    def describe_part(self, key: int | str, kept: float, total: float, names: Mapping[int, str]) -> str:
        return f"keypoint {key}: {kept:,.0f} of {total:,.0f} kept"

    def draw(self, answer: Array, original: Array, scene: Scene) -> "Image | None":
        from PIL import ImageDraw

        canvas, places = scene.canvas(), self.places(np.nan_to_num(answer), scene)
        for number, (x, y) in enumerate(() if places is None else (places.clip(-1, 2) * canvas.size).tolist()):
            ImageDraw.Draw(canvas).ellipse((x - 2, y - 2, x + 2, y + 2), colour(number))
        return None if places is None else canvas


@dataclass(frozen=True)
class Peaks(_Keypoints):
    axis: int = 1  # Of the keypoints.

    def _maps(self, array: Array) -> Array:
        maps = np.moveaxis(array, self.axis, 1) if array.ndim > 2 else array.reshape(-1, 1, array.shape[-1])
        return np.nan_to_num(maps.astype(np.float32))

    def compare(self, expected: Example[Array], got: Array) -> Tally:
        maps = self._maps(expected.answer)
        sides, ours, theirs = maps.shape[2:], *(each.reshape(*maps.shape[:2], -1) for each in (maps, self._maps(got)))
        peaks, other_peaks = ours.argmax(2), theirs.argmax(2)
        floor = ours.mean(2)
        heights = np.maximum(ours.max(2) - floor, 1e-30)
        moves = np.subtract(np.unravel_index(peaks, sides), np.unravel_index(other_peaks, sides))
        reach = FALLOFF * _OBJECT_SHARE * np.prod(sides) ** (1 / len(sides))
        oks = np.exp(-np.square(moves).mean(0) / reach**2)
        # A second peak that is all but as high is as good an answer.
        tied = (np.take_along_axis(ours, other_peaks[..., None], 2)[..., 0] - floor) / heights
        wobble = np.abs(theirs - theirs.mean(2, keepdims=True) - ours + floor[..., None]).max(2) / heights
        weights = heights / heights.max(1, keepdims=True) * (heights > 1e-30)  # A hidden keypoint has a faint peak.
        return _tally(closeness(np.maximum(oks, tied)), weights, np.minimum(wobble**2 / 4, 1))

    def places(self, answer: Array, scene: Scene) -> Array | None:
        maps = self._maps(answer)[0]
        if maps.ndim != 3:
            return None
        rows, columns = np.unravel_index(maps.reshape(len(maps), -1).argmax(1), maps.shape[1:])
        return np.asarray((np.column_stack([columns, rows]) + 0.5) / maps.shape[:0:-1])


@dataclass(frozen=True)
class Coordinates(_Keypoints):
    stride: int = 2
    scored: bool = False  # Whether the third number says how visible the point is.

    def points(self, array: Array) -> Array:
        count = array.shape[-2] if array.ndim > 1 and array.shape[-1] == self.stride else array.shape[-1] // self.stride
        return np.nan_to_num(array.astype(np.float64)).reshape(-1, count, self.stride)

    def compare(self, expected: Example[Array], got: Array) -> Tally:
        ours, theirs = self.points(expected.answer), self.points(got)
        side = np.sqrt(np.square(np.ptp(ours[..., :2], axis=1)).mean(1, keepdims=True))
        oks = np.exp(-np.square(ours - theirs)[..., :2].mean(2) / np.maximum(FALLOFF * side, 1e-30) ** 2)
        weights = (ours[..., 2].clip(0, 1) if self.scored else np.ones(oks.shape)) * (side > 0)
        return _tally(closeness(oks), weights, np.minimum(PLACE_COST * (1 - oks) ** 2, 1))

    def places(self, answer: Array, scene: Scene) -> Array | None:
        points = self.points(answer)[0, :, :2]
        return points if np.abs(points).max() <= 2 else None if scene.size is None else points / scene.size


def _stride(output: Output) -> int | None:
    """How many numbers make a point. In a flat list, it is the count by which the columns are most alike within."""
    width = output.shape[-1]
    if output.rank > 2 or width in _STRIDES:
        return width if width in _STRIDES and output.rank > 1 and output.shape[-2] >= _FEWEST_POINTS else None
    strides = [stride for stride in _STRIDES if width % stride == 0 and width // stride >= _FEWEST_POINTS]
    rows = np.concatenate([array.reshape(-1, width) for array in output.arrays])
    return min(strides, key=lambda n: (1 + n / 50) * rows.reshape(len(rows), -1, n).std(1).mean(), default=None)


def _has_sharp_peaks(output: Output) -> bool:
    if output.rank != 4 or not output.is_picture or output.has_rival_classes(output.channel_axis):
        return False
    maps = np.moveaxis(output.arrays[0], output.channel_axis, 1)
    flat = maps.reshape(*maps.shape[:2], -1)
    floor, top = np.median(flat, 2, keepdims=True), flat.max(2, keepdims=True)
    sharp = (top - floor > _SHARP_PEAK * (floor - flat.min(2, keepdims=True)))[..., 0]
    narrow = (flat > (top + floor) / 2).mean(2) < 0.05
    is_head = output.is_linear and maps.shape[1] >= _FEWEST_UNNAMED and maps.shape[1] % 32 != 0
    return bool(is_head and (sharp & narrow).mean() > 0.7)


def _fits(output: Output) -> bool:
    if not output.is_float or not output.is_regular or not output.has_fixed(-1):
        return False
    return _stride(output) is not None or (output.rank > 2 and max(output.shape[-2:]) >= _FEWEST_BINS)


def _recognizes(output: Output) -> bool:
    listed = (
        output.rank > 2
        and output.shape[-1] in (2, 3)
        and output.shape[-2] >= _FEWEST_UNNAMED
        and not output.is_picture
        and not output.reads_text
    )
    named = output.is_named(_NAMES) and not output.is_named("score|conf|visib|presence")
    return (
        named
        or (listed and not output.has_rival_classes(-1) and not output.is_named("logit"))
        or _has_sharp_peaks(output)
    )


def _readings(output: Output) -> list[Reading[Array]]:
    """Their scores and depths are read too."""
    if output.is_picture or (stride := _stride(output)) is None:
        return [Peaks(output.channel_axis), plain(output)]
    third = np.concatenate([array.reshape(-1, stride)[:, 2:3] for array in output.arrays])
    return [Coordinates(stride, bool(third.size and third.min() >= 0 and third.max() <= 1)), plain(output)]


TASK = Task(10, _recognizes, _readings, _fits)
