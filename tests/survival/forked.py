"""Running a command in a forked child, which may be capped or killed. One process imports everything for all."""

import atexit
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from onnxhone.cli import main

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["onnxhone.cli", "onnxhone.api.build", "onnxhone.api.slim", "onnxhone.api.inspect"])
_PATIENCE_SECONDS = 120


@dataclass
class Outcome:
    status: int
    stderr: str


def _child(words, folder, log, prepare):
    os.chdir(folder)
    os.environ["TMPDIR"], tempfile.tempdir = str(folder / "tmp"), None
    os.dup2(os.open(log, os.O_WRONLY), 2)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.alarm(_PATIENCE_SECONDS)
    prepare()
    status = main(words)
    atexit._run_exitfuncs()  # A forked child would skip them.
    sys.exit(status)


def run(command, folder, prepare=bool):
    """Its temporary files go to `folder`/tmp."""
    (folder / "tmp").mkdir(exist_ok=True)
    with tempfile.NamedTemporaryFile() as log:
        process = _FORKS.Process(target=_child, args=(command.split(), folder, log.name, prepare))
        process.start()
        process.join()
        return Outcome(process.exitcode, Path(log.name).read_text())


def capped(kind, most):
    return partial(resource.setrlimit, getattr(resource, f"RLIMIT_{kind}"), (most, most))


def _signal_at(number, moment):
    left = [moment]

    def count(event, arguments):
        writes = event == "open" and isinstance(arguments[1], str) and "w" in arguments[1]
        if writes or event in ("os.rename", "os.remove", "os.mkdir"):
            left[0] -= 1
            if left[0] == -1:
                signal.raise_signal(number)

    sys.addaudithook(count)


def signalled(number, moment):
    """Just before the change to the file system with that index."""
    return partial(_signal_at, number, moment)
