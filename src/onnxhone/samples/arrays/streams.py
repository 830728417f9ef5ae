"""Samples from Python: feeds, iterables of them, get_next() readers, and "module.py:function"."""

import importlib.util
import random
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from onnxhone.errors import OnnxhoneError, unknown_name
from onnxhone.progress import say
from onnxhone.samples.arrays.reading import unstack
from onnxhone.samples.arrays.stored import in_memory, keep_feed
from onnxhone.samples.feeder import Feeder
from onnxhone.samples.feeds import Feed, Sample
from onnxhone.samples.pool import Pool

LOOK_AHEAD = 4  # An iterator may never end, so the draw is from this many times the limit.
_FEED_HINT = "give dictionaries from input names to NumPy arrays"

Watcher = Callable[[Path], AbstractContextManager[object]]  # Gives the block in which a script runs.
script_watcher: ContextVar[Watcher] = ContextVar("script_watcher", default=nullcontext)


@dataclass(frozen=True)
class Script:
    path: Path
    function: str

    def __str__(self) -> str:
        return f"{self.path}:{self.function}"


def is_array(item: object) -> bool:
    return hasattr(item, "__array__")


def _named(item: Any, label: str, feeder: Feeder) -> Feed:
    if isinstance(item, Mapping):
        items = feeder.by_name(item, label)
    elif is_array(item) or isinstance(item, tuple | list):
        items = feeder.in_order([item] if is_array(item) else item, label)
    else:
        raise OnnxhoneError(f"{label} is a {type(item).__name__}, not a feed", _FEED_HINT)
    try:
        return {name: np.asarray(array) for name, array in items.items()}
    except (ValueError, TypeError, RuntimeError) as error:
        raise OnnxhoneError(f"{label} does not convert to arrays: {error}", _FEED_HINT) from None


def _kept(item: Any, label: str, feeder: Feeder) -> Sample:
    return Sample(label, keep_feed(_named(item, label, feeder)))


def read_object(source: Any, name: str, feeder: Feeder, limit: int, rng: random.Random | None) -> Pool:
    if callable(source) and not isinstance(source, Iterable) and not hasattr(source, "get_next"):
        source = source()
    if isinstance(source, Mapping) or is_array(source):
        arrays = {key: in_memory(array) for key, array in _named(source, name, feeder).items()}
        return Pool(unstack(arrays, name, feeder, alone=True), name)
    if isinstance(source, Sequence):
        return Pool([partial(_kept, item, f"{name}[{index}]", feeder) for index, item in enumerate(source)], name)
    try:
        items = _until_none(source) if hasattr(source, "get_next") else iter(source)
    except TypeError:
        raise OnnxhoneError(f"{name} is a {type(source).__name__}, which holds no samples", _FEED_HINT) from None
    reach = limit * (LOOK_AHEAD if rng else 1)
    # Each item is copied before the next is made, since the producer may reuse its buffers.
    kept = [_kept(item, f"{name}[{index}]", feeder) for index, item in enumerate(islice(items, reach))]
    if rng and len(kept) == reach:
        say(f"drew from the first {reach} samples of {name}, and read no further")
    return Pool([partial(Sample, sample.label, sample.read) for sample in kept], name)


def _until_none(reader: Any) -> Iterator[Any]:
    while (item := reader.get_next()) is not None:  # iter(get_next, None) would compare arrays with None.
        yield item


@contextmanager
def _running(script: Script) -> Iterator[None]:
    """Let the script import its neighbours, and turn its failure into one message."""
    path = script.path.resolve()
    sys.path.insert(0, str(path.parent))
    try:
        with script_watcher.get()(path):
            yield
    except OnnxhoneError:
        raise
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f" at line {lines[-1]}" if lines else ""
        raise OnnxhoneError(
            f"{script} failed{where}: {type(error).__name__}: {error}",
            "the function is called without arguments, and must return or yield feeds",
        ) from error
    finally:
        sys.path.remove(str(path.parent))


def read_script(script: Script, feeder: Feeder, limit: int, rng: random.Random | None) -> Pool:
    with _running(script):
        spec = importlib.util.spec_from_file_location(f"_onnxhone_data_{script.path.stem}", script.path.resolve())
        assert spec is not None and spec.loader is not None  # The name ends in .py.
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)  # Dataclasses look their module up.
        spec.loader.exec_module(module)
        if not hasattr(module, script.function):
            raise unknown_name(f"function of {script.path}", script.function, (n for n in vars(module) if n[0] != "_"))
        return read_object(getattr(module, script.function)(), str(script), feeder, limit, rng)
