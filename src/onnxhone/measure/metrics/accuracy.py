"""The share of samples whose best class is their label."""

import re
from collections.abc import Sequence
from typing import Any

from onnxhone.measure.metrics.classes import by_name, no_class
from onnxhone.measure.metrics.metric import Metric
from onnxhone.measure.metrics.paired import Labelled, paired
from onnxhone.model.tensors import Array
from onnxhone.progress import say
from onnxhone.samples.feeds import Sample
from onnxhone.samples.labels.reading import FOLDERS, class_folders

_WORDNET_ID = r"n\d{8}"  # ImageNet's folders, whose order is that of its classes.


def _number(label: str) -> int | None:
    """Data frames write whole numbers as 1.0, and JSON has true and false."""
    match = re.fullmatch(r"(?:label_)?(\d{1,9})(?:\.0*)?", label.casefold())
    return int(match[1]) if match else {"false": 0, "true": 1}.get(label.casefold())


class Accuracy(Metric):
    def settle(self) -> None:
        if not self.role.reading.classes:
            raise self.unfit("it has no fixed number of classes")
        labels = list(map(str, self.labels()))
        classes = self._classes(set(labels))
        self._truths = [classes[label] for label in labels]

    def _classes(self, labels: set[str]) -> dict[str, set[int]]:
        names, count = self.role.names, len(self.role.reading.classes)
        named = by_name(labels, names)
        numbered = {label: {number} for label in labels if (number := _number(label)) is not None and number < count}
        if len(best := max(named, numbered, key=len)) == len(labels):
            return best
        may_be_sorted = not names or all(re.fullmatch(_WORDNET_ID, label) for label in labels)
        folders = class_folders(self.options, self.origins[0].file) if self.options.labels == FOLDERS else []
        if may_be_sorted and len(folders) == count:
            return {name: {index} for index, name in enumerate(folders)}
        hint = "use its names or their numbers, from 0; id2label in a config.json beside the model gives it names"
        raise no_class(labels - best.keys(), names, count, hint)

    def read(self, sample: Sample, outputs: Sequence[Array]) -> Sequence[Any]:
        scores = self.role.answer(outputs)
        if scores.size != scores.shape[-1] * (len(scores) if scores.ndim > 1 else 1):
            raise self.unfit("it has several answers for a sample, such as one for each token")
        return list(self.role.reading.logits(scores).argmax(1).tolist())  # type: ignore[attr-defined]

    def _hits(self, picks: Sequence[Any]) -> list[float]:
        return [pick in truth for pick, truth in zip(picks, self._truths, strict=True)]

    def check(self, original: Sequence[Any]) -> None:
        share = sum(self._hits(original)) / len(original)
        if share <= 1 / len(self.role.reading.classes):
            say(f"the original's accuracy, {share:.3f}, is that of a guess: check the labels and the preprocessing")

    def compare(self, original: Sequence[Any], variant: Sequence[Any]) -> Labelled:
        return paired("accuracy", self._hits(original), self._hits(variant))
