"""Computing now what does not depend on the inputs."""

import math

import numpy as np
import onnx_ir as ir

from onnxhone.model.arithmetic import steps
from onnxhone.model.graph import attribute, constant_tensor, is_op, subgraphs
from onnxhone.model.kernels import MOVES
from onnxhone.model.operands import Unproven, arg, tensor_of
from onnxhone.model.shapes.dims import static
from onnxhone.simplify.evaluate import evaluate, is_random
from onnxhone.simplify.matching import use_count
from onnxhone.simplify.registry import rule
from onnxhone.simplify.rewriter import Rewriter

_QUANTIZATION = ("DequantizeLinear", "DynamicQuantizeLinear", "QuantizeLinear")
# A few bytes of input can describe any amount of output, so only these are folded without knowing its size.
_BOUNDED = (*sorted(MOVES.keys() - {"Expand", "Gather"}), "Cast", "Compress", "Concat", "NonZero", "Split", "Unique")
_MOST_STEPS = 10**10  # Under a second.


@rule()
def fold_shape_values(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """Gather(Shape(x), i) and other arithmetic on sizes that are fixed -> a constant"""
    content = build.known.about(node.outputs[0]).content
    if content is None or is_op(node, "Identity") or not all(isinstance(entry, int) for entry in content.flat):
        return None
    return build.constant(content.astype(build.dtype(node.outputs[0]).numpy()))


def _keeps_weight_compact(node: ir.Node) -> bool:
    """Whether the node expands a weight that was stored narrow, or once for two uses, on purpose."""
    if is_op(node, "Cast"):
        stored, to = tensor_of(node.inputs[0]), ir.DataType(attribute(node, "to"))
        narrow = stored.dtype not in (ir.DataType.BOOL, ir.DataType.STRING) and stored.dtype.bitwidth <= 16
        return narrow and stored.size > 1 and to.is_floating_point() and to.bitwidth > stored.dtype.bitwidth
    if is_op(node, "Transpose"):
        return use_count(arg(node)) > 1 and tensor_of(node.inputs[0]).dtype.is_floating_point()
    return is_op(node, *_QUANTIZATION)


def _rounds_to_half(node: ir.Node, build: Rewriter) -> bool:
    """Whether the node computes a half-precision tensor, which a runtime may pass on with more digits."""
    facts = build.known.about(node.outputs[0])
    if facts.type is None or facts.type.dtype not in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16):
        return False
    return facts.dims not in ((), (1,)) and not is_op(
        node, *MOVES, "Cast", "Concat", "ConstantOfShape", "Split", "Tile"
    )


def _predicted_bytes(node: ir.Node, build: Rewriter) -> int | None:
    total = 0
    for value in filter(use_count, node.outputs):
        dims, dtype = build.known.about(value).dims, build.dtype(value)
        shape = None if dims is None else static(dims)
        if shape is None:
            return None
        total += math.ceil(math.prod(shape) * (1 if dtype == ir.DataType.STRING else dtype.itemsize))
    return total


@rule()
def fold_constants(node: ir.Node, build: Rewriter) -> list[ir.Value | None] | None:
    """A node whose inputs are all constants -> its outputs, unless that would bloat the file or undo quantization"""
    if not node.inputs or any(value is not None and constant_tensor(value) is None for value in node.inputs):
        return None
    if is_op(node, "Identity") or is_random(node) or any(True for _ in subgraphs(node)) or _keeps_weight_compact(node):
        return None
    size = _predicted_bytes(node, build)
    if (size is None and not is_op(node, *_BOUNDED)) or _rounds_to_half(node, build):
        return None
    if steps(node, build.known.sizes) > _MOST_STEPS:
        return None
    if size is not None:
        build.budget.check(size, node.inputs, folded=True)
    with build.budget.folding():
        results = zip(node.outputs, evaluate(node, build.opset), strict=False)
        constants = [
            build.constant(result) if result is not None and use_count(old) else None for old, result in results
        ]
    pairs = [(old, new) for old, new in zip(node.outputs, constants, strict=False) if new is not None]
    if any(new.dtype != build.dtype(old) for old, new in pairs):  # The runtime returns some types as raw bytes.
        raise Unproven
    build.budget.spend(sum(tensor_of(new).nbytes for _, new in pairs), node.inputs, folded=True)
    return constants


@rule("CastLike")
def resolve_cast_like(node: ir.Node, build: Rewriter) -> ir.Value:
    """CastLike(x, y) -> Cast(x, to=the type of y)"""
    return build.op("Cast", node.inputs[0], **node.attributes, to=int(build.dtype(node.inputs[1])))


@rule("Cast")
def fold_cast_into_fill(node: ir.Node, build: Rewriter) -> ir.Value | None:
    """Cast(ConstantOfShape(shape, c)) -> ConstantOfShape(shape, Cast(c))"""
    fill, to = arg(node).producer(), ir.DataType(attribute(node, "to"))
    if fill is None or not is_op(fill, "ConstantOfShape") or to == ir.DataType.STRING or to.numpy().isbuiltin != 1:
        return None
    element = attribute(fill, "value")
    before = np.zeros(1, np.float32) if element is None else element.numpy()
    with np.errstate(all="ignore"):
        after = before.astype(to.numpy())
    if to.numpy().kind not in "biuf" or after.item() != before.item():
        return None
    return build.op("ConstantOfShape", fill.inputs[0], value=ir.Tensor(after))
