"""Cutting tensors up and putting them together."""

from itertools import accumulate

import numpy as np
import onnx_ir as ir

from onnxhone.model.graph import attribute, is_op, producer
from onnxhone.model.kernels import TO_THE_END, slice_bounds, slice_range
from onnxhone.model.operands import Unproven, arg, array_of, axis_in
from onnxhone.model.shapes.dims import static
from onnxhone.simplify.matching import absorbable, made_by, use_count
from onnxhone.simplify.registry import Phase, rule
from onnxhone.simplify.rewriter import Rewriter

Cuts = dict[int, tuple[int, int, int]]  # The start, end and step on each axis.


def cuts_of(node: ir.Node, build: Rewriter) -> Cuts:
    bounds = slice_bounds(node)
    cuts = {
        axis if axis >= 0 else axis_in(axis, build.rank(node.inputs[0])): (start, end, step)
        for axis, start, end, step in bounds
    }
    if len(cuts) != len(bounds):
        raise Unproven
    return {axis: cut for axis, cut in cuts.items() if cut[::2] != (0, 1) or cut[1] < TO_THE_END} or cuts


def slice_of(data: ir.Value, cuts: Cuts, build: Rewriter) -> ir.Value:
    axes = sorted(cuts)
    starts, ends, steps = map(list, zip(*(cuts[axis] for axis in axes), strict=True))
    if build.opset < 10:
        return build.op("Slice", data, starts=starts, ends=ends, axes=axes)
    return build.op("Slice", data, *(np.array(column, np.int64) for column in (starts, ends, axes, steps)))


def _compose(first: tuple[int, int, int], second: tuple[int, int, int]) -> tuple[int, int, int]:
    """Two cuts of one axis as one, at every length of the axis."""
    (start, end, step), (low, high, stride) = first, second
    if min(*first, *second) < 0 or max(start, low, step, stride) >= 2**15:
        raise Unproven
    return start + low * step, end if high >= TO_THE_END else min(end, start + high * step), step * stride


@rule("Slice")
def merge_slices(node: ir.Node, build: Rewriter) -> ir.Value:
    """Slice(Slice(x)) -> Slice(x)"""
    inner = absorbable(node.inputs[0], "Slice")
    cuts = cuts_of(inner, build)
    for axis, cut in cuts_of(node, build).items():
        cuts[axis] = _compose(cuts[axis], cut) if axis in cuts else cut
    return slice_of(arg(inner), cuts, build)


def _same_axis(a: ir.Node, b: ir.Node, build: Rewriter) -> bool:
    first, second = attribute(a, "axis", 0), attribute(b, "axis", 0)
    dims = build.known.about(a.outputs[0]).dims
    return bool(first == second or (dims is not None and abs(first - second) == len(dims)))


@rule("Concat")
def merge_concats(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """Concat(Concat(a, b), c) on one axis -> Concat(a, b, c)"""
    parts: list[ir.Value | None] = []
    for value in node.inputs:
        inner = producer(value, "Concat")
        nested = (
            value and inner and use_count(value) == 1 and inner.graph is node.graph and _same_axis(node, inner, build)
        )
        parts += inner.inputs if inner and nested else [value]
    return None if parts == list(node.inputs) else build.like(node, *parts)


@rule("Concat")
def cancel_split_and_concat(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """Concat(a, *Split(x), b), all parts in order on one axis -> Concat(a, x, b)"""
    inputs = list(node.inputs)
    for index, value in enumerate(inputs):
        split = producer(value, "Split")
        end = index + len(split.outputs) if split else index
        if split and inputs[index:end] == list(split.outputs) and _same_axis(node, split, build):
            return build.like(node, *inputs[:index], split.inputs[0], *inputs[end:])
    return None


@rule("Slice")
def pick_from_concat(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """A Slice of Concat(a, b) that takes exactly b -> b"""
    concat = made_by(node.inputs[0], "Concat")
    axis, cuts = axis_in(attribute(concat, "axis"), build.rank(node.inputs[0])), cuts_of(node, build)
    sizes = static(build.dims(part)[axis] for part in concat.inputs)
    if sizes is None or list(cuts) != [axis]:
        return None
    taken = slice_range(sum(sizes), *cuts[axis])
    spans = (range(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True))
    return next((part for part, span in zip(concat.inputs, spans, strict=True) if span == taken and span), None)


def _span(node: ir.Node, axis: int, size: int, build: Rewriter) -> range | None:
    """The run of an axis that the node takes, if it is a Slice that takes just that."""
    try:
        cuts = cuts_of(node, build) if is_op(node, "Slice") else {}
        return slice_range(size, *cuts[axis]) if list(cuts) == [axis] and cuts[axis][2] == 1 else None
    except Unproven:
        return None


@rule("Slice", phase=Phase.FOLD)
def split_instead_of_slices(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """Slices that take each part of one axis of x once -> Split(x)"""
    data, axis = arg(node), min(cuts_of(node, build), default=0)
    size = build.dims(data)[axis_in(axis, build.rank(data))]
    if not isinstance(size, int) or not _span(node, axis, size, build):
        return None
    readers = (reader for reader in (node, *build.later_readers(data)) if reader.inputs[0] is data)
    spans = {reader: span for reader in readers if (span := _span(reader, axis, size, build))}
    slices = sorted(spans, key=lambda reader: spans[reader].start)
    edges = [0, *(spans[reader].stop for reader in slices)]
    if len(slices) < 2 or edges != [*(spans[reader].start for reader in slices), size]:
        return None
    parts = dict(zip(slices, build.split(data, axis, [len(spans[reader]) for reader in slices]), strict=True))
    for reader in slices:
        if reader is not node:
            build.replace(reader.outputs[0], parts[reader])
    return parts[node]


@rule("Concat")
def merge_gathers(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """Concat(Gather(x, i), Gather(x, j)) on one axis, with constant vectors i and j -> Gather(x, Concat(i, j))"""
    gathers = [absorbable(value, "Gather") for value in node.inputs]
    data = gathers[0].inputs[0]
    if any(g.inputs[0] is not data or build.rank(g.inputs[1]) != 1 or not _same_axis(node, g, build) for g in gathers):
        return None
    return build.like(gathers[0], data, np.concatenate([array_of(g.inputs[1]) for g in gathers], dtype=np.int64))
