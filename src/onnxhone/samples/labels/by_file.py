"""Tables that say something of each file, such as its class, caption or transcript."""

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


def matched(listed: Sequence[Entry], files: Iterable[Path]) -> dict[Path, list[Any]]:
    """What is said of each file: under the longest end of its path, or else under its name, if that is unique."""
    by_end, by_name, ends_of = defaultdict(list), defaultdict(list), defaultdict(set)
    for name, value in listed:
        parts = tuple(part for part in PurePosixPath(name.strip().replace("\\", "/")).parts if part != "..")
        by_end[parts].append(value)
        by_name[parts[-1:]].append(value)
        ends_of[parts[-1:]].add(parts)
    files = set(files)
    names, found = Counter(file.name for file in files), {}
    for file in files:
        whole = [file.absolute().parts, file.absolute().with_suffix("").parts]
        ends = (parts[start:] for start in range(len(whole[0])) for parts in whole)
        if end := next((end for end in ends if end in by_end), None):
            found[file] = by_end[end]
        elif names[file.name] == 1 == len(ends_of.get((file.name,), ())):
            found[file] = by_name[file.name,]
    return found
