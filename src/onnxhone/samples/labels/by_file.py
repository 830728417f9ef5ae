"""Tables that say something of each file, such as its class, caption or transcript."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from onnxhone.errors import OnnxhoneError
from onnxhone.samples.pool import some
from onnxhone.samples.text.columns import AnyOf, Choice
from onnxhone.samples.text.tables import NoColumn, Text, rows_in

FILES = AnyOf(
    (
        *("file_name", "file", "file_path", "path", "image", "image_path", "image_name", "image_file", "photo"),
        *("audio", "audio_path", "audio_filepath", "wav", "wav_filename"),
    )
)
_KEYS = AnyOf((*FILES.names, "id", "image_id", "name"))

Entry = tuple[str, Any]  # A file's name, and what is said of it.


def _value_place(path: Path, row: Text, key: int, column: Choice) -> int:
    if not row.names and isinstance(column, AnyOf) and len(row.cells) > 1:
        return 1
    place = row.place(column)
    if place is None and isinstance(column, AnyOf) and len(row.names) == 2:
        return 1 - key
    if place is None:
        usual = some(column.names) if isinstance(column, AnyOf) else column
        raise OnnxhoneError(
            f"{path}, line {row.line} has nothing to go with the file's name; it has {some(row.names or ['one'], 12)}",
            f"call it one of: {usual}",
        )
    return place


def keyed_rows(path: Path, keys: AnyOf) -> list[Text] | None:
    """None if no column has such a name."""
    try:
        rows = rows_in(path, keys)
        first = next(rows, None)
    except NoColumn:
        return None
    return [first, *rows] if first and first.names else None


def entries(path: Path, rows: Iterable[Text], column: Choice) -> Iterator[Entry]:
    for row in rows:
        yield row.texts[0], row.cell(_value_place(path, row, row.place(_KEYS) or 0, column))


def entries_in(path: Path, column: AnyOf) -> list[Entry]:
    """A table without a header has the file first. So has each line of a .txt, as in Kaldi and LibriSpeech."""
    if path.suffix.lower() == ".txt":
        return [tuple([*row.texts[0].strip().split(maxsplit=1), ""][:2]) for row in rows_in(path, None)]  # type: ignore[misc]
    return list(entries(path, keyed_rows(path, _KEYS) or rows_in(path, "1"), column))


def _parts(name: str | Path) -> tuple[str, ...]:
    return PurePosixPath(os.path.normpath(str(name).strip().replace("\\", "/")).replace("\\", "/")).parts


def matched(listed: Sequence[Entry], files: Iterable[Path], home: Path) -> dict[Path, list[Any]]:
    """What is said of each file, with or without its suffix.

    It is found by its path from `home`; or else by the longest end of its path, or its name, that is no other's.
    """
    by_path, by_end, by_name = defaultdict(list), defaultdict(list), defaultdict(set)
    for name, value in listed:
        by_path[_parts(home.absolute().joinpath(*_parts(name)))].append(value)
        by_end[end := tuple(part for part in _parts(name) if part != "..")].append(value)
        by_name[end[-1:]].add(end)
    paths = {file: (_parts(file.absolute()), _parts(file.absolute().with_suffix(""))) for file in files}
    ends = {file: [parts[start:] for start in range(len(own[0])) for parts in own] for file, own in paths.items()}
    sharing, found = Counter(end for own in ends.values() for end in set(own)), {}
    for file, own in ends.items():
        if path := next((path for path in paths[file] if path in by_path), None):
            found[file] = by_path[path]
        elif end := next((end for end in own if end in by_end and sharing[end] == 1), ()):
            found[file] = by_end[end]
        elif sharing[file.name,] == 1 == len(named := by_name.get((file.name,), ())):
            found[file] = by_end[min(named)]
    return found
