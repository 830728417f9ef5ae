"""Samples as every other package sees them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import onnx_ir as ir

from onnxhone.model.graph import name_of
from onnxhone.model.tensors import Array

T = TypeVar("T")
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


class Frame(NamedTuple):
    """How an image lies in the model's input: a point of it goes to point * scale + offset. All are (x, y)."""

    image: tuple[int, int]  # Its own size.
    size: tuple[int, int]  # That of the input.
    scale: tuple[float, float] = (1, 1)
    offset: tuple[float, float] = (0, 0)


class Origin(NamedTuple):
    """Where one row of a sample came from, by which its label is found."""

    file: Path
    line: int = 0  # In a file of texts.
    is_whole: bool = True  # Otherwise it is one clip of a longer recording.
    frame: Frame | None = None
    quote: Callable[[int, int], str] | None = None  # The part of a pair's second text from one token to another.
    caption: "Origin | None" = None  # Of a picture that has its own.

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else str(self.file)


@dataclass(frozen=True)
class Sample:
    label: str  # Where it came from, such as a file's name or a line's number.
    read: Callable[[], Feed]
    picture: Callable[[], bytes] | None = None  # A small JPEG of what the model sees.
    extents: Mapping[str, Extent] = field(default_factory=dict)  # Of its numeric inputs, once it is drawn.
    origins: Sequence[Origin] = ()  # Of its rows, without those that only fill a batch. Arrays have none.
    query: str | None = None  # The first text of a pair that the model scores.


Group = Sequence[Sample]  # A query's candidates, which are never parted, or else one sample.


def take(groups: Iterator[Sequence[T]], count: int) -> Iterator[Sequence[T]]:
    """Until they hold so many samples."""
    while count > 0 and (group := next(groups, None)):
        count -= len(group)
        yield group


def flat(groups: Iterable[Group]) -> list[Sample]:
    return [sample for group in groups for sample in group]


class Reserve:
    """The samples beyond the draw, which are read only when they are asked for."""

    def __init__(self, groups: Iterable[Group] = ()) -> None:
        self._rest, self._read = iter(groups), list[Group]()

    def first(self, count: int) -> list[Sample]:
        """And those that belong with the last of them."""
        self._read += take(self._rest, count - sum(map(len, self._read)))
        return flat(take(iter(self._read), count))


@dataclass(frozen=True)
class Dataset:
    calibration: Sequence[Sample] = ()
    held_out: Sequence[Sample] = ()  # For the verdict alone.
    state: Mapping[str, int] = field(default_factory=dict)  # Inputs, each with the output that feeds its next step.
    description: str = ""  # What was read, and how it was prepared.
    reserve: Reserve = field(default_factory=Reserve, compare=False)  # More to hold out, if the verdict needs them.
    copies: Sequence[Sample] = field(default=(), compare=False)  # Of test samples, so far as those were read.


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
