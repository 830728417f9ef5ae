"""How deep code tells whoever is watching what it is doing. Silent unless a listener is set."""

from collections.abc import Iterable, Iterator, Sized
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import TypeVar

from onnxhone.scope import scoped

T = TypeVar("T")


class Listener:
    """Ignores everything; the command line overrides it to draw."""

    def track(self, items: Iterable[T], title: str, total: int | None) -> Iterator[T]:
        return iter(items)

    def say(self, message: str) -> None:
        pass


_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def listening(listener: Listener) -> AbstractContextManager[None]:
    return scoped(_listener, listener)


def track(items: Iterable[T], title: str, total: int | None = None) -> Iterator[T]:
    """Yield the items under a progress bar."""
    if total is None and isinstance(items, Sized):
        total = len(items)
    return (_listener.get() or Listener()).track(items, title, total)


def say(message: str) -> None:
    """Announce a decision that was made for the user."""
    (_listener.get() or Listener()).say(message)
