"""Attention masks that fit an integer range: the lowest float gives way to a number that masks as well."""

from collections.abc import Container
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxhone.model.builder import Builder, Names
from onnxhone.model.graph import constant, is_op, name_of, reachable
from onnxhone.precision.calibrate.statistics import Range
from onnxhone.precision.graph.half_safety import mask_carriers
from onnxhone.precision.graph.npu import is_float

_MASKING = 9000.0  # BERT's is 10,000.
_SILENT = 12.0  # This far below the highest score, a token gets less weight than 16 bits can show.
_DEPTH = 8  # Times what would just do, since scores may be scaled down after they are masked.
_PLACING = ("Add", "Where", "Max", "Clip", "Expand", "Slice", "Gather", "ScatterND")
_SOFTMAXES = ("Softmax", "LogSoftmax")


def _extent(found: Range) -> tuple[float, float]:
    return min(float(found.low.min()), 0), max(float(found.high.max()), 0)


def _sources(value: ir.Value) -> list[ir.Value]:
    node = value.producer()
    return [source for source in (node.inputs if node else ()) if source is not None and is_float(source)]


def _switches(value: ir.Value, ranges: dict[str, Range]) -> list[ir.Value]:
    """What the value is computed from, as far as that could turn a huge number on and off."""
    measured = (source for source in _sources(value) if name_of(source) in ranges)
    return [source for source in measured if max(map(abs, _extent(ranges[name_of(source)]))) <= 1]


def _masking_slot(node: ir.Node, ranges: dict[str, Range]) -> int | None:
    switched = is_op(node, "Mul") and _switches(node.outputs[0], ranges)
    for slot, value in enumerate(node.inputs if switched or is_op(node, *_PLACING) else ()):
        array = constant(value) if is_float(value) else None
        if array is not None and array.size and (np.abs(array).max() if switched else -array.min()) > _MASKING:
            return slot
    return None


def _set(ranges: dict[str, Range], value: ir.Value, low: float, high: float) -> None:
    if (found := ranges.get(name_of(value))) is not None:
        bounds = np.array([[low], [high]], np.float32)
        ranges[name_of(value)] = replace(found, low=bounds[0], high=bounds[1], histogram=None, axis=None)


def _unmasked_extent(value: ir.Value, mask: Container[ir.Value], ranges: dict[str, Range]) -> tuple[float, float]:
    """Of the scores and biases that the masks are added to on the way to this value."""
    low = high = 0.0
    for source in reachable([value], lambda each: _sources(each) if each in mask else ()):
        if (array := constant(source)) is not None:
            reach = float(np.abs(array[np.abs(array) < _MASKING]).max(initial=0))
            low, high = low - reach, high + reach
        elif source not in mask and (found := ranges.get(name_of(source))):
            low, high = low + _extent(found)[0], high + _extent(found)[1]
    return low, high


def tame_masks(model: ir.Model, ranges: dict[str, Range]) -> None:
    """Their ranges follow from their structure, since the samples may have no padding to show them."""
    seeds, mask = {}, dict[ir.Value, None]()
    for node in model.graph:
        path = [] if (slot := _masking_slot(node, ranges)) is None else mask_carriers(node) or []
        if slot is not None and any(is_op(end, *_SOFTMAXES) for end in path):
            seeds[node] = slot
            mask |= dict.fromkeys(value for each in path if not is_op(each, *_SOFTMAXES) for value in each.outputs)
    extents = {value: _unmasked_extent(value, mask, ranges) for value in mask}
    depth = _DEPTH * (max((high - low for low, high in extents.values()), default=0) + _SILENT)
    for node, slot in seeds.items():
        array = np.asarray(constant(node.inputs[slot]))
        tamed = np.where(np.abs(array) > _MASKING, np.sign(array) * np.float32(depth), array)
        node.replace_input_with(slot, Builder.before(node, Names(model.graph)).constant(tamed, "mask"))
    switches = [value for node in seeds if is_op(node, "Mul") for value in _switches(node.outputs[0], ranges)]
    for value in reachable(switches, lambda value: _switches(value, ranges)):
        _set(ranges, value, -1, 1)
    for value, (low, high) in extents.items():
        if all(is_op(reader, *_SOFTMAXES) for reader in value.consumers()):
            _set(ranges, value, low - _SILENT, high)  # Masked scores saturate, and so stay masked.
        else:  # It may be subtracted.
            _set(ranges, value, low - depth, high + depth)
