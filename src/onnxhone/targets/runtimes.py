"""A runtime in a child process: how it starts, and how to get it."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxhone.errors import OnnxhoneError
from onnxhone.model.tensors import Array
from onnxhone.targets.child import Child, ChildSession
from onnxhone.targets.ort import RuntimeFailure


@dataclass(frozen=True)
class Runtime:
    title: str
    command: tuple[str, ...]  # Of its runner.
    install: str = ""

    @property
    def name(self) -> str:
        """With its version. Raises if it is not installed."""
        return f"{self.title} {version_of(self)}"

    @contextmanager
    def load(self, model: ir.Model | Path, threads: int = 1) -> Iterator[Callable[[Mapping[str, Array]], list[Any]]]:
        with closing(ChildSession(self.title, self.command, model, threads)) as session:
            yield session.run


def version_in(runtime: Runtime, folder: Path | None) -> str:
    """Asked afresh. Node.js looks for its packages from the working directory."""
    try:
        with closing(Child(runtime.title, runtime.command, folder)) as child:
            return child.version
    except RuntimeFailure as failure:
        raise OnnxhoneError(failure.cause, runtime.install) from None


@cache
def version_of(runtime: Runtime) -> str:
    return version_in(runtime, None)


def python_runner(runner: str) -> tuple[str, ...]:
    return sys.executable, "-P", "-m", f"onnxhone.targets.runners.{runner}"
