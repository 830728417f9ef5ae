"""A seeded draw of distinct samples across one option's sources, with room for the rare ones."""

import random
import sys
import zlib
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np

from onnxhone.errors import OnnxhoneError
from onnxhone.model.tensors import Array
from onnxhone.progress import say, track
from onnxhone.samples.feeder import Feeder
from onnxhone.samples.feeds import Extent, Feed, Group, Sample, flat, take
from onnxhone.samples.pool import Candidate, count
from onnxhone.samples.rare import Surveyor, Traits, pick_rare, woven
from onnxhone.samples.reader import Reader
from onnxhone.samples.sources import Sources

TEST_LIMIT = 2048  # Enough to settle a verdict. A higher calib_limit raises it too.
_MOST_SURVEYED = 4096
A_QUERY, _MOST_GROWTH = 4, 8  # A query takes up this many samples of the limit, until the draw is so much larger.


def _completed(feeder: Feeder, sample: Sample) -> Feed:
    return feeder.complete(sample.read(), sample.label)


def _checksum(array: Array) -> int:
    return zlib.crc32(repr(array.tolist()).encode() if array.dtype.hasobject else array.ravel().view(np.uint8).data)


class Draw:
    """One option's samples in a seeded order, each once. A model with state gets them all, as they come."""

    def __init__(self, reader: Reader, sources: Sources, name: str, limit: int, seed: int, all_: bool = False) -> None:
        """With `all_`, every sample of the files can be had from `rest`."""
        self._feeder = reader.feeder
        rng = None if reader.feeder.state else random.Random(seed)
        # Files cost nothing until they are read, but every item of an iterator is made and copied.
        most = sys.maxsize if all_ else max(limit, _MOST_SURVEYED) + TEST_LIMIT
        pools = [
            *reader.pools(Sources(sources.files), name, most, rng),
            *reader.pools(Sources({}, sources.scripts, sources.objects), name, limit, rng),
        ]
        self.origin = " and ".join(pool.description for pool in pools)
        self._groups = [group for pool in pools for group in pool.groups]
        self._total = sum(map(len, self._groups))
        if rng:
            rng.shuffle(self._groups)
        enough = sum(map(len, self._groups[: limit // A_QUERY]))
        self.limit = max(limit, min(enough, _MOST_GROWTH * limit)) if name == "data" else limit
        self._keeps_queries = any(pool.sizes for pool in pools)
        self.seen: set[Hashable] = set()
        self.barred: set[Hashable] = set()  # Those that the other option has.
        self.copies: list[Sample] = []
        self.shared = 0
        self._is_strict = True
        self.rest = self._distinct()

    def _distinct(self) -> Iterator[Group]:
        for candidates in self._groups:
            if group := [sample for candidate in candidates if (sample := self._if_new(candidate))]:
                yield group

    def _if_new(self, candidate: Candidate) -> Sample | None:
        """Each is read here, so that one that does not fit stops the job before any work."""
        try:
            if (sample := candidate()) is None:
                return None
            feed = _completed(self._feeder, sample)
        except OnnxhoneError as error:
            if self._is_strict:
                raise
            say(f"skipped a sample: {error.cause}")
            return None
        extents = {name: Extent.of(a) for name, a in feed.items() if a.size and a.dtype.kind in "fiu"}
        content = (repr(extents), *((array.shape, _checksum(array)) for array in feed.values()))
        marks = {content, sample.query} if self._keeps_queries and sample.query else {content}
        sample = replace(sample, read=partial(_completed, self._feeder, sample), extents=extents)
        if self._feeder.state:
            return sample
        if marks & self.barred:
            self.shared += 1
        elif content in self.seen:
            self.copies.append(sample)
        else:
            self.seen |= marks
            return sample
        return None

    def _next(self, wanted: int, title: str) -> list[Group]:
        steps = sum(1 for _ in take(iter(self._groups), wanted))
        return list(track(take(self.rest, wanted), title, steps))

    def first(self) -> list[Group]:
        drawn = self._next(self.limit, "Reading samples")
        if self.origin and not drawn and not self.shared:
            raise OnnxhoneError(
                f"no sample could be read from {self.origin}", "check that it is not empty, damaged or used up"
            )
        if self.copies:
            say(f"left out {count(len(self.copies), 'sample')} of {self.origin} as copies of others")
        self._is_strict = False
        return drawn

    def _with_rare(self, drawn: list[Group], surveyor: Surveyor | None) -> tuple[list[Group], list[Group], list[Group]]:
        """As many groups as were drawn: ordinary ones, and two hands of rare ones from among many more."""
        if self._feeder.state or not drawn:
            return drawn, [], []
        pool, traits, size = drawn, list[Traits](), len(flat(drawn))
        if surveyor is not None and self._total > size + len(self.copies) + self.shared:
            extra = min(surveyor.affordable(drawn[0][0]), _MOST_SURVEYED, self._total) - size
            pool = drawn + self._next(extra, "Reading more samples")
            traits = list(surveyor.traits(flat(pool))) if len(pool) > len(drawn) else []
        owners = [at for at, group in enumerate(pool) for _ in group]
        hands = pick_rare(flat(pool), traits, len(drawn) // 4)
        picked = {owners[at]: hand for hand, places in enumerate(hands) for at in places}
        ordinary = [group for at, group in enumerate(pool) if at not in picked]
        self.rest = chain(ordinary[len(drawn) - len(picked) :], self.rest)
        first, second = ([pool[at] for at in picked if picked[at] == hand] for hand in range(2))
        return ordinary[: len(drawn) - len(picked)], first, second

    def whole(self, drawn: list[Group], surveyor: Surveyor | None) -> list[Sample]:
        ordinary, *hands = self._with_rare(drawn, surveyor)
        return woven(ordinary, [*chain(*hands)])

    def split(self, drawn: list[Group], surveyor: Surveyor | None) -> tuple[list[Sample], list[Sample]]:
        """A quarter is held out."""
        ordinary, calibrating, judging = self._with_rare(drawn, surveyor)
        cut = max(len(drawn) - max(len(drawn) // 4, 1), 1) - len(calibrating)
        return woven(ordinary[:cut], calibrating), woven(ordinary[cut:], judging)

    def describe(self, samples: Sequence[Sample]) -> str:
        return f"{count(len(samples), 'sample')} from {self.origin}"
