"""Layout changes, each of which copies a whole tensor."""

import onnx_ir as ir

from onnxhone.model.graph import attribute, is_op, producer
from onnxhone.model.operands import Unproven, arg, ints
from onnxhone.model.operators import VIEWS
from onnxhone.model.shapes.dims import Dims, static
from onnxhone.model.shapes.operators import POINTWISE
from onnxhone.simplify.matching import absorbable, is_private, made_by
from onnxhone.simplify.registry import Phase, rule
from onnxhone.simplify.rewriter import Rewriter
from onnxhone.simplify.rules.views import constant_target


def permutation(node: ir.Node, build: Rewriter) -> list[int]:
    perm = list(attribute(node, "perm") or range(build.rank(node.inputs[0]))[::-1])
    if sorted(perm) != list(range(len(perm))):
        raise Unproven
    return perm


def _keeps_order(perm: list[int], dims: Dims) -> bool:
    order = [axis for axis in perm if dims[axis : axis + 1] != (1,)]
    return order == sorted(order)


def _moves_no_data(node: ir.Node, build: Rewriter) -> bool:
    return _keeps_order(permutation(node, build), build.dims(node.inputs[0]))


@rule("Transpose")
def merge_transposes(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """Transpose(Transpose(x, p), q) -> Transpose(x, p[q])"""
    inner = made_by(node.inputs[0], "Transpose")
    first, second = permutation(inner, build), permutation(node, build)
    if len(first) != len(second):
        return None
    return build.op("Transpose", inner.inputs[0], perm=[first[axis] for axis in second])


@rule("Transpose")
def merge_transposes_across_pointwise(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """Transpose(Relu(Transpose(x, p)), q) -> Relu(Transpose(x, p[q])), and likewise other pointwise chains"""
    chain, value = [], arg(node)
    while (step := producer(value, *POINTWISE)) is not None and is_private(value):
        chain.append(step)
        value = arg(step)
    made_by(value, "Transpose")
    if not chain:
        return None
    data = build.like(node, value)
    for step in reversed(chain):
        data = build.like(step, data, *step.inputs[1:])
    return data


@rule(*POINTWISE)
def sink_transpose(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """Relu(Transpose(x)), which a Transpose and others read -> Transpose(Relu(x)), so that the two can merge"""
    inner, readers = absorbable(node.inputs[0], "Transpose"), node.outputs[0].consumers()
    if len(readers) < 2 or not any(is_op(reader, "Transpose") for reader in readers):
        return None
    return build.like(inner, build.like(node, inner.inputs[0], *node.inputs[1:]))


def _transposed_for_free(value: ir.Value | None, perm: list[int], build: Rewriter) -> ir.Value:
    """An existing value that broadcasts as the operand would after the Transpose."""
    dims = build.dims(value)
    if value is not None and len(dims) <= len(perm) and not _long_axes(dims):
        return value
    source = made_by(value, "Transpose", *VIEWS)
    if len(dims) == len(perm):
        if is_op(source, "Transpose"):
            fits = [permutation(source, build)[axis] for axis in perm] == sorted(perm)
        else:
            fits = _keeps_order(perm, dims) and build.dims(source.inputs[0]) == tuple(dims[axis] for axis in perm)
        if fits:
            return arg(source)
    raise Unproven


@rule("Transpose")
def cancel_transposes_around_arithmetic(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """Transpose(Transpose(x) * y), back to the order of x -> x * y, if y needs no Transpose; likewise + - /"""
    inner, perm = absorbable(node.inputs[0], "Add", "Div", "Mul", "Sub"), permutation(node, build)
    if not any(producer(value, "Transpose") and build.rank(value) == len(perm) for value in inner.inputs):
        return None
    return build.like(inner, *(_transposed_for_free(value, perm, build) for value in inner.inputs))


@rule("Reshape")
def absorb_trivial_transpose(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """Reshape(Transpose(x)), where only axes of size 1 move -> Reshape(x)"""
    inner = made_by(node.inputs[0], "Transpose")
    copies = 0 in (ints(node, "shape", 1) or ()) and not attribute(node, "allowzero", 0)
    return build.like(node, inner.inputs[0], node.inputs[1]) if _moves_no_data(inner, build) and not copies else None


@rule("Transpose")
def reshape_instead_of_transpose(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """Transpose(Reshape(x)), where only axes of size 1 move -> Reshape(x)"""
    inner = absorbable(node.inputs[0], "Reshape")
    target = ints(inner, "shape", 1) or []
    if 0 in target or not _moves_no_data(node, build):
        return None
    return build.reshape(arg(inner), [target[axis] for axis in permutation(node, build)])


def _long_axes(dims: Dims) -> list[int]:
    return [axis for axis, dim in enumerate(dims) if dim != 1]


@rule("Transpose", phase=Phase.FOLD)
def merge_transposes_across_view(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """Transpose(Squeeze(Transpose(x))) -> Squeeze(Transpose(x)), and likewise other views that only change 1s"""
    view = absorbable(node.inputs[0], *VIEWS)
    inner = absorbable(view.inputs[0], "Transpose")
    before, after, result = build.dims(view.inputs[0]), build.dims(node.inputs[0]), build.dims(node.outputs[0])
    if [dim for dim in before if dim != 1] != [dim for dim in after if dim != 1]:
        return None
    first = permutation(inner, build)
    source_of = dict(zip(_long_axes(after), (first[axis] for axis in _long_axes(before)), strict=True))
    order = [source_of[axis] for axis in permutation(node, build) if axis in source_of]
    source, moved = build.dims(inner.inputs[0]), iter(order)
    perm = [axis if dim == 1 else next(moved) for axis, dim in enumerate(source)]
    # A fixed-size model may be run at other sizes, which its longest axis is likeliest to take up.
    sizes = static(result)
    wildcard = sizes.index(max(sizes)) if sizes and all(sizes) else None
    target = constant_target(tuple(source[axis] for axis in perm), result, wildcard)
    return build.reshape(build.op("Transpose", inner.inputs[0], perm=perm), target)
