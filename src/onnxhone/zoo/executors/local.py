"""Running tasks side by side on this machine, as many as its memory holds."""

import threading
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from contextvars import copy_context
from pathlib import Path

import psutil

from onnxhone import progress
from onnxhone.zoo.executors.supervisor import Outcome, supervise
from onnxhone.zoo.executors.task import ModelTask

_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
_WAKE_SECONDS = 0.5  # On Windows, Ctrl-C does not end a wait.


def free_memory() -> int:
    limits = [psutil.virtual_memory().available]
    for file in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(file.read_text()))
    return int(min(limits))


def run_locally(tasks: Sequence[ModelTask], jobs: int) -> list[list[Outcome]]:
    """The outcomes of each task. One that needs more memory than there is runs alone."""
    jobs, memory, stop = min(jobs, len(tasks)), free_memory(), threading.Event()
    # The largest go first, so that none is left to run by itself at the end.
    waiting = sorted(range(len(tasks)), key=lambda number: -tasks[number].memory if jobs > 1 else 0)
    futures: dict[int, Future[list[Outcome]]] = {}
    with ThreadPoolExecutor(jobs) as pool:
        try:
            while True:
                running = {number: future for number, future in futures.items() if not future.done()}
                room = memory - sum(tasks[number].memory for number in running)
                fitting = [number for number in waiting if not running or tasks[number].memory <= room]
                if fitting and len(running) < jobs:
                    waiting.remove(number := fitting[0])
                    futures[number] = pool.submit(
                        copy_context().run, supervise, tasks[number], jobs, progress.say, stop
                    )
                elif running:
                    wait(running.values(), _WAKE_SECONDS, FIRST_COMPLETED)
                else:
                    return [futures[number].result() for number in range(len(tasks))]
        finally:
            stop.set()
