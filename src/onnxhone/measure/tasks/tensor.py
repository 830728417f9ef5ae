"""Plain numbers: the share of the original's variation that the variant reproduces, as R² measures it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Self

import numpy as np
import onnx_ir as ir

from onnxhone.measure.tally import FEWEST_SAMPLES, Parts, Tally
from onnxhone.measure.tasks.baselines import Baseline, Channels, best_baseline
from onnxhone.measure.tasks.drawing import Scene, image_of, pixels_of
from onnxhone.measure.tasks.labels import Labels
from onnxhone.measure.tasks.outputs import Output
from onnxhone.measure.tasks.reading import Example, Reading, Task
from onnxhone.model.graph import attribute, producer
from onnxhone.model.tensors import Array

if TYPE_CHECKING:
    from PIL.Image import Image

_FEW_CHANNELS = 16  # Up to here each has a meaning of its own, and counts alike. More are features, read together.
_MOST_PARTS = 4096
_HEAVIEST_SAMPLE = 16.0  # In typical ones, so that an outlier cannot speak for the rest.
_FEWEST_VALUES = 16  # A smaller sample may lie near the baseline, and so be lost, by chance.
_SILENT, _AUDIBLE = 1e-3, 0.05  # In typical samples: one with nothing to lose, and the noise that ruins even that.
_FILL, _FILL_OVER_REST = -9e3, 20
_OUTLIER = 25  # Times the median sample's energy.


def _unfilled(expected: Array, got: Array) -> tuple[Array, Array]:
    """For a mask's huge negative number, any value below the rest will do. The original's NaNs are skipped."""
    if np.isfinite(expected).all() and not expected.min() < _FILL:
        return expected, got
    lowest = expected[np.isfinite(expected)].min(initial=0)
    filled = expected <= min(lowest / 2, _FILL)
    rest = expected[~filled & np.isfinite(expected)]
    if not rest.size or np.abs(rest).max() > -float(lowest) / _FILL_OVER_REST:
        filled = np.isneginf(expected)
    floor, skipped = expected[~filled & np.isfinite(expected)].min(initial=0), ~filled & ~np.isfinite(expected)
    ours, theirs = np.where(filled, floor, expected), np.where(filled, np.maximum(got, floor), got)
    return np.where(skipped, 0, ours), np.where(skipped, 0, theirs)


@dataclass(frozen=True)
class Tensor(Reading[Array]):
    """Until it is fitted, 1 - (relative L2 error)²."""

    task = "tensor"
    leeway = 25  # For features that are read together; a few channels are held closer by their weights.
    part_unit = 1e-3

    channels: Channels = Channels(None)  # noqa: RUF009
    draws: bool = False
    scores: bool = False  # They are probabilities, of which the few large ones matter most.
    baseline: Baseline | None = None
    weights: Array | None = None  # Of each channel's mean square. A typical sample's add up to 1.
    part_floor: float = 0

    def fitted(self, examples: Sequence[Example[Array]]) -> Self:
        usable = [
            example._replace(answer=_unfilled(example.answer, example.answer)[0])
            for example in examples
            if example.answer.size and self.channels.fit(example.answer)
        ]
        if len(usable) < FEWEST_SAMPLES:
            return self
        baseline, energies = best_baseline(usable, self.channels)
        sizes = energies.sum(1)
        ordinary = sizes <= _OUTLIER * np.median(sizes)
        if not self.scores and not ordinary.all():
            usable = [example for example, is_ordinary in zip(usable, ordinary, strict=True) if is_ordinary]
            rival = best_baseline(usable, self.channels)
            baseline, energies = rival if rival[0].is_informed else (baseline, energies)
        spread = energies.mean(0)
        if not spread.any():
            return self
        typical = float(np.median(spread[spread > 0]))
        weights = 1 / (spread + typical if len(spread) > _FEW_CHANNELS else np.where(spread > 0, spread, typical))
        # After a ReLU, a channel that barely ever fires is all but noise.
        floor = typical / 10 if len(spread) > _FEW_CHANNELS and usable[0].answer.min() == 0 else 0
        return replace(self, baseline=baseline, weights=weights / (weights @ spread), part_floor=floor)

    def compare(self, expected: Example[Array], got: Array) -> Tally:
        ours, theirs = _unfilled(expected.answer, got)
        expected, ours = expected._replace(answer=ours), ours.astype(np.float64)
        if self.baseline is None or self.weights is None or not self.channels.fit(ours):
            error = float(np.square(theirs - ours).sum())
            total = max(float(np.square(ours).sum()), error)
            return Tally(total - error, total, error, total)
        errors = self.channels.mean_square(theirs - ours)
        energies = self.channels.mean_square(self.baseline.residual(expected))
        error, energy = float(errors @ self.weights), float(energies @ self.weights)
        total = max(energy, error)
        scale = _HEAVIEST_SAMPLE / max(total, _HEAVIEST_SAMPLE)
        is_lost = (
            not self.scores and ours.size >= _FEWEST_VALUES and error > (energy / 2 if energy > _SILENT else _AUDIBLE)
        )
        parts = None
        if 1 < len(errors) <= _MOST_PARTS:
            totals = np.maximum(energies + self.part_floor, errors)
            sizes = scale * self.weights * len(errors)
            parts = Parts(
                np.arange(len(errors), dtype=np.int16),
                *((np.array([totals - errors, totals]) * sizes).astype(np.float32)),
            )
        fault = "nothing like the original's answer" * is_lost
        return Tally(scale * (total - error), scale * total, scale * error, scale * total, 0, parts, fault)

    def describe_part(self, key: int | str, kept: float, total: float, names: Mapping[int, str]) -> str:
        return f"{'column' if self.channels.axis == -1 else 'channel'} {key}: {kept / total:.0%} kept"

    def draw(self, answer: Array, original: Array, scene: Scene) -> "Image | None":
        pixels = pixels_of(answer)
        return None if pixels is None else image_of(pixels, pixels_of(original))


def _channels(output: Output) -> Channels:
    """Of the second axis and the last, the shorter one that has a fixed length."""
    if not output.is_regular or output.rank < 2:
        return Channels(None)
    axes = [output.channel_axis] if output.rank > 3 and output.is_picture else [-1, 1][: output.rank - 1]
    fixed = [axis for axis in axes if output.has_fixed(axis) and (output.rank < 4 or output.shape[axis] > 1)]
    axis = min(fixed, key=output.shape.__getitem__, default=None)
    return Channels(None) if axis is None else Channels(axis, output.shape[axis])


def plain(output: Output) -> Tensor:
    return Tensor(_channels(output), draws=output.is_picture and pixels_of(output.arrays[0]) is not None)


def concatenated_parts(value: ir.Value) -> list[tuple[str, tuple[slice, ...]]]:
    """Each operand of a closing Concat has its own range, so each is judged alone."""
    transpose = producer(value, "Transpose")
    concat = producer(transpose.inputs[0] if transpose else value, "Concat")
    shapes = [part.shape for part in concat.inputs if part is not None and part.shape] if concat else []
    if concat is None or len(shapes) != len(concat.inputs):
        return [("", ())]
    axis = attribute(concat, "axis") % len(shapes[0])
    sizes = [size for shape in shapes if isinstance(size := shape[axis], int)]
    if len(sizes) != len(shapes) or len(sizes) > 16:
        return [("", ())]
    if transpose is not None:
        axis = list(attribute(transpose, "perm") or reversed(range(len(shapes[0])))).index(axis)
    bounds = pairwise(accumulate(sizes, initial=0))
    return [(f"[{':,' * axis}{low}:{high}]", (*[slice(None)] * axis, slice(low, high))) for low, high in bounds]


TASK = Task(
    70, lambda output: True, lambda output: [plain(output) if output.is_float else Labels()], fits=lambda output: True
)
