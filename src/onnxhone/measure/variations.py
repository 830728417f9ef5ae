"""The same samples in the other shapes that a dynamic model will meet."""

from collections.abc import Sequence
from functools import partial

import onnx_ir as ir

from onnxhone.measure.reference import Reference, as_arrays, keep, leading_parts
from onnxhone.samples.decoding import later_step
from onnxhone.samples.feeds import Feed, Run, Sample
from onnxhone.samples.resized import padded_batch, second_size
from onnxhone.targets.ort import RuntimeFailure


def _record(original: Run, samples: Sequence[Sample], feeds: Sequence[Feed | None], padded: bool) -> Reference | None:
    """None unless the original takes some of the feeds."""
    kept, answers = [], []
    for sample, feed in zip(samples, feeds, strict=False):
        try:
            if feed is not None:
                outputs = as_arrays(original(feed))
                answers.append(keep(leading_parts(outputs, as_arrays(original(sample.read()))) if padded else outputs))
                kept.append(Sample(sample.label, partial(dict, feed)))
        except RuntimeFailure:
            continue
    return Reference(kept, answers, padded=padded) if kept else None


def resized(model: ir.Model, original: Run, samples: Sequence[Sample]) -> Reference | None:
    return _record(original, samples, [second_size(model, sample.read()) for sample in samples], padded=False)


def cached(model: ir.Model, original: Run, samples: Sequence[Sample]) -> Reference | None:
    try:
        steps = [later_step(model, original, sample.read()) for sample in samples]
    except RuntimeFailure:
        return None
    return _record(original, samples, steps, padded=False)


def batched(model: ir.Model, original: Run, samples: Sequence[Sample], only_padded: bool = False) -> Reference | None:
    """Each sample in a batch with the next one. Only its own answers count."""
    feeds = [sample.read() for sample in samples]
    batches = [padded_batch(model, [feed, feeds[(index + 1) % len(feeds)]]) for index, feed in enumerate(feeds)]
    if only_padded:
        batches = [
            batch if batch and any(batch[name].shape[1:] != feed[name].shape[1:] for name in feed) else None
            for feed, batch in zip(feeds, batches, strict=True)
        ]
    return _record(original, samples, batches, padded=True)
