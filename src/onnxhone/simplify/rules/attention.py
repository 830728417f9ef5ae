"""The work around the products of attention, which in a decoder grows with its cache."""

from contextlib import suppress

import numpy as np
import onnx_ir as ir

from onnxhone.model.graph import RUNTIME_DOMAIN, attribute, constant, is_op, producer
from onnxhone.model.operands import Unproven, arg, axis_in, scalar_of
from onnxhone.model.shapes.axes import axes_behind
from onnxhone.simplify.matching import absorbable, either_way, made_by, with_constant
from onnxhone.simplify.registry import Phase, rule
from onnxhone.simplify.rewriter import Rewriter
from onnxhone.simplify.rules.transposes import permutation

_MOST_STEPS = 12  # From a rotation's cosines back to their angles.


def _scaled(value: ir.Value | None, build: Rewriter) -> tuple[ir.Value, float]:
    """x and a, where the value is x * a for a moderate number a, and only one node reads it."""
    data, scale = with_constant(absorbable(value, "Mul"))
    is_plain = build.dtype(data) == ir.DataType.FLOAT and build.rank(scale) <= build.rank(data)
    if not is_plain or not 2**-10 < abs(scalar_of(scale)) < 2**10:
        raise Unproven
    return data, scalar_of(scale)


@rule("MatMul", phase=Phase.FOLD)
def scale_queries_only(node: ir.Node, build: Rewriter) -> ir.Value:
    """MatMul(q * a, k * b) -> MatMul(q * (a * b), k)"""
    (queries, first), (keys, second) = (_scaled(value, build) for value in node.inputs)
    return build.op("MatMul", build.op("Mul", queries, np.float32(first * second)), keys)


def _unrepeated(value: ir.Value | None, build: Rewriter) -> ir.Value:
    """x, where the value has each of the heads of x several times in a row."""
    repeat = made_by(made_by(value, "Reshape").inputs[0], "Expand", "Tile")
    data = arg(made_by(repeat.inputs[0], "Reshape", "Unsqueeze"))
    dims, repeated = build.dims(data), build.dims(repeat.outputs[0])
    if len(dims) != 4 or len(repeated) != 5 or not isinstance(dims[1] * repeated[2], int):
        raise Unproven
    (batch, heads, *rest), times = dims, repeated[2]
    wanted = (batch, heads, 1, *rest), (batch, heads, times, *rest), (batch, heads * times, *rest)
    if (build.dims(repeat.inputs[0]), repeated, build.dims(value)) != wanted:
        raise Unproven
    return data


@rule("MatMul", phase=Phase.FOLD)
def group_queries(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """MatMul(q, k with each head repeated) -> MatMul(q with the rows of each group of heads stacked, k)"""
    left, turn = arg(node), producer(node.inputs[1], "Transpose")
    shared = _unrepeated(turn.inputs[0] if turn else node.inputs[1], build)
    groups, heads = build.dims(shared)[1], build.dims(node.inputs[1])[1]
    if build.rank(left) != 4 or build.dims(left)[1] != heads or (turn and permutation(turn, build) != [0, 1, 3, 2]):
        return None
    assert isinstance(groups, int) and isinstance(heads, int)
    scale = None
    with suppress(Unproven):  # Runtimes fuse a scale that is next to the product.
        left, scale = _scaled(left, build)
    stacked = build.reshape(left, [0, groups, -1, 0])
    stacked = stacked if scale is None else build.op("Mul", stacked, np.float32(scale))
    return build.reshape(build.op("MatMul", stacked, build.like(turn, shared) if turn else shared), [0, heads, -1, 0])


def _is_on_axis(node: ir.Node, axis: int, build: Rewriter) -> bool:
    return axis_in(attribute(node, "axis", 0), build.rank(node.outputs[0])) == axis


def _has_equal_halves(value: ir.Value, axis: int, build: Rewriter, steps: int = _MOST_STEPS) -> bool:
    if (table := constant(value)) is not None:
        low, high = np.array_split(table, 2, axis)
        return np.array_equal(low, high)
    node = value.producer()
    if node is None or not steps:
        return False
    if is_op(node, "Concat") and _is_on_axis(node, axis, build):
        return len(node.inputs) == 2 and node.inputs[0] is node.inputs[1]
    behind = axes_behind(node, axis, build.known).items()
    return all(_has_equal_halves(arg(node, slot), at, build, steps - 1) for slot, at in behind)


def _quarter_turned(value: ir.Value, build: Rewriter) -> ir.Value:
    """x, where the value is Concat(-high, low) of the two halves of the last of its four axes."""
    concat = absorbable(value, "Concat")
    split = made_by(concat.inputs[-1], "Split")
    halves = [concat.inputs[-1], absorbable(concat.inputs[0], "Neg").inputs[0]]
    is_even = build.dims(halves[0]) == build.dims(halves[1]) and len(concat.inputs) == 2
    if list(split.outputs) != halves or not is_even or not all(_is_on_axis(each, 3, build) for each in (concat, split)):
        raise Unproven
    return arg(split)


def _rotation(node: ir.Node, build: Rewriter) -> tuple[ir.Value, ir.Value, ir.Value]:
    """What the Add rotates, with the cosines and the sines."""
    for first, second in either_way(node):
        straight = dict(either_way(absorbable(first, "Mul")))
        for turned, sines in either_way(absorbable(second, "Mul")):
            if producer(turned, "Concat") and (data := _quarter_turned(turned, build)) in straight:
                return data, straight[data], sines
    raise Unproven


@rule("Add", phase=Phase.FOLD, opset=11, optional=True)
def fuse_rotary_embedding(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """x * cos + Concat(-high, low) * sin, of the halves of x -> ONNX Runtime's RotaryEmbedding, for its targets"""
    data, *waves = _rotation(node, build)
    width = build.dims(data)[-1]
    if build.rank(data) != 4 or build.dtype(data) != ir.DataType.FLOAT or not isinstance(width, int):
        return None
    if any(own == 1 != whole for own, whole in zip(build.dims(data), build.dims(node.outputs[0]), strict=False)):
        return None
    for wave in waves:
        dims = (1, 1, 1, *build.dims(wave))
        is_shared = build.rank(wave) <= 4 and dims[-3] == 1 and dims[-1] == width  # By all heads.
        if not is_shared or not _has_equal_halves(wave, build.rank(wave) - 1, build):
            return None
    # The tables get a row for each token, so the positions may be anything. Layers share all this, as duplicates.
    tokens = build.op("Gather", build.op("Shape", data), np.array([0, 2], np.int64))
    shape = build.op("Gather", build.op("Concat", tokens, np.ones(1, np.int64), axis=0), np.array([0, 2, 1, 2]))
    half = (np.array([number], np.int64) for number in (0, width // 2, -1))
    bounds = list(map(build.constant, half))
    tables = [
        build.reshape(build.op("Expand", build.op("Slice", wave, *bounds), shape), [-1, width // 2]) for wave in waves
    ]
    rows = build.op("Range", np.int64(0), build.op("ReduceProd", tokens, keepdims=0), np.int64(1))
    return build.op("RotaryEmbedding", data, build.op("Reshape", rows, tokens), *tables, domain=RUNTIME_DOMAIN)
