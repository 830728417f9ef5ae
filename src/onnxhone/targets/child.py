"""Running a model on a runtime in a child process, so that its crash or hang fails that model alone."""

import os
import re
import signal
import subprocess
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir

from onnxhone.model.graph import name_of
from onnxhone.model.io.load import data_names, load
from onnxhone.model.io.save import save
from onnxhone.model.io.workspace import Workspace
from onnxhone.model.tensors import Array
from onnxhone.targets.child_messages import gist
from onnxhone.targets.ort import PATIENCE_SECONDS, RuntimeFailure
from onnxhone.targets.runners.pipe import Tensors, receive, send


class TimedOutputs(list[Any]):
    """With the seconds that the runtime took, which leave out the passing of tensors."""

    def __init__(self, outputs: Sequence[Array], seconds: float) -> None:
        super().__init__(outputs)
        self.seconds = seconds


class Untried(RuntimeFailure):
    """The run says nothing of the model: it took too long, or its tensors could not be passed."""


class Greeting(NamedTuple):
    """What a runner first says of its runtime."""

    version: str
    emulated: bool = False  # Its answers are the device's, and its times are not.
    has_half: bool = True


class Placement(NamedTuple):
    """Where a device's runtime has put the model's nodes, after its own fusions."""

    on_device: int
    on_cpu: Mapping[str, int]  # By operator.


class Child:
    """A runner's process, which has greeted us."""

    def __init__(self, title: str, command: Sequence[str], folder: Path | None = None) -> None:
        self._title, self._hung = title, False
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  (It lives as long as the process.)
        self._scratch = Workspace()  # A killed runner cannot clear up after itself.
        environment = os.environ | {"ONNXHONE_SCRATCH": str(self._scratch.path)}
        try:
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log, cwd=folder, env=environment
            )
        except OSError as error:
            self._log.close()
            self._scratch.close()
            raise RuntimeFailure(f"{title} cannot start: {command[0]}: {error.strerror}") from None
        self.greeting = Greeting(**self.ask("start")[0])

    def ask(
        self, action: str, header: Mapping[str, Any] | None = None, tensors: Mapping[str, Array] | None = None
    ) -> tuple[dict[str, Any], Tensors]:
        """Without a header, only listen. After a failure the process is gone."""
        assert self._process.stdin and self._process.stdout
        watchdog = threading.Timer(PATIENCE_SECONDS, self._give_up)
        watchdog.start()
        try:
            if header is not None:
                send(self._process.stdin, header, tensors)
            reply = receive(self._process.stdout)
            if "error" not in reply[0]:
                return reply
            cause = gist(f"{'' if reply[0].get('is_whole') else self._logged()}\n{reply[0]['error']}")
        except (EOFError, OSError):
            cause = self._post_mortem()
        except ValueError:
            cause = "its reply is garbled"
        except BaseException:
            self.close()
            raise
        finally:
            watchdog.cancel()
        self.close()
        raise (Untried if self._hung else RuntimeFailure)(f"{self._title} cannot {action}: {cause}")

    def _give_up(self) -> None:
        self._hung = True
        self._kill()

    def _kill(self) -> None:
        """With the processes that it started, such as a browser's."""
        import psutil

        with suppress(psutil.Error):
            for process in psutil.Process(self._process.pid).children(True) if self._process.poll() is None else ():
                with suppress(psutil.Error):
                    process.kill()
        self._process.kill()

    def _logged(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace")

    def _post_mortem(self) -> str:
        status = self._process.wait()
        if self._hung:
            return f"it gave no answer in {PATIENCE_SECONDS:g} s"
        errors = re.findall(r"^\w*Error\b.*", self._logged(), re.MULTILINE)
        if status > 0 and errors:
            return gist(errors[-1])
        return f"it crashed ({signal.strsignal(-status) if status < 0 else f'exit status {status}'})"

    def close(self) -> None:
        self._kill()
        self._process.wait()
        self._scratch.close()
        for stream in (self._process.stdin, self._process.stdout, self._log):
            with suppress(OSError):  # What was left to flush has no reader.
                assert stream is not None
                stream.close()


class ChildSession:
    """A loaded model. It is loaded afresh after a failed run, which may have left the runtime in any state."""

    def __init__(self, title: str, command: Sequence[str], model: ir.Model | Path, threads: int) -> None:
        self._title, self._command, self._lock = title, command, threading.Lock()
        self._folder = Workspace()
        self._child: Child | None = None
        self.placement: Placement | None = None  # Only a device's runner gives one.
        try:
            path = model.absolute() if isinstance(model, Path) else self._folder.path / "model.onnx"
            if isinstance(model, ir.Model):
                save(model, path)
            stored = load(path)
            self._outputs = [name_of(value) for value in stored.graph.outputs]
            self._order = {"path": str(path), "threads": threads, "outputs": self._outputs, "data": data_names(stored)}
            self._child = self._loaded()
        except BaseException:
            self.close()
            raise

    def _loaded(self) -> Child:
        child = Child(self._title, self._command)
        reply, _ = child.ask("load the model", self._order)
        self.placement = Placement(**reply) if reply else None
        return child

    def run(self, feed: Mapping[str, Array]) -> list[Any]:
        if any(array.dtype.kind not in "biuf" for array in feed.values()):
            raise Untried(f"only numeric inputs can be passed to {self._title}")
        with self._lock:
            child, self._child = self._child, None
            child = child or self._loaded()
            reply, outputs = child.ask("run the model", {}, feed)
            self._child = child
        return TimedOutputs([outputs[name] for name in self._outputs], reply["seconds"])

    def close(self) -> None:
        if self._child is not None:
            self._child.close()
        self._child = None
        self._folder.close()
