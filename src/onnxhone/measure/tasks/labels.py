"""Labels, indices and strings, which must be equal."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from onnxhone.measure.tally import Parts, Tally
from onnxhone.measure.tasks.reading import Example, Reading, usual_weight
from onnxhone.model.tensors import Array


def commonest(answers: Iterable[Array]) -> tuple[Any, float]:
    """The label that is given most, and what giving it is worth."""
    counts: Counter[Any] = Counter()
    for labels in answers:
        counts.update(dict(zip(*(column.tolist() for column in np.unique(labels, return_counts=True)), strict=True)))
    usual, times = counts.most_common(1)[0] if counts else (None, 0)
    return usual, usual_weight(times, counts.total())


def _comparable(labels: Array) -> Array:
    return labels.astype(str) if labels.dtype.kind == "O" else labels


@dataclass(frozen=True)
class Labels(Reading[Array]):
    task = "tensor"

    usual: Any = None
    usual_weight: float = 1

    def fitted(self, examples: Sequence[Example[Array]]) -> Self:
        usual, weight = commonest(_comparable(example.answer) for example in examples)
        return replace(self, usual=usual, usual_weight=weight)

    def compare(self, expected: Example[Array], got: Array) -> Tally:
        ours = _comparable(expected.answer)
        same = np.asarray(ours == _comparable(got))
        lost, free = same.size - np.count_nonzero(same), np.count_nonzero(same & (ours == self.usual))
        total = float(same.size - free * (1 - self.usual_weight))
        return Tally(total - lost, total, float(lost), total, 1, Parts.of(ours, same))


@dataclass(frozen=True)
class Pick(Reading[Sequence[Array]]):
    """A label beside the scores that it is picked from. A flip that they show too is judged in them."""

    task = "tensor"

    label: int
    scores: int

    def compare(self, expected: Example[Sequence[Array]], got: Sequence[Array]) -> Tally:
        ours = expected.answer
        flipped = (_comparable(ours[self.label]) != _comparable(got[self.label])).ravel()
        lost = int(np.count_nonzero(flipped != (ours[self.scores].argmax(-1) != got[self.scores].argmax(-1)).ravel()))
        return Tally(flipped.size - lost, flipped.size, lost, flipped.size)
