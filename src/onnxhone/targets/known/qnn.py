"""Qualcomm's NPU, through ONNX Runtime's QNN provider."""

import onnx_ir as ir

from onnxhone.model.graph import constant_tensor, is_op, producer
from onnxhone.model.operators import HEAVY
from onnxhone.targets.costs import Costs
from onnxhone.targets.rules import Caveat, Caveats, one_of
from onnxhone.targets.runtimes import Runtime, python_runner
from onnxhone.targets.target import FULL_LIMIT, QDQ_ONLY, STATIC_KERNELS, Feature, Hardware, Lowering, Target

# From the documentation of onnxruntime-qnn 2. It takes Erf only within a Gelu, and the runtime folds Shape and Size.
_on_qnn = one_of(
    """Abs Add And ArgMax ArgMin ArrayFeatureExtractor Asin Atan AveragePool BatchNormalization Cast Ceil Clip Concat
    Constant Conv ConvInteger ConvTranspose Cos CumSum DepthToSpace DequantizeLinear Div DynamicQuantizeLinear Einsum
    Elu Equal Erf Exp Expand Flatten Floor FusedMatMul Gather GatherElements GatherND Gelu Gemm GlobalAveragePool
    GlobalMaxPool Greater GreaterOrEqual GridSample GroupNormalization HardSigmoid HardSwish Identity
    InstanceNormalization Inverse IsNaN LRN LSTM LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax
    LpNormalization MatMul MatMulInteger MatMulNBits Max MaxPool MaxRoiPool Mean Min Mod Mul Neg NonZero Not Or PRelu
    Pad Pow QLinearConv QuantizeLinear QuickGelu RMSNormalization RandomNormalLike RandomUniformLike Reciprocal ReduceL2
    ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Relu Reshape Resize RoiAlign RotaryEmbedding Round STFT
    ScatterElements ScatterND Shape Sigmoid Sign SimplifiedLayerNormalization Sin Size Slice Softmax Softplus
    SpaceToDepth Split Sqrt Squeeze Sub Sum Swish Tan Tanh ThresholdedRelu Tile TopK Transpose Unsqueeze Upsample
    Where"""
)


def _reads_dynamic_input(node: ir.Node) -> bool:
    inputs = (value for value in node.inputs if value is not None and value.is_graph_input())
    return any(value.shape is None or not value.shape.is_static() for value in inputs if not constant_tensor(value))


def _computes_in_float(node: ir.Node) -> bool:
    return is_op(node, *HEAVY) and producer(node.inputs[0], "DequantizeLinear") is None


_RULES = (
    Caveat("rejected", "the NPU does not have it", lambda node: not _on_qnn(node)),
    Caveat("rejected", "the NPU takes only static shapes; give --input-shapes", _reads_dynamic_input),
    Caveat("slow", "it computes in fp16, which only newer NPUs can", _computes_in_float),
)
_PROVIDER = Runtime(
    "ONNX Runtime's QNN provider", python_runner("on_qnn"), "pip install onnxruntime-qnn, which is the qnn extra"
)
# Not measured. The matrix unit takes 16-bit activations in two passes, and conversions are passes over memory.
_NPU = Costs(
    float_mac=0.044,
    integer_mac=0.011,
    integer_product_mac=0.011,
    float_output=0.2,
    integer_output=0.05,
    float_depthwise_tap=0.16,
    integer_depthwise_tap=0.04,
    thin_penalty=1,
    border=0.05,
    elementwise=0.05,
)
_QNN = Target(
    "qnn",
    Caveats(_RULES),
    (_NPU,),
    kernels=STATIC_KERNELS,
    weight_limit=FULL_LIMIT,
    lacks=frozenset({Feature.RUNTIME_OPERATORS, Feature.RESCALING, Feature.DYNAMIC_SHAPES}),
    lowerings=frozenset({Lowering.QUANTIZE_EVERY_NODE}),
    refused=QDQ_ONLY | {("activation_type", "int8")},
    hardware=Hardware("Qualcomm's NPU", device=_PROVIDER, is_required=True),
)
TARGETS = (_QNN,)
