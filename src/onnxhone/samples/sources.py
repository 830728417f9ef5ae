"""What the user's data options point at: files by kind, scripts and Python objects."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnxhone.errors import OnnxhoneError
from onnxhone.options import Data
from onnxhone.progress import say
from onnxhone.samples.arrays.reading import TEST_INPUT
from onnxhone.samples.arrays.streams import Script, is_array
from onnxhone.samples.pool import count, some

_SUFFIXES = {
    "array": (".npz", ".npy"),
    "image": (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm"),
    "audio": (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff"),
    "text": (".txt", ".csv", ".tsv", ".jsonl", ".ndjson"),
}
_KINDS = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes}
_FORMATS = "give images, audio, .txt, .csv, .tsv, .jsonl, .npz or .npy files, or module.py:function for anything else"
_SCRIPT = re.compile(r"(.+\.py):(\w+)")
# Thumbnails, resource forks and lock files, some of which have samples' suffixes.
_CLUTTER = (".", "__MACOSX", "@eaDir", "~$", "Thumbs.db", "desktop.ini")


@dataclass
class Sources:
    files: dict[Path, Path] = field(default_factory=dict)  # Each real path, with the way the user wrote it.
    scripts: list[Script] = field(default_factory=list)
    objects: list[Any] = field(default_factory=list)

    def of_kind(self, kind: str) -> list[Path]:
        return [file for file in self.files.values() if kind_of(file) == kind]


def kind_of(file: Path) -> str | None:
    return "array" if TEST_INPUT.fullmatch(file.name) else _KINDS.get(file.suffix.lower())


def _natural(name: str) -> tuple[list[int | str], str]:
    """Sorts 2.npz before 10.npz, which matters to a model with state."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))], name


def _walk(folder: Path, real: Path, seen: set[Path]) -> Iterator[tuple[Path, Path]]:
    """Each file under the folder, after its real path."""
    if real in seen:  # A link may lead back up.
        return
    seen.add(real)
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: _natural(entry.name))
    except OSError as error:
        raise OnnxhoneError(f"cannot read {folder}: {error.strerror}", "check its permissions") from None
    for entry in entries:
        if entry.name.startswith(_CLUTTER):
            continue
        target = Path(os.path.realpath(entry)) if entry.is_symlink() else real / entry.name
        if os.path.isdir(entry):  # noqa: PTH112  Unlike the entry's own method, this survives a loop of links.
            yield from _walk(folder / entry.name, target, seen)
        elif os.path.isfile(entry):  # noqa: PTH113
            yield target, folder / entry.name


def _files(path: Path, usable: Collection[str] | None, together: Collection[str]) -> dict[Path, Path]:
    if not path.exists():
        raise OnnxhoneError(f"{path} does not exist", "check the path of the data")
    if not path.is_dir():
        if path.suffix == ".py":
            raise OnnxhoneError(f"{path} names no function", f"write it as {path}:FUNCTION")
        if kind_of(path) is None:
            raise OnnxhoneError(f"cannot read samples from {path}", _FORMATS)
        return {path.resolve(): path}
    found: dict[str, dict[Path, Path]] = {}
    unread: Counter[str] = Counter()
    for real, file in _walk(path, path.resolve(), set()):
        if kind := kind_of(file):
            found.setdefault(kind, {}).setdefault(real, file)
        else:
            unread[file.suffix.lower() or "without a suffix"] += 1
    kinds = some([f"{number} {suffix}" for suffix, number in unread.most_common()])
    others = f"{count(unread.total(), 'file')} that onnxhone cannot read ({kinds})"
    if not found:
        raise OnnxhoneError(f"{path} holds no samples" + (f", only {others}" if unread else ""), _FORMATS)
    if usable is None:
        return {real: file for files in found.values() for real, file in files.items()}
    if unread:
        say(f"{path}: leaving out {others}")
    # A folder holds one kind of sample. The rest are labels, notes and the like.
    best = max(found, key=lambda kind: (kind in usable, len(found[kind])))
    kept = [kind for kind in found if kind == best or (best in together and kind in together)]
    for kind in found:
        if kind not in kept and kind in usable:
            say(f"{path}: reading its {best} files, and not its {count(len(found[kind]), f'{kind} file')}")
    return {real: file for kind in kept for real, file in found[kind].items()}


def _is_feed(item: object) -> bool:
    return isinstance(item, Mapping) or is_array(item) or (isinstance(item, tuple | list) and any(map(is_array, item)))


def find(data: Data | None, usable: Collection[str] | None = None, together: Collection[str] = ()) -> Sources:
    """Sort out the data, reading none of it.

    With `usable`, a folder gives only the kind that suits the model, or the kinds that it takes `together`.
    """
    sources = Sources()
    if data is None:
        return sources
    for item in data if isinstance(data, list | tuple) and not any(map(_is_feed, data)) else [data]:
        if not isinstance(item, str | os.PathLike):
            sources.objects.append(item)
        elif match := _SCRIPT.fullmatch(os.fspath(item)):
            script = Script(Path(match[1]).expanduser(), match[2])
            if not script.path.is_file():
                raise OnnxhoneError(f"{script.path} does not exist", "check the path of the data")
            if script not in sources.scripts:
                sources.scripts.append(script)
        elif not os.fspath(item):  # An unset shell variable would otherwise mean the working directory.
            raise OnnxhoneError("the path of the data is empty", "give a file or a folder")
        else:
            for real, file in _files(Path(item).expanduser(), usable, together).items():
                sources.files.setdefault(real, file)
    return sources
