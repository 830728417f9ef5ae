"""Characters or words, as CTC decoding reads them off a sequence of frames."""

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from itertools import groupby

import numpy as np

from onnxhone.measure.tally import Parts, Tally
from onnxhone.measure.tasks import classify
from onnxhone.measure.tasks.outputs import Output
from onnxhone.measure.tasks.reading import Example, Reading, Task
from onnxhone.model.tensors import Array

_LONGEST_WORDS = 12  # On average. Longer ones show a script that sets no spaces.


def is_special(token: str) -> bool:
    """Such as <unk>, which spells nothing."""
    return re.fullmatch(r"<.+>|\[.+\]", token) is not None


def _same(wanted: Sequence[Hashable], read: Sequence[Hashable]) -> Array:
    same = np.zeros(len(wanted))
    for block in SequenceMatcher(None, wanted, read, autojunk=False).get_matching_blocks():
        same[block.a : block.a + block.size] = 1
    return same


@dataclass(frozen=True)
class Text(Reading[Array]):
    task = "text"

    frames: classify.Classify
    blank: int = 0
    time_first: bool = False
    classes: Sequence[int] = ()
    space: int | None = None  # Where it is given, words count and not characters.

    def lines(self, frames: Array) -> list[list[int]]:
        picks = frames.argmax(-1).T if self.time_first else frames.argmax(-1)
        return [line[(line != self.blank) & (np.diff(line, prepend=-1) != 0)].tolist() for line in picks]

    def _units(self, line: list[int]) -> Sequence[Hashable]:
        if self.space is None:
            return line
        return [tuple(word) for is_space, word in groupby(line, lambda key: key == self.space) if not is_space]

    def compare(self, expected: Example[Array], got: Array) -> Tally:
        characters: list[int] = []
        kept, agreeing, total = [], 0, 0
        for wanted, read in zip(self.lines(expected.answer), self.lines(got), strict=True):
            characters += wanted
            kept.append(_same(wanted, read))
            ours, theirs = self._units(wanted), self._units(read)
            agreeing, total = agreeing + int(_same(ours, theirs).sum()), total + max(len(ours), len(theirs))
        frames, parts = self.frames.compare(expected, got), Parts.of(np.array(characters, int), np.concatenate(kept))
        return Tally(agreeing, total, frames.error, max(total, 1), frames.flip_risk, parts)

    def confidence(self, answer: Array, names: Mapping[int, str]) -> str:
        return self.frames.confidence(answer, names)


def _share_of(blank: int, output: Output) -> float:
    return float(np.mean([(array.argmax(-1) == blank).mean() for array in output.arrays]))


def _blank(output: Output) -> int | None:
    """The first or last class, where it wins a large share of the frames."""
    return next((blank for blank in (0, output.shape[-1] - 1) if _share_of(blank, output) > 0.2), None)


def _recognizes(output: Output) -> bool:
    """A blank that wins nearly always is a detector's "no object"."""
    blank = _blank(output) if output.rank == 3 and not output.reads_text and classify.recognizes(output) else None
    return blank is not None and _share_of(blank, output) < 0.9


def _readings(output: Output) -> list[Reading[Array]]:
    hints, time_first = output.hints, output.shape[1] < 4 <= output.shape[0]
    blank = hints.blank if hints.blank is not None and 0 <= hints.blank < output.shape[-1] else _blank(output) or 0
    characters = [key for key in range(output.shape[-1]) if key != blank and not is_special(hints.names.get(key, ""))]
    text = Text(classify.Classify(output.sums_to_one(-1)), blank, time_first, characters)
    lines = [line for array in output.arrays for line in text.lines(array)]
    for space in (key for key, name in hints.names.items() if name == " " and hints.blank is not None):
        if sum(map(len, lines)) <= _LONGEST_WORDS * sum(line.count(space) + 1 for line in lines):
            return [replace(text, space=space)]
    return [text]


TASK = Task(40, _recognizes, _readings, fits=lambda output: output.is_float and output.rank == 3)
