"""Temporary folders that the next process removes if their own was killed."""

import shutil
import sys
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

_PREFIX, _CLAIM = ".onnxhone-work-", "claim"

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


def _remove_abandoned(home: Path) -> None:
    for claim in home.glob(f"{_PREFIX}*/{_CLAIM}"):
        with suppress(OSError):
            if claim.stat().st_size:  # An empty one may be about to be locked.
                _require_unheld(claim)
                shutil.rmtree(claim.parent)


def _remove(root: Path, claim: BinaryIO) -> None:
    claim.close()
    shutil.rmtree(root, ignore_errors=True)


class Workspace:
    """An empty folder at `path`, until `close` is called or nothing refers to it."""

    def __init__(self, home: Path | None = None) -> None:
        home = (home or Path(tempfile.gettempdir())).resolve()
        _remove_abandoned(home)
        root = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=home))
        claim = (root / _CLAIM).open("wb", buffering=0)
        self.close = weakref.finalize(self, _remove, root, claim)
        with suppress(OSError):  # Where files cannot be locked, it is never taken for abandoned.
            _lock(claim)
            claim.write(b"held")
        self.path = root / "files"
        self.path.mkdir()
