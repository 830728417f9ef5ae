"""Which tensors of each node are quantized where every node computes on integers, as on an NPU."""

import onnx_ir as ir

from onnxhone.model.graph import constant, constant_tensor, is_op, name_of, operand
from onnxhone.model.operands import arg
from onnxhone.model.operators import LINEAR, REARRANGING, SELECTING

# Their results are values of their first input, or lie between those, so its scale serves them too.
KEEPING_SCALE = frozenset(
    (*REARRANGING, *SELECTING, "Expand", "Tile", "Gather", "GatherElements", "GatherND", "SpaceToDepth", "TopK")
) | {"ReduceMax", "ReduceMin", "GlobalMaxPool", "Identity"}
# After their data come a weight and a bias, whose scale is the product of the other two.
AFFINE = frozenset(
    (*LINEAR, "LayerNormalization", "RMSNormalization", "InstanceNormalization", "GroupNormalization")
) | {"BatchNormalization"}
_ON_ALL_INPUTS = """Add Sub Mul Div Pow Min Max Sum Mean PRelu Concat Where Einsum Equal Less LessOrEqual Greater
    GreaterOrEqual GridSample ScatterND ScatterElements"""
_ON_FIRST_INPUT = """Abs ArgMax ArgMin Asin Atan AveragePool Cast Ceil Clip Cos CumSum Elu Exp Floor Gelu
    GlobalAveragePool HardSigmoid HardSwish LRN LeakyRelu Log LogSoftmax LpNormalization Neg Pad Reciprocal ReduceL2
    ReduceMean ReduceSum Relu Round Sigmoid Sign Sin Softmax Softplus Sqrt Tanh"""
_KEEPING_WHOLE = (*REARRANGING, "Expand", "Slice", "Add", "Sub", "Mul", "Neg", "Min", "Max", "Where")
_DATA_INPUTS = {
    **dict.fromkeys((*KEEPING_SCALE, *_ON_FIRST_INPUT.split()), 1),
    **dict.fromkeys(AFFINE, 2),
    **dict.fromkeys(_ON_ALL_INPUTS.split(), None),
}


def is_float(value: ir.Value | None) -> bool:
    return value is not None and bool(value.name) and value.type == ir.TensorType(ir.DataType.FLOAT)


def data_slots(node: ir.Node) -> list[int]:
    """The inputs that are rounded. The others are a bias, or settings such as a Clip's bounds."""
    return [slot for slot, value in enumerate(node.inputs[: _DATA_INPUTS[node.op_type]]) if is_float(value)]


def _is_view(node: ir.Node | None) -> bool:
    """Of a constant, so that it is folded at load."""
    return (
        node is not None
        and is_op(node, *REARRANGING, "DequantizeLinear")
        and constant_tensor(node.inputs[0]) is not None
    )


def is_quantizable(node: ir.Node) -> bool:
    if not is_op(node, *_DATA_INPUTS) or _is_view(node):
        return False
    if is_op(node, "Pad") and (filler := operand(node, 2)) is not None and constant(filler) != 0:  # It comes out wrong.
        return False
    return bool(data_slots(node)) or any(map(is_float, node.outputs))


def whole_numbers(graph: ir.Graph) -> set[str]:
    """The names of floats that can only be whole, as a mask is. They must stay exact, since 0.0001 is true."""
    found: set[str] = set()

    def is_whole(value: ir.Value | None) -> bool:
        if (tensor := constant_tensor(value)) is not None:
            return tensor.size == 1 and float(tensor.numpy().item()).is_integer()
        return value is not None and name_of(value) in found

    for node in graph:
        if (is_op(node, "Cast") and (source := arg(node).dtype) is not None and not source.is_floating_point()) or (
            is_op(node, *_KEEPING_WHOLE)
            and (slots := data_slots(node))
            and all(is_whole(node.inputs[at]) for at in slots)
        ):
            found.add(name_of(node.outputs[0]))
    return found


def takes_16_bits(node: ir.Node) -> bool:
    """The emulator gets such a Log wrong, and refuses the others."""
    return not (is_op(node, "Log", "LRN") or (is_op(node, "MatMul") and constant_tensor(node.inputs[0]) is not None))


def activations_of(node: ir.Node) -> list[ir.Value]:
    values = (node.inputs[slot] for slot in data_slots(node))
    return [
        value
        for value in values
        if value is not None and constant_tensor(value) is None and not _is_view(value.producer())
    ]
