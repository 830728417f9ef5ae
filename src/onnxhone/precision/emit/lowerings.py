"""Equivalent float nodes that ONNX Runtime's CPU runs faster. They show once the weighted layers are quick."""

import onnx_ir as ir

from onnxhone.model.graph import all_nodes, attribute, is_op
from onnxhone.precision.emit.editing import take_over
from onnxhone.precision.emit.emitter import Emitter
from onnxhone.simplify.residuals import is_normalized_sum

_SOFTMAX_ON_ONE_AXIS = 13
_SUM_BROADCASTS = 8
_LONG_ROW = 64


def _keep_residual_apart(emit: Emitter, node: ir.Node) -> None:
    """Add and LayerNormalization would be fused into a kernel that takes three times as long as the two."""
    if is_normalized_sum(node) and emit.opset >= _SUM_BROADCASTS:
        node.op_type = "Sum"


def _spell_out_softmax(emit: Emitter, node: ir.Node) -> None:
    """Over a short outer axis, the kernel transposes twice and works on rows too short to vectorize."""
    scores, axis = node.inputs[0], attribute(node, "axis", -1)
    if scores is None or not scores.shape or emit.opset < _SOFTMAX_ON_ONE_AXIS:
        return
    length, *inner = scores.shape[axis:]
    if (
        inner
        and isinstance(length, int)
        and 0 < length < _LONG_ROW
        and not all(isinstance(n, int) and n < 16 for n in inner)
    ):
        build = emit.before(node)
        odds = build.op("Exp", build.op("Sub", scores, build.with_axes("ReduceMax", scores, [axis], emit.opset)))
        take_over(
            node.outputs[0], build.op("Div", odds, build.with_axes("ReduceSum", odds, [axis], emit.opset)), emit.names
        )


_REWRITES = {"Add": _keep_residual_apart, "Softmax": _spell_out_softmax}


def tune(emit: Emitter) -> None:
    for node in list(all_nodes(emit.model.graph)):
        if is_op(node, *_REWRITES) and node.outputs[0].dtype == ir.DataType.FLOAT:
            _REWRITES[node.op_type](emit, node)
