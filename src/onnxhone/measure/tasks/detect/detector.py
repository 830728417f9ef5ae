"""Agreement between detectors: confident detections kept, none invented, and each in its place."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from onnxhone.measure.tally import Parts, Tally
from onnxhone.measure.tasks.detect.geometry import corners, in_pixels, suppressed
from onnxhone.measure.tasks.drawing import Scene, colour
from onnxhone.measure.tasks.reading import Example, Reading, closeness
from onnxhone.model.tensors import Array

if TYPE_CHECKING:
    from PIL.Image import Image

FAINT = 0.1  # Fainter detections than this cannot matter.
LEAST_IOU = 0.5
_LOWEST_THRESHOLD, _HIGHEST_THRESHOLD = 0.25, 0.7
_SCORE_SLACK = 0.1
_FEWEST_SCORES = 30  # To tell what is typical.
_SCORE_COST, PLACE_COST = 4.0, 4.0  # Agreement lost per squared change of score, and per squared loss of IoU.
_GREATEST_COST = 0.15  # So that one detection that comes and goes does not drown the rest.
_MOST_DRAWN = 50

Arrays = Sequence[Array]


class Pairs(NamedTuple):
    """One side's detections, each with its counterpart on the other side."""

    label: Array
    score: Array
    other_score: Array
    same_label: Array
    similarity: Array  # Of their places.


class Shown(NamedTuple):
    """Detections to draw."""

    labels: Array
    scores: Array
    boxes: Array
    form: str


class Detector(Reading[Arrays]):
    task = "detect"
    flips_are_rare = True
    draws = True

    outputs: list[int]
    thresholds: Array
    decodes: bool  # Whether its boxes are places in the picture, and not offsets for a decoder.
    overlaps = False  # Whether it gives one object many boxes, of which the application keeps the best.

    def settle(self, examples: Iterable[Arrays]) -> None:
        """The user's threshold is unknown, so several count: those usual for a detector as sure of itself as this."""
        scores = np.concatenate([self.pairs(example, example).score for example in examples])
        confident = scores[scores > _LOWEST_THRESHOLD]
        typical = float(np.median(confident)) if len(confident) >= _FEWEST_SCORES else 0
        self.thresholds = np.linspace(min(max(typical - 0.25, _LOWEST_THRESHOLD), 0.5), _HIGHEST_THRESHOLD, 3)

    def pairs(self, ours: Arrays, theirs: Arrays) -> Pairs:
        raise NotImplementedError

    def shown(self, answer: Arrays, scene: Scene) -> Shown | None:
        raise NotImplementedError

    def decoded(self, answer: Arrays) -> Shown:
        """The first picture's detections, if it `decodes`."""
        found = self.shown(answer, Scene({}, None))
        assert found is not None
        return found

    def compare(self, expected: Example[Arrays], got: Arrays) -> Tally:
        own, invented = self.pairs(expected.answer, got), self.pairs(got, expected.answer)
        _, score, other, same_label, similarity = map(np.concatenate, zip(own, invented, strict=True))
        confident, placed = score[:, None] > self.thresholds, closeness(similarity) * same_label
        kept = (confident & (other[:, None] > self.thresholds - _SCORE_SLACK)).sum(1) * placed
        counted = confident.sum(1)
        weight = np.minimum(score / self.thresholds[0], 1) ** 3
        error = np.minimum(_SCORE_COST * (score - other) ** 2 + PLACE_COST * (1 - similarity) ** 2, _GREATEST_COST)
        flip_risk = min(float(np.abs(score - other).max(initial=0)) / _SCORE_SLACK, 1) ** 2
        seen = np.flatnonzero(counted[: len(own.score)])
        parts = Parts.of(own.label[seen], kept[seen] / counted[seen])
        views = 2 * len(self.thresholds)  # Each detection is seen from both sides, at each threshold.
        return Tally(kept.sum() / views, counted.sum() / views, float(error @ weight), weight.sum(), flip_risk, parts)

    def confidence(self, answer: Arrays, names: Mapping[int, str]) -> str:
        scores = self.pairs(answer, answer).score
        return f"best detection at {scores.max():.0%}" if scores.size else "no detection"

    def draw(self, answer: Arrays, original: Arrays, scene: Scene) -> "Image | None":
        from PIL import ImageDraw

        found = self.shown([np.nan_to_num(array) if array.dtype.kind == "f" else array for array in answer], scene)
        if found is None:
            return None
        labels, scores, boxes, form = found
        left = np.argsort(-scores)[: np.count_nonzero(scores > self.thresholds[0])]
        canvas = scene.canvas()
        scale = np.divide(canvas.size, scene.size if in_pixels(boxes[left]) and scene.size else 1)
        for best in suppressed(boxes, labels, form, left, LEAST_IOU, _MOST_DRAWN):
            low, high = np.sort([(corner * scale).clip(-1e3, 1e3) for corner in corners(boxes[best], form)], axis=0)
            pen, ink = ImageDraw.Draw(canvas), colour(int(labels[best]))
            pen.rectangle([*low.tolist(), *high.tolist()], outline=ink, width=2)
            pen.text((max(low[0], 0) + 3, max(low[1] - 11, 0)), f"{labels[best]}: {scores[best]:.2f}", ink)
        return canvas
