"""The lowerings that targets ask for by name: other writers for some layers, and rewrites of what is left in float.

Two are choices within a writer. With DEQUANTIZE_WEIGHTS, storage.py widens by DequantizeLinear and not by Cast and Mul.
With MULTIPLY_CODES, static.py writes a product as a MatMulInteger. DECLARE_SHAPES holds for files without a plan too.
"""

import numpy as np
import onnx_ir as ir

from onnxhone.model.graph import attribute, is_op
from onnxhone.precision.emit import npu, storage, symmetric
from onnxhone.precision.emit.editing import set_operand, take_over
from onnxhone.precision.emit.emitter import Emitter
from onnxhone.simplify.residuals import is_normalized_sum
from onnxhone.targets.rules import pools_floats_after_quantize
from onnxhone.targets.target import Lowering

_SOFTMAX_ON_ONE_AXIS = 13
_SUM_BROADCASTS = 8
_LONG_ROW = 64  # From here on the kernel is the faster.


def _sum_residual(emit: Emitter, node: ir.Node) -> None:
    """Add and LayerNormalization would be fused into a kernel that takes three times as long as the two."""
    if is_normalized_sum(node) and node.outputs[0].dtype == ir.DataType.FLOAT and emit.opset >= _SUM_BROADCASTS:
        node.op_type = "Sum"


def _spell_out_softmax(emit: Emitter, node: ir.Node) -> None:
    """Over a short outer axis, the kernel transposes twice and works on rows too short to vectorize."""
    scores = node.inputs[0] if is_op(node, "Softmax") and node.outputs[0].dtype == ir.DataType.FLOAT else None
    if scores is None or not scores.shape or emit.opset < _SOFTMAX_ON_ONE_AXIS:
        return
    length, *inner = scores.shape[(axis := attribute(node, "axis", -1)) :]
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


def _detach_float_pool(emit: Emitter, node: ir.Node) -> None:
    """OpenCV 5 looks for a Q along first inputs, so adding the pool's input to a zero ends its search."""
    if node.graph is emit.model.graph and pools_floats_after_quantize(node):
        set_operand(node, 0, emit.before(node).op("Add", emit.constant(np.float32(0), "zero"), node.inputs[0]))


STATIC_WRITERS = {
    Lowering.QUANTIZE_EVERY_NODE: npu.write_every_node,
    Lowering.SYMMETRIC_INPUTS: symmetric.write_symmetric,
}
# For float layers with narrow weights, by their kind.
WRITERS = {
    "product": {Lowering.CONVOLVE_PRODUCTS: storage.write_pointwise},
    "lookup": dict.fromkeys((Lowering.DEQUANTIZE_TABLES, Lowering.WIDEN_TABLES), storage.write_stored),
}
# Each is shown every node, once the layers are written. Those for speed show only beside narrow layers.
REWRITES = {Lowering.DETACH_FLOAT_POOLS: _detach_float_pool}
SPEED_UPS = {Lowering.SUM_RESIDUALS: _sum_residual, Lowering.SPELL_OUT_SOFTMAX: _spell_out_softmax}
