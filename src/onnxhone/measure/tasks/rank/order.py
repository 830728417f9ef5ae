"""The order of a query's candidates."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from onnxhone.measure.tally import NOTHING, Tally
from onnxhone.measure.tasks.classify import Classify
from onnxhone.measure.tasks.reading import Example, Reading, unit_of
from onnxhone.model.tensors import Array
from onnxhone.samples.text.pairs import pairs_in

_WIDTHS = np.array([1, 1 / 8])  # Within which rivals are counted. Poor candidates crowd together.
_USUAL_COST = 1 / 16  # Of a squared move.
_FAR = 2  # Units. A rival from further off is in no estimate, so passing it counts as it is.


class _Part(NamedTuple):
    """One sample's candidates for one query."""

    query: Hashable  # None if they are all that it has.
    ours: Array
    theirs: Array


def _weights(scores: Array) -> Array:
    """Of each candidate's place: the first counts twice as much as the second, and so on. The last is no choice."""
    shares = np.append(1 / np.arange(1, len(scores)), 0)
    return np.asarray((shares / shares.sum())[np.argsort(np.argsort(-scores, kind="stable"))])


def _loss(ours: Array, theirs: Array) -> float:
    """At each place, the original's odds of the variant's pick against the best that is left."""
    picks = ours[np.lexsort((ours, -theirs))]  # What the variant ties may come in the worst order.
    best_left = np.maximum.accumulate(picks[::-1])[::-1]
    return float(np.sort(_weights(ours))[::-1] @ (1 - np.exp(picks - best_left)))


def _errors(scores: Array, moves: Array, everyone: Array) -> tuple[float, float, float]:
    """The error, weight and flip risk of some of a query's candidates, each as if it had moved alone."""
    if len(everyone) < 2:  # It is taken to have a rival at a usual distance.
        return min(_USUAL_COST * float(moves[0]) ** 2, 1), 1, 0
    weights, gaps = _weights(everyone), everyone - scores[:, None]
    own, rows = np.abs(gaps).argmin(1), np.arange(len(scores))
    stakes = np.maximum(weights, weights[own, None])
    stakes[rows, own] = 0
    nearness = (np.exp(-np.abs(gaps)[..., None] / _WIDTHS) / _WIDTHS).mean(-1)
    passed = (np.abs(gaps) > _FAR) & (gaps * (moves[:, None] - gaps) > 0)
    errors = np.maximum((stakes * nearness).sum(1) * moves**2 / 4, (stakes * passed).sum(1))
    risk = 2 * (stakes * np.exp(-np.abs(gaps)) * np.abs(moves)[:, None]).max()
    return float(np.minimum(errors, 1).sum()), len(scores) / len(everyone), min(float(risk), 1)


def _by_query(samples: Iterable[Sequence[_Part]]) -> dict[Hashable, list[tuple[int, _Part]]]:
    found = defaultdict(list)
    for at, parts in enumerate(samples):
        for number, part in enumerate(parts):
            found[(None, at, number) if part.query is None else part.query].append((at, part))
    return found


def _without_shift(moves: Array, among: Array) -> Array:
    """Moving together changes no order."""
    return moves if len(among) < 2 else (moves - among.mean()) * np.sqrt(len(among) / (len(among) - 1))


@dataclass(frozen=True)
class Order(Reading[Array]):
    task = "rank"
    flips_are_rare = True
    needs = "several candidates for each query"

    probabilities: bool = False
    is_yes_or_no: bool = False  # A candidate has two scores.
    is_table: bool = False  # Each row has all of a query's scores.
    is_certain: bool = False  # That the scores rank. A lone candidate, as in another shape, then has an error too.
    unit: float = 1  # A gap in the scores that is as clear as one logit.
    known: Mapping[Hashable, Array] = field(default_factory=dict)  # Rivals, for a few samples that are judged alone.

    def scores(self, answer: Array) -> Array:
        """A row for each of the batch's."""
        logits = Classify(self.probabilities).logits(answer.reshape(-1, 2 if self.is_yes_or_no else 1))
        return np.asarray(np.nan_to_num(logits[:, 1] - logits[:, 0]), np.float64).reshape(len(answer), -1)

    def _parts(self, expected: Example[Array], got: Array) -> list[_Part]:
        ours, theirs = self.scores(expected.answer), self.scores(got)
        if self.is_table:
            return [_Part(None, *row) for row in zip(ours, theirs, strict=True)]
        if expected.query is not None:
            return [_Part(expected.query, ours[: expected.rows, 0], theirs[: expected.rows, 0])]
        pairs = pairs_in(expected.feed())
        if len(pairs) == len(ours) and all(pair.has_two for pair in pairs):
            return [_Part(pair.first, *row) for pair, *row in zip(pairs[: expected.rows], ours, theirs, strict=False)]
        return [_Part(None, ours[:, 0], theirs[:, 0])]

    def fitted(self, examples: Sequence[Example[Array]]) -> Self:
        queries = _by_query(self._parts(example, example.answer) for example in examples if example.answer.size)
        lists = {query: np.concatenate([part.ours for _, part in parts]) for query, parts in queries.items()}
        known = {query: scores for query, scores in lists.items() if not isinstance(query, tuple)}
        return replace(self, unit=unit_of(lists.values()), known=known)

    def compare(self, expected: Example[Array], got: Array) -> Tally:
        return NOTHING._replace(held=self._parts(expected, got))

    def together(self, tallies: Sequence[Tally]) -> Sequence[Tally]:
        """A query is one answer, which is booked to the sample that moved most."""
        queries = _by_query(tally.held or () for tally in tallies)
        every_move = np.concatenate([[], *(part.theirs - part.ours for each in queries.values() for _, part in each)])
        sums, risks = np.zeros((len(tallies), 4)), np.zeros(len(tallies))
        for query, parts in queries.items():
            ours, theirs = (np.concatenate([part[side] for _, part in parts]) / self.unit for side in (1, 2))
            everyone = max(ours, self.known.get(query, ours[:0]) / self.unit, key=len)
            if len(everyone) < 2 and not self.is_certain:
                continue
            owners = np.concatenate([np.full(len(part.ours), at) for at, part in parts])
            moves = _without_shift(theirs - ours, theirs - ours if len(ours) > 1 else every_move / self.unit)
            for at in np.unique(owners):
                error, weight, risk = _errors(ours[owners == at], moves[owners == at], everyone)
                sums[at, 2:], risks[at] = sums[at, 2:] + (error, weight), max(float(risks[at]), risk)
            if len(ours) > 1:
                sums[owners[np.abs(moves).argmax()], :2] += 1 - _loss(ours, theirs), 1
        return [
            Tally(row[0], row[1], row[2], row[3], risk, held=tally.held) if tally.held else tally
            for tally, row, risk in zip(tallies, sums.tolist(), risks.tolist(), strict=True)
        ]
