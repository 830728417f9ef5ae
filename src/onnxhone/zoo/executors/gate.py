"""Keeping a machine quiet while a model is timed, with file locks, which the system frees if a job is killed.

It is a readers-writer lock: each computing job locks a slot of its own, which it takes under the entry lock. To time a
model, a job frees its slot, holds the entry lock, and waits for every other slot to be free.
"""

import getpass
import itertools
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

_POLL_SECONDS = 0.02


def machine_folder() -> Path:
    """The same for all of a user's jobs on this machine, whichever command or Dask worker started them."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        user = "unnamed"
    folder = Path(tempfile.gettempdir(), f"onnxhone-gate-{user}")
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder


class Gate:
    """One job's place on the machine. It has a slot from the start."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._entry = folder, FileLock(folder / "entry")
        with self._entry:
            self._slot = self._free_slot()

    def _free_slot(self) -> BaseFileLock:
        for number in itertools.count():
            slot = FileLock(self._folder / f"slot-{number}")
            with suppress(Timeout):
                slot.acquire(blocking=False)
                break
        return slot

    def leave(self) -> None:
        self._slot.release()

    @contextmanager
    def _holding_the_entry(self) -> Iterator[None]:
        self.leave()
        with self._entry.acquire(poll_interval=_POLL_SECONDS):
            try:
                yield
            finally:
                self._slot = self._free_slot()

    @contextmanager
    def alone(self) -> Iterator[None]:
        with self._holding_the_entry():
            for slot in self._folder.glob("slot-*"):
                with FileLock(slot).acquire(poll_interval=_POLL_SECONDS):
                    pass
            yield

    def give_way(self, settle: Callable[[], object]) -> None:
        with suppress(Timeout), self._entry.acquire(blocking=False):
            return
        settle()
        with self._holding_the_entry():
            pass
