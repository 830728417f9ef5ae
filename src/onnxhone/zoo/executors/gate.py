"""Keeping a machine quiet while a model is timed, with file locks, which the system frees if a job is killed.

A job holds a seat while it computes, and needs the door to take one. To time a model, it leaves its seat, holds the
door, and waits for every seat to empty.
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
    """One job's place on the machine. It has a seat from the start."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._door = folder, FileLock(folder / "door")
        with self._door:
            self._seat = self._free_seat()

    def _free_seat(self) -> BaseFileLock:
        for number in itertools.count():
            seat = FileLock(self._folder / f"seat-{number}")
            with suppress(Timeout):
                seat.acquire(blocking=False)
                break
        return seat

    def leave(self) -> None:
        self._seat.release()

    @contextmanager
    def _at_the_door(self) -> Iterator[None]:
        self.leave()
        with self._door.acquire(poll_interval=_POLL_SECONDS):
            try:
                yield
            finally:
                self._seat = self._free_seat()

    @contextmanager
    def alone(self) -> Iterator[None]:
        with self._at_the_door():
            for seat in self._folder.glob("seat-*"):
                with FileLock(seat).acquire(poll_interval=_POLL_SECONDS):
                    pass
            yield

    def give_way(self, settle: Callable[[], object]) -> None:
        with suppress(Timeout), self._door.acquire(blocking=False):
            return
        settle()
        with self._at_the_door():
            pass
