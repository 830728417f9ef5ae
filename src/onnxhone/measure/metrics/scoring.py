"""The original and each variant, scored against --labels on samples that no search sees."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxhone import progress
from onnxhone.errors import OnnxhoneError
from onnxhone.measure.metrics.accuracy import Accuracy
from onnxhone.measure.metrics.answers import Answers
from onnxhone.measure.metrics.boxes import Boxes
from onnxhone.measure.metrics.metric import Metric
from onnxhone.measure.metrics.paired import Labelled
from onnxhone.measure.metrics.relevance import Recall, Relevance
from onnxhone.measure.metrics.words import Decoded
from onnxhone.measure.reference import Reference, answer
from onnxhone.measure.roles import Role
from onnxhone.measure.tasks.classify import Classify
from onnxhone.measure.tasks.detect.detector import Detector
from onnxhone.measure.tasks.multilabel import Multilabel
from onnxhone.measure.tasks.rank.matches import Matches
from onnxhone.measure.tasks.rank.order import Order
from onnxhone.measure.tasks.span import Span
from onnxhone.measure.tasks.tensor import Tensor
from onnxhone.measure.tasks.text import Text
from onnxhone.model.tensors import Array
from onnxhone.options import Options
from onnxhone.samples.dataset import is_given
from onnxhone.samples.feeds import Dataset, Run, Sample
from onnxhone.samples.pool import some

_METRICS: dict[type, type[Metric]] = {
    Classify: Accuracy,
    Detector: Boxes,
    Text: Decoded,
    Order: Relevance,
    Matches: Recall,
    Span: Answers,
}
_EVERY = 2**62


def labelled_samples(dataset: Dataset, options: Options, most: int) -> list[Sample]:
    """Every row of --test-data. Of --data, those that calibration leaves, up to about `most`."""
    more = dataset.reserve.first(_EVERY if is_given(options.test_data) else most - len(dataset.held_out))
    return [*dataset.held_out, *more, *dataset.copies]


def _unnamed_classes(role: Role) -> Sequence[int]:
    """A row of scores that nothing marks as a classifier's is one, if the labels turn out to be its classes."""
    reading = role.reading
    if isinstance(reading, Tensor) and role.where == () and reading.channels.axis == -1 and reading.channels.count > 1:
        return range(reading.channels.count)
    return reading.classes if isinstance(reading, Multilabel) else ()


def _metric_for(roles: Sequence[Role]) -> tuple[type[Metric], Role]:
    own = [role for role in roles if not role.is_second]
    for role in own:
        for reading, metric in _METRICS.items():
            if isinstance(role.reading, reading):
                return metric, role
    for role in own:
        if classes := _unnamed_classes(role):
            return Accuracy, replace(role, reading=Classify(classes=classes))
    raise OnnxhoneError(
        f"--labels has no metric for {some([f'{role.label} as {role.task}' for role in own]) or 'random outputs'}",
        "it scores the tasks classify, detect, text, rank and span; name one with --task, or leave out --labels",
    )


class Answered:
    """One model's answers, gathered from whatever runs it on a sample."""

    def __init__(self, metric: Metric, original: "Answered | None" = None) -> None:
        self._metric, self._rows = metric, dict[int, Sequence[Any]]()
        self._shapes: dict[int, list[tuple[int, ...]]] = {} if original is None else original._shapes
        self.non_numbers: set[str] = set()  # The samples on which it gives NaN.

    def note(self, sample: Sample, outputs: Sequence[Array]) -> None:
        role = self._metric.role
        own = [outputs[index] for index in role.outputs]
        if any(array.dtype.kind == "f" and np.isnan(array).any() for array in own):
            self.non_numbers.add(sample.label)
        shapes = self._shapes.setdefault(id(sample), [array.shape for array in own])
        lines_up = all(map(role.reading.lines_up, (np.broadcast_to(0, shape) for shape in shapes), own))
        with np.errstate(all="ignore"):
            self._rows[id(sample)] = self._metric.read(sample, outputs) if lines_up else ()

    def completed(self, run: Run) -> list[Any]:
        """For each row of each sample. None where the model gave too few."""
        rest = [sample for sample in self._metric.samples if id(sample) not in self._rows]
        noted = answer(run, rest, {}, lambda index, outputs: self.note(rest[index], outputs))
        for _ in progress.track(noted, "Scoring against the labels", len(rest)):
            pass
        found = ((self._rows[id(sample)], len(sample.origins)) for sample in self._metric.samples)
        return [rows[at] if at < len(rows) else None for rows, count in found for at in range(count)]


class Labels:
    def __init__(
        self, original: Run, held_out: Reference, dataset: Dataset, roles: Sequence[Role], options: Options, most: int
    ) -> None:
        kind, role = _metric_for(roles)
        if dataset.reserve.first(1):  # Before the rest is read, which may take long.
            kind(role, dataset.held_out, options)
        self.metric = kind(role, labelled_samples(dataset, options, most), options)
        self._original = Answered(self.metric)
        for index, sample in enumerate(held_out.samples):
            self._original.note(sample, held_out.expected(index))
        self._answers = self._original.completed(original)
        self.metric.check(self._answers)

    def blank(self) -> Answered:
        return Answered(self.metric, self._original)

    def compare(self, variant: Answered, run: Run) -> tuple[Labelled, str]:
        """With why the variant fails, if it does."""
        found = self.metric.compare(self._answers, variant.completed(run))
        if broken := sorted(variant.non_numbers - self._original.non_numbers):
            return found, f"it gives NaN in {self.metric.role.label} on {some(broken, 3)}"
        return found, found.failure(self.metric.options.min_agreement)
