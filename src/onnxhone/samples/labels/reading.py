"""The true answer for each row of a sample, from wherever --labels says."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onnxhone.arguments import is_label_file
from onnxhone.errors import OnnxhoneError
from onnxhone.options import Options
from onnxhone.samples.feeds import Origin, Sample
from onnxhone.samples.labels.by_file import FILES, Entry, entries_in, matched
from onnxhone.samples.labels.coco import coco_entries
from onnxhone.samples.pool import count, some
from onnxhone.samples.sources import find, kind_of
from onnxhone.samples.text.columns import AnyOf, Choice
from onnxhone.samples.text.tables import rows_in

FOLDERS = "folders"
TRANSCRIPTS = AnyOf(("text", "transcript", "transcription", "sentence", "normalized_text", "caption", "label"))
_EXAMPLES = 3


def label_files(options: Options) -> list[Path]:
    """The file that --labels names, or those in its folder. None for class folders or a column."""
    if not is_label_file(options.labels):
        return []
    path = Path(str(options.labels)).expanduser()
    if not path.exists():
        raise OnnxhoneError(f"{path} does not exist", "check the path of --labels")
    return sorted(path.rglob("[!.]*.txt")) if path.is_dir() else [path]


def _in_column(options: Options, origins: Sequence[Origin]) -> dict[Origin, Any]:
    if captions := {origin: origin.caption for origin in origins if origin.caption}:
        found = _cells(str(options.labels), FILES, list(captions.values()))
        return {origin: found[origin.caption] if origin.caption else None for origin in origins}
    return _cells(str(options.labels), options.text_column, origins)


def _cells(column: str, texts: Choice, origins: Sequence[Origin]) -> dict[Origin, Any]:
    cells = {}
    if lone := next((origin for origin in origins if not origin.line), None):
        raise OnnxhoneError(
            f"--labels {column} names a column, but {lone} is not a row of a table",
            f"give --labels {FOLDERS}, or the path of a table of file names and labels",
        )
    for file in dict.fromkeys(origin.file for origin in origins):
        wanted = {origin.line for origin in origins if origin.file == file}
        for row in rows_in(file, texts):
            if row.line in wanted and (place := row.place(column)) is not None:
                cells[file, row.line] = row.cell(place)
        if not any((file, line) in cells for line in wanted):
            has = some([repr(name) for name in row.names], 12) or count(len(row.cells) or 1, "unnamed one")
            raise OnnxhoneError(f"{file} has no column {column!r}; it has {has}", "give --labels its name or number")
    return {origin: cells.get((origin.file, origin.line)) for origin in origins}


def _by_line(path: Path, origins: Sequence[Origin]) -> dict[Origin, Any]:
    files = {origin.file for origin in origins}
    if len(files) > 1 or any(file.suffix.lower() != ".txt" for file in (*files, path)):
        raise OnnxhoneError(
            f"{path} cannot be matched with the texts",
            "give --labels a column of their table; for one .txt of texts, give a .txt with a label on each line",
        )
    labels = {row.line: row.texts[0] for row in rows_in(path, None)}
    ends = max(labels, default=0), max(row.line for row in rows_in(origins[0].file, None))
    if ends[0] != ends[1]:
        raise OnnxhoneError(f"{path} has {ends[0]} lines, and {origins[0].file} {ends[1]}", "give each text its label")
    return {origin: labels.get(origin.line) for origin in origins}


def _in_folder(files: Sequence[Path], root: Path) -> list[Entry]:
    """A .txt for each sample holds its label. LibriSpeech has one for each chapter."""
    found: list[Entry] = []
    for file in files:
        if file.name.endswith(".trans.txt"):
            found += entries_in(file, TRANSCRIPTS)
        else:
            text = " ".join(row.texts[0].strip() for row in rows_in(file, None))
            found.append((file.relative_to(root).with_suffix("").as_posix(), text))
    return found


def _by_file(path: Path, files: Sequence[Path], origins: Sequence[Origin], column: AnyOf) -> dict[Origin, Any]:
    if path.is_dir():
        listed = _in_folder(files, path)
    else:
        listed = coco_entries(path) if path.suffix.lower() == ".json" else entries_in(path, column)
    said = matched(listed, (origin.file for origin in origins), path if path.is_dir() else path.parent)
    if not said:
        names = some([repr(name) for name, _ in listed], _EXAMPLES) or "none"
        raise OnnxhoneError(
            f"the labels in {path} match no sample: it names {names}, "
            f"and the samples are {some(list(map(str, origins)), _EXAMPLES)}",
            "name each file as it is called in the data, with its folder if others have its name",
        )
    for file, values in said.items():
        if any(value != values[0] for value in values):
            raise OnnxhoneError(f"{path} gives {file} several different labels", "name each file once, with its folder")
    return {origin: said.get(origin.file, [None])[0] for origin in origins}


def class_folders(options: Options, like: Path) -> list[str]:
    """In the order in which torchvision numbers them. The draw may have missed some."""
    files = (file for data in (options.data, options.test_data) for file in find(data).files.values())
    return sorted({file.absolute().parent.name for file in files if kind_of(file) == kind_of(like)})


def read_labels(options: Options, samples: Sequence[Sample], column: AnyOf, may_be_blank: bool = False) -> list[Any]:
    """For each row of each sample. `column` is sought in a table by file name."""
    if bare := next((sample for sample in samples if not sample.origins), None):
        raise OnnxhoneError(
            f"--labels cannot be matched with arrays, such as {bare.label}", "give images, audio or text as the samples"
        )
    origins = [origin for sample in samples for origin in sample.origins]
    if options.labels == FOLDERS:
        labels: dict[Origin, Any] = {origin: origin.file.absolute().parent.name for origin in origins}
    elif not is_label_file(options.labels):
        labels = _in_column(options, origins)
    else:
        files, path = label_files(options), Path(str(options.labels)).expanduser()
        labels = _by_line(path, origins) if origins[0].line else _by_file(path, files, origins, column)
    labels = {origin: label.strip() if isinstance(label, str) else label for origin, label in labels.items()}
    if missing := [str(at) for at, label in labels.items() if label is None or (label == "" and not may_be_blank)]:
        raise OnnxhoneError(
            f"--labels {options.labels} has no label for {len(missing)} of {count(len(labels), 'sample')}: "
            + some(missing, _EXAMPLES),
            "label them, or give the labelled ones alone as --test-data",
        )
    return [labels[origin] for origin in origins]
