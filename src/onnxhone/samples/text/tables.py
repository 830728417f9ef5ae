"""The texts in a file: its lines, or a column or two of a table."""

import csv
import json
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from onnxhone.errors import OnnxhoneError
from onnxhone.progress import say
from onnxhone.samples.feeds import Origin
from onnxhone.samples.pool import some
from onnxhone.samples.text.columns import Choice, chosen_names, find_columns, is_usual, pair_at_most

_HEADER_WITHIN = 20  # Spreadsheets put titles above the header.
_LONGEST_CELL = 2**31 - 1
_FENCE = re.compile(r"```\w*\s*")  # Left around a text that was copied from Markdown.

Row = tuple[int, list[str]]  # A line's number and its cells.
Texts = tuple[str, ...]  # One text, or a pair.


class NoColumn(OnnxhoneError):
    """The file can be read, but lacks the column that was sought."""


class Text(NamedTuple):
    line: int
    texts: Texts
    columns: str = ""  # Which were read, in words.
    names: Sequence[str] = ()  # Of all the columns, if they have any.
    cells: Sequence[Any] = ()

    def place(self, column: Choice) -> int | None:
        """Of a column that is given by its name, or by its number from 1."""
        if found := find_columns(self.names, column):
            return found[0]
        return next((n - 1 for n in _numbers(column) if 0 < n <= max(len(self.cells), len(self.names))), None)

    def cell(self, place: int) -> Any:
        return self.cells[place] if place < len(self.cells) else ""


class Dialect(NamedTuple):
    delimiter: str
    quotes: bool = True


_COMMA, _SEMICOLON, _TAB = Dialect(","), Dialect(";"), Dialect("\t")
_BARE_TAB = Dialect("\t", quotes=False)  # In most data sets' .tsv files, a quote is just a character.
_DIALECTS = {".csv": (_COMMA, _SEMICOLON, _TAB, Dialect("|")), ".tsv": (_TAB, _BARE_TAB, _COMMA, _SEMICOLON)}


def _lines(path: Path) -> Iterator[str]:
    hint = 'save it as UTF-8 (in a spreadsheet, "CSV UTF-8")'
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                if "\0" in line:
                    raise OnnxhoneError(f"{path}, line {number}: a NUL character, as in UTF-16 or binary data", hint)
                yield "\n" if _FENCE.fullmatch(line) else line
    except UnicodeDecodeError:
        raise OnnxhoneError(f"{path} is not UTF-8 text", hint) from None
    except OSError as error:
        raise OnnxhoneError(f"cannot read {path}: {error.strerror}", "check its permissions") from None


def _quoted(names: Sequence[str]) -> str:
    return some([repr(name[:30]) for name in names], 12)


def _no_column(where: str, choice: Choice, names: Sequence[str], hint: str) -> OnnxhoneError:
    missing = [name for name in chosen_names(choice) if find_columns(names, name) is None]
    cause = f"has no column {_quoted(missing)}" if missing else "does not say which column is the text"
    return NoColumn(f"{where} {cause}; it has {_quoted(names)}", hint)


def _in_words(names: Sequence[str], places: Sequence[int]) -> str:
    read = " and ".join(repr(names[place]) for place in places)
    rest = [name for place, name in enumerate(names) if name and place not in places]
    words = f"the columns {read} as a pair" if len(places) > 1 else f"the column {read}"
    return words + (f", and not {_quoted(rest)}" if rest else "")


def _rows(path: Path, dialect: Dialect) -> Iterator[Row]:
    """The rows that are not empty."""
    csv.field_size_limit(_LONGEST_CELL)
    quoting: Any = csv.QUOTE_MINIMAL if dialect.quotes else csv.QUOTE_NONE
    reader = csv.reader(_lines(path), delimiter=dialect.delimiter, quoting=quoting, skipinitialspace=True, strict=True)
    start = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield start, [cell.strip() for cell in cells]
            start = reader.line_num + 1
    except csv.Error as error:
        raise OnnxhoneError(
            f"{path}, line {start}: {error}", 'close the quotes, and write a quote inside them as ""'
        ) from None


def _header(path: Path, top: Sequence[Row], choice: Choice) -> tuple[int, list[str], tuple[int, ...]]:
    """The header's line and cells, and the texts' places among them."""
    found = [(line, cells, places) for line, cells in top if (places := find_columns(cells, choice))]
    if found:
        line, header, places = max(found, key=lambda row: _width(row[1]))  # A title has fewer cells.
        # A label such as "question" is not a header: it has a full row above it, or it comes again.
        follows_data = any(number < line and _width(cells) >= _width(header) > 1 for number, cells in top)
        recurs = any(
            n > line and cells != header and _cells(cells, at) == _cells(header, places) for n, cells, at in found
        )
        if choice or not (follows_data or recurs):
            return line, header, places
    hint = "name it with --text-column, or give its number, from 1, if there is no header"
    raise _no_column(str(path), choice, max((cells for _, cells in top), key=len), hint)


def _cells(cells: Sequence[str], places: Sequence[int]) -> Texts:
    return tuple(cells[place] if place < len(cells) else "" for place in places)


def _numbers(choice: Choice) -> list[int]:
    names = chosen_names(choice)
    return [int(name) for name in names] if all(name.isdecimal() for name in names) else []


def _width(cells: Sequence[str]) -> int:
    return sum(map(bool, cells))


def _columns(path: Path, dialect: Dialect, choice: Choice) -> Iterator[Text]:
    """The cells under the columns' names, or in the columns of those numbers."""
    top = list(islice(_rows(path, dialect), _HEADER_WITHIN))
    if not top:
        return
    first, numbers = top[0][1], _numbers(choice)
    if numbers and all(0 < number <= len(first) for number in numbers):
        places = pair_at_most([number - 1 for number in numbers])
        header, after, width = first if all(map(is_usual, _cells(first, places))) else None, 0, len(first)
    else:
        after, header, places = _header(path, top, choice)
        width = len(header)
    words = _in_words(header or [str(number + 1) for number in range(width)], places)
    for line, cells in _rows(path, dialect):
        if line <= after or cells == header:
            continue
        if any(cells[width:]):
            raise OnnxhoneError(
                f"{path}, line {line}: {len(cells)} cells in a table of {width} column(s)",
                f"put a text that contains {dialect.delimiter!r} in double quotes",
            )
        yield Text(line, _cells(cells, places), words, header or (), cells)


def _table(path: Path, choice: Choice) -> Iterator[Text]:
    """Read the table in the dialect that makes sense of all of it, trying first those that split it most."""
    dialects, errors = _DIALECTS[path.suffix.lower()], []
    top = list(islice((line for line in _lines(path) if line.strip()), _HEADER_WITHIN))
    # The delimiter is on nearly every line. A comma in the text is not, and so cannot outvote it.
    present = [dialect for dialect in dialects if 2 * sum(dialect.delimiter in line for line in top) > len(top)]
    by_number = bool(_numbers(choice))  # Without a header to find, any delimiter would seem to work.
    for dialect in (present or dialects[:2]) if by_number else dict.fromkeys([*present, *dialects]):
        try:
            for _ in _columns(path, dialect, choice):
                pass
        except OnnxhoneError as error:
            errors.append(error)
        else:
            return _columns(path, dialect, choice)
    raise errors[0]


def _records(path: Path, choice: Choice) -> Iterator[Text]:
    words = ""
    for number, line in enumerate(_lines(path), 1):
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        try:
            record = json.loads(line)
        except ValueError as error:
            raise OnnxhoneError(f"{where} is not JSON: {error}", "write one whole JSON object on each line") from None
        values = cells = record if isinstance(record, list) and len(record) == 2 else [record]
        names: list[str] = []
        if isinstance(record, dict):
            names, cells = list(record), list(record.values())
            if (places := find_columns(names, choice)) is None:
                raise _no_column(where, choice, names, "name it with --text-column")
            choice = [names[place] for place in places]  # Every later line must use the same.
            values, words = [record[name] for name in choice], words or _in_words(names, places)
        for value in values:
            if not isinstance(value, str | None):
                raise OnnxhoneError(f"{where} holds {json.dumps(value)[:40]}, not a text", "check --text-column")
        yield Text(number, tuple(value or "" for value in values), words, names, cells)


def rows_in(path: Path, choice: Choice) -> Iterator[Text]:
    if (suffix := path.suffix.lower()) == ".txt":
        return (Text(number, (line,)) for number, line in enumerate(_lines(path), 1) if line.strip())
    return _table(path, choice) if suffix in _DIALECTS else _records(path, choice)


def texts_in(path: Path, choice: Choice, announced: set[str]) -> Iterator[tuple[Origin, Texts]]:
    """Each text or pair that is not blank, after where it is. Columns are announced once."""
    blank, line = [], 0
    for line, texts, columns, *_ in rows_in(path, choice):
        if columns and columns not in announced:
            announced.add(columns)
            say(f"{path}: reading {columns}")
        if all(texts := tuple(text.strip() for text in texts)):
            yield Origin(path, line), texts
        else:
            blank.append(str(line))
    if blank or not line:
        say(f"{path} has no text" + (f" on line {some(blank)}" if blank else ""))
