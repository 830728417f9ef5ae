"""Numbers and names as every report spells them."""

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from onnxhone import __version__

FORMAT_VERSION = 2
_LONGEST_NAME = 72


def printable(text: str) -> str:
    """The text with its control characters spelt out, since names from a model could drive the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


def brief(name: str) -> str:
    """A layer's name, without its middle if it would not fit on a line."""
    return name if len(name) <= _LONGEST_NAME else f"{name[:24]}...{name[27 - _LONGEST_NAME :]}"


def byte_size(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def duration(milliseconds: float | None) -> str:
    return (
        "-" if milliseconds is None else f"{milliseconds:.0f} ms" if milliseconds >= 100 else f"{milliseconds:.3g} ms"
    )


def magnitude(count: int) -> str:
    for unit, size in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= size:
            return f"{count / size:.2f} {unit}"
    return str(count)


def percent(share: float) -> str:
    """Rounded down, so that a share just short of a limit does not read as the limit."""
    return f"{math.floor(share * 10000 + 1e-3) / 100:.2f}".removesuffix(".00") + "%"


def times(ratio: float) -> str:
    return f"{ratio:.2f}x"


def picked(source: object, names: str) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names.split()}


def versioned_json(report: dict[str, Any]) -> str:
    whole = {"format_version": FORMAT_VERSION, "onnxhone": __version__, **report}
    return (
        json.dumps(whole, indent=1, default=lambda item: str(item) if isinstance(item, Path) else asdict(item)) + "\n"
    )
