"""Branches and loops whose course is known."""

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxhone.model.graph import all_nodes, attribute, is_op, name_of, producer, subgraphs
from onnxhone.model.operands import arg, never_stops_early, scalar_of
from onnxhone.simplify.evaluate import is_random
from onnxhone.simplify.matching import made_by, use_count
from onnxhone.simplify.registry import rule
from onnxhone.simplify.rewriter import Rewriter

_MAX_UNROLLED_NODES = 64
_BRANCHES = ("then_branch", "else_branch")


def _retested(node: ir.Node, test: ir.Value, build: Rewriter, swap: bool) -> list[ir.Value]:
    """The If on another condition. Its bodies move to the new node."""
    bodies = [node.attributes.pop(name).value for name in _BRANCHES]
    branches = dict(zip(_BRANCHES, bodies[::-1] if swap else bodies, strict=True))
    return list(build.node("If", test, outputs=len(node.outputs), **branches).outputs)


@rule("If")
def inline_decided_branch(node: ir.Node, build: Rewriter) -> list[ir.Value]:
    """If(constant) -> the nodes of the branch taken"""
    return build.inline(attribute(node, "then_branch" if scalar_of(node.inputs[0]) else "else_branch"), {})


@rule("If")
def swap_negated_branches(node: ir.Node, build: Rewriter) -> list[ir.Value]:
    """If(Not(c), a, b) -> If(c, b, a)"""
    return _retested(node, arg(made_by(node.inputs[0], "Not")), build, swap=True)


@rule("If")
def branch_on_what_chose_the_rank(node: ir.Node, build: Rewriter) -> list[ir.Value] | None:
    """If(rank(y) == n), where y comes from an If(c) with only one branch of that rank -> If(c)"""
    equal = made_by(node.inputs[0], "Equal")
    shape = made_by(made_by(equal.inputs[0], "Size").inputs[0], "Shape")
    chooser = producer(shape.inputs[0], "If")
    if chooser is None or shape.attributes:
        return None
    index, rank = chooser.outputs.index(arg(shape)), scalar_of(equal.inputs[1])
    then, otherwise = (build.rank(attribute(chooser, name).outputs[index]) == rank for name in _BRANCHES)
    return None if then == otherwise else _retested(node, arg(chooser), build, swap=otherwise)


@rule("If")
def merge_ifs(node: ir.Node, build: Rewriter) -> list[ir.Value] | None:
    """Two Ifs on one condition, where nothing between them reads the first -> one If"""
    inside = {inner for body in subgraphs(node) for inner in all_nodes(body)}
    others = (other for other in arg(node).consumers() if other is not node and other.graph is node.graph)
    for first in sorted(filter(build.is_behind, others), key=lambda other: name_of(other.outputs[0])):
        readers = {value: set(value.consumers()) - inside for value in first.outputs}
        if not is_op(first, "If") or any(build.is_behind(reader) for found in readers.values() for reader in found):
            continue
        kept = [value for value in first.outputs if readers[value] or value.is_graph_output()]
        branches: dict[str, Any] = {name: _joined(first, node, name, kept, build) for name in _BRANCHES}
        merged = build.node("If", node.inputs[0], outputs=len(kept) + len(node.outputs), **branches)
        for old, new in zip(kept, merged.outputs, strict=False):
            build.replace(old, new)
        return list(merged.outputs[len(kept) :])
    return None


def _joined(first: ir.Node, second: ir.Node, branch: str, kept: list[ir.Value], build: Rewriter) -> ir.Graph:
    """One branch of both nodes, giving the `kept` outputs of the first and then all those of the second."""
    inner = build.body(attribute(second, branch).name)
    bound = dict(zip(first.outputs, inner.inline(attribute(first, branch), {}), strict=True))
    for value in [bound[value] for value in kept] + inner.inline(attribute(second, branch), bound):
        inner.graph.outputs.append(inner.op("Identity", value))
        inner.graph.outputs[-1].type = value.type
    return inner.graph


@rule("Loop")
def unroll_short_loop(node: ir.Node, build: Rewriter) -> list[ir.Value] | None:
    """A Loop of a few iterations that cannot stop early -> its body, repeated"""
    body, trips = attribute(node, "body"), int(scalar_of(node.inputs[0]))
    nodes, carried = list(all_nodes(body)), [arg(node, index) for index in range(2, len(node.inputs))]
    if not 0 < trips * max(len(nodes), 1) <= _MAX_UNROLLED_NODES or not never_stops_early(node):
        return None
    # Copies of a seeded generator would all draw the same numbers, and a custom operator may keep state too.
    if any(is_random(inner) or inner.domain for inner in nodes):
        return None
    if any(type(value.type) is not ir.TensorType for value in body.inputs[2:]):  # Loop wraps optionals by itself.
        return None
    counter, condition = body.inputs[:2]
    if use_count(counter) and counter.shape is None:
        return None
    if any(use.node is not body.outputs[0].producer() for use in condition.uses()) or condition in body.outputs[1:]:
        return None
    rows: list[list[ir.Value]] = []
    for trip in range(trips):
        index = build.constant(np.full([1] * len(counter.shape or ()), trip, np.int64))
        inputs = [index, build.constant(np.array(True)), *carried]
        outputs = build.inline(body, dict(zip(body.inputs, inputs, strict=True)))[1:]
        carried = outputs[: len(carried)]
        rows.append([build.along("Unsqueeze", value, [0]) for value in outputs[len(carried) :]])
    return carried + [build.op("Concat", *column, axis=0) for column in zip(*rows, strict=True)]
