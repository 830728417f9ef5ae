"""The kinds of value that options take."""

import os
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

Texts = str | Iterable[str]


def listed(texts: Texts | None) -> list[str]:
    return [texts] if isinstance(texts, str) else list(texts or ())


def names_in(texts: Texts | None) -> list[str]:
    """Each text may hold several, between commas. Repeats are dropped."""
    return list(dict.fromkeys(name for text in listed(texts) for part in text.split(",") if (name := part.strip())))


class Kind(NamedTuple):
    """What an option takes in a recipe."""

    description: str
    fits: Callable[[Any], bool]
    names_files: bool = False
    parse: Callable[[str], Any] = str  # A flag's value.


def is_text(value: Any) -> bool:
    return isinstance(value, str)


def is_table(value: Any, fits: Callable[[Any], bool] = lambda _: True) -> bool:
    return isinstance(value, dict) and all(map(fits, value.values()))


def is_list(value: Any, fits: Callable[[Any], bool]) -> bool:
    return isinstance(value, list) and all(map(fits, value))


def _is_texts(value: Any) -> bool:
    return is_text(value) or is_list(value, is_text)


def is_whole(value: Any) -> bool:
    return type(value) is int  # Not a bool.


def _is_constant(value: Any) -> bool:
    return isinstance(value, str | int | float) or is_list(value, _is_constant)


def is_label_file(labels: Any) -> bool:
    """Whether --labels gives a path, and not a column. Its spelling decides, so that no stray file can."""
    is_spelt = re.search(r"[/\\]|\.(json|jsonl|ndjson|csv|tsv|txt)$", str(labels), re.IGNORECASE)
    return isinstance(labels, os.PathLike) or bool(is_spelt)


TEXT = Kind("a string", is_text)
TEXTS = Kind("a string or a list of strings", _is_texts)
PATH = Kind("a path", is_text, names_files=True)
PATHS = Kind("a path or a list of paths", _is_texts, names_files=True)
WHOLE = Kind("a whole number", is_whole, parse=int)
NUMBER = Kind("a number", lambda value: type(value) in (int, float), parse=float)
SWITCH = Kind("true or false", lambda value: isinstance(value, bool))
NAMED = Kind("a string, or a list or table of strings", lambda value: _is_texts(value) or is_table(value, is_text))
SHAPES = Kind(
    'shapes, such as { x = [1, 3, 224, 224] } or "x:1,3,224,224"',
    lambda value: _is_texts(value) or is_table(value, lambda shape: is_text(shape) or is_list(shape, is_whole)),
)
LABELS = Kind('"folders", the name or number of a column, or a path', lambda value: is_text(value) or is_whole(value))
CONSTANTS = Kind("a table, such as { sr = 16000 }", lambda value: _is_texts(value) or is_table(value, _is_constant))
