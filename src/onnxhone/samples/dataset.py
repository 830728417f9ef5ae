"""The user's data as a Dataset: a seeded draw across all sources, checked and split."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
import onnx_ir as ir

from onnxhone.errors import OnnxhoneError
from onnxhone.model import hub
from onnxhone.progress import say, track
from onnxhone.samples.feeder import Feeder
from onnxhone.samples.feeds import Dataset, Feed, Sample
from onnxhone.samples.pool import Pool, count, some
from onnxhone.samples.reader import DataOptions, Reader, source_files
from onnxhone.samples.sources import Data, Sources, find

__all__ = ["Data", "DataOptions", "read_dataset", "source_files"]

TEST_LIMIT = 2048  # Enough to settle a verdict. A higher calib_limit raises it too.


def _is_given(data: Data | None) -> bool:
    return data is not None and not (isinstance(data, list | tuple) and not data)


def _completed(feeder: Feeder, sample: Sample) -> Feed:
    return feeder.complete(sample.read(), sample.label)


def _draw(pools: Sequence[Pool], feeder: Feeder, limit: int, rng: random.Random | None) -> list[Sample]:
    candidates = [candidate for pool in pools for candidate in pool.candidates]
    if rng:
        rng.shuffle(candidates)
    readable = (sample for candidate in candidates if (sample := candidate()) is not None)
    drawn = track(islice(readable, limit), "Reading samples", min(limit, len(candidates)))
    return [replace(sample, read=partial(_completed, feeder, sample)) for sample in drawn]


def _flaws(feed: Feed, feeder: Feeder) -> Iterator[str]:
    varied = []
    for spec in feeder.wanted:
        array = feed[spec.name]
        if array.size and array.dtype.kind in "fiu":
            low, high = array.min(), array.max()
            if not (np.isfinite(low) and np.isfinite(high)):
                yield f"NaN or infinity in {spec.name!r}"
            if array.size > 1:
                varied.append(low != high)
    if varied and not any(varied):  # One constant input, such as a mask, is normal.
        yield "constant values"


def _check(samples: Sequence[Sample], feeder: Feeder) -> None:
    """Read each sample once, so that one that does not fit stops the job before any work."""
    flawed: dict[str, list[str]] = {}
    for sample in samples:
        for flaw in _flaws(sample.read(), feeder):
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


def _read(reader: Reader, sources: Sources, name: str, limit: int, seed: int) -> tuple[list[Sample], str]:
    """The drawn samples, and where they are from."""
    rng = None if reader.feeder.state else random.Random(seed)
    pools = list(reader.pools(sources, name, limit, rng))
    samples, origin = _draw(pools, reader.feeder, limit, rng), " and ".join(pool.description for pool in pools)
    if pools and not samples:
        raise OnnxhoneError(f"no sample could be read from {origin}", "check that it is not empty, damaged or used up")
    return samples, f"{count(len(samples), 'sample')} from {origin}"


def read_dataset(
    model: ir.Model, location: hub.Location | None, options: DataOptions, calibrating: bool = True
) -> Dataset:
    """The samples for calibration and for the verdict, each known to fit the model. Empty without data."""
    if not _is_given(options.data) and not _is_given(options.test_data):
        return Dataset()
    if options.calib_limit < 1:
        raise OnnxhoneError(f"--calib-limit is {options.calib_limit}", "give at least 1")
    reader = Reader(model, location, options)
    sources, test = find(options.data, reader.usable), find(options.test_data, reader.usable)
    if options.preprocess and not (sources.of_kind("image") or test.of_kind("image")):
        say("ignoring --preprocess, since the data holds no images")
    _set_aside(sources, test)
    calibration, description = _read(reader, sources, "data", options.calib_limit, options.seed)
    if _is_given(options.test_data):
        held_out, tested = _read(reader, test, "test_data", max(options.calib_limit, TEST_LIMIT), options.seed)
        description = f"{description}; held out: {tested}" if calibration else f"held out: {tested}"
    elif not calibrating:
        calibration, held_out = [], calibration
    else:
        cut = max(len(calibration) - max(len(calibration) // 4, 1), 1)
        calibration, held_out = calibration[:cut], calibration[cut:]
        description += f"; {len(held_out)} held out"
    _check([*calibration, *held_out], reader.feeder)
    return Dataset(calibration, held_out, reader.feeder.state, description)
