"""Lists of selected detections, which are matched in any order."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from onnxhone.measure.tasks.detect.detector import FAINT, LEAST_IOU, Arrays, Detector, Pairs, Shown
from onnxhone.measure.tasks.detect.geometry import Geometry
from onnxhone.measure.tasks.drawing import Scene
from onnxhone.measure.tasks.reading import sigmoid
from onnxhone.model.tensors import Array


class _Detections(NamedTuple):
    scores: Array
    labels: Array  # With the image's index, where the rows carry one.
    places: Array
    masks: Array

    @property
    def classes(self) -> Array:
        return self.labels[:, -1].astype(np.int64)


@dataclass(frozen=True)
class _ListLayout:
    """Outputs with one row per detection, and what the columns of their joint table hold."""

    members: list[int]
    masks: list[int]
    row_axes: int
    score: int = 0
    logits: bool = False
    labels: tuple[int, ...] = ()

    def table(self, arrays: Arrays) -> Array:
        return self._columns(arrays, self.members)

    def _columns(self, arrays: Arrays, indices: list[int]) -> Array:
        count = int(np.prod(arrays[self.members[0]].shape[: self.row_axes]))
        parts = [arrays[i].reshape(count, int(np.prod(arrays[i].shape[self.row_axes :]))) for i in indices]
        return np.concatenate([np.zeros((count, 0)), *parts], axis=1, dtype=np.float32)

    def read(self, arrays: Arrays) -> _Detections:
        table, leading = self.table(arrays), arrays[self.members[0]].shape[: self.row_axes]
        images = np.indices(leading)[0].reshape(-1, 1) * (self.row_axes == 2)
        scores = sigmoid(table[:, self.score]) if self.logits else table[:, self.score]
        masks = self._columns(arrays, self.masks)
        return _Detections(
            scores,
            np.concatenate([images, table[:, list(self.labels)]], axis=1),
            np.delete(table, [self.score, *self.labels], axis=1),
            masks > (0.5 if masks.min(initial=0) >= 0 else 0),
        )


def _list_layout(examples: Sequence[Arrays], candidates: Sequence[int]) -> _ListLayout | None:
    first = examples[0]
    listed = [i for i in candidates if first[i].dtype.kind in "fiu" and any(e[i].size != 1 for e in examples)]
    if not listed:
        return None
    ranks = [first[i].ndim for i in listed]
    row_axes = 2 if min(ranks) >= 2 and (len(listed) > 1 or ranks[0] > 2) else 1
    listed = [i for i in listed if all(e[i].shape[:row_axes] == e[listed[0]].shape[:row_axes] for e in examples)]
    masks = [i for i in listed if first[i].ndim >= row_axes + 2 and min(first[i].shape[-2:]) > 4]
    layout = _ListLayout([i for i in listed if i not in masks], masks, row_axes)
    if not layout.members:
        return None
    table = np.concatenate([layout.table(example) for example in examples])
    if not len(table):
        return None
    whole = (table == np.round(table)).all(0)
    bounded = (table.min(0) >= 0) & (table.max(0) <= 1)
    # Of several columns in 0..1, the scores are the one that the rows are sorted by.
    descending = (np.diff(table, axis=0) <= 0).mean(0) if len(table) > 1 else np.ones(table.shape[1])
    fitness = np.where(whole | ~(bounded | (descending > 0.8)), -1, descending + bounded / 4)
    score = int(fitness.argmax())
    if fitness[score] < 0:
        return None
    labels = np.flatnonzero(whole)
    labels = labels if len(labels) < 4 else labels[-1:] if len(labels) > 4 else labels[:0]  # Boxes in whole pixels.
    if table.shape[1] - 1 - len(labels) < 4:  # The best few classes, with no place.
        return None
    return _ListLayout(layout.members, masks, row_axes, score, not bounded[score], tuple(labels.tolist()))


class Listed(Detector):
    def __init__(self, layout: _ListLayout, examples: Sequence[Arrays]) -> None:
        self._layout, self.outputs = layout, sorted([*layout.members, *layout.masks])
        self._geometry = Geometry.of(np.concatenate([layout.read(example).places for example in examples]))
        self.decodes = self._geometry.form is not None
        self.settle(examples)

    def lines_up(self, ours: Array, theirs: Array) -> bool:
        rows = self._layout.row_axes
        return ours.ndim == theirs.ndim and ours.shape[rows:] == theirs.shape[rows:]

    def pairs(self, ours: Arrays, theirs: Arrays) -> Pairs:
        own, other = self._layout.read(ours), self._layout.read(theirs)
        rows = np.flatnonzero(own.scores > FAINT)
        other_score, similarity = np.zeros(len(rows)), np.ones(len(rows))
        free = np.ones(len(other.scores), bool)  # So that a detection which comes twice is matched once.
        for at in np.argsort(-own.scores[rows], kind="stable"):
            row = rows[at]
            alike = np.flatnonzero((other.labels == own.labels[row]).all(1) & free)
            near = self._geometry.similarity(own.places[row], other.places[alike])
            alike, near = alike[near >= LEAST_IOU], near[near >= LEAST_IOU]
            if len(alike):
                best = np.argmax(near - np.abs(other.scores[alike] - own.scores[row]))
                mask, other_mask = own.masks[row], other.masks[alike[best]]
                mask_iou = 1 - (mask ^ other_mask).sum() / max(int((mask | other_mask).sum()), 1)
                free[alike[best]] = False
                other_score[at], similarity[at] = other.scores[alike[best]], min(near[best], mask_iou)
        return Pairs(own.classes[rows], own.scores[rows], other_score, other_score > 0, similarity)

    def shown(self, answer: Arrays, scene: Scene) -> Shown | None:
        found, form = self._layout.read(answer), self._geometry.form
        return Shown(found.classes, found.scores * (found.labels[:, 0] == 0), found.places, form) if form else None


def detection_list(examples: Sequence[Arrays], candidates: Sequence[int]) -> Detector | None:
    """The candidates that list selected detections."""
    layout = _list_layout(examples, candidates)
    return None if layout is None else Listed(layout, examples)
