"""The process that runs one task. It reads the task from stdin, and pickles messages and outcomes to stdout.

It stops when stdin closes, so it never outlives whoever started it.
"""

import _thread
import os
import pickle
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from onnxhone import progress
from onnxhone.measure import turns
from onnxhone.zoo.executors.gate import Gate


class _Channel(progress.Listener):
    def __init__(self, out: BinaryIO) -> None:
        self._out, self._lock = out, threading.Lock()

    def send(self, item: object) -> None:
        with self._lock:
            pickle.dump(item, self._out)
            self._out.flush()

    def say(self, message: str) -> None:
        self.send(message)


def _take_pipes() -> tuple[BinaryIO, BinaryIO]:
    """Move the pipes aside, so that a data script can neither read the one nor print into the other."""
    orders, results = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return orders, results


def _interrupt_once(*_: object) -> None:
    """Ctrl-C arrives from the terminal and again by the closed pipe, and must not cut the clean-up short."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    raise KeyboardInterrupt


def _watch(descriptor: int) -> None:
    os.read(descriptor, 1)
    _thread.interrupt_main()


def main(gate_folder: Path, jobs_on_machine: int) -> None:
    signal.signal(signal.SIGINT, _interrupt_once)
    orders, results = _take_pipes()
    pickled = pickle.load(orders)
    threading.Thread(target=_watch, args=(os.dup(orders.fileno()),), daemon=True).start()
    gate, channel = Gate(gate_folder), _Channel(results)

    # Only now that it has a slot, since these imports would disturb another job's timing.
    from onnxhone.targets.ort import share_cores
    from onnxhone.zoo.making import make_all

    task = pickle.loads(pickled)
    os.chdir(task.home)
    share_cores(jobs_on_machine)
    with turns.taking(gate), progress.listening(channel):
        for outcome in make_all(task):
            channel.send(outcome)
            turns.give_way()
    signal.signal(signal.SIGINT, signal.SIG_IGN)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt, BrokenPipeError, EOFError):
        main(Path(sys.argv[1]), int(sys.argv[2]))
