"""How far two models' tensors are apart as plain numbers, whatever they mean."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxhone.measure.reference import Reference, answer
from onnxhone.measure.roles import Role, new_non_number
from onnxhone.measure.tasks.labels import Labels
from onnxhone.measure.tasks.tensor import Tensor
from onnxhone.model.tensors import Array
from onnxhone.samples.feeds import Run

_SAMPLES = 8


@dataclass(frozen=True)
class OutputError:
    output: str
    relative: float  # The L2 error over the original's norm, at most 1, on an average sample.
    largest: float | None  # The largest absolute difference. None for text, new NaNs or another shape.


def relative_error(expected: Array, got: Array) -> float:
    """1 where nothing of the tensor is left: it is zeros, noise, NaN or of another shape."""
    tally = Role("", (0,), Tensor() if expected.dtype.kind in "fiub" else Labels(), ()).compare([expected], [got])
    return math.sqrt(tally.error / tally.weight) if tally.weight else 0.0


def _largest_difference(expected: Array, got: Array) -> float | None:
    if expected.dtype.kind not in "fiub" or expected.shape != got.shape or new_non_number(expected, got):
        return None
    finite = np.isfinite(expected)
    return float(np.abs(expected[finite].astype(np.float64) - got[finite]).max(initial=0))


def output_errors(names: Sequence[str], reference: Reference, run: Run) -> list[OutputError]:
    """On the first few samples."""

    def digest(index: int, outputs: list[Array]) -> list[tuple[float, float | None]]:
        pairs = zip(reference.expected(index), outputs, strict=True)
        return [(relative_error(*pair), _largest_difference(*pair)) for pair in pairs]

    found = []
    rows = answer(run, reference.samples[:_SAMPLES], reference.state, digest)
    for name, column in zip(names, zip(*rows, strict=True), strict=True):
        relative, largest = zip(*column, strict=True)
        found.append(OutputError(name, sum(relative) / len(relative), None if None in largest else max(largest)))
    return found
