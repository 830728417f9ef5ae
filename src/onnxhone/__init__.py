"""Smaller, faster variants of an ONNX model, each shown to give the original's answers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from onnxhone.errors import OnnxhoneError
from onnxhone.startup import importing

if TYPE_CHECKING:
    from onnxhone.api.build import build
    from onnxhone.api.compare import compare
    from onnxhone.api.convert import convert
    from onnxhone.api.inspect import inspect
    from onnxhone.api.slim import slim
    from onnxhone.options import Options

__version__ = "0.2.0"
__all__ = ["OnnxhoneError", "Options", "__version__", "build", "compare", "convert", "inspect", "slim"]

# Imported on first use, so that `--help` does not wait for ONNX.
_HOMES = {
    "build": "api.build",
    "compare": "api.compare",
    "convert": "api.convert",
    "inspect": "api.inspect",
    "slim": "api.slim",
    "Options": "pipeline.options",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'onnxhone' has no attribute {name!r}")
    with importing():
        return getattr(import_module(f"onnxhone.{_HOMES[name]}"), name)
