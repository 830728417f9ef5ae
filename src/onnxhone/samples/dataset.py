"""The user's data as a Dataset: its draws, checked and split between calibration and the verdict."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxhone.errors import OnnxhoneError
from onnxhone.model.io import hub
from onnxhone.options import Data, Options
from onnxhone.progress import say
from onnxhone.samples.draw import TEST_LIMIT, Draw
from onnxhone.samples.feeder import Feeder
from onnxhone.samples.feeds import Dataset, Group, Reserve, Sample
from onnxhone.samples.pool import count, some
from onnxhone.samples.rare import Surveyor
from onnxhone.samples.reader import Reader
from onnxhone.samples.sources import Sources


def is_given(data: Data | None) -> bool:
    return data is not None and not (isinstance(data, list | tuple) and not data)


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


def _from_one(draw: Draw, drawn: list[Group], surveyor: Surveyor | None, calibrating: bool) -> Dataset:
    calibration, held_out = draw.split(drawn, surveyor) if calibrating else ([], draw.whole(drawn, surveyor))
    description = draw.describe([*calibration, *held_out]) + f"; {len(held_out)} held out" * calibrating
    copies = () if calibrating else draw.copies
    return Dataset(calibration, held_out, description=description, reserve=Reserve(draw.rest), copies=copies)


def _from_two(draw: Draw, test: Draw, surveyor: Surveyor | None, calibrating: bool) -> Dataset:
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
    return Dataset(calibration, held_out, description=description, reserve=Reserve(test.rest), copies=test.copies)


def read_dataset(
    model: ir.Model,
    location: hub.Location | None,
    options: Options,
    calibrating: bool = True,
    surveyor: Surveyor | None = None,
) -> Dataset:
    """The samples for calibration and for the verdict, each known to fit the model. Empty without data."""
    if not is_given(options.data) and not is_given(options.test_data):
        return Dataset()
    if options.calib_limit < 1:
        raise OnnxhoneError(f"--calib-limit is {options.calib_limit}", "give at least 1")
    reader = Reader(model, location, options)
    sources, test = reader.find(options.data), reader.find(options.test_data)
    _set_aside(sources, test)
    draw = Draw(reader, sources, "data", options.calib_limit, options.seed)
    if is_given(options.test_data):
        limit = max(options.calib_limit, TEST_LIMIT)
        tests = Draw(reader, test, "test_data", limit, options.seed, all_=options.labels is not None)
        dataset = _from_two(draw, tests, surveyor, calibrating)
    else:
        dataset = _from_one(draw, draw.first(), surveyor, calibrating)
    _remark([*dataset.calibration, *dataset.held_out], reader.feeder)
    return replace(dataset, state=reader.feeder.state)
