"""What is in a folder, as a list or as a hash."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_HIDDEN = (".", "__pycache__")


def walk(root: Path) -> Iterator[tuple[Path, list[Path]]]:
    """Each folder under the root that is not hidden, with its files. Links are followed, as samples are."""
    seen = set()
    for folder, inner, names in os.walk(root, followlinks=True):
        if (real := Path(folder).resolve()) in seen:  # A link may lead back up.
            inner.clear()
            continue
        seen.add(real)
        inner[:] = sorted(name for name in inner if not name.startswith(_HIDDEN))
        yield Path(folder), [Path(folder, name) for name in sorted(names) if not name.startswith(".")]


def _hashed(parts: list[str]) -> str:
    return hashlib.sha256(os.fsencode("/".join(parts))).hexdigest()


def listing(folder: Path, ignored: Path | None = None) -> str:
    """A hash of the names, and of which links lead anywhere."""
    with suppress(OSError), os.scandir(folder) as entries:
        named = (entry for entry in entries if not entry.name.startswith(_HIDDEN))
        shown = (entry for entry in named if ignored is None or entry.path != str(ignored))
        return _hashed(sorted(f"{entry.name} {entry.is_symlink() and Path(entry).exists()}" for entry in shown))
    return ""


def stamps(root: Path) -> str:
    """A hash of the names, sizes and times of a file or of all under a folder, which may be too much to read."""
    parts = []
    for file in [file for _, files in walk(root) for file in files] or [root]:
        with suppress(OSError):
            status = file.stat()
            parts.append(f"{file.relative_to(root).as_posix()} {status.st_size} {status.st_mtime_ns}")
    return _hashed(parts)
