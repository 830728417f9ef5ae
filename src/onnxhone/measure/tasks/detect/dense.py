"""Heads that answer for every anchor or query. Two models' answers line up by row, so they need no decoding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from onnxhone.measure.tasks.classify import Classify
from onnxhone.measure.tasks.detect.detector import FAINT, Arrays, Detector, Pairs, Shown
from onnxhone.measure.tasks.detect.geometry import Geometry
from onnxhone.measure.tasks.drawing import Scene
from onnxhone.measure.tasks.reading import sigmoid
from onnxhone.model.tensors import Array

_FEWEST_ANCHORS = 64
_NEAR_TIE = 0.02  # Two classes whose scores are this close may swap.
_STRIDES = (8, 16, 32, 64)


def _anchor_rows(array: Array) -> Array | None:
    """A dense head's output as one row per anchor, or None if it has no such shape."""
    if array.ndim != 3 or array.dtype.kind != "f" or max(array.shape[1:]) < _FEWEST_ANCHORS:
        return None
    rows = array if array.shape[1] >= array.shape[2] else array.swapaxes(1, 2)
    return rows.reshape(-1, rows.shape[2])


def _anchor_table(members: list[int], arrays: Arrays) -> Array:
    tables = [rows for index in members if (rows := _anchor_rows(arrays[index])) is not None]
    return np.concatenate(tables, axis=1, dtype=np.float32)


def _cells(anchors: int, size: tuple[int, int] | None) -> Array | None:
    """Each anchor's cell as a box around its centre, if the count is that of a usual grid."""
    for strides in (_STRIDES[first:last] for first in range(4) for last in range(first + 1, 5)) if size else ():
        grids = [np.mgrid[: size[1] // stride, : size[0] // stride].reshape(2, -1)[::-1].T for stride in strides]  # type: ignore[index]
        if sum(map(len, grids)) == anchors:
            cells = [np.c_[grid + 0.5, np.ones(grid.shape)] * n for grid, n in zip(grids, strides, strict=True)]
            return np.concatenate(cells)
    return None


@dataclass(frozen=True)
class _Level:
    """Outputs with the same anchors, and what the columns of their joint table hold."""

    members: list[int]
    table: Callable[[Arrays], Array]
    classes: Array
    objectness: int | None
    placement: Array
    geometry: Geometry

    def read(self, arrays: Arrays) -> tuple[Array, Array]:
        """Each anchor's scores, and its whole row."""
        table = self.table(arrays)
        return table[:, self.classes] * (1 if self.objectness is None else table[:, [self.objectness]]), table

    def pairs(self, ours: Arrays, theirs: Arrays) -> Pairs:
        (scores, table), (other_scores, other_table) = self.read(ours), self.read(theirs)
        anchors = np.flatnonzero(scores.max(1) > FAINT)
        own, other = scores[anchors], other_scores[anchors]
        labels = own.argmax(1)
        counterpart = other[np.arange(len(anchors)), labels]
        similarity = self.geometry.similarity(*(each[anchors][:, self.placement] for each in (table, other_table)))
        return Pairs(labels, own.max(1), counterpart, counterpart > other.max(1) - _NEAR_TIE, similarity)

    def shown(self, arrays: Arrays, scene: Scene) -> Shown | None:
        """Boxes that cannot be decoded are marked by their anchors' cells."""
        scores, table = self.read([array[:1] if array.ndim == 3 else array for array in arrays])
        form = self.geometry.form if self.geometry.form in ("corners", "centre") else None
        boxes = table[:, self.placement[:4]] if form else _cells(len(table), scene.size)
        return None if boxes is None else Shown(scores.argmax(1), scores.max(1), boxes, form or "centre")


def _anchor_level(members: list[int], examples: Sequence[Arrays]) -> _Level | None:
    read = partial(_anchor_table, members)
    table = np.concatenate(list(map(read, examples)))
    bounded = (table.min(0) >= 0) & (table.max(0) <= 1)
    means = table.mean(0)
    rare = bounded & (means < 0.1)
    if not rare.any():
        return None
    # Boxes in 0..1 are bounded too; they come first, and lie all over the picture.
    scores = np.flatnonzero(bounded)
    if len(scores) > 4 and bounded.all() and (means[:2] > 0.25).all() and (table[:, :2].std(0) > 0.1).all():
        scores = scores[4:]
    # Scores that follow further coordinates belong to keypoints.
    scores = np.split(scores, np.flatnonzero(np.diff(scores) > 1) + 1)[0]
    ignored = []
    if len(scores) > 1 and means[scores[0]] > 0.9 and np.allclose(table[:, scores].sum(1), 1, atol=1e-2):
        ignored, scores = [scores[0]], scores[1:]  # A softmax's background class.
    objectness = None
    if len(scores) > 1 and np.median(table[:, scores].max(1)) > 0.05:  # Class scores are noise in the background.
        first = means[scores[0]] <= means[scores[-1]] or len(scores) > 2
        objectness, scores = (int(scores[0]), scores[1:]) if first else (int(scores[-1]), scores[:-1])
        ignored.append(objectness)
    placement = np.setdiff1d(np.arange(table.shape[1]), [*scores, *ignored])
    if len(placement) < 4:
        return None
    return _Level(members, read, scores, objectness, placement, Geometry.of(table[:, placement], anchored=True))


class Dense(Detector):
    def __init__(self, levels: Sequence[_Level], examples: Sequence[Arrays], overlaps: bool) -> None:
        self.decodes = {level.geometry.form for level in levels} in ({"corners"}, {"centre"})
        self.overlaps = overlaps
        self._levels, self.outputs = levels, sorted(index for level in levels for index in level.members)
        self.classes = range(max(len(level.classes) for level in levels))
        self.settle(examples)

    def pairs(self, ours: Arrays, theirs: Arrays) -> Pairs:
        return Pairs(*map(np.concatenate, zip(*(level.pairs(ours, theirs) for level in self._levels), strict=True)))

    def shown(self, answer: Arrays, scene: Scene) -> Shown | None:
        levels = [found for level in self._levels if (found := level.shown(answer, scene))]
        if len(levels) < len(self._levels) or len({found.form for found in levels}) > 1:
            return None
        labels, scores, boxes = (np.concatenate(column) for column in zip(*(each[:3] for each in levels), strict=True))
        return Shown(labels, scores, boxes, levels[0].form)


def anchor_head(examples: Sequence[Arrays], candidates: Sequence[int]) -> Detector | None:
    """The candidates that hold scores and places by anchor."""
    by_anchors: dict[tuple[int, ...], list[int]] = {}
    for index in candidates:
        tables = [rows for example in examples if (rows := _anchor_rows(example[index])) is not None]
        if len(tables) == len(examples) and len({rows.shape[1] for rows in tables}) == 1:
            by_anchors.setdefault(tuple(map(len, tables)), []).append(index)
    levels = [level for members in by_anchors.values() if (level := _anchor_level(members, examples))]
    return Dense(levels, examples, overlaps=True) if levels else None


def query_head(examples: Sequence[Arrays], logits: int, boxes: int) -> Detector:
    """Logits and boxes for each query. A last class that mostly wins is a softmax's "no object"."""
    width = examples[0][logits].shape[-1]
    rivals = width > 1 and np.mean([(example[logits].argmax(-1) == width - 1).mean() for example in examples]) > 0.5

    def read(arrays: Arrays) -> Array:
        scores = Classify().chances(arrays[logits]) if rivals else sigmoid(arrays[logits]).reshape(-1, width)
        return np.concatenate([arrays[boxes].reshape(-1, 4), scores], axis=1, dtype=np.float32)

    geometry = Geometry.of(np.concatenate([example[boxes].reshape(-1, 4) for example in examples]))
    level = _Level([logits, boxes], read, np.arange(width - rivals) + 4, None, np.arange(4), geometry)
    return Dense([level], examples, overlaps=False)
