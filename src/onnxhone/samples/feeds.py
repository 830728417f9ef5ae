"""Samples as every other package sees them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxhone.model.graph import name_of
from onnxhone.model.tensors import Array

Feed = dict[str, Array]
Outputs = list[Any]
Run = Callable[[Feed], Outputs]


class Extent(NamedTuple):
    low: float
    high: float
    mean: float
    size: int

    @classmethod
    def of(cls, array: Array) -> "Extent":
        with np.errstate(all="ignore"):
            return cls(float(array.min()), float(array.max()), float(array.mean()), array.size)


@dataclass(frozen=True)
class Sample:
    label: str  # Where it came from, such as a file's name or a line's number.
    read: Callable[[], Feed]
    picture: Callable[[], bytes] | None = None  # A small JPEG of what the model sees.
    extents: Mapping[str, Extent] = field(default_factory=dict)  # Of its numeric inputs, once it is drawn.


class Reserve:
    """The samples beyond the draw, which are read only when they are asked for."""

    def __init__(self, samples: Iterable[Sample] = ()) -> None:
        self._rest, self._read = iter(samples), list[Sample]()

    def first(self, count: int) -> list[Sample]:
        self._read += islice(self._rest, max(count - len(self._read), 0))
        return self._read[:count]


@dataclass(frozen=True)
class Dataset:
    calibration: Sequence[Sample] = ()
    held_out: Sequence[Sample] = ()  # For the verdict alone.
    state: Mapping[str, int] = field(default_factory=dict)  # Inputs, each with the output that feeds its next step.
    description: str = ""  # What was read, and how it was prepared.
    reserve: Reserve = field(default_factory=Reserve, compare=False)  # More to hold out, if the verdict needs them.


def with_input_shapes(model: ir.Model, feed: Feed) -> ir.Model:
    sized = model.clone()
    for value in (value for value in sized.graph.inputs if value.name in feed):
        value.shape = ir.Shape(feed[name_of(value)].shape)
    return sized


def play(run: Run, samples: Sequence[Sample], state: Mapping[str, int]) -> Iterator[tuple[Feed, Outputs]]:
    """Run the samples in order, the model carrying its own state from each to the next."""
    carried: Feed = {}
    for sample in samples:
        feed = sample.read() | carried
        outputs = run(feed)
        carried = {name: outputs[index] for name, index in state.items()}
        yield feed, outputs
