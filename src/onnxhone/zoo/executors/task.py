"""The unit of work that an executor runs: the entries of one model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from onnxhone.zoo.entries import Entry

_IDLE_BYTES = 600 * 2**20  # Python, the runtime and a sample's activations.
_MODEL_COPIES = 8  # The sessions of the original and of the finalists, and the statistics.


@dataclass(frozen=True)
class ModelTask:
    entries: Sequence[tuple[Entry, str]]  # Each with its fingerprint.
    model_bytes: int
    home: Path  # The recipe's folder, in which a data script runs.

    @property
    def memory(self) -> int:
        """An estimate of its peak, in bytes."""
        return _IDLE_BYTES + _MODEL_COPIES * self.model_bytes
