"""How close two detections lie: the IoU of their boxes, and the OKS of their keypoints."""

from dataclasses import dataclass

import numpy as np

from onnxhone.measure.tasks.keypoints import FALLOFF
from onnxhone.model.tensors import Array

_ALIKE, _MOST_CELLS = 0.15, 16


def box_format(rows: Array) -> str | None:
    """How the first four columns describe boxes, or None where they are offsets that only a decoder understands."""
    if rows.shape[1] < 4 or not len(rows):
        return None
    if (rows[:, 2:4] >= rows[:, :2]).mean() > 0.99:
        return "corners"
    return "centre" if (rows[:, :4] >= 0).mean() > 0.99 else None


def corners(rows: Array, form: str) -> tuple[Array, Array]:
    first, second = rows[..., :2], rows[..., 2:4]
    if form == "centre":
        return first - second / 2, first + second / 2
    return -first if form == "distances" else first, second


def iou(ours: Array, theirs: Array, form: str) -> Array:
    (low, high), (other_low, other_high) = corners(ours, form), corners(theirs, form)
    shared = np.maximum(np.minimum(high, other_high) - np.maximum(low, other_low), 0).prod(-1)
    union = np.abs((high - low).prod(-1)) + np.abs((other_high - other_low).prod(-1)) - shared
    is_flat = (high <= low).any(-1)  # Such a box overlaps nothing, not even itself.
    return np.where(
        is_flat, np.isclose(ours[..., :4], theirs[..., :4], 0.01).all(-1), shared / np.maximum(union, 1e-30)
    )


def in_pixels(boxes: Array) -> bool:
    """Otherwise they are shares of the picture's sides."""
    return bool(len(boxes) and np.median(np.abs(boxes[:, :4]).max(1)) > 2)


def suppressed(boxes: Array, labels: Array, form: str, order: Array, overlap: float, most: int) -> Array:
    """The first rows of the order, without those that overlap an earlier one of their class so much."""
    kept: list[int] = []
    while len(order) and len(kept) < most:
        best, order = order[0], order[1:]
        kept.append(best)
        order = order[(labels[order] != labels[best]) | (iou(boxes[best], boxes[order], form) < overlap)]
    return np.array(kept, int)


@dataclass(frozen=True)
class Geometry:
    """The columns that place a detection: its box, then any keypoints, angle or mask coefficients."""

    form: str | None
    spread: Array
    coordinates: Array  # Which columns after the box are in the box's own units.

    @classmethod
    def of(cls, rows: Array, anchored: bool = False) -> "Geometry":
        form = box_format(rows)
        if not len(rows):
            return cls(form, np.ones(rows.shape[1]), np.zeros(rows.shape[1], bool)[4:])
        spread, means = np.maximum(rows.std(0), 1e-6), rows.mean(0)
        if anchored and form == "centre" and 1 < means[0] < _MOST_CELLS and np.allclose(means[:2], means[2:4], _ALIKE):
            form = "distances"  # In cells, from the anchor to the four sides.
        reach = np.sqrt(np.square(rows).mean(0))
        alike = (reach[4:] > reach[:2].min() / 3) & ((rows[:, 4:] >= 0).mean(0) > 0.8) if form else False
        return cls(form, spread, np.zeros(rows.shape[1], bool)[4:] | alike)

    def similarity(self, ours: Array, theirs: Array) -> Array:
        """The least of the IoU, the OKS and their like. What cannot be decoded is measured by its spread."""
        moves = (ours - theirs) / self.spread
        found = iou(ours, theirs, self.form) if self.form else np.exp(-np.abs(moves[..., :4]).mean(-1))
        if not self.coordinates.all():
            found = np.minimum(found, np.exp(-np.square(moves[..., 4:][..., ~self.coordinates])).mean(-1))
        if self.form and self.coordinates.any():
            low, high = corners(ours, self.form)
            area = np.maximum(np.abs((high - low).prod(-1, keepdims=True)), 1e-30)
            offsets = (ours - theirs)[..., 4:][..., self.coordinates]
            found = np.minimum(found, np.exp(-np.square(offsets) / (FALLOFF**2 * area)).mean(-1))
        return np.asarray(np.nan_to_num(found))
