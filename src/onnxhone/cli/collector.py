"""Holding off the garbage collector during imports, or a whole command that is short."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from onnxhone.startup import importing


@contextmanager
def without_collection() -> Iterator[None]:
    """Imports and graphs are long-lived objects, which the collector would only scan again and again, and at exit."""
    with importing():
        yield
        gc.freeze()
