"""One way in which an application may read an output, and so what it would notice."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar, Generic, NamedTuple, Self, TypeVar

import numpy as np

from onnxhone.measure.tally import NOTHING, Tally, wilson
from onnxhone.measure.tasks.drawing import Scene
from onnxhone.measure.tasks.outputs import Output
from onnxhone.model.tensors import Array
from onnxhone.samples.feeds import Feed

if TYPE_CHECKING:
    from PIL.Image import Image

T = TypeVar("T")
ReadFeed = Callable[[], Feed]

NEAR_TIE = 0.5  # In logits. An answer that flips by less, in both models, is not counted against its class.


class Example(NamedTuple, Generic[T]):
    """What the original answers on a sample."""

    answer: T
    feed: ReadFeed = dict
    query: str | None = None  # Samples that share one are ranked against each other.
    rows: int | None = None  # How many of its batch are real, if that is known.


class Reading(Generic[T]):
    task: ClassVar[str]
    flips_are_rare: ClassVar[bool] = False  # A few samples then tell less about the agreement than the smooth error.
    draws: bool = False
    leeway: ClassVar[float] = 5  # A part may lose this many times what the whole may: some are harder than others.
    part_unit: ClassVar[float] = 1  # How much of a part's total is as good as one independent answer.
    needs: ClassVar[str] = "some that do"  # The samples to add, if none gives an answer.
    classes: Sequence[int] = ()  # Those that it could show, where its parts are classes.

    def fitted(self, examples: Sequence[Example[T]]) -> Self:
        """The reading that gives no credit for what a model that knows nothing would get right on such samples."""
        return self

    def lines_up(self, ours: Array, theirs: Array) -> bool:
        """Whether one output of each model can be compared at all."""
        return ours.shape == theirs.shape

    def compare(self, expected: Example[T], got: T) -> Tally:
        raise NotImplementedError

    def together(self, tallies: Sequence[Tally]) -> Sequence[Tally]:
        """The tallies, with what each sample has `held` judged beside the others'. A second call changes nothing."""
        return tallies

    def describe_part(self, key: int | str, kept: float, total: float, names: Mapping[int, str]) -> str:
        return f"{class_name(key, names)}: {kept:,.0f} of {total:,.0f} kept"

    def confidence(self, answer: T, names: Mapping[int, str]) -> str:
        """How sure the model is, in words. Low confidence on plain pictures betrays wrong preprocessing."""
        return ""

    def draw(self, answer: T, original: T, scene: Scene) -> "Image | None":
        return None


class Unjudged(Reading[Sequence[Array]]):
    task = ""

    def lines_up(self, ours: Array, theirs: Array) -> bool:
        return True

    def compare(self, expected: Example[Sequence[Array]], got: Sequence[Array]) -> Tally:
        return NOTHING


class Joint(NamedTuple):
    """Several outputs that are read as one."""

    outputs: tuple[int, ...]
    reading: Reading[Sequence[Array]]
    is_sure: bool  # Otherwise each of them is judged alone too.


class Task(NamedTuple):
    """How one output is recognized as having a task, and is then read."""

    order: int  # An output has the first task that recognizes it.
    recognizes: Callable[[Output], bool]
    readings: Callable[[Output], list[Reading[Array]]]  # The task's own, then others that are plausible too.
    fits: Callable[[Output], bool] = lambda output: output.is_float and output.rank > 0
    # Among outputs by their places, and told whether the user or the model's files name the task.
    joint: Callable[[Mapping[int, Output], bool], Joint | None] = lambda outputs, is_named: None


def class_name(key: int | str, names: Mapping[int, str]) -> str:
    if isinstance(key, str):
        return f"class {key!r}"
    return f"class {key} ({names[key]})" if names.get(key, "").strip() else f"class {key}"


def sigmoid(logits: Array) -> Array:
    return np.asarray(0.5 + 0.5 * np.tanh(logits / 2))


def unit_of(choices: Iterable[Array]) -> float:
    """The gap that is as clear as one logit. Scores that lie closer than logits do are measured by their spread."""
    spreads = [spread for scores in choices if (spread := scores.std()) > 0]
    return min(float(np.median(spreads)) / 2, 1) if spreads else 1


def closeness(similarity: Array) -> Array:
    """The share of the thresholds 0.5, 0.55 ... 0.95 that an IoU or OKS clears, without the steps between them."""
    return np.asarray(np.clip((similarity - 0.45) / 0.5, 0, 1))


def usual_weight(times: float, answers: float) -> float:
    """What the commonest answer is worth: 1 until it is surely the majority, and 0 if nothing else is given."""
    share = wilson(times / answers, answers)[0] if answers else 0
    return ((1 - share) / share) ** 2 if share > 0.5 else 1.0
