"""What agreement means for one output, by task. Each function compares the original's array with the variant's."""

from difflib import SequenceMatcher

import numpy as np

from onnxhone.measure.tally import ALL_LOST, Tally
from onnxhone.model.tensors import Array

_NEGLIGIBLE_LOGIT = 8  # Classes this far below the best carry next to no probability.


def sigmoid(logits: Array) -> Array:
    return np.asarray(0.5 + 0.5 * np.tanh(logits / 2))


def tensor(expected: Array, got: Array) -> Tally:
    """1 - (relative L2 error)^2."""
    finite = np.isfinite(expected)
    reference = np.where(finite, expected, 0).astype(np.float64)
    energy = float(np.square(reference).sum())
    error = float(np.square(np.where(finite, got, 0) - reference).sum())
    total = max(energy, error)
    return Tally(total - error, total, error, total)


def equal(expected: Array, got: Array) -> Tally:
    """The share of labels, indices or strings that are the same."""
    same = float(np.count_nonzero(expected == got))
    return Tally(same, expected.size, expected.size - same, expected.size, 1)


def embed(expected: Array, got: Array) -> Tally:
    """The mean cosine of the vectors along the last axis."""
    ours, theirs = (np.atleast_2d(array).reshape(-1, array.shape[-1]).astype(np.float64) for array in (expected, got))
    lengths = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
    cosines = np.where(lengths > 0, (ours * theirs).sum(1) / np.maximum(lengths, 1e-300), (ours == theirs).all(1))
    lost = max(1 - float(cosines.mean()), 0)
    return Tally(1 - lost, 1, lost, 1)


def _rows_of_logits(array: Array, probabilities: bool) -> Array:
    rows = array.reshape(-1, array.shape[-1]).astype(np.float32, copy=False)
    return np.log(np.maximum(rows, 1e-30)) if probabilities else rows


def classify(expected: Array, got: Array, probabilities: bool = False) -> Tally:
    """The original's probability of the variant's pick, over that of its own pick."""
    ours, theirs = _rows_of_logits(expected, probabilities), _rows_of_logits(got, probabilities)
    best, every_row = ours.max(1), np.arange(len(ours))
    rows, classes = np.divmod(np.flatnonzero(ours > best[:, None] - _NEGLIGIBLE_LOGIT), ours.shape[1])
    odds = np.exp(ours[rows, classes] - best[rows])
    own = 1 / np.maximum(np.bincount(rows, odds, len(ours)), 1)
    picked = own * np.exp(ours[every_row, theirs.argmax(1)] - best)
    picks = ours.argmax(1)
    rivals = classes != picks[rows]
    rows, classes, odds = rows[rivals], classes[rivals], odds[rivals]
    leads = theirs[every_row, picks].astype(np.float64) - best
    gains = np.clip(theirs[rows, classes] - ours[rows, classes] - leads[rows], -1e4, 1e4)
    # A rival that gains g overtakes where it trailed by less than g, at a cost of that gap. How often rivals are so
    # close is read off those nearby: generously for the runner-up, of which there are few, and narrowly for the rest.
    runners_up = np.zeros(len(ours), odds.dtype)
    np.maximum.at(runners_up, rows, odds)
    closeness = np.where(odds == runners_up[rows], odds, 2 * odds**2)
    error = float(own @ np.minimum(np.bincount(rows, closeness * gains**2, len(ours)) / 4, 1))
    stake = min(float(np.abs(odds * own[rows] * gains).max(initial=0)) * 2, 1)
    return Tally(float(picked.sum()), float(own.sum()), error, float(own.sum()), stake)


def independent_scores(expected: Array, got: Array) -> Tally:
    """Each score says yes or no; a flip costs by how sure the original was."""
    said_yes, flipped = (expected > 0.5) | (got > 0.5), (expected > 0.5) != (got > 0.5)
    total = max(float(said_yes.sum()), expected.size / expected.shape[-1])
    moves = (got - expected).astype(np.float64)
    lost = float(np.abs(2 * expected - 1)[flipped].sum())
    return Tally(total - lost, total, 2 * float(np.square(moves).sum()), total, min(2 * float(np.abs(moves).max()), 1))


def _characters(frames: Array, blank: int) -> list[int]:
    picks = frames.argmax(-1)
    return list(picks[(picks != blank) & (np.diff(picks, prepend=-1) != 0)].tolist())


def text(expected: Array, got: Array, probabilities: bool, blank: int, time_first: bool) -> Tally:
    """The characters that are the same after CTC decoding."""
    if time_first:
        expected, got = expected.swapaxes(0, 1), got.swapaxes(0, 1)
    same = total = 0
    for ours, theirs in zip(expected, got, strict=True):
        wanted, read = _characters(ours, blank), _characters(theirs, blank)
        same += sum(block.size for block in SequenceMatcher(None, wanted, read, autojunk=False).get_matching_blocks())
        total += max(len(wanted), len(read))
    frames = classify(expected, got, probabilities)
    return Tally(same, total, frames.error, max(total, 1), frames.stake)


def segment(expected: Array, got: Array, probabilities: bool, class_axis: int | None) -> Tally:
    """The IoU of the masks, for labels, competing classes or independent scores. Label 0 is the background."""
    if expected.dtype.kind != "f":
        ours, theirs, error = expected, got, float(np.count_nonzero(expected != got))
    elif class_axis is None:
        scores, others = (expected, got) if probabilities else (sigmoid(expected), sigmoid(got))
        ours, theirs, error = scores > 0.5, others > 0.5, float(np.square(scores - others).sum())
    else:
        ours, theirs = expected.argmax(class_axis), got.argmax(class_axis)
        error = classify(np.moveaxis(expected, class_axis, -1), np.moveaxis(got, class_axis, -1), probabilities).error
    either = (ours != 0) | (theirs != 0)
    union = float(np.count_nonzero(either))
    return Tally(float(np.count_nonzero(either & (ours == theirs))), union, error, max(union, 1))


def broken(expected: Array, got: Array) -> Tally | None:
    """The tally of an output that cannot be compared value by value, or None if it can."""
    if expected.shape != got.shape or (expected.dtype.kind == "f" and has_new_nans(expected, got)):
        return ALL_LOST
    return None if expected.size else Tally(0, 0, 0, 0)


def has_new_nans(expected: Array, got: Array) -> bool:
    finite = np.isfinite(got)
    return not finite.all() and (expected.shape != got.shape or bool((np.isfinite(expected) & ~finite).any()))
