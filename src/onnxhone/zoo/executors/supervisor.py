"""Running a task in a process of its own, so that a crash costs one variant and its memory is given back."""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from typing import Protocol

from onnxhone.errors import OnnxhoneError
from onnxhone.model.io.workspace import Workspace
from onnxhone.zoo.executors.gate import machine_folder
from onnxhone.zoo.executors.task import ModelTask
from onnxhone.zoo.records import Figures

Outcome = Figures | OnnxhoneError

_POLL_SECONDS = 0.2
_CLEAN_UP_SECONDS = 10


class Flag(Protocol):
    def is_set(self) -> bool: ...


def _stop_on_request(process: "subprocess.Popen[bytes]", stop: Flag, over: threading.Event) -> None:
    with suppress(Exception):  # A flag on a cluster that is gone counts as set.
        while not over.wait(_POLL_SECONDS) and not stop.is_set():
            pass
    with suppress(OSError):
        assert process.stdin is not None
        process.stdin.close()
    try:
        process.wait(_CLEAN_UP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()


def _attempt(task: ModelTask, jobs_on_machine: int, stop: Flag) -> Iterator[str | Outcome]:
    """One process's messages and outcomes. If it dies, the last is an error for the entry that it was making."""
    command = [sys.executable, "-P", "-m", f"{__package__}.worker", str(machine_folder()), str(jobs_on_machine)]
    left, over = len(task.entries), threading.Event()
    with closing(Workspace()) as scratch:
        # A killed process cannot remove its own temporary files.
        environment = {**os.environ, "TMPDIR": str(scratch.path)}
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        assert process.stdin is not None and process.stdout is not None
        watcher = threading.Thread(target=_stop_on_request, args=(process, stop, over))
        try:
            with suppress(EOFError, OSError, pickle.UnpicklingError):
                try:
                    pickle.dump(pickle.dumps(task), process.stdin)
                    process.stdin.flush()
                finally:
                    watcher.start()
                while True:
                    item = pickle.load(process.stdout)
                    left -= not isinstance(item, str)
                    yield item
        finally:
            over.set()
            watcher.join()
            process.stdout.close()
            status = process.wait()
    if left:
        how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
        yield OnnxhoneError(f"its process {how}", "run the command again to resume; if memory ran out, lower --jobs")


def supervise(task: ModelTask, jobs_on_machine: int, say: Callable[[str], object], stop: Flag) -> list[Outcome]:
    """What became of each entry. After a crash, a new process takes on the rest."""
    outcomes: list[Outcome] = []
    while len(outcomes) < len(task.entries) and not stop.is_set():
        for item in _attempt(replace(task, entries=task.entries[len(outcomes) :]), jobs_on_machine, stop):
            title = task.entries[len(outcomes)][0].title
            if isinstance(item, str):
                say(f"{title}: {item}")
                continue
            outcomes.append(item)
            if not stop.is_set():
                say(f"{title}: {item.verdict if isinstance(item, Figures) else 'error'}")
    return outcomes
