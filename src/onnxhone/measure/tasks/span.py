"""An answer that is cut from a context, by where it starts and where it ends."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from onnxhone.measure.tally import NOTHING, Tally
from onnxhone.measure.tasks.classify import Classify
from onnxhone.measure.tasks.outputs import Output
from onnxhone.measure.tasks.reading import Example, Joint, Reading, Task, unit_of
from onnxhone.model.tensors import Array
from onnxhone.samples.feeds import Feed
from onnxhone.samples.text.pairs import Pair, pairs_in

_LONGEST = 30  # Tokens, as in the evaluation of BERT on SQuAD.


def candidates(pair: Pair) -> tuple[Array, Array]:
    """The first and last positions of every span within the context."""
    starts, lengths = np.meshgrid(pair.second, np.arange(_LONGEST), indexing="ij")
    inside = starts + lengths <= pair.second[-1]
    return starts[inside], (starts + lengths)[inside]


def _choice(ours: Array, theirs: Array) -> Array:
    """Loss, error and flip risk. Unlike a token of many, a question counts in full however unsure its answer is."""
    tally = Classify().compare(Example(ours), theirs)
    return np.asarray(np.divide([tally.total - tally.agreeing, tally.error, tally.flip_risk], tally.total))


@dataclass(frozen=True)
class Span(Reading[Sequence[Array]]):
    """The original's probability of the variant's span over that of its own, and likewise of "there is no answer"."""

    task = "span"
    flips_are_rare = True

    outputs: tuple[int, ...]  # Those of the starts and the ends, or one with both on its last axis.
    probabilities: bool = False
    unit: float = 1

    def fitted(self, examples: Sequence[Example[Sequence[Array]]]) -> Self:
        rows = (row for each in examples for row in replace(self, unit=1).rows(each.answer, each.feed()))
        return replace(self, unit=unit_of(starts[pair.second] + ends[pair.second] for pair, starts, ends in rows))

    def rows(self, outputs: Sequence[Array], feed: Feed) -> list[tuple[Pair, Array, Array]]:
        """Each question, with the scores of its starts and its ends."""
        arrays = [np.nan_to_num(outputs[index].astype(np.float32), neginf=-1e30) for index in self.outputs]
        arrays = [(np.log(array.clip(1e-30)) if self.probabilities else array) / self.unit for array in arrays]
        starts, ends = np.moveaxis(arrays[0], -1, 0) if len(arrays) == 1 else arrays
        starts, ends = (scores.reshape(len(scores), -1) for scores in (starts, ends))
        pairs = pairs_in(feed)
        if len(pairs) != len(starts) or any(pair.second[-1] >= starts.shape[1] for pair in pairs):
            pairs = [Pair(0, b"", np.arange(starts.shape[1]))] * len(starts)
        return list(zip(pairs, starts, ends, strict=True))

    def compare(self, expected: Example[Sequence[Array]], got: Sequence[Array]) -> Tally:
        rows = zip(self.rows(expected.answer, expected.feed()), self.rows(got, expected.feed()), strict=True)
        found = []
        for (pair, *ours), (_, *theirs) in list(rows)[: expected.rows]:
            first, last = candidates(pair)
            spans = [starts[first] + ends[last] for starts, ends in (ours, theirs)]
            # A model for SQuAD 2 says that there is none by pointing at the first token.
            nulls = [
                np.array([scores.max(), starts[pair.start] + ends[pair.start]])
                for scores, (starts, ends) in zip(spans, (ours, theirs), strict=True)
            ]
            found.append(np.maximum(_choice(*spans), _choice(*nulls) * pair.has_two))
        if not found:
            return NOTHING
        lost, errors, risks = np.minimum(found, 1).T
        return Tally(len(found) - float(lost.sum()), len(found), float(errors.sum()), len(found), float(risks.max()))


def _has_a_score_a_token(output: Output) -> bool:
    return output.is_float and output.is_regular and (output.rank == 2 or output.shape[2:] == (1,))


def _joint(outputs: Mapping[int, Output], is_named: bool) -> Joint | None:
    able = {at: each for at, each in outputs.items() if _has_a_score_a_token(each) and (is_named or each.reads_text)}
    named = tuple(at for end in ("start", "(?<![a-z])end") for at, each in able.items() if each.is_named(end))
    both = [at for at, each in outputs.items() if is_named and each.is_float and each.shape[2:] == (2,)]
    plausible = all(is_named or (each.reads_pairs and not each.has_fixed(1)) for each in able.values())
    chosen = named if len(set(named)) == len(named) == 2 else tuple(able) if len(able) == 2 and plausible else ()
    if chosen and outputs[chosen[0]].shape == outputs[chosen[1]].shape and outputs[chosen[0]].shape[1] > 1:
        return Joint(chosen, Span(chosen, outputs[chosen[0]].ends_in("Softmax")), is_named or chosen == named)
    return Joint((both[0],), Span((both[0],)), True) if both else None


TASK = Task(5, lambda output: False, lambda output: [], fits=lambda output: False, joint=_joint)
