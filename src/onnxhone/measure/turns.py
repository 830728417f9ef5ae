"""Sharing a machine with other jobs, so that none computes while one times a model. Alone, there is nothing to do."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Protocol

from onnxhone.scope import scoped


class Turns(Protocol):
    def alone(self) -> AbstractContextManager[None]: ...

    def give_way(self, settle: Callable[[], object]) -> None: ...


_turns: ContextVar[Turns | None] = ContextVar("turns", default=None)


def taking(turns: Turns) -> AbstractContextManager[None]:
    return scoped(_turns, turns)


def alone() -> AbstractContextManager[None]:
    """Wait for the other jobs to pause, and keep them paused."""
    turns = _turns.get()
    return nullcontext() if turns is None else turns.alone()


def give_way(settle: Callable[[], object] = lambda: None) -> None:
    """Pause if another job waits to time a model. `settle` first lets this job's threads finish."""
    if (turns := _turns.get()) is not None:
        turns.give_way(settle)
