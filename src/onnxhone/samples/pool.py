"""The samples that a source offers, of which only those drawn are ever decoded."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import TypeVar

from onnxhone.samples.feeds import Sample

T = TypeVar("T")
Kept = TypeVar("Kept")

Candidate = Callable[[], Sample | None]  # Does the costly work once. None if the sample is unreadable and skipped.


@dataclass(frozen=True)
class Pool:
    candidates: Sequence[Candidate]
    description: str
    sizes: Sequence[int] = ()  # Of the runs of candidates that belong together. Empty if each stands alone.

    @property
    def groups(self) -> list[Sequence[Candidate]]:
        ends = accumulate(self.sizes or [1] * len(self.candidates), initial=0)
        return [self.candidates[start:end] for start, end in pairwise(ends)]


def reservoir(
    items: Iterable[T], limit: int, rng: random.Random | None, keep: Callable[[int, T], Kept]
) -> tuple[list[Kept], int]:
    """An even draw in one pass, or the first items if there is no `rng`; and how many there were."""
    drawn: list[Kept] = []
    index = -1
    for index, item in enumerate(items):
        slot = rng.randrange(index + 1) if rng and index >= limit else index
        if slot < limit:
            drawn[slot : slot + 1] = [keep(index, item)]
    return drawn, index + 1


def batches(items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def filled(items: Sequence[T], size: int) -> list[T]:
    """The items, repeated until they fill a batch."""
    return [items[index % len(items)] for index in range(size)]


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def some(names: Sequence[str], shown: int = 5) -> str:
    rest = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + rest
