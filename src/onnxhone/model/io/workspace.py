"""Temporary folders that the next process removes if their own was killed."""

import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

_PREFIX, _CLAIM, _FILES = ".onnxhone-work-", "claim", "files"

if sys.platform == "win32":

    def _lock(file: BinaryIO) -> None:
        """An open file is locked already."""

    def _require_unheld(claim: Path) -> None:
        claim.rename(claim)

else:
    import fcntl

    def _lock(file: BinaryIO) -> None:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def _require_unheld(claim: Path) -> None:
        with claim.open("r+b") as file:
            _lock(file)


def _remove(root: Path) -> None:
    """The claim goes last, so that the next process finishes a removal that is cut short."""
    for folder in (root / _FILES, root):
        shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned(home: Path) -> None:
    for claim in home.glob(f"{_PREFIX}*/{_CLAIM}"):
        with suppress(OSError):
            if claim.stat().st_size:  # An empty one may be about to be locked.
                _require_unheld(claim)
                _remove(claim.parent)


def files_at_work(home: Path) -> Iterator[Path]:
    """What the workspaces in the folder hold."""
    for folder in home.glob(f"{_PREFIX}*"):
        with suppress(OSError):  # It may end at any moment.
            yield from list((folder / _FILES).iterdir())


def _give_up(root: Path, claim: BinaryIO) -> None:
    claim.close()
    _remove(root)


class Workspace:
    """An empty folder at `path`, until `close` is called or nothing refers to it."""

    def __init__(self, home: Path | None = None) -> None:
        home = (home or Path(tempfile.gettempdir())).resolve()
        _remove_abandoned(home)
        root = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=home))
        claim = (root / _CLAIM).open("wb", buffering=0)
        self.close = weakref.finalize(self, _give_up, root, claim)
        with suppress(OSError):  # Where files cannot be locked, it is never taken for abandoned.
            _lock(claim)
            claim.write(b"held")
        self.path = root / _FILES
        self.path.mkdir()
