"""The generated inputs on which a simplified model is held against its original."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice

import numpy as np
import onnx_ir as ir

from onnxhone.errors import OnnxhoneError
from onnxhone.model.graph import name_of
from onnxhone.model.shapes.inference import Axis, namesakes
from onnxhone.model.tensors import Array
from onnxhone.samples.feeds import Feed, Outputs
from onnxhone.samples.generated import generate, input_shapes
from onnxhone.samples.inputs import inputs_of
from onnxhone.targets.ort import Session

Shapes = Mapping[str, tuple[int, ...]]

# Lengths and batch sizes to try, until enough have run. Many models need a multiple of 32, and some a long input.
_SIZES = ((5, 2), (1, 1), (32, 1), (64, 2), (96, 1), (224, 1), (256, 2), (512, 1), (576, 2), (640, 1))
_ENOUGH = 3
_PATIENCE_SECONDS = 1  # A model that is slower than this is run at two sizes.
# The largest that is likely to run within those seconds, or else the least. Attention squares the growth.
_LARGER_SIZES, _MOST_GROWTH, _LARGER_SECONDS = (1056, 544, 288, 160, 96, 64), 17, 0.1
_PARTINGS = 8  # For each name.
_PADDINGS, _PADDED_SIZE = 4, 7


def masks_in(model: ir.Model) -> list[str]:
    return [name for name, spec in inputs_of(model).items() if spec.role == "mask" and len(spec.dims or ()) == 2]


def _padding(first: int, rows: int, length: int) -> Array:
    places = np.arange(length)
    kinds = np.array([places <= length // 2, places >= length // 2, places % 3 != 1, places < 0])
    return kinds[(first + np.arange(rows)) % _PADDINGS]


def _parts(axes: Sequence[Axis]) -> Iterator[tuple[Axis, ...]]:
    """Ways to part the axes of one name, the likeliest first: two towers list their inputs in turn or in two runs."""
    halves = [axes[len(axes) // 2 :], axes[1::2]]
    yield from dict.fromkeys(
        map(tuple, [*halves, *([axis] for axis in axes), *(axes[at:] for at in range(1, len(axes)))])
    )


class Trials:
    """Feeds that the model takes, with its outputs. `shapes` and `arrays` fix some of the inputs."""

    def __init__(self, model: ir.Model, session: Session, shapes: Shapes, arrays: Feed) -> None:
        self._model, self._session, self._arrays = model, session, arrays
        self._shapes = {**shapes, **{name: array.shape for name, array in arrays.items()}}
        self._tried: list[list[tuple[int, ...]]] = []
        self._seconds: list[float] = []
        self.ran: list[tuple[Feed, Outputs]] = []
        self.failure: OnnxhoneError | None = None

    def _run(self, size: int, batch: int, shapes: Shapes, repeats: bool = False) -> bool:
        try:
            feed = generate(self._model, size, len(self._tried), shapes, batch) | self._arrays
            form = [array.shape for array in feed.values()]
            # A model of fixed size gets a second feed, unless it is large or the feed would be the same.
            repeats = repeats and len(self._arrays) < len(feed) and sum(map(math.prod, form)) < 2**16
            if self._tried.count(form) > repeats:
                return False
            self._tried.append(form)
            start = time.monotonic()
            self.ran.append((feed, self._session.run(feed)))
            self._seconds.append(time.monotonic() - start)
        except OnnxhoneError as error:
            self.failure = self.failure or error
            return False
        return True

    def at_usual_sizes(self, has_samples: bool) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for size, batch in _SIZES:
            self._run(size, batch, self._shapes, repeats=True)
            if len(self.ran) >= (1 if has_samples else _ENOUGH - (time.monotonic() > deadline)):
                break

    def at_a_larger_size(self) -> None:
        """Beyond the windows and tables that short inputs stay within."""
        elements, seconds = max(zip((_elements(feed) for feed, _ in self.ran), self._seconds, strict=True))
        affordable = min(_MOST_GROWTH, _LARGER_SECONDS / max(seconds, 1e-6))
        with suppress(OnnxhoneError):
            growths = {
                size: sum(map(math.prod, input_shapes(self._model, size, self._shapes).values())) / max(elements, 1)
                for size in _LARGER_SIZES
            }
            larger = [size for size, growth in growths.items() if 1 < growth <= _MOST_GROWTH]
            for size in [size for size in larger if growths[size] <= affordable] or larger[-1:]:
                if self._run(size, 1, self._shapes):
                    return

    def with_padding(self) -> None:
        """Rows padded on the right and on the left, one with holes, and one that is all padding."""
        with suppress(OnnxhoneError):
            feed = generate(self._model, _PADDED_SIZE, 0, self._shapes, _PADDINGS) | self._arrays
            masks = {name: feed[name].shape for name in masks_in(self._model) if name not in self._arrays}
            for first in range(0, _PADDINGS, min((shape[0] for shape in masks.values()), default=1) or 1):
                padded = {name: _padding(first, *shape).astype(feed[name].dtype) for name, shape in masks.items()}
                if padded:
                    self.ran.append((feed | padded, self._session.run(feed | padded)))

    def with_namesakes_apart(self) -> None:
        """For each name, the first parting of its axes that the model takes: at twice the size, or else at 1."""
        base, deadline = self.ran[0][0], time.monotonic() + 2 * _PATIENCE_SECONDS
        for axes in namesakes(self._model).values():
            free = [axis for axis in axes if axis[0].name in base and axis[0].name not in self._shapes]
            parts = [part for part in islice(_parts(free), _PARTINGS) if 0 < len(part) < len(axes)]
            for times, part in ((times, part) for times in (2, 0) for part in parts):
                shapes = {name: list(array.shape) for name, array in base.items()}
                for value, index in part:
                    shapes[name_of(value)][index] = max(shapes[name_of(value)][index] * times, 1)
                if self._run(1, 1, {name: tuple(shape) for name, shape in shapes.items()}):
                    break
                if time.monotonic() > deadline:
                    break


def _elements(feed: Feed) -> int:
    return sum(array.size for array in feed.values())
