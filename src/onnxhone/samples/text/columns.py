"""Which of a table's columns hold the text, or the pair of texts."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from onnxhone.errors import OnnxhoneError

# What is read unless the user names columns, the likeliest first. A pair comes before any single column.
QUERIES = ("query", "question")
_ANSWERS = ("passage", "context", "document", "doc", "paragraph", "sentence", "text", "positive", "answer")
_PAIRS = (
    *product(QUERIES, _ANSWERS),
    ("premise", "hypothesis"),
    ("anchor", "positive"),
    ("text", "textpair"),
    *((stem + a, stem + b) for stem in ("sentence", "text", "question", "sent") for a, b in ("12", "ab")),
)
_SINGLES = ("text", "sentence", "prompt", "query", "question", "caption", "content", "review", "document")
_USUAL = (*_PAIRS, *((name,) for name in _SINGLES))


@dataclass(frozen=True)
class AnyOf:
    """One column, under the first of these names that a table has."""

    names: Sequence[str]


Choice = str | Sequence[str] | AnyOf | None


def _key(name: str) -> str:
    return "".join(name.replace("_", " ").split()).casefold()


def is_usual(name: str) -> bool:
    return any(_key(name) in names for names in _USUAL)


def chosen_names(choice: Choice) -> list[str]:
    if isinstance(choice, AnyOf):
        return []
    parts = choice.split(",") if isinstance(choice, str) else choice or ()
    return [name for part in parts if (name := str(part).strip())]


def find_columns(names: Sequence[str], choice: Choice) -> tuple[int, ...] | None:
    """The places of the chosen columns among the names, or else those of the usual ones."""
    # A name may have a comma in it. If it is the only one, it is a header that was split at the wrong delimiter.
    if isinstance(choice, str) and choice in names and len(names) > 1:
        return (names.index(choice),)
    keys = [_key(name) for name in names]
    usual = [(name,) for name in choice.names] if isinstance(choice, AnyOf) else _USUAL
    for wanted in [chosen] if (chosen := chosen_names(choice)) else usual:
        if all(_key(name) in keys for name in wanted):
            return pair_at_most([names.index(name) if name in names else keys.index(_key(name)) for name in wanted])
    return None


def pair_at_most(places: Sequence[int]) -> tuple[int, ...]:
    if len(places) > 2:
        raise OnnxhoneError(f"--text-column names {len(places)} columns", "name one, or a pair as A,B")
    return tuple(places)
