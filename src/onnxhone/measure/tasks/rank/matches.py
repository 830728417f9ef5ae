"""Pictures and texts that are matched by the cosines of their vectors, as CLIP's are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple, Self

import numpy as np

from onnxhone.measure.tally import ALL_LOST, NOTHING, Tally
from onnxhone.measure.tasks.classify import Classify
from onnxhone.measure.tasks.embed import units
from onnxhone.measure.tasks.outputs import Output
from onnxhone.measure.tasks.reading import Example, Joint, Reading
from onnxhone.model.tensors import Array
from onnxhone.samples.images.captions import VECTORS

_SPREADS_A_LOGIT = 3  # Trained models' own temperatures give about this.
_FEWEST_RIVALS = 16
_AT_ONCE = 256  # Rows of cosines.


class Vectors(NamedTuple):
    """A row for each picture, and one for each text. There may be more of one than of the other."""

    images: Array
    texts: Array


def _best_matches(queries: Array, gallery: Array, other_queries: Array, other_gallery: Array) -> list[Tally]:
    distinct = np.unique(gallery, axis=0, return_index=True)[1]
    gallery, other_gallery = units(gallery[distinct]), units(other_gallery[distinct])
    spread = float(np.median((units(queries[:_AT_ONCE]) @ gallery.T).std(1))) if len(queries) else 0
    if len(gallery) < 2 or not spread > 0:
        return [NOTHING] * len(queries)
    tallies, scale = [], _SPREADS_A_LOGIT / spread
    for start in range(0, len(queries), _AT_ONCE):
        ours = scale * units(queries[start : start + _AT_ONCE]) @ gallery.T
        theirs = scale * units(other_queries[start : start + _AT_ONCE]) @ other_gallery.T
        for row, other in zip(ours, theirs, strict=True):
            is_number = np.isfinite(other).all()
            tally = Classify().compare(Example(row), other) if is_number else ALL_LOST._replace(fault="NaN")
            tallies.append(tally._replace(parts=None))
    return tallies


def match_tallies(original: Vectors, variant: Vectors) -> tuple[list[Tally], list[Tally]]:
    """For each picture, whether its best text is kept; and for each text, its best picture. Near-ties cost little."""
    with np.errstate(all="ignore"):
        return (
            _best_matches(*original, *variant),
            _best_matches(original.texts, original.images, variant.texts, variant.images),
        )


def _stacked(parts: Sequence[Vectors]) -> Vectors:
    return Vectors(*map(np.concatenate, zip(*parts, strict=True)))


def _sum(tallies: Sequence[Tally]) -> Tally:
    """Both directions are two views of the same pairs."""
    agreeing, total, error, weight = np.array([tally[:4] for tally in tallies]).sum(0) / 2
    return Tally(float(agreeing), float(total), float(error), float(weight), max(each.flip_risk for each in tallies))


@dataclass(frozen=True)
class Matches(Reading[Sequence[Array]]):
    """One graph's two outputs. Each sample's picture and text are matched with those of all the samples."""

    task = "rank"
    flips_are_rare = True
    needs = "several different pictures and texts"

    images: int
    texts: int
    others: Sequence[Vectors] = ()  # The original's on other samples, as rivals where few are judged.

    @classmethod
    def among(cls, outputs: Mapping[int, Output], is_named: bool) -> Joint | None:
        vectors = {
            at: each for at, each in outputs.items() if each.is_float and each.rank == 2 and each.is_named(VECTORS)
        }
        images, texts = (
            next((at for at, each in vectors.items() if each.is_named(side)), None) for side in ("im(a?g)|vis", "te?xt")
        )
        if images is None or texts is None or images == texts or outputs[images].shape[1] != outputs[texts].shape[1]:
            return None
        return Joint((images, texts), cls(images, texts), is_named)

    def _vectors(self, outputs: Sequence[Array]) -> Vectors:
        return Vectors(*(np.array(outputs[index], np.float32) for index in (self.images, self.texts)))

    def fitted(self, examples: Sequence[Example[Sequence[Array]]]) -> Self:
        return replace(self, others=[self._vectors(example.answer) for example in examples[: 4 * _FEWEST_RIVALS]])

    def compare(self, expected: Example[Sequence[Array]], got: Sequence[Array]) -> Tally:
        return NOTHING._replace(held=(self._vectors(expected.answer), self._vectors(got)))

    def together(self, tallies: Sequence[Tally]) -> Sequence[Tally]:
        if not (held := [tally.held for tally in tallies if tally.held]):
            return tallies
        rivals = self.others if len(held) < _FEWEST_RIVALS else ()  # Of two copies, the first is kept.
        by_image, by_text = map(iter, match_tallies(*(_stacked([*side, *rivals]) for side in zip(*held, strict=True))))

        def own(tally: Tally) -> Tally:
            images, texts = tally.held[0]
            return _sum([*islice(by_image, len(images)), *islice(by_text, len(texts))])._replace(held=tally.held)

        return [own(tally) if tally.held else tally for tally in tallies]
