"""One file to build, and what must hold among all of a recipe's."""

import os
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from onnxhone.errors import OnnxhoneError, unknown_name
from onnxhone.zoo.keys import Table
from onnxhone.zoo.presets import ORIGINAL


@dataclass(frozen=True)
class Entry:
    name: str = field(compare=False)
    label: str = field(compare=False)
    base: str
    model: Path | str  # A string if it is on the hub.
    options: Table
    depends_on: Sequence[Path]
    folder: Path  # The zoo's.
    path: PurePosixPath  # Within that folder.
    tags: Sequence[str] = field(default=(), compare=False)  # Its values in the matrix.

    @property
    def title(self) -> str:
        return f"{self.name}:{self.label}"

    @property
    def output(self) -> Path:
        return self.folder / self.path

    @property
    def is_in_place(self) -> bool:
        """Whether it asks for a copy of the model where the model already is."""
        return self.base == ORIGINAL and os.path.realpath(self.model) == os.path.realpath(self.output)

    def paths(self, *options: str) -> list[Path]:
        """The local files and folders that these options name."""
        values = (self.options.get(option) for option in options)
        items = (item for value in values for item in (value if isinstance(value, list) else [value]))
        return [item for item in items if isinstance(item, Path)]


def _identity(path: Path | str) -> str:
    """Names that Windows or macOS would take for one file count as one everywhere."""
    return unicodedata.normalize("NFC", os.path.realpath(path)).casefold()


def distinct(entries: Iterable[Entry]) -> list[Entry]:
    """Without duplicates. Refuses entries that would write over each other, or over an input."""
    by_output: dict[str, Entry] = {}
    for entry in entries:
        first = by_output.setdefault(_identity(entry.output), entry)
        if first != entry:
            raise OnnxhoneError(
                f"{first.title} and {entry.title} would both write {entry.output}",
                "give each its own name, label or path",
            )
    kept = list(by_output.values())
    inputs = {_identity(path) for entry in kept for path in (entry.model, *entry.paths("plan"))}
    for entry in kept:
        beside = (entry.output, entry.output.with_suffix(".plan.json"))
        for path in () if entry.is_in_place else (*beside, *(file.parent / "rejected" / file.name for file in beside)):
            if _identity(path) in inputs:
                raise OnnxhoneError(
                    f"{entry.title} would write over {path}, which the recipe reads",
                    "move that file, or choose another path or output folder",
                )
    return kept


def selected(entries: Sequence[Entry], patterns: Sequence[str]) -> list[Entry]:
    """Those whose name, label, NAME:LABEL or value in the matrix matches a pattern; all, if there is none."""

    def names(entry: Entry) -> tuple[str, ...]:
        return entry.name, entry.label, entry.title, *entry.tags

    def matches(entry: Entry, pattern: str) -> bool:
        return any(name == pattern or fnmatchcase(name, pattern) for name in names(entry))

    for pattern in patterns:
        if not any(matches(entry, pattern) for entry in entries):
            known = {name for entry in entries for name in names(entry) if (":" in name) == (":" in pattern)}
            raise unknown_name("model or variant", pattern, known)
    return [entry for entry in entries if not patterns or any(matches(entry, pattern) for pattern in patterns)]
