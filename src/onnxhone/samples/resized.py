"""Real samples at other sizes, to check that a dynamic model's variant is still dynamic."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxhone.model.tensors import Array
from onnxhone.samples.feeds import Feed
from onnxhone.samples.inputs import TOKEN_ROLES, Input, inputs_of

_STRIDE = 32  # Feature pyramids need sides that keep their remainder by this.
_PADDING = 4


def _batch_axis(spec: Input, array: Array, inputs: Mapping[str, Input]) -> int | None:
    if spec.has_dynamic_batch or (spec.dims is None and array.ndim):
        return 0
    # A recurrent state keeps its batch on a later axis, under the name that another input has first.
    names = {other.dims[0] for other in inputs.values() if other.dims and other.has_dynamic_batch}
    return 1 if spec.dims and len(spec.dims) == 3 and spec.size(0) and spec.dims[1] in names else None


def _free_axes(spec: Input, array: Array, inputs: Mapping[str, Input]) -> list[int]:
    """The dynamic axes other than the batch. A decoder's past is left as it is."""
    batch = _batch_axis(spec, array, inputs)
    return [axis for axis in range(array.ndim) if spec.role != "past" and spec.size(axis) is None and axis != batch]


def _third(length: int) -> int:
    return max(length // 3, 1) if length > 1 else 0


def second_size(model: ir.Model, feed: Feed) -> Feed | None:
    """The same sample with a shorter sequence or a cropped image. None if no axis allows that."""
    inputs, smaller = inputs_of(model), {}
    tokens = next((array.shape[-1] for name, array in feed.items() if inputs[name].role == "ids" and array.ndim), None)
    is_left_padded = any(inputs[name].role == "mask" and a.size and not a.flat[0] for name, a in feed.items())
    for name, array in feed.items():
        spec, ends = inputs[name], list(array.shape)
        axes = _free_axes(spec, array, inputs)
        is_image = (array.ndim >= 4 or spec.role == "pixel_mask") and any(ends[axis] >= 2 * _STRIDE for axis in axes)
        for axis in axes:
            if is_image:
                ends[axis] -= _STRIDE * max(ends[axis] // (4 * _STRIDE), ends[axis] >= 2 * _STRIDE)
            elif spec.role == "mask" and tokens is not None and ends[axis] >= tokens:
                ends[axis] -= _third(tokens)  # It may cover the past too.
            else:
                ends[axis] -= _third(ends[axis])
        kept = (
            slice(size - end, size) if is_left_padded else slice(end)
            for size, end in zip(array.shape, ends, strict=True)
        )
        smaller[name] = np.array(array[tuple(kept)], array.dtype, order="C")
    return smaller if any(smaller[name].shape != feed[name].shape for name in feed) else None


def longest_axis(model: ir.Model, feed: Feed) -> int:
    """Of the axes that a caller may size. 0 if there is none."""
    inputs = inputs_of(model)
    return max(
        (array.shape[axis] for name, array in feed.items() for axis in _free_axes(inputs[name], array, inputs)),
        default=0,
    )


def enlarged(model: ir.Model, feed: Feed, extra: int) -> Feed:
    """The same sample, repeated until its sequence is longer by `extra`, or its image's sides by about that much."""
    inputs, larger = inputs_of(model), dict(feed)
    longest = longest_axis(model, feed)
    for name, array in feed.items():
        spec = inputs[name]
        is_image = array.ndim >= 4 or spec.role == "pixel_mask"
        for axis in _free_axes(spec, array, inputs):
            length = array.shape[axis]
            if length <= 4 < longest or not length:  # Channels, which an exporter left dynamic.
                continue
            more = extra if spec.role in TOKEN_ROLES else extra * length // longest
            places = np.arange(length + (more // _STRIDE * _STRIDE if is_image else more))
            larger[name] = larger[name].take(places % length, axis)
            if spec.role in ("positions", "cache_positions") and axis == array.ndim - 1:
                larger[name] = (array.min(-1, keepdims=True) + places).astype(array.dtype)
    return larger


def _padded(inputs: Mapping[str, Input], feeds: Sequence[Feed]) -> Sequence[Feed]:
    """The feeds with sequences of one length, if the model has a mask that hides the padding."""
    first = feeds[0]
    mask = next((name for name in first if inputs[name].role == "mask"), None)
    if mask is None or first[mask].ndim - 1 not in _free_axes(inputs[mask], first[mask], inputs):
        return feeds
    lengths = [feed[mask].shape[-1] for feed in feeds]
    target = max(*lengths, lengths[0] + _PADDING)
    padded = [dict(feed) for feed in feeds]
    for name, array in first.items():
        axes = [
            axis
            for axis in _free_axes(inputs[name], array, inputs)
            if inputs[name].role in TOKEN_ROLES or [feed[name].shape[axis] for feed in feeds] == lengths
        ]
        for feed, length in zip(padded, lengths, strict=True):
            if axes:
                feed[name] = np.pad(feed[name], [(0, (target - length) * (axis in axes)) for axis in range(array.ndim)])
    return padded


def padded_batch(model: ir.Model, feeds: Sequence[Feed]) -> Feed | None:
    """The feeds as one batch, in order, with sequences padded on the right. None if they cannot be stacked."""
    if len({frozenset((name, array.ndim) for name, array in feed.items()) for feed in feeds}) != 1:
        return None
    inputs = inputs_of(model)
    axes = {name: _batch_axis(inputs[name], array, inputs) for name, array in feeds[0].items()}
    if all(axis is None for axis in axes.values()):
        return None
    batch, feeds = {}, _padded(inputs, feeds)
    for name, axis in axes.items():
        arrays = [feed[name] for feed in feeds]
        if axis is None:  # The whole batch shares it.
            if not all(np.array_equal(array, arrays[0]) for array in arrays):
                return None
            batch[name] = arrays[0]
        elif len({array.shape[:axis] + array.shape[axis + 1 :] for array in arrays}) > 1:
            return None
        else:
            batch[name] = np.concatenate(arrays, axis)
    return batch
