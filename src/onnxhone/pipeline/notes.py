"""What a user should know about a variant beyond its figures."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxhone.pipeline.results import VariantResult
from onnxhone.precision.leftovers import Leftover
from onnxhone.precision.plan import FP32
from onnxhone.precision.planning import Quantized
from onnxhone.precision.variants import VARIANTS
from onnxhone.samples.feeds import Sample
from onnxhone.simplify.check.trials import masks_in

_SLOWER, _NO_FASTER, _SMALLER = 0.95, 1.03, 0.9
_NOTABLE_SHARE, _MOST_REASONS = 0.05, 3
_BATCH, _WORTH_NAMING = 32, 1.1


def _account_of(wide: Sequence[Leftover]) -> str:
    parts = []
    for leftover in wide[:_MOST_REASONS]:
        if leftover.share >= 0.005:
            others = f" and {leftover.tensors - 1} more" * (leftover.tensors > 1)
            parts.append(f"{leftover.share:.0%} in {leftover.largest!r}{others} ({leftover.reason})")
    return f"{sum(leftover.share for leftover in wide):.0%} of the weights stay wide: {', '.join(parts)}"


def padding_offer(model: ir.Model, samples: Sequence[Sample]) -> str:
    offer = "if you read no output at a masked position, --skip-padding"
    masks = [
        feed[name]
        for feed in (sample.read() for sample in samples[:_BATCH])
        for name in masks_in(model)[:1]
        if name in feed
    ]
    real = sum(int(np.count_nonzero(mask)) for mask in masks)
    rows = sum(map(len, masks))
    gain = rows * max(mask.shape[1] for mask in masks) / real if real else 0
    if gain < _WORTH_NAMING:
        return f"{offer} makes padded batches faster"
    return f"{offer} makes a batch of {rows} of these samples up to {gain:.1f} times as fast"


def no_padding_skipped(target_takes_it: bool) -> str:
    why = "no layers were shown to ignore the padding" if target_takes_it else "it is for ONNX Runtime on a CPU"
    return f"--skip-padding changed nothing: {why}"


def notes_on(result: VariantResult, quantized: Quantized | None, stale: Path | None) -> list[str]:
    notes = []
    wide = quantized.leftovers if quantized else ()
    if (
        quantized is not None
        and quantized.plan.layers
        and all(layer.form == FP32 for layer in quantized.plan.layers.values())
    ):
        notes.append("every layer stayed in fp32")
    elif note := VARIANTS[result.variant].note:
        notes.append(note)
    elif _SLOWER <= (result.speedup or 0) < _NO_FASTER and result.size < _SMALLER:
        notes.append("smaller, but no faster on this CPU")
    if result.speedup is not None and result.speedup < _SLOWER:
        notes.append(f"{'smaller, but ' * (result.size < _SMALLER)}slower on this CPU")
    if sum(leftover.share for leftover in wide) > _NOTABLE_SHARE:
        notes.append(_account_of(wide))
    if quantized is not None and not quantized.plan.settings.fuse_learned:
        notes.append("the trained layers keep their float biases, since integer kernels cost too much agreement")
    if quantized is not None and quantized.cut_short:
        notes.append("the search was cut short by --time-limit")
    notes += [note for found in result.measurements for note in found.notes]
    if stale is not None:
        notes.append(f"{stale} is stale: it is from an earlier run")
    return notes
