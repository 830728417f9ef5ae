"""Which input axes of one name the graph forces to have one size.

A name alone proves nothing: exporters call both a query's and a passage's length "sequence", and runtimes take any two.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import suppress
from fractions import Fraction

import onnx_ir as ir

from onnxhone.model.graph import attribute, is_op
from onnxhone.model.operands import Unproven
from onnxhone.model.shapes.dims import Dims, Expr
from onnxhone.model.shapes.inference import Axis, Inference, namesakes

Powers = dict[Hashable, Fraction]  # Of the factors of a product that equals 1.


def _equal_products(node: ir.Node, known: Inference) -> tuple[Dims, Dims]:
    """Sizes whose products are equal, or else the node fails."""
    if is_op(node, "Reshape"):
        return known.dims(node.inputs[0]), known.dims(node.outputs[0])
    if not is_op(node, "Gemm", "MatMul"):
        raise Unproven
    left, right = known.dims(node.inputs[0]), known.dims(node.inputs[1])
    left, right = (
        dims[::-1] if attribute(node, flag) else dims for dims, flag in ((left, "transA"), (right, "transB"))
    )
    return left[-1:], right[-2:][:1]


def _factors(dims: Dims) -> tuple[int, Counter[Hashable]]:
    numbers, factors = [dim for dim in dims if isinstance(dim, int)], Counter[Hashable]()
    for dim in (dim for dim in dims if isinstance(dim, Expr)):
        if len(dim.terms) > 1:
            factors[dim] += 1
        else:
            numbers += dim.terms.values()
            factors.update(*dim.terms.keys())
    return math.prod(numbers), factors


def _ratio(left: Dims, right: Dims) -> Powers:
    (number, above), (other, below) = _factors(left), _factors(right)
    if number != other or not number:
        raise Unproven
    above.subtract(below)
    return {factor: Fraction(power) for factor, power in above.items() if power}


def _equations(graph: ir.Graph, known: Inference) -> Iterator[Powers]:
    """Of the main graph alone, since a body may never run."""
    for node in graph:
        with suppress(Unproven):
            yield _ratio(*_equal_products(node, known))


def _remainder(powers: Powers, basis: dict[Hashable, Powers]) -> Powers:
    """What the equations of the basis, each under the factor that it eliminates, leave unexplained."""
    for factor, row in basis.items():
        if factor in powers:
            times = powers[factor] / row[factor]
            powers = {key: left for key in powers | row if (left := powers.get(key, 0) - times * row.get(key, 0))}
    return powers


def forced_axes(model: ir.Model) -> dict[Axis, Axis]:
    """Each such axis, with the earlier one that it equals."""
    groups = [axes for axes in namesakes(model).values() if len(axes) > 1]
    same: dict[Axis, Axis] = {}
    while any(axis not in same for axes in groups for axis in axes[1:]):
        known, basis = Inference(model, same), dict[Hashable, Powers]()
        known.graph(model.graph)
        for equation in _equations(model.graph, known):
            if row := _remainder(equation, basis):
                basis[next(iter(row))] = row
        found = {}
        for axes in groups:
            firsts: dict[Hashable, Axis] = {}
            for value, index in (axis for axis in axes if axis not in same):
                size = _remainder({str(known.dims(value)[index]): Fraction(1)}, basis)
                if (first := firsts.setdefault(frozenset(size.items()), (value, index))) != (value, index):
                    found[value, index] = first
        if not found:
            break
        same |= found
    return same
