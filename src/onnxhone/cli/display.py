"""Progress and announcements, on stderr: bars on a terminal, and plain lines in a log."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar

from onnxhone.progress import Listener
from onnxhone.report.figures import printable

if TYPE_CHECKING:
    from rich.progress import Progress

T = TypeVar("T")
_SECONDS_BETWEEN_LINES = 15


class Display(Listener):
    def __init__(self) -> None:
        self._bars: Progress | None = None

    def __enter__(self) -> "Display":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bars is not None:
            self._bars.stop()

    def say(self, message: str) -> None:
        print(printable(message), file=sys.stderr)

    def _logged(self, items: Iterable[T], title: str, total: int | None) -> Iterator[T]:
        self.say(f"{title}...")
        start = said = time.monotonic()
        for done, item in enumerate(items, 1):
            yield item
            if total and done < total and (now := time.monotonic()) > said + _SECONDS_BETWEEN_LINES:
                said = now
                self.say(f"  {done} of {total}, about {(now - start) * (total - done) / done:.0f} s left")

    def track(self, items: Iterable[T], title: str, total: int | None) -> Iterator[T]:
        if not sys.stderr.isatty():
            yield from self._logged(items, title, total)
            return
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import Progress

        bars = self._bars = self._bars or Progress(console=Console(stderr=True), transient=True, refresh_per_second=4)
        task = bars.add_task(escape(printable(title)), total=total)
        bars.start()
        try:
            for item in items:
                yield item
                bars.advance(task)
        finally:
            bars.remove_task(task)
            if not bars.tasks:
                bars.stop()
