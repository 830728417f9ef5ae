"""Agreement between detectors: confident detections kept, none invented, and each in its place."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from onnxhone.measure.tally import ALL_LOST, Tally
from onnxhone.measure.tasks import has_new_nans, sigmoid
from onnxhone.model.tensors import Array

LOWEST_THRESHOLD, HIGHEST_THRESHOLD = 0.25, 0.7
SCORE_SLACK = 0.1
LEAST_IOU = 0.5
GEOMETRY_SLACK = 0.5  # Of a coordinate's spread.
FEWEST_ANCHORS = 64
_FEWEST_SCORES = 30  # To tell what is typical.
_FAINT = 0.1  # Fainter detections than this cannot matter.
_SCORE_COST, _PLACE_COST = 4.0, 0.04  # Agreement lost per squared change of score and of place.
_GREATEST_COST = 0.15  # So that one detection that comes and goes does not drown the rest.

Compare = Callable[[Sequence[Array], Sequence[Array]], Tally]
Scores = Callable[[Sequence[Array]], Array]


class Detector(NamedTuple):
    outputs: list[int]
    compare: Compare
    scores: Scores  # Of one sample's detections. Faint ones may be left out.


class _Pairs(NamedTuple):
    """One side's detections, each with its counterpart on the other side."""

    score: Array
    other_score: Array
    same_label: Array
    drift: Array  # 0 in the same place, 1 at the limit.


def _thresholds(scores: Iterable[Array]) -> Array:
    """The user's own is unknown, so several count: those usual for a detector that is as sure of itself as this one."""
    confident = np.concatenate([part[part > LOWEST_THRESHOLD] for part in scores])
    typical = float(np.median(confident)) if len(confident) >= _FEWEST_SCORES else 0
    return np.linspace(min(max(typical - 0.25, LOWEST_THRESHOLD), 0.5), HIGHEST_THRESHOLD, 3)


def _tally(thresholds: Array, *sides: _Pairs) -> Tally:
    score, other, same_label, drift = (np.concatenate(column) for column in zip(*sides, strict=True))
    confident = score[:, None] > thresholds
    kept = confident & (other[:, None] > thresholds - SCORE_SLACK) & (same_label & (drift <= 1))[:, None]
    weight = np.minimum(score / thresholds[0], 1) ** 3
    error = np.minimum(_SCORE_COST * (score - other) ** 2 + _PLACE_COST * drift**2, _GREATEST_COST)
    stake = min(float(np.abs(score - other).max(initial=0)) / SCORE_SLACK, 1) ** 2
    views = 2 * len(thresholds)  # Each detection is seen from both sides, at each threshold.
    return Tally(kept.sum() / views, confident.sum() / views, float(error @ weight), float(weight.sum()), stake)


def _box_format(boxes: Array) -> str | None:
    """How four columns describe boxes, or None where they are offsets that only a decoder understands."""
    if boxes.shape[1] < 4 or not len(boxes):
        return None
    if (boxes[:, 2:4] >= boxes[:, :2]).mean() > 0.99:
        return "corners"
    return "centre" if (boxes[:, :4] >= 0).mean() > 0.99 else None


def _iou(ours: Array, theirs: Array, box_format: str) -> Array:
    def corners(boxes: Array) -> tuple[Array, Array]:
        first, second = boxes[..., :2], boxes[..., 2:4]
        return (first, second) if box_format == "corners" else (first - second / 2, first + second / 2)

    (low, high), (other_low, other_high) = corners(ours), corners(theirs)
    shared = np.maximum(np.minimum(high, other_high) - np.maximum(low, other_low), 0).prod(-1)
    union = (high - low).prod(-1) + (other_high - other_low).prod(-1) - shared
    return np.where(union > 0, shared / np.maximum(union, 1e-30), 1)


@dataclass(frozen=True)
class _Geometry:
    """The columns that place a detection: its box, then any keypoints or mask coefficients."""

    box_format: str | None
    spread: Array

    @classmethod
    def of(cls, rows: Array) -> "_Geometry":
        return cls(_box_format(rows), np.maximum(rows.std(0), 1e-6) if len(rows) else np.ones(rows.shape[1]))

    def drift(self, ours: Array, theirs: Array) -> Array:
        moves = (ours - theirs) / self.spread / GEOMETRY_SLACK
        drift = np.zeros(moves.shape[:-1])
        for part in (moves[..., :4], moves[..., 4:]):
            if part.shape[-1]:
                drift = np.maximum(drift, np.sqrt(np.square(part).mean(-1)))
        if self.box_format:
            drift = np.maximum(drift, (1 - _iou(ours, theirs, self.box_format)) / (1 - LEAST_IOU))
        return drift


def anchor_rows(array: Array) -> Array | None:
    """A dense head's output as one row per anchor, or None if it has no such shape."""
    if array.ndim != 3 or array.dtype.kind != "f" or max(array.shape[1:]) < FEWEST_ANCHORS:
        return None
    rows = array if array.shape[1] >= array.shape[2] else array.swapaxes(1, 2)
    return rows.reshape(-1, rows.shape[2])


def _anchor_table(arrays: Sequence[Array]) -> Array:
    return np.concatenate([rows for rows in map(anchor_rows, arrays) if rows is not None], axis=1, dtype=np.float32)


@dataclass(frozen=True)
class _DenseLevel:
    """Outputs with the same anchors, and what the columns of their joint table hold."""

    members: list[int]
    classes: Array
    objectness: int | None
    placement: Array
    geometry: _Geometry

    @classmethod
    def of(cls, members: list[int], examples: Sequence[Sequence[Array]]) -> "_DenseLevel | None":
        table = np.concatenate([_anchor_table([example[index] for index in members]) for example in examples])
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
        if len(scores) > 1 and means[scores[0]] > 0.9 and np.allclose(table[:, scores].sum(1), 1, atol=1e-2):
            scores = scores[1:]  # A softmax's background class.
        objectness = None
        if len(scores) > 1 and np.median(table[:, scores].max(1)) > 0.05:  # Class scores are noise in the background.
            first = means[scores[0]] <= means[scores[-1]] or len(scores) > 2
            objectness, scores = (int(scores[0]), scores[1:]) if first else (int(scores[-1]), scores[:-1])
        placement = np.setdiff1d(np.arange(table.shape[1]), [*scores, *([] if objectness is None else [objectness])])
        if len(placement) < 4:
            return None
        return cls(members, scores, objectness, placement, _Geometry.of(table[:, placement]))

    def pairs(self, expected: Sequence[Array], got: Sequence[Array]) -> list[_Pairs]:
        tables = [_anchor_table([side[index] for index in self.members]) for side in (expected, got)]
        scores = [table[:, self.classes] for table in tables]
        if self.objectness is not None:
            scores = [score * table[:, [self.objectness]] for score, table in zip(scores, tables, strict=True)]
        found = []
        for ours, theirs in ((0, 1), (1, 0)):
            anchors = np.flatnonzero(scores[ours].max(1) > _FAINT)
            own, other = scores[ours][anchors], scores[theirs][anchors]
            places = [tables[side][anchors][:, self.placement] for side in (ours, theirs)]
            labels = own.argmax(1)
            counterpart = other[np.arange(len(anchors)), labels]
            # Two classes that all but tie may swap.
            found.append(
                _Pairs(own.max(1), counterpart, counterpart > other.max(1) - 0.02, self.geometry.drift(*places))
            )
        return found


def dense_head(examples: Sequence[Sequence[Array]]) -> Detector | None:
    """The outputs that make up a dense head, and how to compare them. They line up by anchor, so need no decoding."""
    by_anchors: dict[tuple[int, ...], list[int]] = {}
    for index in range(len(examples[0])):
        tables = [rows for example in examples if (rows := anchor_rows(example[index])) is not None]
        if len(tables) == len(examples) and len({rows.shape[1] for rows in tables}) == 1:
            by_anchors.setdefault(tuple(map(len, tables)), []).append(index)
    levels = [level for members in by_anchors.values() if (level := _DenseLevel.of(members, examples))]
    used = sorted(index for level in levels for index in level.members)

    def compare(expected: Sequence[Array], got: Sequence[Array]) -> Tally:
        if any(expected[i].shape != got[i].shape or has_new_nans(expected[i], got[i]) for i in used):
            return ALL_LOST
        return _tally(thresholds, *(pairs for level in levels for pairs in level.pairs(expected, got)))

    def scores(arrays: Sequence[Array]) -> Array:
        return np.concatenate([level.pairs(arrays, arrays)[0].score for level in levels])

    if not levels:
        return None
    thresholds = _thresholds(map(scores, examples))
    return Detector(used, compare, scores)


class _Detections(NamedTuple):
    scores: Array
    labels: Array  # With the image's index, where the rows carry one.
    places: Array
    masks: Array


@dataclass(frozen=True)
class _ListLayout:
    """Outputs with one row per detection, and what the columns of their joint table hold."""

    members: list[int]
    masks: list[int]
    row_axes: int
    score: int = 0
    logits: bool = False
    labels: tuple[int, ...] = ()

    def table(self, arrays: Sequence[Array]) -> Array:
        return self._columns(arrays, self.members)

    def _columns(self, arrays: Sequence[Array], indices: list[int]) -> Array:
        count = int(np.prod(arrays[self.members[0]].shape[: self.row_axes]))
        parts = [arrays[i].reshape(count, int(np.prod(arrays[i].shape[self.row_axes :]))) for i in indices]
        return np.concatenate([np.zeros((count, 0)), *parts], axis=1, dtype=np.float32)

    def read(self, arrays: Sequence[Array]) -> _Detections:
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


def _match(ours: _Detections, theirs: _Detections, geometry: _Geometry) -> _Pairs:
    rows = np.flatnonzero(ours.scores > _FAINT)
    other_score, drift = np.zeros(len(rows)), np.zeros(len(rows))
    for at, row in enumerate(rows):
        alike = np.flatnonzero((theirs.labels == ours.labels[row]).all(1))
        drifts = geometry.drift(ours.places[row], theirs.places[alike])
        alike, drifts = alike[drifts <= 1], drifts[drifts <= 1]
        if len(alike):
            best = np.argmin(drifts + 2 * np.abs(theirs.scores[alike] - ours.scores[row]))
            mask, other = ours.masks[row], theirs.masks[alike[best]]
            mask_drift = (mask ^ other).sum() / max(int((mask | other).sum()), 1) / (1 - LEAST_IOU)
            other_score[at], drift[at] = theirs.scores[alike[best]], max(drifts[best], mask_drift)
    return _Pairs(ours.scores[rows], other_score, np.ones(len(rows), bool), drift)


def _list_layout(examples: Sequence[Sequence[Array]], candidates: Sequence[int]) -> _ListLayout | None:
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
    return _ListLayout(layout.members, masks, row_axes, score, not bounded[score], tuple(labels.tolist()))


def detection_list(examples: Sequence[Sequence[Array]], candidates: Sequence[int]) -> Detector | None:
    """The candidates that list selected detections, and how to compare them in any order."""
    layout = _list_layout(examples, candidates)
    if layout is None:
        return None
    geometry = _Geometry.of(np.concatenate([layout.read(example).places for example in examples]))
    used = sorted([*layout.members, *layout.masks])
    thresholds = _thresholds(layout.read(example).scores for example in examples)

    def compare(expected: Sequence[Array], got: Sequence[Array]) -> Tally:
        if any(expected[i].ndim != got[i].ndim or has_new_nans(expected[i], got[i]) for i in used):
            return ALL_LOST
        ours, theirs = layout.read(expected), layout.read(got)
        return _tally(thresholds, _match(ours, theirs, geometry), _match(theirs, ours, geometry))

    return Detector(used, compare, lambda arrays: layout.read(arrays).scores)
