"""SQuAD's F1: the words that an extracted answer shares with the true one."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from typing import Any

from onnxhone.errors import OnnxhoneError
from onnxhone.measure.metrics.metric import Metric
from onnxhone.measure.metrics.paired import Labelled, paired
from onnxhone.measure.tasks.span import Span, candidates
from onnxhone.model.tensors import Array
from onnxhone.samples.feeds import Sample
from onnxhone.samples.labels.reading import read_labels


def _words(text: str) -> Counter[str]:
    bare = text.lower().translate(str.maketrans("", "", string.punctuation))
    return Counter(re.sub(r"\b(an?|the)\b", " ", bare).split())


def _f1(text: str, truth: str) -> float:
    ours, true = _words(text), _words(truth)
    return 2 * (ours & true).total() / (ours + true).total() if ours and true else float(ours == true)


def _texts(label: Any) -> list[str]:
    """A text, a list of them, or SQuAD's {"text": ...} for either."""
    if isinstance(label, dict):
        return _texts(label["text"])
    return [text for each in label for text in _texts(each)] if isinstance(label, list) else [str(label)]


class Answers(Metric):
    def settle(self) -> None:
        if not all(origin.quote for origin in self.origins):
            raise self.unfit("the samples are not pairs of a question and its context", "name both in --text-column")
        try:
            labels = read_labels(self.options, self.samples, self.column, may_be_blank=True)
            self._truths = [_texts(label) or [""] for label in labels]
        except KeyError:
            raise OnnxhoneError(
                f"--labels {self.options.labels} holds objects without a text", "give the answers"
            ) from None
        self._may_abstain = [""] in self._truths

    def read(self, sample: Sample, outputs: Sequence[Array]) -> Sequence[Any]:
        assert isinstance(self.role.reading, Span)
        found = []
        for origin, (pair, starts, ends) in zip(
            sample.origins, self.role.reading.rows(outputs, sample.read()), strict=False
        ):
            assert origin.quote is not None
            first, last = candidates(pair)
            best = (scores := starts[first] + ends[last]).argmax()
            abstains = self._may_abstain and starts[pair.start] + ends[pair.start] > scores[best]
            found.append("" if abstains else origin.quote(first[best] - pair.start, last[best] - pair.start))
        return found

    def _scores(self, texts: Sequence[Any]) -> list[float]:
        return [max(_f1(text or "", each) for each in truths) for text, truths in zip(texts, self._truths, strict=True)]

    def check(self, original: Sequence[Any]) -> None:
        if not any(self._scores(original)):
            raise OnnxhoneError(
                f"the labels match no answer of the original: {self.origins[0]} has {self._truths[0][0]!r}, "
                f"and it says {original[0]!r}",
                "give --labels the column with each answer's text",
            )

    def compare(self, original: Sequence[Any], variant: Sequence[Any]) -> Labelled:
        return paired("f1", self._scores(original), self._scores(variant))
