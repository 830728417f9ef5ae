"""Scores that each say yes or no."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from onnxhone.measure.tally import Parts, Tally
from onnxhone.measure.tasks.outputs import Output
from onnxhone.measure.tasks.reading import NEAR_TIE, Example, Reading, Task, class_name, sigmoid, usual_weight
from onnxhone.measure.tasks.tensor import Tensor
from onnxhone.model.tensors import Array

_FLIPS_A_SQUARED_MOVE = 1.5  # What flips cost where logits lie evenly around 0.


@dataclass(frozen=True)
class Multilabel(Reading[Array]):
    """The labels that either side gives. A flip costs by how sure the original was."""

    task = "multilabel"
    flips_are_rare = True

    probabilities: bool
    classes: Sequence[int] = ()
    weights: Array | None = None  # Of each label. One that is nearly always given comes for free.

    def _chances(self, scores: Array) -> Array:
        rows = scores.reshape(-1, scores.shape[-1]).astype(np.float64)
        return np.nan_to_num(rows if self.probabilities else sigmoid(rows))

    def fitted(self, examples: Sequence[Example[Array]]) -> Self:
        given = [self._chances(example.answer) > 0.5 for example in examples if example.answer.size]
        if len({rows.shape[1] for rows in given}) != 1:
            return self
        rows = np.concatenate(given)
        return replace(self, weights=np.array([usual_weight(times, len(rows)) for times in rows.sum(0).tolist()]))

    def compare(self, expected: Example[Array], got: Array) -> Tally:
        ours, theirs = self._chances(expected.answer), self._chances(got)
        yes, other_yes = ours > 0.5, theirs > 0.5
        lost = np.abs(2 * ours - 1) * (yes != other_yes)
        weights = self.weights if self.weights is not None and len(self.weights) == ours.shape[1] else 1
        total = float(((yes & other_yes) * weights).sum() + (yes != other_yes).sum())
        moves = theirs - ours
        error, flip_risk = _FLIPS_A_SQUARED_MOVE * float(np.square(moves).sum()), min(2 * float(np.abs(moves).max()), 1)
        weight = max(total, min(float((ours * weights).sum()), 1))  # Faint labels show an error where none is given.
        kept = other_yes | (np.maximum(ours, 1 - theirs) < sigmoid(np.array(NEAR_TIE)))
        return Tally(total - lost.sum(), total, error, weight, flip_risk, Parts.of(yes.nonzero()[1], kept[yes]))

    def confidence(self, answer: Array, names: Mapping[int, str]) -> str:
        chances = self._chances(answer).max(0)
        return f"{class_name(int(chances.argmax()), names)} at {chances.max():.0%}"


def _recognizes(output: Output) -> bool:
    return output.ends_in("Sigmoid") and output.rank <= 2 and output.shape[-1] > 1 and not output.is_named("box")


def _readings(output: Output) -> list[Reading[Array]]:
    """Scores are also ranked, or cut at another threshold."""
    bounded = output.is_bounded and not output.is_linear
    return [Multilabel(bounded, range(output.shape[-1]) if output.has_fixed(-1) else ()), Tensor(scores=True)]


TASK = Task(50, _recognizes, _readings)
