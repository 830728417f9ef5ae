"""Reshape and its kin, and the arithmetic that computes their targets."""

import numpy as np
import onnx_ir as ir

from onnxhone.model.graph import attribute, constant_tensor, is_op, producer
from onnxhone.model.operands import Unproven, arg, array_of, axes_in, ints
from onnxhone.model.operators import VIEWS
from onnxhone.model.shapes.dims import Dim, Dims, static
from onnxhone.model.shapes.layout import squeezed_axes
from onnxhone.model.shapes.operators import POINTWISE
from onnxhone.simplify.matching import absorbable, is_private, made_by
from onnxhone.simplify.registry import rule
from onnxhone.simplify.rewriter import Rewriter


def constant_target(source: Dims | None, result: Dims, wildcard: int | None = None) -> list[int]:
    """A Reshape target that gives `result` at every size, keeping a -1 at `wildcard` unless a 0 can stand there."""
    target = []
    for axis, dim in enumerate(result):
        if isinstance(dim, int):
            target.append(-1 if axis == wildcard or dim == 0 else dim)
        else:
            target.append(0 if source is not None and source[axis : axis + 1] == (dim,) else -1)
    # Beside a size that may be 0, -1 has no answer. That is a new fault unless the model had it too.
    if target.count(-1) > 1 or (-1 in target and 0 in target and target.index(-1) != wildcard):
        raise Unproven
    return target


def wildcard_of(node: ir.Node, build: Rewriter) -> int | None:
    entries = build.known.entries(node.inputs[1])
    return entries.index(-1) if -1 in entries else None


def _extra_ones(short: Dims, long: Dims) -> list[int]:
    """The axes of size 1 without which `long` is `short`."""
    axes, rest = [], list(short)
    for axis, dim in enumerate(long):
        if rest[:1] == [dim]:
            rest.pop(0)
        elif dim == 1:
            axes.append(axis)
        else:
            raise Unproven
    if rest:
        raise Unproven
    return axes


def _with_ones_changed(data: ir.Value, source: Dims, result: Dims, build: Rewriter) -> ir.Value:
    """`data`, of the shape `source`, in the shape `result`, by at most one Squeeze or Unsqueeze."""
    if source == result:
        return data
    if len(source) < len(result):
        return build.along("Unsqueeze", data, _extra_ones(source, result))
    return build.along("Squeeze", data, _extra_ones(result, source))


@rule("Reshape")
def make_reshape_target_constant(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """Reshape(x, Concat(Shape(x)[0], 12, 64)) -> Reshape(x, [0, 12, 64]), with 0 and -1 for the dynamic sizes"""
    if constant_tensor(node.inputs[1]) is not None:
        return None
    source = build.known.about(node.inputs[0]).dims
    return build.reshape(arg(node), constant_target(source, build.dims(node.outputs[0]), wildcard_of(node, build)))


@rule("Reshape")
def squeeze_instead_of_reshape(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """A Reshape to a computed target that only adds or only drops axes of size 1 -> Unsqueeze or Squeeze"""
    if constant_tensor(node.inputs[1]) is not None:
        return None
    return _with_ones_changed(arg(node), build.dims(node.inputs[0]), build.dims(node.outputs[0]), build)


@rule("Reshape")
def spell_out_reshape_target(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """Reshape(x, [0, -1]) -> Reshape(x, [1, 512]), only when the input shapes were fixed on request"""
    if not build.fixed_shapes:
        return None
    sizes = static(build.dims(node.outputs[0]))
    return build.reshape(arg(node), sizes) if sizes and all(sizes) and sizes != ints(node, "shape", 1) else None


@rule(*VIEWS)
def cancel_views(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """Two of Reshape, Flatten, Squeeze and Unsqueeze that end in the shape of x -> x"""
    data = arg(made_by(node.inputs[0], *VIEWS))
    return data if build.dims(data) == build.dims(node.outputs[0]) else None


@rule("Reshape")
def merge_reshapes(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """Reshape(Reshape, Flatten, Squeeze or Unsqueeze of x, target) -> Reshape(x, target)"""
    data = arg(made_by(node.inputs[0], *VIEWS))
    entries: list[Dim | None] = [] if attribute(node, "allowzero", 0) else build.known.entries(node.inputs[1])
    # An entry that is 0, now or at some size, copies a size of the Reshape's own input.
    copying = [axis for axis, entry in enumerate(entries) if entry == 0 or not isinstance(entry, int)]
    if all(build.dims(data)[axis : axis + 1] == build.dims(node.inputs[0])[axis : axis + 1] for axis in copying):
        return build.like(node, data, node.inputs[1])
    return build.reshape(data, constant_target(build.dims(data), build.dims(node.outputs[0]), wildcard_of(node, build)))


@rule("Flatten", "Squeeze", "Unsqueeze")
def fold_view_into_reshape(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """Squeeze, Unsqueeze or Flatten of Reshape(x) -> Reshape(x), with its -1 kept"""
    inner = absorbable(node.inputs[0], "Reshape")
    target, dims = ints(inner, "shape", 1) or [], build.dims(node.inputs[0])
    if 0 in target and (attribute(inner, "allowzero", 0) or static(dims) is not None):
        return None
    wildcard = target.index(-1) if -1 in target else None
    if wildcard is not None:
        if is_op(node, "Flatten"):
            wildcard = int(wildcard >= attribute(node, "axis", 1) + len(dims) * (attribute(node, "axis", 1) < 0))
        elif is_op(node, "Squeeze"):
            kept = [axis for axis in range(len(dims)) if axis not in squeezed_axes(node, dims)]
            wildcard = kept.index(wildcard) if wildcard in kept else None
        else:
            rank = build.rank(node.outputs[0])
            added = axes_in(ints(node, "axes", 1) or (), rank)
            wildcard = [axis for axis in range(rank) if axis not in added][wildcard]
    source = build.known.about(inner.inputs[0]).dims
    return build.reshape(arg(inner), constant_target(source, build.dims(node.outputs[0]), wildcard))


def _follow_axes(node: ir.Node, labels: list[int | None], build: Rewriter) -> list[int | None]:
    """Which axis of the first input lies at each position after a Squeeze or Unsqueeze; None for a new one."""
    if is_op(node, "Squeeze"):
        gone = squeezed_axes(node, build.dims(node.inputs[0]))
        return [label for axis, label in enumerate(labels) if axis not in gone]
    added, rest = ints(node, "axes", 1) or [], iter(labels)
    rank = len(labels) + len(added)
    return [None if axis in axes_in(added, rank) else next(rest) for axis in range(rank)]


@rule("Squeeze", "Unsqueeze")
def merge_squeezes(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """Two of Squeeze and Unsqueeze -> one, or none"""
    inner = made_by(node.inputs[0], "Squeeze", "Unsqueeze")
    data, rank = arg(inner), build.rank(inner.inputs[0])
    labels = _follow_axes(node, _follow_axes(inner, list(range(rank)), build), build)
    # What a Squeeze drops has size 1, whatever it is called.
    source = tuple(dim if axis in labels else 1 for axis, dim in enumerate(build.dims(data)))
    return _with_ones_changed(data, source, build.dims(node.outputs[0]), build)


@rule(*VIEWS)
def cancel_views_around_pointwise(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """Reshape(Relu(Reshape(x))), back to the shape of x -> Relu(x), and likewise other pointwise chains"""
    chain, value = [], arg(node)
    while (step := producer(value, *POINTWISE)) is not None and is_private(value):
        chain.append(step)
        value = arg(step)
    data = arg(made_by(value, *VIEWS))
    if not chain or build.dims(data) != build.dims(node.outputs[0]):
        return None
    for step in reversed(chain):
        data = build.like(step, data, *step.inputs[1:])
    return data


@rule("Reshape", "Unsqueeze")
def gather_as_vector(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """Unsqueeze(Gather(vector, i)) -> Gather(vector, [i])"""
    gather = absorbable(node.inputs[0], "Gather")
    if build.rank(gather.inputs[0]) != 1 or build.rank(gather.inputs[1]) or build.dims(node.outputs[0]) != (1,):
        return None
    return build.like(gather, gather.inputs[0], np.reshape(array_of(gather.inputs[1]), 1))
