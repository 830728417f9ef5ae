"""The user's data as a Dataset: a seeded draw of distinct samples across all sources, checked and split."""

import random
import zlib
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice

import numpy as np
import onnx_ir as ir

from onnxhone.errors import OnnxhoneError
from onnxhone.model.io import hub
from onnxhone.model.tensors import Array
from onnxhone.options import Data, Options
from onnxhone.progress import say, track
from onnxhone.samples.feeder import Feeder
from onnxhone.samples.feeds import Dataset, Extent, Feed, Reserve, Sample
from onnxhone.samples.pool import count, some
from onnxhone.samples.rare import Surveyor, Traits, pick_rare, woven
from onnxhone.samples.reader import Reader
from onnxhone.samples.sources import Sources, find

TEST_LIMIT = 2048  # Enough to settle a verdict. A higher calib_limit raises it too.
_MOST_SURVEYED = 4096


def _is_given(data: Data | None) -> bool:
    return data is not None and not (isinstance(data, list | tuple) and not data)


def _completed(feeder: Feeder, sample: Sample) -> Feed:
    return feeder.complete(sample.read(), sample.label)


def _checksum(array: Array) -> int:
    return zlib.crc32(repr(array.tolist()).encode() if array.dtype.hasobject else array.ravel().view(np.uint8).data)


class _Draw:
    """One option's samples in a seeded order, each once. A model with state gets them all, as they come."""

    def __init__(self, reader: Reader, sources: Sources, name: str, limit: int, seed: int) -> None:
        self._feeder, self.limit = reader.feeder, limit
        rng = None if reader.feeder.state else random.Random(seed)
        # Files cost nothing until they are read, but every item of an iterator is made and copied.
        pools = [
            *reader.pools(Sources(sources.files), name, max(limit, _MOST_SURVEYED) + TEST_LIMIT, rng),
            *reader.pools(Sources({}, sources.scripts, sources.objects), name, limit, rng),
        ]
        self.origin = " and ".join(pool.description for pool in pools)
        self._candidates = [candidate for pool in pools for candidate in pool.candidates]
        if rng:
            rng.shuffle(self._candidates)
        self.seen: set[Hashable] = set()
        self.barred: set[Hashable] = set()  # Those that the other option has.
        self.copies = self.shared = 0
        self._is_strict = True
        self.rest = self._distinct()

    def _distinct(self) -> Iterator[Sample]:
        """Each is read here, so that one that does not fit stops the job before any work."""
        for candidate in self._candidates:
            try:
                if (sample := candidate()) is None:
                    continue
                feed = _completed(self._feeder, sample)
            except OnnxhoneError as error:
                if self._is_strict:
                    raise
                say(f"skipped a sample: {error.cause}")
                continue
            extents = {name: Extent.of(a) for name, a in feed.items() if a.size and a.dtype.kind in "fiu"}
            content = (repr(extents), *((array.shape, _checksum(array)) for array in feed.values()))
            if not self._feeder.state and (content in self.seen or content in self.barred):
                self.copies, self.shared = self.copies + (content in self.seen), self.shared + (content in self.barred)
                continue
            self.seen.add(content)
            yield replace(sample, read=partial(_completed, self._feeder, sample), extents=extents)

    def first(self) -> list[Sample]:
        drawn = list(track(islice(self.rest, self.limit), "Reading samples", min(self.limit, len(self._candidates))))
        if self.origin and not drawn and not self.shared:
            raise OnnxhoneError(
                f"no sample could be read from {self.origin}", "check that it is not empty, damaged or used up"
            )
        if self.copies:
            say(f"left out {count(self.copies, 'sample')} of {self.origin} as copies of others")
        self._is_strict = False
        return drawn

    def with_rare(
        self, drawn: list[Sample], surveyor: Surveyor | None
    ) -> tuple[list[Sample], list[Sample], list[Sample]]:
        """As many samples as were drawn: ordinary ones, and two hands of rare ones from among many more."""
        if self._feeder.state or not drawn:
            return drawn, [], []
        pool, traits = drawn, list[Traits]()
        if surveyor is not None and len(self._candidates) > len(drawn) + self.copies + self.shared:
            extra = min(surveyor.affordable(drawn[0]), _MOST_SURVEYED, len(self._candidates)) - len(drawn)
            pool = drawn + list(track(islice(self.rest, max(extra, 0)), "Reading more samples", max(extra, 0)))
            traits = list(surveyor.traits(pool)) if len(pool) > len(drawn) else []
        hands = pick_rare(pool, traits, len(drawn) // 4)
        picked = {at for hand in hands for at in hand}
        ordinary = [sample for at, sample in enumerate(pool) if at not in picked]
        self.rest = chain(ordinary[len(drawn) - len(picked) :], self.rest)
        return ordinary[: len(drawn) - len(picked)], [pool[at] for at in hands[0]], [pool[at] for at in hands[1]]

    def whole(self, drawn: list[Sample], surveyor: Surveyor | None) -> list[Sample]:
        ordinary, *hands = self.with_rare(drawn, surveyor)
        return woven(ordinary, [*chain(*hands)])

    def split(self, drawn: list[Sample], surveyor: Surveyor | None) -> tuple[list[Sample], list[Sample]]:
        """A quarter is held out."""
        ordinary, calibrating, judging = self.with_rare(drawn, surveyor)
        cut = max(len(drawn) - max(len(drawn) // 4, 1), 1) - len(calibrating)
        return woven(ordinary[:cut], calibrating), woven(ordinary[cut:], judging)

    def describe(self, samples: Sequence[Sample]) -> str:
        return f"{count(len(samples), 'sample')} from {self.origin}"


def _flaws(sample: Sample, feeder: Feeder) -> Iterator[str]:
    extents = {spec.name: sample.extents[spec.name] for spec in feeder.wanted if spec.name in sample.extents}
    for name, extent in extents.items():
        if not np.isfinite([extent.low, extent.high]).all():
            yield f"NaN or infinity in {name!r}"
    varied = [extent.low != extent.high for extent in extents.values() if extent.size > 1]
    if varied and not any(varied):  # One constant input, such as a mask, is normal.
        yield "constant values"


def _remark(samples: Sequence[Sample], feeder: Feeder) -> None:
    flawed: dict[str, list[str]] = {}
    for sample in samples:
        for flaw in _flaws(sample, feeder):
            flawed.setdefault(flaw, []).append(sample.label)
    for flaw, labels in flawed.items():
        say(f"{flaw} in {len(labels)} of {count(len(samples), 'sample')}: {some(labels)}")
    if feeder.ignored:
        say(f"ignoring what is not an input of the model: {some(sorted(feeder.ignored))}")


def _set_aside(sources: Sources, test: Sources) -> None:
    """Keep the test files out of calibration, as when their folder lies inside the other."""
    shared = sources.files.keys() & test.files.keys()
    for real in shared:
        del sources.files[real]
    if shared and not (sources.files or sources.scripts or sources.objects):
        raise OnnxhoneError(
            "every file of --data is in --test-data too",
            "give separate samples, or leave out --test-data to have a quarter held out",
        )
    if shared:
        say(f"not calibrating on {count(len(shared), 'file')} that --test-data holds too")


def _from_one(draw: _Draw, drawn: list[Sample], surveyor: Surveyor | None, calibrating: bool) -> Dataset:
    calibration, held_out = draw.split(drawn, surveyor) if calibrating else ([], draw.whole(drawn, surveyor))
    description = draw.describe(drawn) + f"; {len(held_out)} held out" * calibrating
    return Dataset(calibration, held_out, description=description, reserve=Reserve(draw.rest))


def _from_two(draw: _Draw, test: _Draw, surveyor: Surveyor | None, calibrating: bool) -> Dataset:
    tested = test.first()
    draw.barred, test.barred = test.seen, draw.seen
    drawn = draw.first()
    if draw.shared and not drawn:
        say("every sample of --data is in --test-data too, so a quarter of them is held out")
        return _from_one(test, tested, surveyor, calibrating)
    if draw.shared:
        say(f"not calibrating on {count(draw.shared, 'sample')} that --test-data holds too")
    calibration, held_out = draw.whole(drawn, surveyor if calibrating else None), test.whole(tested, surveyor)
    description = f"{draw.describe(calibration)}; " * bool(calibration) + f"held out: {test.describe(held_out)}"
    return Dataset(calibration, held_out, description=description, reserve=Reserve(test.rest))


def read_dataset(
    model: ir.Model,
    location: hub.Location | None,
    options: Options,
    calibrating: bool = True,
    surveyor: Surveyor | None = None,
) -> Dataset:
    """The samples for calibration and for the verdict, each known to fit the model. Empty without data."""
    if not _is_given(options.data) and not _is_given(options.test_data):
        return Dataset()
    if options.calib_limit < 1:
        raise OnnxhoneError(f"--calib-limit is {options.calib_limit}", "give at least 1")
    reader = Reader(model, location, options)
    sources, test = find(options.data, reader.usable), find(options.test_data, reader.usable)
    _set_aside(sources, test)
    draw = _Draw(reader, sources, "data", options.calib_limit, options.seed)
    if _is_given(options.test_data):
        tests = _Draw(reader, test, "test_data", max(options.calib_limit, TEST_LIMIT), options.seed)
        dataset = _from_two(draw, tests, surveyor, calibrating)
    else:
        dataset = _from_one(draw, draw.first(), surveyor, calibrating)
    _remark([*dataset.calibration, *dataset.held_out], reader.feeder)
    return replace(dataset, state=reader.feeder.state)
