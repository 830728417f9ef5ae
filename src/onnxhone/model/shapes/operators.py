"""Output types and shapes of the common operators. The rest are left to ONNX's own inference."""

from collections.abc import Callable

import onnx_ir as ir

from onnxhone.model.graph import attribute, operand
from onnxhone.model.operands import Unproven, array_of, axes_in, ints
from onnxhone.model.shapes.dims import Dim, Dims, product
from onnxhone.model.shapes.facts import Facts, Knowledge
from onnxhone.model.shapes.layout import LAYOUT_SHAPES, split_shapes


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Each element of the result depends only on the same element of the first input.
POINTWISE = _names(
    "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Ceil Celu Clip Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid "
    "HardSwish IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus "
    "Softsign Sqrt Swish Tan Tanh ThresholdedRelu"
)
COMPARISONS = _names("Equal Greater GreaterOrEqual Less LessOrEqual")
BROADCASTING = COMPARISONS | _names(
    "Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Max Mean Min Mod Mul Or Pow Sub Sum Where Xor"
)
REDUCTIONS = _names(
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare"
)
_SHAPE_KEEPING = POINTWISE | _names(
    "BatchNormalization CastLike CumSum Dropout GroupNormalization Hardmax Identity InstanceNormalization "
    "LayerNormalization LogSoftmax LpNormalization LRN PRelu ScatterElements ScatterND SimplifiedLayerNormalization "
    "Softmax Trilu"
)
_TYPES = {op: ir.TensorType(dtype) for dtype, ops in (
    (ir.DataType.BOOL, (*COMPARISONS, "IsInf", "IsNaN")), (ir.DataType.INT64, ("Shape", "Size"))
) for op in ops}  # fmt: skip


def _broadcast(node: ir.Node, known: Knowledge) -> Dims | None:
    shapes = [dims for value in node.inputs if (dims := known.about(value).dims) is not None]
    return known.symbols.broadcast_shapes(*shapes) if len(shapes) == len(node.inputs) else None


def reduced_axes(node: ir.Node, rank: int) -> list[int]:
    axes = ints(node, "axes", 1)
    return axes_in(axes or ([] if attribute(node, "noop_with_empty_axes", 0) else range(rank)), rank)


def _reduce(node: ir.Node, known: Knowledge) -> Dims:
    dims = known.dims(node.inputs[0])
    axes, keeps = reduced_axes(node, len(dims)), attribute(node, "keepdims", 1)
    return tuple(1 if axis in axes else dim for axis, dim in enumerate(dims) if keeps or axis not in axes)


def _matmul(node: ir.Node, known: Knowledge) -> Dims:
    left, right = known.dims(node.inputs[0]), known.dims(node.inputs[1])
    columns = right[-1:] if len(right) > 1 else ()
    return known.symbols.broadcast_shapes(left[:-2], right[:-2]) + left[-2:-1] + columns


def gemm_shape(node: ir.Node, known: Knowledge) -> Dims:
    left, right = known.dims(node.inputs[0]), known.dims(node.inputs[1])
    return left[1 if attribute(node, "transA", 0) else 0], right[0 if attribute(node, "transB", 0) else 1]


def _windows(node: ir.Node, sizes: Dims, kernel: Dims, known: Knowledge) -> Dims:
    rank, padding = len(kernel), attribute(node, "auto_pad", "NOTSET")
    strides, dilations = (attribute(node, name) or [1] * rank for name in ("strides", "dilations"))
    pads = (attribute(node, "pads") if padding == "NOTSET" else None) or [0] * 2 * rank
    counts: list[Dim] = []
    for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        room = size + pads[axis] + pads[axis + rank] - (kernel[axis] - 1) * dilations[axis] - 1
        count = known.symbols.floor_divide(size - 1 if padding.startswith("SAME") else room, stride) + 1
        if attribute(node, "ceil_mode", 0):
            count = known.symbols.floor_divide(room + (stride - 1), stride) + 1
        # Runtimes differ on windows that overhang the input, and on dilated pools with automatic padding.
        overhangs = isinstance(room, int) and room < 0 and not padding.startswith("SAME")
        if attribute(node, "ceil_mode", 0):
            start = (count - 1) * stride - pads[axis] - size
            overhangs |= padding != "NOTSET" or not isinstance(start, int) or start >= 0
        doubtful = overhangs or (padding.startswith("SAME") and dilations[axis] > 1)
        counts.append(known.symbols.fresh() if doubtful else count)
    return tuple(counts)


def conv_shape(node: ir.Node, known: Knowledge) -> Dims:
    weight = known.dims(node.inputs[1])
    dims = known.about(node.inputs[0]).dims or tuple(known.symbols.fresh() for _ in weight)
    return (dims[0], weight[0], *_windows(node, dims[2:], weight[2:], known))


def _pool(node: ir.Node, known: Knowledge) -> Dims:
    dims = known.dims(node.inputs[0])
    return dims[:2] + _windows(node, dims[2:], tuple(attribute(node, "kernel_shape")), known)


def _global_pool(node: ir.Node, known: Knowledge) -> Dims:
    dims = known.dims(node.inputs[0])
    return dims[:2] + (1,) * (len(dims) - 2)


def _resize(node: ir.Node, known: Knowledge) -> Dims:
    dims = list(known.dims(node.inputs[0]))
    axes = axes_in(attribute(node, "axes") or range(len(dims)), len(dims))
    sizes: list[Dim | None] = [None] * len(axes)
    if operand(node, 3) is not None and known.dims(node.inputs[3]) != (0,):
        if attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch":
            sizes = known.entries(node.inputs[3])
    elif attribute(node, "coordinate_transformation_mode") != "tf_crop_and_resize":
        scales = attribute(node, "scales") or array_of(operand(node, 2 if known.opset > 10 else 1)).tolist()
        sizes = [_scaled(dims[axis], scale, known) for axis, scale in zip(axes, scales, strict=True)]
    for axis, size in zip(axes, sizes, strict=True):
        dims[axis] = known.size(size)
    return tuple(dims)


def _scaled(size: Dim, scale: float, known: Knowledge) -> Dim:
    if scale.is_integer():
        return size * int(scale)
    # Just under a whole number, the result depends on the precision of the product.
    if isinstance(size, int) and int(size * scale) == int(size * scale * (1 + 1e-6)):
        return int(size * scale)
    return known.symbols.named("scaled", size, scale)


def _range(node: ir.Node, known: Knowledge) -> Dims:
    (start,), (limit,), (step,) = map(known.entries, node.inputs)
    if start is None or limit is None or not isinstance(step, int) or step == 0:
        raise Unproven
    span = known.symbols.not_negative(limit - start if step > 0 else start - limit)
    return (known.symbols.floor_divide(span + (abs(step) - 1), abs(step)),)


def _recurrent(node: ir.Node, known: Knowledge) -> list[Dims]:
    if attribute(node, "layout", 0):
        raise Unproven
    directions, _, hidden = known.dims(node.inputs[2])
    steps, batch, _ = known.about(node.inputs[0]).dims or (known.symbols.fresh(), known.symbols.fresh(), 0)
    return [(steps, directions, batch, hidden), (directions, batch, hidden), (directions, batch, hidden)]


def shape_part(node: ir.Node, known: Knowledge) -> Dims:
    """The sizes that a Shape node returns."""
    return known.dims(node.inputs[0])[attribute(node, "start", 0) : attribute(node, "end")]


def element_count(node: ir.Node, known: Knowledge) -> Dim:
    return product(known.dims(node.inputs[0]))


_SHAPES: dict[str, Callable[[ir.Node, Knowledge], Dims | None]] = {
    **LAYOUT_SHAPES,
    **dict.fromkeys(_SHAPE_KEEPING, lambda node, known: known.about(node.inputs[0]).dims),
    **dict.fromkeys(BROADCASTING, _broadcast),
    **dict.fromkeys(REDUCTIONS, _reduce),
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool"), _pool),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool"), _global_pool),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    "ConstantOfShape": lambda node, known: tuple(map(known.size, known.entries(node.inputs[0]))),
    "Conv": conv_shape,
    "Gemm": gemm_shape,
    "MatMul": _matmul,
    "Range": _range,
    "Shape": lambda node, known: (len(shape_part(node, known)),),
    "Size": lambda node, known: (),
}


def _output_type(node: ir.Node, known: Knowledge) -> ir.TypeProtocol | None:
    if node.op_type == "Cast":
        return ir.TensorType(ir.DataType(attribute(node, "to")))
    if node.op_type == "ConstantOfShape":
        fill = attribute(node, "value")
        return ir.TensorType(ir.DataType.FLOAT if fill is None else fill.dtype)
    return _TYPES.get(node.op_type) or known.about(node.inputs[int(node.op_type in ("CastLike", "Where"))]).type


def infer_common(node: ir.Node, known: Knowledge) -> list[Facts]:
    """The facts of a standard node's outputs."""
    if node.op_type == "Split":
        return [Facts(_output_type(node, known), dims) for dims in split_shapes(node, known)]
    shape_of = _SHAPES.get(node.op_type)
    if shape_of is not None and len(node.outputs) == 1:
        return [Facts(_output_type(node, known), shape_of(node, known))]
    if node.op_type in ("GRU", "LSTM", "RNN"):
        return [Facts(_output_type(node, known), dims) for dims in _recurrent(node, known)]
    if node.op_type == "MaxPool":
        dims = _pool(node, known)
        return [Facts(_output_type(node, known), dims), Facts(ir.TensorType(ir.DataType.INT64), dims)]
    raise Unproven
