"""The same samples in the other shapes that a dynamic model will meet."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import onnx_ir as ir

from onnxhone.measure.reference import Detour, Reference, as_arrays, keep
from onnxhone.model.tensors import Array
from onnxhone.samples.decoding import later_step
from onnxhone.samples.feeds import Feed, Run, Sample
from onnxhone.samples.resized import enlarged, longest_axis, padded_batch, second_size
from onnxhone.targets.ort import RuntimeFailure

_USUAL_LIMIT = 512  # Of a sequence's length.
_MOST_VALUES = 2**24  # In an enlarged feed.


def _record(original: Run, samples: Sequence[Sample], feeds: Sequence[Feed | None]) -> Reference | None:
    """None unless the original takes some of the feeds."""
    kept, answers = [], []
    for sample, feed in zip(samples, feeds, strict=False):
        with suppress(RuntimeFailure):
            if feed is not None:
                answers.append(keep(as_arrays(original(feed))))
                kept.append(Sample(sample.label, partial(dict, feed)))
    return Reference(kept, answers) if kept else None


def smaller(model: ir.Model, original: Run, samples: Sequence[Sample]) -> Reference | None:
    return _record(original, samples, [second_size(model, sample.read()) for sample in samples])


def larger(model: ir.Model, original: Run, samples: Sequence[Sample]) -> Reference | None:
    """As far beyond the largest sample as the original goes, up to twice its length or the usual limit."""
    feeds = [sample.read() for sample in samples]
    longest = max((longest_axis(model, feed) for feed in feeds), default=0)
    is_image = any(array.ndim >= 4 and array.size for feed in feeds for array in feed.values())
    lengths = [] if is_image else [*(_USUAL_LIMIT >> halvings for halvings in range(4)), 2 * longest]
    lengths += [longest * 3 // 2, longest + 1]
    for length in sorted({length for length in lengths if length > longest > 0}, reverse=True):
        grown = [enlarged(model, feed, length - longest_axis(model, feed)) for feed in feeds]
        sizes = [[sum(array.size for array in feed.values()) for feed in side] for side in (feeds, grown)]
        if max(sizes[0]) < max(sizes[1]) <= _MOST_VALUES and (found := _record(original, samples, grown)):
            return found
    return None


def cached(model: ir.Model, original: Run, samples: Sequence[Sample]) -> Reference | None:
    try:
        steps = [later_step(model, original, sample.read()) for sample in samples]
    except RuntimeFailure:
        return None
    return _record(original, samples, steps)


def own_part(batch: Feed, row: int, rows: int, shapes: Sequence[tuple[int, ...]], run: Run) -> list[Array]:
    """What a batch's outputs hold for one of its samples, without padding."""

    def cut(array: Array, shape: tuple[int, ...]) -> Array:
        if array.ndim != len(shape):
            return array
        axis = next((axis for axis, size in enumerate(shape[:2]) if array.shape[axis] == rows * size), None)
        return array[
            tuple(slice(row * size * (at == axis), (row * (at == axis) + 1) * size) for at, size in enumerate(shape))
        ]

    return list(map(cut, as_arrays(run(batch)), shapes))


def batched(
    model: ir.Model, original: Run, batches: Sequence[tuple[Sequence[Sample], int]], only_padded: bool = False
) -> Reference | None:
    """Each batch comes with the row whose answers count."""
    kept, answers, detours = [], [], list[Detour]()
    for samples, row in batches:
        feeds = [sample.read() for sample in samples]
        batch = padded_batch(model, feeds)
        if batch is None or (only_padded and all(batch[n].shape[1:] == a.shape[1:] for n, a in feeds[row].items())):
            continue
        with suppress(RuntimeFailure):
            shapes = [array.shape for array in as_arrays(original(feeds[row]))]
            detour = partial(own_part, batch, row, len(feeds), shapes)
            answers.append(keep(detour(original)))
            kept.append(samples[row])
            detours.append(detour)
    return Reference(kept, answers, detours=detours) if kept else None
