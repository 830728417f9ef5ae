"""Running statistics: each tensor's ranges, and how each layer's inputs vary together."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from onnxhone.model.graph import attribute, name_of
from onnxhone.model.tensors import Array
from onnxhone.precision.graph.layers import Layer

HISTOGRAM_SHIFT = 20  # Binning a float by its top bits gives eight bins an octave, with no need to know its range.
_HISTOGRAM_VALUES = 8192  # From each sample.
_BUFFERED_ROWS = 192  # More multiply faster, and take more memory.


@dataclass
class Range:
    low: Array  # Per channel, or a single value.
    high: Array
    size: float  # Values in an average sample.
    histogram: Array | None = None
    axis: int | None = None

    @property
    def reach(self) -> Array:
        return np.asarray(np.maximum(-self.low, self.high))

    def per_channel(self, axis: int, channels: int) -> "Range":
        """The whole tensor's range for each channel, unless they were measured one by one."""
        if self.axis == axis and len(self.low) == channels:
            return self
        return Range(np.full(channels, self.low.min()), np.full(channels, self.high.max()), self.size, axis=axis)

    def merge(self, other: "Range", seen: int) -> None:
        if self.low.shape != other.low.shape:
            self.low, self.high = self.low.min(keepdims=True), self.high.max(keepdims=True)
            other.low, other.high = other.low.min(keepdims=True), other.high.max(keepdims=True)
        self.low, self.high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        self.size += (other.size - self.size) / (seen + 1)
        if self.histogram is not None and other.histogram is not None:
            self.histogram += other.histogram


def range_of(tensor: Array, axis: int | None, with_histogram: bool) -> Range:
    if not tensor.size:
        return Range(np.zeros(1, np.float32), np.zeros(1, np.float32), 0)
    if axis == -1:
        table, axes = tensor.reshape(-1, tensor.shape[-1]), (0,)
    elif axis == 1 and tensor.ndim > 2:
        table, axes = tensor.reshape(*tensor.shape[:2], -1), (0, 2)  # type: ignore[assignment]
    else:
        table, axes = tensor.reshape(-1, 1), (0,)
    low, high = table.min(axes), table.max(axes)
    if not (np.isfinite(low).all() and np.isfinite(high).all()):
        return range_of(np.where(np.isfinite(tensor), tensor, 0), axis, with_histogram)
    histogram = None
    if with_histogram:
        picked = tensor.ravel()[:: (tensor.size // _HISTOGRAM_VALUES) | 1]
        histogram = np.bincount(picked.view(np.uint32) >> HISTOGRAM_SHIFT, minlength=1 << 32 - HISTOGRAM_SHIFT)
    return Range(low, high, tensor.size, histogram, axis)


@dataclass
class Moments:
    """Of the rows that a layer multiplies by its weights. Each group's depth is cut into equal spans."""

    mean: Array  # [groups, depth]
    gram: Array  # [groups, spans, span, span]: the mean of each pair's product
    rows: int = 0
    share: float = 0.0  # Of the samples' rows, how many were drawn.
    _pending: list[Array] = field(default_factory=list)

    @classmethod
    def empty(cls, groups: int, depth: int, longest_span: int) -> "Moments":
        spans = -(-depth // longest_span)
        span = -(-depth // spans)
        return cls(np.zeros((groups, depth), np.float32), np.zeros((groups, spans, span, span), np.float32))

    def in_spans(self, table: Array, filler: float = 0) -> Array:
        """[..., depth] as [..., spans, span]."""
        spans, span = self.gram.shape[1:3]
        if missing := spans * span - table.shape[-1]:
            table = np.pad(table, [(0, 0)] * (table.ndim - 1) + [(0, missing)], constant_values=filler)
        return table.reshape(*table.shape[:-1], spans, span)

    @property
    def energy(self) -> Array:
        """[groups, depth]: each input's mean square."""
        return np.diagonal(self.gram, axis1=2, axis2=3).reshape(len(self.mean), -1)[:, : self.mean.shape[1]]

    def add(self, rows: Array, share: float) -> None:
        self.share += share
        self._pending.append(rows)
        if sum(map(len, self._pending)) >= _BUFFERED_ROWS:
            self._flush()

    def _flush(self) -> None:
        rows = np.concatenate([np.zeros((0, self.mean.size), np.float32), *self._pending])
        self._pending.clear()
        rows = rows[np.isfinite(rows).all(1)]
        if not len(rows):
            return
        # A few huge rows, such as a decoder's first token, would otherwise be all that the moments describe.
        norms = np.linalg.norm(rows, axis=1, keepdims=True)
        rows *= np.minimum(1, 4 * np.quantile(norms, 0.75) / np.maximum(norms, 1e-30))
        rows = rows.reshape(len(rows), *self.mean.shape)
        blocks = np.ascontiguousarray(self.in_spans(rows).transpose(1, 2, 0, 3))
        self.mean += rows.sum(0)
        self.gram += blocks.swapaxes(2, 3) @ blocks
        self.rows += len(rows)

    def finish(self) -> None:
        self._flush()
        self.mean /= max(self.rows, 1)
        self.gram /= max(self.rows, 1)

    def transformed(self, divisors: Array, shift: Array | None = None) -> "Moments":
        """Of (rows - shift) / divisors, both given as [groups, depth]."""
        mean, gram = self.mean, self.gram
        if shift is not None:
            before, after = self.in_spans(mean), self.in_spans(mean - shift)
            gram = gram - before[..., None] * before[..., None, :] + after[..., None] * after[..., None, :]
            mean = mean - shift
        factors = self.in_spans(1 / divisors)
        return replace(self, mean=mean / divisors, gram=gram * factors[..., None] * factors[..., None, :])


def moments_key(layer: Layer) -> str:
    """Layers that see the same rows share their moments."""
    if layer.kind == "product":
        return name_of(layer.data)
    return f"{name_of(layer.data)} {layer.weight.shape[1:]} {attribute(layer.node, 'dilations')}"


def draw_rows(layer: Layer, tensor: Array, most: int, rng: np.random.Generator) -> tuple[Array, float]:
    """Some of the rows that the layer multiplies, and their share of all."""
    if layer.kind == "product":
        rows = tensor.reshape(-1, tensor.shape[-1])
        return rows[rng.permutation(len(rows))[:most]], min(most / max(len(rows), 1), 1)
    kernel = layer.weight.shape[2:]
    dilations = attribute(layer.node, "dilations") or [1] * len(kernel)
    window = [(size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True)]
    if any(extent < 8 * size for extent, size in zip(tensor.shape[2:], window, strict=True)) and max(window) > 1:
        # On a small map, the padding is a large part of what the layer sees.
        tensor = np.pad(tensor, [(0, 0), (0, 0), *[(size // 2, size // 2) for size in window]])
    patches = sliding_window_view(tensor, window, tuple(range(2, tensor.ndim)))
    taps = [slice(None)] * tensor.ndim + [slice(None, None, step) for step in dilations]
    patches = np.moveaxis(patches[tuple(taps)], 1, len(kernel) + 1)
    places = patches.shape[: len(kernel) + 1]
    drawn = rng.choice(math.prod(places), min(most, math.prod(places)), replace=False)
    return patches[np.unravel_index(drawn, places)].reshape(len(drawn), -1), len(drawn) / math.prod(places)


@dataclass
class Statistics:
    ranges: dict[str, Range] = field(default_factory=dict)
    moments: dict[str, Moments] = field(default_factory=dict)
