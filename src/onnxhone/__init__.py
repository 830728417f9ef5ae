"""Smaller, faster variants of an ONNX model, each shown to give the original's answers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from onnxhone.errors import OnnxhoneError
from onnxhone.options import Options

if TYPE_CHECKING:
    from onnxhone.api.build import build
    from onnxhone.api.compare import compare
    from onnxhone.api.convert import convert
    from onnxhone.api.inspect import inspect
    from onnxhone.api.slim import slim

__version__ = "0.2.0"
__all__ = ["OnnxhoneError", "Options", "__version__", "build", "compare", "convert", "inspect", "slim"]


def __getattr__(name: str) -> Any:
    """The verbs are imported on first use, so that `--help` does not wait for ONNX."""
    if name not in __all__:
        raise AttributeError(f"module 'onnxhone' has no attribute {name!r}")
    return getattr(import_module(f"onnxhone.api.{name}"), name)
