"""Samples from .npz and .npy files and ONNX test data, one a file or stacked."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from onnxhone.errors import OnnxhoneError
from onnxhone.model.io.load import load_tensor
from onnxhone.progress import say
from onnxhone.samples.arrays.stored import StoredArray, arrays_in, keep_feed
from onnxhone.samples.feeder import Feeder
from onnxhone.samples.feeds import Feed, Sample
from onnxhone.samples.inputs import Input, Shape
from onnxhone.samples.pool import Candidate, Pool, count

TEST_INPUT = re.compile(r"input_(\d+)\.pb")


def _step(spec: Input, shape: Shape) -> int | None:
    """How many rows make a sample, in an array that only fits as a stack. 0: one row, without the first axis."""
    if spec.accepts(shape) or not shape or not shape[0]:
        return None
    if spec.accepts(shape[1:]):
        return 0
    batch = spec.size(0)
    return batch if batch and shape[0] > batch and spec.accepts((batch, *shape[1:])) else None


def _batch_steps(specs: Mapping[str, Input], arrays: Mapping[str, StoredArray], alone: bool) -> dict[str, int]:
    """Split a dynamic first axis where it counts samples: its name says so, or there is no other file."""
    dynamic = [spec for spec in specs.values() if spec.dims and any(isinstance(dim, str) for dim in spec.dims)]
    if not all(spec.has_dynamic_batch and spec.accepts(arrays[spec.name].shape) for spec in dynamic):
        return {}
    named = any(spec.dims and "batch" in str(spec.dims[0]).lower() for spec in dynamic)
    lengths = {arrays[spec.name].shape[0] for spec in dynamic}
    return {spec.name: 1 for spec in dynamic} if (named or alone) and len(lengths) == 1 and 0 not in lengths else {}


def unstack(arrays: Mapping[str, StoredArray], label: str, feeder: Feeder, alone: bool) -> list[Candidate]:
    """The samples in named arrays. An array that is not stacked goes into each."""
    specs = {name: feeder.inputs[name] for name in arrays}
    steps = {name: step for name in arrays if (step := _step(specs[name], arrays[name].shape)) is not None}
    if steps:
        total = max(arrays[name].shape[0] for name in steps)
        batch = max(*steps.values(), 1)
        steps |= {  # Their companions may fit as they are, through a dynamic batch axis.
            name: batch
            for name, array in arrays.items()
            if name not in steps and specs[name].has_dynamic_batch and array.shape[:1] == (total,)
        }
    else:
        steps = _batch_steps(specs, arrays, alone)
    counts = {name: arrays[name].shape[0] // max(step, 1) for name, step in steps.items()}
    if len(set(counts.values())) > 1:
        found = ", ".join(f"{number} for {name!r}" for name, number in counts.items())
        raise OnnxhoneError(f"{label} stacks different numbers of samples: {found}", "stack as many of each input")
    if left := max((arrays[name].shape[0] % step for name, step in steps.items() if step), default=0):
        say(f"{label}: left out the last {count(left, 'row')}, too few for the model's batch")
    number = max(counts.values(), default=1)

    def read(index: int) -> Feed:
        feed = {}
        for name, array in arrays.items():
            step = steps.get(name)
            if step is None:
                feed[name] = array.read()
            elif step:
                feed[name] = array.rows(slice(index * step, (index + 1) * step))
            else:
                feed[name] = array.rows(slice(index, index + 1)).reshape(array.shape[1:])
        return feed

    return [partial(Sample, f"{label}[{i}]" if number > 1 else label, partial(read, i)) for i in range(number)]


def _test_data_set(folder: Path, feeder: Feeder) -> Sample:
    files = {int(match[1]): file for file in folder.iterdir() if (match := TEST_INPUT.fullmatch(file.name))}
    tensors = [load_tensor(files[index]) for index in sorted(files)]
    arrays = [array for _, array in tensors]
    named = {name: array for name, array in tensors if name in feeder.inputs}
    feed = feeder.by_name(named, str(folder)) if len(named) == len(arrays) else feeder.in_order(arrays, str(folder))
    return Sample(str(folder), keep_feed(feed))


def read_arrays(files: Sequence[Path], feeder: Feeder) -> Pool:
    folders = dict.fromkeys(file.parent for file in files if TEST_INPUT.fullmatch(file.name))
    candidates: list[Candidate] = [partial(_test_data_set, folder, feeder) for folder in folders]
    for file in files:
        if not TEST_INPUT.fullmatch(file.name):
            candidates += unstack(feeder.by_name(arrays_in(file), str(file)), str(file), feeder, len(files) == 1)
    return Pool(candidates, count(len(files), "array file"))
