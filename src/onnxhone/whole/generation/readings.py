"""What is read from a run along the original's tokens: the likeliest at each step, and what it writes by itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxhone.measure.metrics.words import word_errors
from onnxhone.measure.tally import Parts, Tally
from onnxhone.measure.tasks.classify import Classify
from onnxhone.measure.tasks.reading import NEAR_TIE, Example, Reading
from onnxhone.model.builder import Builder
from onnxhone.model.tensors import Array
from onnxhone.whole.generation.rules import repeats

GENERATE = "generate"
IDS, SCORES, WRITTEN = range(3)  # The places of a run's outputs.

_LIKELIEST = 64  # The rest carry next to no probability, and would take a thousand times the room.
_FAR_BEHIND = 20  # In logits.
_ECHO = 3  # Tokens.
_FIRST, _LAST = range(2)
_PARTS = {_FIRST: "the first token", _LAST: "the end of the text"}


def likeliest(logits: Array) -> tuple[Array, Array]:
    """Tokens and their logits, the best first. A NaN counts as the best, so that it is seen."""
    count = min(_LIKELIEST, len(logits))
    ids = np.argpartition(logits, -count)[-count:]
    ids = ids[np.lexsort((-ids, logits[ids]))[::-1]]
    return ids, logits[ids].astype(np.float32)


def run_outputs(steps: Sequence[tuple[Array, Array]], written: Sequence[int]) -> list[Array]:
    return [*(np.stack(column)[None] for column in zip(*steps, strict=True)), np.array([written])]


def likeliest_in_graph(build: Builder, logits: ir.Value, path: ir.Value) -> dict[str, ir.Value]:
    """A run's outputs, from the logits of all positions. Its own text is taken to be the path."""
    last = np.array([np.iinfo(np.int64).max])
    start = build.op("Neg", build.op("Gather", build.op("Shape", path), np.array([1])))
    steps = build.op("Cast", build.op("Slice", logits, start, last, np.array([1])), to=ir.DataType.FLOAT)
    count = build.op("Min", build.op("Gather", build.op("Shape", steps), np.array([2])), np.array([_LIKELIEST]))
    scores, ids = build.node("TopK", steps, count, outputs=2).outputs
    written = build.op("Identity", path)
    scores.dtype, ids.dtype, written.dtype = ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.INT64
    return {"likeliest_ids": ids, "likeliest_scores": scores, "written": written}


@dataclass(frozen=True)
class Tokens(Reading[Sequence[Array]]):
    """Each next token, judged as a class is. One that only goes on with a repetition counts only if it is lost."""

    task = GENERATE
    flips_are_rare = True

    ends: frozenset[int]

    def compare(self, expected: Example[Sequence[Array]], got: Sequence[Array]) -> Tally:
        ids, ours, other_ids, other = (side[at][0] for side in (expected.answer, got) for at in (IDS, SCORES))
        same = ids[:, :, None] == other_ids[:, None, :]
        theirs = np.where(same.any(2), np.take_along_axis(other, same.argmax(2), 1), other[:, -1:])
        # A last column stands for a pick that the original had no thought of.
        stray = np.where(same[:, :, 0].any(1), other[:, -1], other[:, 0] + NEAR_TIE)
        ours, theirs = np.column_stack([ours, ours[:, -1] - _FAR_BEHIND]), np.column_stack([theirs, stray])
        picks, rows = theirs.argmax(1), np.arange(len(ours))
        tied = np.minimum(ours[rows, picks] - ours[:, 0], theirs[:, 0] - theirs[rows, picks]) > -NEAR_TIE
        ending = np.flatnonzero(np.isin(ids[:, 0], list(self.ends)))
        parts = Parts.of(np.array([_FIRST, *[_LAST] * len(ending)]), tied[[0, *ending]])
        counted = ~np.array(repeats(ids[:, 0].tolist(), _ECHO)) | (picks != 0)
        return Classify().compare(Example(ours[counted]), theirs[counted])._replace(parts=parts)

    def describe_part(self, key: int | str, kept: float, total: float, names: Mapping[int, str]) -> str:
        return f"{_PARTS[int(key)]}: {kept:,.0f} of {total:,.0f} kept"


def words_kept(original: str, variant: str) -> tuple[int, int]:
    """And of how many. Words that are added count as lost."""
    errors, words = word_errors(original, variant)
    return max(words - errors, 0), max(words, errors)


@dataclass(frozen=True)
class Words(Reading[Sequence[Array]]):
    """Of the text that the model writes when it runs free."""

    task = GENERATE
    flips_are_rare = True

    tokens: Tokens
    decode: Callable[[Array], str] = field(repr=False)

    def lines_up(self, ours: Array, theirs: Array) -> bool:
        return True

    def compare(self, expected: Example[Sequence[Array]], got: Sequence[Array]) -> Tally:
        kept, total = words_kept(self.decode(expected.answer[WRITTEN]), self.decode(got[WRITTEN]))
        steps = self.tokens.compare(expected, got)
        return Tally(kept, total, steps.error / max(steps.weight, 1) * total, total, steps.flip_risk)
