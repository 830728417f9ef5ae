"""What only a model that writes text has: its pace, and its texts."""

import json
from collections.abc import Iterator
from itertools import takewhile

from onnxhone.pipeline.results import Measurement, Pace, TextPair
from onnxhone.report.figures import percent

_BEFORE, _SHOWN = 30, 100  # Characters, around the first that differs.


def _pace_text(pace: Pace) -> str:
    rate = "" if pace.tokens_per_second is None else f", then {pace.tokens_per_second:.0f} tokens a second"
    return f"{pace.first_token_milliseconds:.0f} ms to the first token{rate}"


def generation_figures(found: Measurement) -> Iterator[str]:
    if found.pace and found.speedup is not None:
        yield _pace_text(found.pace) + (
            f" (the original: {_pace_text(found.original_pace)})" if found.original_pace else ""
        )
    if texts := found.texts:
        words = "" if texts.words_kept is None else f", and keeps {percent(texts.words_kept)} of the words"
        same = f"{percent(texts.identical)} of {texts.samples} samples"
        yield f"running free, it writes the original's text on {same}{words}"


def _excerpts(pair: TextPair) -> Iterator[str]:
    alike = takewhile(lambda both: both[0] == both[1], zip(pair.original, pair.variant, strict=False))
    start = max(len(list(alike)) - _BEFORE, 0)
    for text in (pair.original, pair.variant):
        shown = "..." * bool(start) + text[start : start + _SHOWN] + "..." * (len(text) > start + _SHOWN)
        yield json.dumps(shown, ensure_ascii=False)


def generation_lines(found: Measurement) -> Iterator[str]:
    yield from generation_figures(found)
    for pair in found.texts.worst if found.texts else ():
        original, variant = _excerpts(pair)
        yield from (f"on {pair.label}:", f"  original: {original}", f"  variant:  {variant}")
