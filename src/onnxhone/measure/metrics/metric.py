"""What every metric against labels does."""

from collections.abc import Sequence
from typing import Any

from onnxhone.errors import OnnxhoneError
from onnxhone.measure.metrics.paired import Labelled
from onnxhone.measure.roles import Role
from onnxhone.model.tensors import Array
from onnxhone.options import Options
from onnxhone.samples.feeds import Sample
from onnxhone.samples.labels.reading import read_labels
from onnxhone.samples.text.columns import AnyOf


class Metric:
    """Made before the long work, when it refuses labels that do not fit the samples or the model."""

    column = AnyOf(("label", "labels", "class", "category", "target"))  # In a table by file name.

    def __init__(self, role: Role, samples: Sequence[Sample], options: Options) -> None:
        self.role, self.samples, self.options = role, samples, options
        self.origins = [origin for sample in samples for origin in sample.origins]
        self.settle()

    def labels(self) -> list[Any]:
        return read_labels(self.options, self.samples, self.column)

    def settle(self) -> None:
        """Find the truth for each row."""
        raise NotImplementedError

    def read(self, sample: Sample, outputs: Sequence[Array]) -> Sequence[Any]:
        """The little that is kept of the answer to each row of its batch."""
        raise NotImplementedError

    def check(self, original: Sequence[Any]) -> None:
        """Refuse labels that the original's answers show to be for something else."""

    def compare(self, original: Sequence[Any], variant: Sequence[Any]) -> Labelled:
        raise NotImplementedError

    def unfit(self, why: str, hint: str = "leave out --labels") -> OnnxhoneError:
        return OnnxhoneError(f"{self.role.label} cannot be scored against labels: {why}", hint)
