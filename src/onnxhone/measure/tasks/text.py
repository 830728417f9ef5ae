"""Characters, as CTC decoding reads them off a sequence of frames."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

import numpy as np

from onnxhone.measure.tally import Parts, Tally
from onnxhone.measure.tasks import classify
from onnxhone.measure.tasks.outputs import Output
from onnxhone.measure.tasks.reading import Example, Reading, Task
from onnxhone.model.tensors import Array


@dataclass(frozen=True)
class Text(Reading[Array]):
    task = "text"

    frames: classify.Classify
    blank: int = 0
    time_first: bool = False
    classes: Sequence[int] = ()

    def _lines(self, frames: Array) -> list[list[int]]:
        picks = frames.argmax(-1).T if self.time_first else frames.argmax(-1)
        return [line[(line != self.blank) & (np.diff(line, prepend=-1) != 0)].tolist() for line in picks]

    def compare(self, expected: Example[Array], got: Array) -> Tally:
        characters: list[int] = []
        kept, total = [], 0
        for wanted, read in zip(self._lines(expected.answer), self._lines(got), strict=True):
            same = np.zeros(len(wanted))
            for block in SequenceMatcher(None, wanted, read, autojunk=False).get_matching_blocks():
                same[block.a : block.a + block.size] = 1
            characters, total = characters + wanted, total + max(len(wanted), len(read))
            kept.append(same)
        frames, parts = self.frames.compare(expected, got), Parts.of(np.array(characters, int), np.concatenate(kept))
        return Tally(float(parts.kept.sum()), total, frames.error, max(total, 1), frames.flip_risk, parts)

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
    blank, time_first = _blank(output) or 0, output.shape[1] < 4 <= output.shape[0]
    characters = [key for key in range(output.shape[-1]) if key != blank]
    return [Text(classify.Classify(output.sums_to_one(-1)), blank, time_first, characters)]


TASK = Task(40, _recognizes, _readings, fits=lambda output: output.is_float and output.rank == 3)
