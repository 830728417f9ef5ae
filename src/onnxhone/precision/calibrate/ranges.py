"""The scale and zero point of each statically quantized activation."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxhone.model.graph import attribute, is_op, name_of, sole_reader
from onnxhone.model.tensors import Array
from onnxhone.precision.calibrate.statistics import HISTOGRAM_SHIFT, Range, Statistics
from onnxhone.precision.graph.regions import MOVING, clamp_of, data_readers

STEPS, WIDE_STEPS = 255, 65535
_WIDE_HEADROOM = 1.5  # 16 bits can spare half of one for what the samples did not reach.
_HEADROOM = 1.3  # Over a channel's measured range: coarser steps, for fewer clipped extremes.
_PERCENTILE = 0.99999
_TIGHTEST = 0.3  # Of the measured range.
_CLIPPINGS = np.linspace(1, _TIGHTEST, 29)
_BIN_CENTRES = ((np.arange(1 << 32 - HISTOGRAM_SHIFT, dtype=np.uint32) << 1 | 1) << HISTOGRAM_SHIFT - 1).view(
    np.float32
)

# Beyond these inputs the result is constant, to well within one step.
_FLAT_BEYOND = {"Sigmoid": (-10.0, 10.0), "Tanh": (-5.0, 5.0), "HardSwish": (-3.0, np.inf), "Relu": (0.0, np.inf)}
_SILU_FLAT_BELOW = -8.0
_CONFIDENT_LOGIT = 6.0  # The room that a silent head keeps to fire in, for coarser steps.


class Grid(NamedTuple):
    """Evenly spaced values, zero among them."""

    scale: float
    zero: int  # The code of zero, counting from 0.

    @classmethod
    def covering(cls, low: float, high: float, steps: int = STEPS, narrowest: float = 1e-6) -> "Grid":
        low, high = min(low, 0), max(high, 0)
        if high - low < narrowest:
            high = low + narrowest
        zero = round(-low / (high - low) * steps)
        zero = min(max(zero, int(low < 0)), steps - int(high > 0))
        return cls(float(np.float32(max(-low / max(zero, 1), high / max(steps - zero, 1)))), zero)


def _clipped(found: Range, low: float, high: float, method: str) -> tuple[float, float]:
    if method == "minmax" or found.histogram is None or not found.histogram.any():
        return low, high
    used = np.flatnonzero(found.histogram)
    values, counts = (
        np.clip(_BIN_CENTRES[used].astype(np.float64), low, high),
        found.histogram[used] / found.histogram.sum(),
    )
    if method == "percentile":
        order = np.argsort(values)
        first, last = np.searchsorted(np.cumsum(counts[order]), [1 - _PERCENTILE, _PERCENTILE]).clip(0, len(order) - 1)
        return min(values[order[first]].item(), low * _TIGHTEST), max(values[order[last]].item(), high * _TIGHTEST)

    def clipping_errors(bounds: Array, sign: int) -> Array:
        return np.asarray(np.square(np.maximum(sign * (values - bounds[:, None]), 0)) @ counts)

    lows, highs = low * _CLIPPINGS, high * _CLIPPINGS
    rounding = np.square((highs - lows[:, None]) / STEPS) / 12 * counts[np.abs(values) > 1e-30].sum()
    errors = rounding + clipping_errors(lows, -1)[:, None] + clipping_errors(highs, 1)
    row, column = np.unravel_index(errors.argmin(), errors.shape)
    return lows[row].item(), highs[column].item()


def _flat_beyond(node: ir.Node) -> tuple[float, float]:
    if is_op(node, "HardSigmoid") and (slope := attribute(node, "alpha", 0.2)) > 0:
        offset = attribute(node, "beta", 0.5)
        return -offset / slope, (1 - offset) / slope
    return _FLAT_BEYOND.get(node.op_type if not node.domain else "", (-np.inf, np.inf))


def _bounds_that_matter(value: ir.Value) -> tuple[float, float]:
    """The interval outside which the value's readers cannot tell it from the interval's end."""
    readers = data_readers(value)
    if value.is_graph_output() or not readers:
        return -np.inf, np.inf
    for gate in readers if len(readers) == 2 else ():
        product = sole_reader(gate.outputs[0])
        if is_op(gate, "Sigmoid", "HardSigmoid") and product in readers and product and is_op(product, "Mul"):
            return _SILU_FLAT_BELOW if gate.op_type == "Sigmoid" else _flat_beyond(gate)[0], np.inf
    lows, highs = zip(*map(_flat_beyond, readers), strict=True)
    return min(lows), max(highs)


def _bounds(value: ir.Value) -> tuple[float, float]:
    """A range must not reach past the clamp that it stands in for."""
    low, high = _bounds_that_matter(value)
    floor, ceiling = clamp_of(value.producer()) or (low, high)
    return max(low, floor), min(high, ceiling)


def _may_be_scores(value: ir.Value) -> bool:
    """Whether the value ends, at most rearranged, in an output or in a sigmoid that gates nothing."""
    readers = data_readers(value)
    moved = (result for node in readers if is_op(node, *MOVING, "Concat", "Gather") for result in node.outputs)
    scored = any(is_op(node, "Sigmoid") for node in readers) and not any(is_op(node, "Mul") for node in readers)
    return value.is_graph_output() or scored or any(map(_may_be_scores, moved))


def _with_room_to_fire(found: Range) -> Range:
    """A detector's head that no sample triggered would otherwise be clipped into silence for good."""
    high = np.maximum(found.high, np.minimum(-found.low, _CONFIDENT_LOGIT))
    return replace(found, high=high, histogram=None)


def _channel_grids(found: Range, floor: float, ceiling: float) -> tuple[Grid, ...]:
    lows, highs = (np.clip(bound, floor, ceiling) for bound in (found.low, found.high))
    widths = np.maximum(highs, 0) - np.minimum(lows, 0)
    # Each channel has had few chances to show its extremes, and a quiet one may still fire.
    room = np.maximum((_HEADROOM - 1) * widths, np.median(widths) / 2 - widths) / 2
    lows = np.where(found.low < 0, np.maximum(lows - room, floor), 0)
    highs = np.minimum(highs + room, ceiling if found.low.min() < 0 else found.high.max())
    return tuple(map(Grid.covering, lows.tolist(), highs.tolist()))


class Grids:
    """By the name of a value in the model."""

    def __init__(self, model: ir.Model, statistics: Statistics, method: str) -> None:
        values = (*model.graph.inputs, *(value for node in model.graph for value in node.outputs))
        measured = {value: found for value in values if (found := statistics.ranges.get(name_of(value)))}
        self._bounds = {name_of(value): _bounds(value) for value in measured}
        self._ranges = {
            name_of(value): _with_room_to_fire(found) if _may_be_scores(value) else found
            for value, found in measured.items()
        }
        self._method = method

    def whole(self, value: ir.Value, steps: int = STEPS) -> Grid:
        found, (floor, ceiling) = self._ranges[name_of(value)], self._bounds[name_of(value)]
        room, method = (1, self._method) if steps == STEPS else (_WIDE_HEADROOM, "minmax")
        low, high = max(room * float(found.low.min()), floor), min(room * float(found.high.max()), ceiling)
        return Grid.covering(*_clipped(found, min(low, 0), max(high, 0), method), steps)

    def divided(self, value: ir.Value, divisors: Array, axis: int) -> Grid:
        """Of a layer's input, once each channel is divided."""
        found = self._ranges[name_of(value)].per_channel(axis, len(divisors))
        return Grid.covering(float((found.low / divisors).min()), float((found.high / divisors).max()))

    def per_channel(self, value: ir.Value, channels: int) -> tuple[Grid, ...]:
        return _channel_grids(self._ranges[name_of(value)].per_channel(1, channels), *self._bounds[name_of(value)])
