"""Vectors that are searched by their likeness, for a sample or for each of its tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from onnxhone.measure.tally import FEWEST_SAMPLES, Parts, Tally
from onnxhone.measure.tasks import classify
from onnxhone.measure.tasks.outputs import Output
from onnxhone.measure.tasks.reading import Example, Reading, Task
from onnxhone.model.tensors import Array

_NAMES = "embed|hidden|pooler|feat|encod|descript"
_NORMALIZING = ("LayerNormalization", "LpNormalization", "BatchNormalization", "Div", "GlobalAveragePool", "ReduceMean")
NARROWEST = 32
_HITS = 10  # That a search returns.
_DISCOUNTS = 1 / np.log2(np.arange(_HITS) + 2)
_LOST = 0.25  # The mean vector, given for every sample, loses a half.
_ROUNDING = 1e-10


def _views(array: Array) -> tuple[Array, Array, Array]:
    """The vectors that applications take: every token's, each row's mean, and each row's first."""
    rows = array.reshape(len(array) if array.ndim > 1 else 1, -1, array.shape[-1])
    rows = np.nan_to_num(rows.astype(np.float64), copy=False, posinf=0, neginf=0)
    return rows.reshape(-1, rows.shape[-1]), rows.mean(1), rows[:, 0]


def units(vectors: Array) -> Array:
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-300))


def _loss(ours: Array, theirs: Array, mean: Array | float) -> float:
    """1 - cosine around the mean, if the lengths are kept. A length that changes costs too."""
    errors, energies = np.square(ours - theirs).sum(1), 2 * np.square(ours - mean).sum(1)
    return float(np.mean(errors / np.maximum(np.maximum(energies, errors), 1e-300)))


def _search_loss(ours: Array, theirs: Array, gallery: Array) -> float:
    """1 - nDCG of the variant's hits, each worth its true likeness above that of a near miss."""
    likeness, found = gallery @ units(ours), gallery @ units(theirs)
    others = likeness < 1 - _ROUNDING
    likeness, found = likeness[others], found[others]
    if len(likeness) <= 2 * _HITS:
        return 0
    best = np.sort(likeness)[::-1]
    hits = likeness[np.argsort(-found, kind="stable")[:_HITS]]
    reach = float(_DISCOUNTS @ (best[:_HITS] - best[2 * _HITS]))
    return min(float(_DISCOUNTS @ (best[:_HITS] - hits)) / max(reach, _ROUNDING), 1)


@dataclass(frozen=True)
class Embed(Reading[Array]):
    task = "embed"

    means: Sequence[Array | float] = (0.0, 0.0, 0.0)  # Of each view.
    gallery: Array | None = None  # Other samples' vectors, of length 1.

    def fitted(self, examples: Sequence[Example[Array]]) -> Self:
        answers = [example.answer for example in examples if example.answer.size]
        if len(answers) < FEWEST_SAMPLES or len({answer.shape[-1] for answer in answers}) > 1:
            return self
        each = np.array([[view.mean(0) for view in _views(answer)] for answer in answers])
        varies = each.var(0).sum(1) > _ROUNDING * np.square(each).mean(0).sum(1)
        return replace(self, means=list(each.mean(0) * varies[:, None]), gallery=units(each[:, 1]))

    def compare(self, expected: Example[Array], got: Array) -> Tally:
        ours, theirs = _views(expected.answer), _views(got)
        fits = self.gallery is not None and self.gallery.shape[1] == got.shape[-1]
        tokens, pooled, first = map(_loss, ours, theirs, self.means if fits else (0, 0, 0))
        searched = _search_loss(ours[1][0], theirs[1][0], self.gallery) if fits and self.gallery is not None else 0
        error = max(tokens, pooled)
        lost = max(error, searched)
        parts = Parts(np.zeros(1, int), np.array([1 - first]), np.ones(1)) if len(ours[0]) > len(ours[1]) else None
        fault = "nothing like the original's answer" * (fits and error > _LOST)
        return Tally(1 - lost, 1, max(error, first / self.leeway), 1, 0, parts, fault)

    def describe_part(self, key: int | str, kept: float, total: float, names: Mapping[int, str]) -> str:
        return f"the first token's vector: {kept / total:.0%} kept"


def _recognizes(output: Output) -> bool:
    width = output.shape[-1]
    scored = output.ends_in("Sigmoid") or output.has_rival_classes(-1) or output.is_named(classify.NAMES)
    if scored or output.rank > 3 or width < NARROWEST:
        return False
    usual_shape = width % 64 == 0 and width <= 4096 and (output.reads_text or output.rank == 2)
    return output.is_named(_NAMES) or (usual_shape and output.ends_in(*_NORMALIZING))


TASK = Task(30, _recognizes, lambda output: [Embed()])
