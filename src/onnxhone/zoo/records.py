"""What became of an entry, and the record on disk by which a later run knows."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from onnxhone.errors import OnnxhoneError
from onnxhone.zoo.entries import Entry
from onnxhone.zoo.index import STATE, Index

Status = Literal["built", "up to date", "to build", "error"]
Used = Mapping[str, Mapping[str, str | None]]  # What `Index.state` gave for each kind and name.


@dataclass(frozen=True)
class Figures:
    verdict: str  # That of a variant, or "original".
    size_bytes: int
    size: float = 1.0  # Over the original's.
    speedup: float | None = None
    agreement: float | None = None
    reason: str = ""
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Row:
    """One variant of one model."""

    model: str
    variant: str
    path: str  # Within the zoo's folder. A variant that fails its check is in rejected/ beside it instead.
    status: Status
    figures: Figures | None = None
    error: OnnxhoneError | None = None

    @classmethod
    def of(cls, entry: Entry, status: Status, found: Figures | OnnxhoneError | None = None) -> "Row":
        figures, error = (None, found) if isinstance(found, OnnxhoneError) else (found, None)
        return cls(entry.name, entry.label, str(entry.path), status, figures, error)

    @property
    def available(self) -> bool:
        """Whether the file is there, up to date and not rejected."""
        return self.figures is not None and self.figures.verdict != "fail"

    @property
    def ok(self) -> bool:
        return self.available or self.status == "to build"


@dataclass(frozen=True)
class ZooResult:
    folder: Path
    variants: Sequence[Row]

    @property
    def ok(self) -> bool:
        return all(row.ok for row in self.variants)


@dataclass(frozen=True)
class Record:
    fingerprint: str
    files: Mapping[str, str]  # The digest of each file written, by its path from the entry's output's folder.
    figures: Figures
    used: Used

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1) + "\n"

    def holds(self, entry: Entry, index: Index) -> bool:
        """Whether the inputs and the outputs are still what they were."""
        if self.fingerprint != index.fingerprint(entry):
            return False
        for kind, states in self.used.items():
            if any(index.state(kind, name) not in (state, None) for name, state in states.items()):
                return False
        files = {entry.output.parent / name: digest for name, digest in self.files.items()}
        return all(file.is_file() and index.digest(file) == digest for file, digest in files.items())


def record_path(entry: Entry) -> Path:
    return entry.folder / STATE / f"{entry.path}.json"


def read_record(entry: Entry) -> Record | None:
    try:
        stored = json.loads(record_path(entry).read_bytes())
        used = {kind: dict(states) for kind, states in stored.get("used", {}).items()}
        return Record(stored["fingerprint"], dict(stored["files"]), Figures(**stored["figures"]), used)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None
