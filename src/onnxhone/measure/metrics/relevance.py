"""How well an order puts the relevant candidates first."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxhone.errors import OnnxhoneError
from onnxhone.measure.metrics.metric import Metric
from onnxhone.measure.metrics.paired import Labelled, paired
from onnxhone.measure.tasks.embed import units
from onnxhone.measure.tasks.rank.order import Order
from onnxhone.model.tensors import Array
from onnxhone.samples.feeds import Sample
from onnxhone.samples.labels.reading import TRANSCRIPTS
from onnxhone.samples.pool import some

_DISCOUNTS = 1 / np.log2(np.arange(10) + 2)


def _grade(label: Any) -> float:
    try:
        return float({"false": 0, "true": 1}.get(str(label).casefold(), label))
    except (TypeError, ValueError):
        return math.nan


def _gain(grades: Array) -> float:
    return float(grades[: len(_DISCOUNTS)] @ _DISCOUNTS[: len(grades)])


class Relevance(Metric):
    """nDCG at 10, over the queries that have a choice to make."""

    def settle(self) -> None:
        labels = self.labels()
        grades = np.array(list(map(_grade, labels)))
        if odd := sorted({repr(labels[at]) for at in np.flatnonzero(~np.isfinite(grades))}):
            raise OnnxhoneError(f"these labels are no grades of relevance: {some(odd)}", "give numbers, 0 for none")
        self._grades, by_query = grades.clip(0), defaultdict(list)
        for at, query in enumerate(sample.query for sample in self.samples for _ in sample.origins):
            by_query[query].append(at)
        self._queries = [rows for query, rows in by_query.items() if query and np.ptp(self._grades[rows])]
        if not self._queries:
            raise self.unfit("no query has candidates of different relevance", "give each a relevant one, and others")

    def read(self, sample: Sample, outputs: Sequence[Array]) -> Sequence[Any]:
        assert isinstance(self.role.reading, Order)
        return list(self.role.reading.scores(self.role.answer(outputs))[:, 0].tolist())

    def _gains(self, answers: Sequence[Any]) -> list[float]:
        scores = np.array(answers, float)
        lists = ((self._grades[rows], scores[rows]) for rows in self._queries)
        return [_gain(grades[np.lexsort((grades, -own))]) / _gain(np.sort(grades)[::-1]) for grades, own in lists]

    def compare(self, original: Sequence[Any], variant: Sequence[Any]) -> Labelled:
        return paired("ndcg@10", self._gains(original), self._gains(variant))


class Recall(Metric):
    """The share of pictures whose best text is that of a picture with the same label, such as their own."""

    column = TRANSCRIPTS

    def settle(self) -> None:
        if not all(origin.caption for origin in self.origins):
            raise self.unfit("not every picture has a caption of its own", "give a table of file names and captions")
        self._labels = list(map(str, self.labels()))

    def read(self, sample: Sample, outputs: Sequence[Array]) -> Sequence[Any]:
        images, texts = (units(outputs[index]).astype(np.float32) for index in self.role.outputs)
        return list(zip(images, texts, strict=False))

    def _hits(self, vectors: Sequence[Any]) -> list[float]:
        texts = np.array([each[1] for each in vectors if each is not None])
        labels = [label for label, each in zip(self._labels, vectors, strict=True) if each is not None]
        return [
            each is not None and labels[(texts @ each[0]).argmax()] == label
            for label, each in zip(self._labels, vectors, strict=True)
        ]

    def compare(self, original: Sequence[Any], variant: Sequence[Any]) -> Labelled:
        return paired("recall@1", self._hits(original), self._hits(variant))
