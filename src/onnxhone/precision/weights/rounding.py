"""Rounding a weight matrix, one row a channel, to small integers and scales."""

import numpy as np

from onnxhone.model.tensors import Array
from onnxhone.precision.calibrate.statistics import Moments

_CHUNK_VALUES = 1 << 20  # More are faster, and take more memory.
_COLUMNS_AT_ONCE = 32  # Trades small products for large ones.
_SMALLEST_SCALE = 1e-20  # Keeps the product with an activation's scale a normal number.
_FOUR_BIT_REACHES = (-8.0, -8.6, -9.3, -7.4, 7.0, 7.6)  # Codes that a block's largest weight may be mapped to.
_POSITIVE_REACHES = (7.0, 7.5, 8.1, 6.6)


def channel_scales(matrix: Array, limit: int) -> Array:
    """[channels, 1]"""
    reach = np.maximum(matrix.max(1, keepdims=True), -matrix.min(1, keepdims=True))
    return np.asarray(np.maximum(reach / limit, _SMALLEST_SCALE), np.float32)


def in_blocks(matrix: Array, block: int) -> Array:
    """[channels, blocks, block], the last block filled up with zeros."""
    if missing := -matrix.shape[1] % block:
        matrix = np.pad(matrix, ((0, 0), (0, missing)))
    return matrix.reshape(len(matrix), -1, block)


def block_scales(matrix: Array, bits: int, block: int, importance: Array | None, positive: bool = False) -> Array:
    """[channels, blocks]. Four bits are so few that it pays to try several scales, clipping and negative ones too."""
    scales, reaches = [], _POSITIVE_REACHES if positive else _FOUR_BIT_REACHES
    emphasis = None if importance is None else in_blocks(importance[None], block)
    for rows in _chunks(matrix):
        blocks = in_blocks(np.ascontiguousarray(matrix[rows]), block)
        low, high = blocks.min(2), blocks.max(2)
        if bits == 8:
            scales.append(np.maximum(np.maximum(high, -low) / 127, _SMALLEST_SCALE))
            continue
        peak = np.maximum(high, -low * 7 / 8) if positive else np.where(high > -low, high, low)
        peak[np.abs(peak) < _SMALLEST_SCALE] = _SMALLEST_SCALE
        errors = []
        for reach in reaches:
            exact = blocks * (reach / peak)[..., None]
            exact -= np.rint(exact).clip(-8, 7)
            errors.append(np.einsum("cbk,cbk->cb", exact, exact if emphasis is None else exact * emphasis) / reach**2)
        scales.append(peak / np.float32(reaches)[np.argmin(errors, axis=0)])  # type: ignore[index, arg-type]
    return np.concatenate(scales, dtype=np.float32)


def _chunks(matrix: Array) -> list[slice]:
    step = max(_CHUNK_VALUES // matrix.shape[1], 1)
    return [slice(start, start + step) for start in range(0, len(matrix), step)]


def _spread(scales: Array, block: int, depth: int) -> Array:
    return scales if scales.shape[1] == 1 else np.repeat(scales, block, axis=1)[:, :depth]


def round_nearest(matrix: Array, scales: Array, block: int, bounds: tuple[int, int]) -> Array:
    codes = np.empty_like(matrix, np.int8)
    for rows in _chunks(matrix):
        exact = matrix[rows] / _spread(scales[rows], block, matrix.shape[1])
        codes[rows] = np.rint(exact, out=exact).clip(*bounds, out=exact)
    return codes


def _feedback(moments: Moments, centred: bool) -> tuple[Array, Array]:
    """The order of each span's weights, weakest input first, and how much of each one's error the others take on."""
    span = moments.gram.shape[2]
    gram = moments.gram.astype(np.float64)
    if centred:
        mean = moments.in_spans(moments.mean.astype(np.float64))
        gram -= mean[..., None] * mean[..., None, :]
    gram = gram.reshape(-1, span, span)
    diagonal = np.maximum(np.diagonal(gram, axis1=1, axis2=2), 0)
    # Correlations from few rows are partly chance, so they are trusted only in part.
    doubt = 0.01 + 0.25 * span / moments.rows
    floor = 0.003 * diagonal.mean(1, keepdims=True) + 1e-5 * np.diagonal(moments.gram, axis1=2, axis2=3).reshape(
        -1, span
    )
    gram[:, range(span), range(span)] = diagonal * (1 + doubt) + floor + 1e-30
    order = np.argsort(diagonal, axis=1, kind="stable")
    lower = np.linalg.cholesky(gram[np.arange(len(gram))[:, None, None], order[:, :, None], order[:, None, :]])
    return order, (lower / np.diagonal(lower, axis1=1, axis2=2)[:, None, :]).swapaxes(1, 2).astype(
        np.float32, order="C"
    )


def round_gptq(
    matrix: Array, scales: Array, block: int, bounds: tuple[int, int], moments: Moments, centred: bool
) -> Array:
    """GPTQ: round the weights one input at a time, letting those still to come make up for the error so far.

    With `centred`, the error on the mean input is left for the bias to correct.
    """
    try:
        order, feedback = _feedback(moments, centred)
    except np.linalg.LinAlgError:
        return round_nearest(matrix, scales, block, bounds)
    groups, spans, span = moments.gram.shape[:3]
    depth, batch = matrix.shape[1], np.arange(groups * spans)[:, None]

    def by_input(table: Array, filler: float) -> Array:
        """[channels, depth] as [groups * spans, span, channels of a group], in the order of rounding."""
        split = moments.in_spans(table, filler).reshape(groups, -1, spans, span)
        return np.ascontiguousarray(split.transpose(0, 2, 3, 1).reshape(groups * spans, span, -1)[batch, order])

    codes = np.empty_like(matrix, np.int8)
    for rows in _chunks(matrix) if groups == 1 else [slice(None)]:
        weights, steps = by_input(matrix[rows], 0), scales[rows]
        if steps.shape[1] == 1:
            steps = np.broadcast_to(np.repeat(steps.reshape(groups, 1, -1), spans, axis=0), weights.shape)
        else:
            steps = by_input(_spread(steps, block, depth), 1)
        rounded = np.empty(weights.shape, np.int8)
        rounded[batch, order] = _round_in_order(weights, steps, feedback, bounds)
        codes[rows] = rounded.reshape(groups, spans * span, -1).swapaxes(1, 2).reshape(-1, spans * span)[:, :depth]
    return codes


def _round_in_order(weights: Array, steps: Array, feedback: Array, bounds: tuple[int, int]) -> Array:
    codes, errors = np.empty(weights.shape, np.int8), weights  # Each weight's place takes its error, once rounded.
    for end in range(weights.shape[1], 0, -_COLUMNS_AT_ONCE):
        start = max(end - _COLUMNS_AT_ONCE, 0)
        wanted = weights[:, start:end] + feedback[:, start:end, end:] @ errors[:, end:]
        for column in range(end - 1, start - 1, -1):
            exact = (feedback[:, column : column + 1, column + 1 : end] @ errors[:, column + 1 : end])[:, 0]
            exact += wanted[:, column - start]
            exact /= steps[:, column]
            np.minimum(np.maximum(np.rint(exact, out=exact), bounds[0], out=exact), bounds[1], out=exact)
            codes[:, column] = exact
            exact *= steps[:, column]
            errors[:, column] -= exact
    return codes


def mean_error(matrix: Array, codes: Array, scales: Array, block: int, mean: Array) -> Array:
    """How far each channel's result falls short, on the mean input of its group."""
    groups, depth = mean.shape
    shortfalls = [
        (matrix[rows] - codes[rows] * _spread(scales[rows], block, depth)).reshape(groups, -1, depth) @ mean[..., None]
        for rows in (_chunks(matrix) if groups == 1 else [slice(None)])
    ]
    return np.concatenate([part.ravel() for part in shortfalls])
