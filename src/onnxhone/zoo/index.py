"""Hashes of what an entry is made from, remembered so that a file is read again only when it may have changed."""

import hashlib
import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from onnxhone import __version__
from onnxhone.errors import OnnxhoneError
from onnxhone.model.io import hub
from onnxhone.model.io.digests import file_digest
from onnxhone.zoo.entries import Entry
from onnxhone.zoo.listings import listing, stamps
from onnxhone.zoo.presets import ORIGINAL
from onnxhone.zoo.versions import package_version, runtime_version

STATE = ".onnxhone"

_STANDARD = 2  # Rises when a verdict comes to mean more, so that an older one does not count.
_NAMING_FILES = ("data", "test_data", "preprocess", "tokenizer", "input_values", "plan", "custom_op_library")
_COARSEST_CLOCK_NS = 2 * 10**9  # A file this young could change again without a new timestamp.


class Index:
    """All that it stores is a shortcut: without it, the answers are the same."""

    def __init__(self, folder: Path, home: Path) -> None:
        """`folder` is the zoo's, and `home` the recipe's."""
        self._path, self._folder, self._home = folder / STATE / "index.json", folder, home
        self._digests: dict[str, list[Any]] = {}
        self._searches: dict[str, dict[str, Any]] = {}
        self._seen: dict[str, str] = {}
        self._states: dict[tuple[str, str], str | None] = {}
        self._changed = False
        with suppress(OSError, ValueError, LookupError, TypeError):
            stored = json.loads(self._path.read_bytes())[__version__]
            self._digests, self._searches = stored["digests"], stored["searches"]

    def save(self) -> None:
        if self._changed:
            with suppress(OSError):
                self._path.write_text(json.dumps({__version__: {"digests": self._digests, "searches": self._searches}}))

    def digest(self, path: Path) -> str:
        try:
            status = path.stat()
            stamp = [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
            known = self._digests.get(str(path))
            if known and known[1:] == stamp:
                return str(known[0])
            is_settled = time.time_ns() - status.st_mtime_ns > _COARSEST_CLOCK_NS
            digest = file_digest(path)
        except OSError as error:
            raise OnnxhoneError(f"cannot read {path}: {error.strerror}", "check its path in the recipe") from None
        if is_settled:
            self._digests[str(path)], self._changed = [digest, *stamp], True
        return digest

    def _hash(self, value: object) -> str:
        """Paths count from the recipe, so that a project can be moved or checked out elsewhere."""
        home = f"{self._home}{os.sep}"
        text = json.dumps(value, sort_keys=True, default=lambda path: str(path).removeprefix(home).replace(os.sep, "/"))
        return hashlib.sha256(text.encode()).hexdigest()

    def _inputs(self, entry: Entry, key: str) -> list[Path]:
        """The search needs ONNX, so it is repeated only if the model or the names in a folder have changed."""
        # On the hub, a file's path names the commit.
        path = hub.local_path(hub.anchor(entry.model) if hub.is_on_hub(entry.model) else entry.model)
        model = [str(self._home), str(path), stamps(path) if path.is_dir() else self.digest(path)]
        known = self._searches.get(key)
        if not (
            known
            and known["model"] == model
            and all(listing(Path(folder)) == names for folder, names in known["folders"].items())
        ):
            from onnxhone.zoo.inputs import find_inputs

            files, folders = find_inputs(entry)
            known = self._searches[key] = {
                "model": model,
                "files": list(map(str, files)),
                "folders": {str(folder): listing(folder) for folder in folders},
            }
            self._changed = True
        return list(map(Path, known["files"]))

    def fingerprint(self, entry: Entry) -> str:
        """A hash of the model, the data, the options and the version."""
        naming = {name: entry.options.get(name) for name in _NAMING_FILES}
        key = self._hash([entry.model, entry.base == ORIGINAL, naming, entry.depends_on])
        if key not in self._seen:
            files = self._inputs(entry, key)
            self._seen[key] = self._hash([(file, self.digest(file)) for file in files])
        return self._hash([__version__, _STANDARD, entry.base, entry.options, self._seen[key]])

    def _content(self, path: Path) -> str:
        return self.digest(path) if path.is_file() else ""

    def state(self, kind: str, name: str) -> str | None:
        """Of something that only running the job showed it to use. None if that cannot be told from here."""
        readers: dict[str, Callable[[], str | None]] = {
            "files": lambda: self._content(self._home / name),
            "folders": lambda: listing(self._home / name, ignored=self._folder),
            "suspected": lambda: stamps(self._home / name),
            "packages": lambda: package_version(name),
            "runtimes": lambda: runtime_version(name, self._home),
        }
        if (kind, name) not in self._states:
            self._states[kind, name] = readers[kind]() if kind in readers else ""
        return self._states[kind, name]

    def look_again(self) -> None:
        """Forget what this run has seen, since files may have changed meanwhile."""
        self._seen.clear()
        self._states = {key: state for key, state in self._states.items() if key[0] == "runtimes"}
