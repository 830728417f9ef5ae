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
from onnxhone.targets.child import Child, ChildSession, Greeting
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

    def session(self, model: ir.Model | Path, threads: int = 1) -> closing[ChildSession]:
        return closing(ChildSession(self.title, self.command, model, threads))

    @contextmanager
    def load(self, model: ir.Model | Path, threads: int = 1) -> Iterator[Callable[[Mapping[str, Array]], list[Any]]]:
        with self.session(model, threads) as session:
            yield session.run


def greeting_in(runtime: Runtime, folder: Path | None) -> Greeting:
    """Asked afresh. Node.js looks for its packages from the working directory."""
    try:
        with closing(Child(runtime.title, runtime.command, folder)) as child:
            return child.greeting
    except RuntimeFailure as failure:
        raise OnnxhoneError(failure.cause, runtime.install) from None


@cache
def greeting_of(runtime: Runtime) -> Greeting:
    return greeting_in(runtime, None)


def version_in(runtime: Runtime, folder: Path | None) -> str:
    return greeting_in(runtime, folder).version


def version_of(runtime: Runtime) -> str:
    return greeting_of(runtime).version


def python_runner(runner: str, *arguments: str) -> tuple[str, ...]:
    return sys.executable, "-P", "-m", f"onnxhone.targets.runners.{runner}", *arguments


def node_runner(runner: str, *flags: str) -> tuple[str, ...]:
    return "node", *flags, str(Path(__file__).parent / "runners" / f"{runner}.cjs")
