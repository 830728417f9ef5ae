"""Importing quickly. On a small model, imports take longer than the job."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

# What onnx_ir puts in a table when it is imported, and calls only to parse a dimension's name.
_CALLED_LATER = frozenset({"Max", "Min", "Mod", "floor", "sqrt"})


class _DeferredSympy(ModuleType):
    """Stands in for SymPy within onnx_ir, and imports it on first use. onnxhone has its own symbolic sizes."""

    def withdraw(self) -> None:
        if sys.modules.get("sympy") is self:
            del sys.modules["sympy"]

    def _real(self, name: str) -> Any:
        self.withdraw()
        return getattr(import_module("sympy"), name)

    def __getattr__(self, name: str) -> Any:
        if name in _CALLED_LATER and sys.modules.get("sympy") is self:
            return lambda *arguments: self._real(name)(*arguments)
        return self._real(name)


def _import_ir() -> None:
    if "sympy" in sys.modules:
        return
    deferred = sys.modules["sympy"] = _DeferredSympy("sympy")
    try:
        import_module("onnx_ir")
    finally:
        deferred.withdraw()


@contextmanager
def without_collection() -> Iterator[None]:
    """For imports, or a short command. Modules and graphs live on, so the collector would scan them for nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        import_module("onnx")  # First, so that the stand-in is there only for a moment.
        _import_ir()
        yield
        gc.freeze()
    finally:
        if was_enabled:
            gc.enable()
