"""One class out of several, for a sample or for each of its tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from onnxhone.measure.tally import NOTHING, Parts, Tally
from onnxhone.measure.tasks import multilabel
from onnxhone.measure.tasks.labels import Labels, commonest
from onnxhone.measure.tasks.outputs import Output
from onnxhone.measure.tasks.reading import NEAR_TIE, Example, Reading, Task, class_name
from onnxhone.measure.tasks.tensor import Tensor, plain
from onnxhone.model.tensors import Array

NAMES = "logit|class|prob|score"
_NEGLIGIBLE_LOGIT = 8  # Classes this far below the best carry next to no probability.
_MANY_CLASSES = 10
_MOST_RANKED = 64


@dataclass(frozen=True)
class Classify(Reading[Array]):
    """The original's probability of the variant's pick, over that of its own pick, so that near-ties cost nothing."""

    task = "classify"
    flips_are_rare = True

    probabilities: bool = False
    classes: Sequence[int] = ()
    usual: int = -1  # The commonest pick, such as "no defect" or the tag "O".
    usual_weight: float = 1

    def logits(self, scores: Array) -> Array:
        """A row for each answer. A lone score is that of "yes" against "no"."""
        rows = scores.reshape(-1, scores.shape[-1]).astype(np.float32, copy=False)
        if rows.shape[1] == 1:
            rows = np.concatenate([1 - rows if self.probabilities else np.zeros_like(rows), rows], axis=1)
        return np.log(np.maximum(rows, 1e-30)) if self.probabilities else rows

    def chances(self, scores: Array) -> Array:
        logits = self.logits(scores).astype(np.float64)
        odds = np.exp(logits - logits.max(1, keepdims=True))
        return np.asarray(odds / odds.sum(1, keepdims=True))

    def fitted(self, examples: Sequence[Example[Array]]) -> Self:
        usual, weight = commonest(self.logits(each.answer).argmax(1) for each in examples if each.answer.size)
        return replace(self, usual=usual, usual_weight=weight)

    def compare(self, expected: Example[Array], got: Array) -> Tally:
        ours, theirs = self.logits(expected.answer), self.logits(got)
        picks, other_picks, every_row = ours.argmax(1), theirs.argmax(1), np.arange(len(ours))
        best = ours[every_row, picks]
        rows, classes = np.divmod(np.flatnonzero(ours > best[:, None] - _NEGLIGIBLE_LOGIT), ours.shape[1])
        odds = np.exp(ours[rows, classes] - best[rows])
        own = 1 / np.maximum(np.bincount(rows, odds, len(ours)), 1)
        kept = np.nan_to_num(np.exp(ours[every_row, other_picks] - best), nan=1)
        rivals = classes != picks[rows]
        rows, classes, odds = rows[rivals], classes[rivals], odds[rivals]
        leads = theirs[every_row, picks].astype(np.float64) - best
        gains = np.clip(theirs[rows, classes] - ours[rows, classes] - leads[rows], -1e4, 1e4)
        # A rival that gains g overtakes where it trailed by less than g, at a cost of that gap. How often rivals are
        # so close is read off those nearby: generously for the runner-up, of which there are few, and narrowly for
        # the rest.
        runners_up = np.zeros(len(ours), odds.dtype)
        np.maximum.at(runners_up, rows, odds)
        nearness = np.where(odds == runners_up[rows], odds, 2 * odds**2)
        errors = np.minimum(np.bincount(rows, nearness * gains**2, len(ours)) / 4, 1)
        # A rival from further back is in no estimate, so its win counts as it is.
        errors = np.where(kept < np.exp(-_NEGLIGIBLE_LOGIT / 2), 1, errors)
        flip_risk = min(float(np.abs(odds * own[rows] * gains).max(initial=0)) * 2, 1)
        total = float(own @ np.where((picks == self.usual) & (other_picks == picks), self.usual_weight, 1))
        # A class is not lost in a near-tie, but that must be one to the variant too.
        tied = np.fmin(np.log(kept), theirs[every_row, picks] - theirs[every_row, other_picks]) > -NEAR_TIE
        return Tally(
            total - float(own @ (1 - kept)), total, float(own @ errors), total, flip_risk, Parts.of(picks, tied)
        )

    def confidence(self, answer: Array, names: Mapping[int, str]) -> str:
        rows = self.chances(answer)
        if len(rows) > 1:
            return f"{rows.max(1).mean():.0%} sure on average"
        if answer.size == 1:
            return f"a score of {rows[0, 1]:.0%}"
        return f"{class_name(int(rows.argmax()), names)} at {rows.max():.0%}"


@dataclass(frozen=True)
class Ranking(Reading[Array]):
    """Where one class nearly always wins, the others' probabilities may be read to rank the samples by risk."""

    task = "tensor"

    classify: Classify
    scores: Tensor | None = None

    def fitted(self, examples: Sequence[Example[Array]]) -> Self:
        if self.classify.fitted(examples).usual_weight == 1:
            return self
        chances = [Example(self.classify.chances(example.answer)) for example in examples if example.answer.size]
        return replace(self, scores=Tensor(scores=True).fitted(chances))

    def compare(self, expected: Example[Array], got: Array) -> Tally:
        ours, theirs = (self.classify.chances(scores) for scores in (expected.answer, got))
        return NOTHING if self.scores is None else self.scores.compare(Example(ours), theirs)


def _is_peaked(output: Output) -> bool:
    """Whether a linear layer's results look like the logits of many classes: one of them stands far out."""
    if output.shape[-1] < _MANY_CLASSES or not output.has_fixed(-1):
        return False
    rows = np.concatenate([array.reshape(-1, array.shape[-1])[:64] for array in output.arrays]).astype(np.float64)
    lead = (rows.max(1) - np.median(rows, 1)) / np.maximum(np.median(rows, 1) - rows.min(1), 1e-12)
    return bool(np.median(lead) > 1.4 and np.median(np.ptp(rows, axis=1)) > 3)


def recognizes(output: Output) -> bool:
    if output.rank > 3 or output.has_rival_classes(-1):
        return output.rank <= 3
    if output.ends_in("Sigmoid"):
        return output.shape[-1] == 1 and output.rank <= 2
    named = output.is_named("logit") or (output.is_linear and output.is_named(NAMES))
    return output.shape[-1] > 1 and (named or (output.is_linear and _is_peaked(output)))


def _readings(output: Output) -> list[Reading[Array]]:
    if not output.is_float:
        return [Labels()]
    width, rivals = output.shape[-1], output.has_rival_classes(-1)
    bounded = output.is_bounded and not output.is_linear
    if bounded and width > 1 and not rivals:
        return multilabel.TASK.readings(output)
    own = Classify(bounded, range(max(width, 2)) if output.has_fixed(-1) else ())
    if width == 1:
        return [own, replace(plain(output), scores=True)]
    others: list[Reading[Array]] = [Ranking(own)] * (output.rank <= 2 and width <= _MOST_RANKED)
    if not rivals and output.rank <= (2 if output.reads_text else 3) and output.has_fixed(-1):
        others.append(multilabel.Multilabel(probabilities=False))
    may_be_ratings = output.is_named("score") or width <= _MOST_RANKED
    if not rivals and may_be_ratings and not output.is_named("logit|class|prob"):
        others.append(plain(output))
    return [own, *others]


TASK = Task(60, recognizes, _readings, fits=lambda output: output.rank > 0)
