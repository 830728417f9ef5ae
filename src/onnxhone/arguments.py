"""Options that take one text or several."""

from collections.abc import Iterable

Texts = str | Iterable[str]


def listed(texts: Texts | None) -> list[str]:
    return [texts] if isinstance(texts, str) else list(texts or ())


def names_in(texts: Texts | None) -> list[str]:
    """Each text may hold several, between commas. Repeats are dropped."""
    return list(dict.fromkeys(name for text in listed(texts) for part in text.split(",") if (name := part.strip())))
