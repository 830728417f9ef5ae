"""Each runtime's rules. Of those that apply to a node, the first counts."""

from dataclasses import replace

from onnxhone.model.graph import attribute
from onnxhone.targets import rules
from onnxhone.targets.rules import Rule, Rules, one_of

# From docs/webgpu-operators.md in onnxruntime-web 1.31.
_on_webgpu = one_of(
    """Abs Acos Acosh Add ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization BiasAdd BiasSplitGelu Cast
    Ceil Clip Concat Constant Conv ConvTranspose Cos Cosh CumSum DFT DepthToSpace DequantizeLinear Div Einsum Elu Equal
    Erf Exp Expand FastGelu Flatten Floor FusedConv Gather GatherBlockQuantized GatherElements GatherND Gelu Gemm
    GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual GridSample GroupQueryAttention HardSigmoid HardSwish If
    InstanceNormalization LayerNormalization LeakyRelu Less LessOrEqual Log MatMul MatMulNBits MaxPool Mul
    MultiHeadAttention Neg Not Pad Pow QuickGelu Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp
    ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize RotaryEmbedding ScatterND
    Shape Sigmoid SimplifiedLayerNormalization Sin Sinh SkipLayerNormalization SkipSimplifiedLayerNormalization Slice
    Softmax Split Sqrt Squeeze Sub Tan Tanh ThresholdedRelu Tile Transpose Unsqueeze Where Attention"""
)
# From docs/operators.md in onnx-tensorrt 10.15.
_not_on_tensorrt = one_of(
    """AffineGrid Bernoulli BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CenterCropPad Col2Im Compress
    ConcatFromSequence ConvInteger DFT Det DynamicQuantizeLinear ImageDecoder MatMulInteger MaxRoiPool MaxUnpool
    MelWeightMatrix Multinomial NegativeLogLikelihoodLoss Optional OptionalGetElement OptionalHasElement QLinearConv
    QLinearMatMul RegexFullMatch SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength
    SequenceMap SoftmaxCrossEntropyLoss SplitToSequence StringConcat StringNormalizer StringSplit TfIdfVectorizer
    Unique"""
)
# What the importers of OpenCV 5.1 and 4.14, and of OpenVINO 2026.5, do not know.
_NOT_ON_OPENCV = """Bernoulli Col2Im ConcatFromSequence DeformConv DequantizePacked Expm1 GeGLU GlobalLpPool
    GroupedMatMul Log1p LogCumSumExp MaxRoiPool MeanVarianceNormalization MelWeightMatrix Multinomial Optional
    OptionalGetElement OptionalHasElement Pack RandomNormal RandomUniform RandomUniformLike RegexFullMatch
    ReverseSequence STFT SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength
    SequenceMap SplitToSequence StringConcat StringNormalizer StringSplit SwiGLU TensorScatter TfIdfVectorizer Unpack"""
_NOT_ON_OPENCV_4 = """ AffineGrid And BitCast BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor BlackmanWindow
    CastLike CausalConvWithState CenterCropPad Compress ConvInteger CumProd DFT Det DynamicQuantizeLinear EyeLike
    GatherND GridSample HammingWindow HannWindow Hardmax If ImageDecoder IsInf IsNaN LinearAttention Loop
    LpNormalization LpPool MatMulInteger MatMulNBits NegativeLogLikelihoodLoss NonMaxSuppression NonZero OneHot Or
    RMSNormalization RNN RoiAlign RotaryEmbedding Scan Size SoftmaxCrossEntropyLoss Trilu Unique Xor"""
_NOT_ON_OPENVINO = """Bernoulli BitCast CausalConvWithState CumProd DequantizePacked Det Expm1 GeGLU GroupedMatMul
    ImageDecoder LinearAttention Log1p LogCumSumExp MelWeightMatrix Optional OptionalGetElement OptionalHasElement Pack
    RegexFullMatch SequenceMap StringConcat StringNormalizer StringSplit SwiGLU TfIdfVectorizer Unpack"""


def _lacking(names: str) -> Rule:
    return Rule("rejected", "the importer does not know it", one_of(names))


_UNKNOWN = Rule("rejected", "it is no operator of ONNX, so it needs a plug-in", rules.is_unknown)
_NO_CLASSIC_MODELS = Rule("rejected", "the importer does not know it", lambda node: node.domain == "ai.onnx.ml")
_FLOAT_POOL = Rule("wrong", "OpenCV 5 takes its floats for integers, and fails", rules.pools_floats_after_quantize)
_UNFUSED = Rule("slow", "its weights are dequantized on every run", rules.dequantizes_on_each_run)
_SIGNED = Rule("slow", "int8 activations have no fast kernel here; use uint8", rules.has_signed_operands)
_CONV_INTEGER = Rule("slow", "it is no faster than a float Conv", one_of("ConvInteger"))

ORT = Rules((_UNKNOWN, _UNFUSED, _SIGNED, _CONV_INTEGER))
ORT_ARM = Rules((_UNKNOWN, _UNFUSED, _CONV_INTEGER))
PORTABLE = Rules((Rule("rejected", "it is not a standard operator", rules.is_custom),))
WEB = Rules((_UNKNOWN, _UNFUSED, _SIGNED), opset=26, ir_version=13)
WEBGPU = Rules(
    (
        Rule(
            "wrong",
            "the shader reads only 2-bit and 4-bit weights",
            lambda node: node.op_type == "MatMulNBits" and attribute(node, "bits", 4) not in (2, 4),
        ),
        Rule("slow", "it has no WebGPU kernel, so it falls back to the CPU", lambda node: not _on_webgpu(node)),
    ),
    opset=WEB.opset,
    ir_version=WEB.ir_version,
)
OPENCV_4 = Rules(
    (
        _UNKNOWN,
        _lacking(_NOT_ON_OPENCV + _NOT_ON_OPENCV_4),
        _NO_CLASSIC_MODELS,
        _FLOAT_POOL,
        Rule("rejected", "OpenCV 4 needs its kernel_shape", rules.lacks_kernel_shape),
    ),
    reads_data_files=False,
)
OPENCV_5 = Rules(
    (
        _UNKNOWN,
        _lacking(_NOT_ON_OPENCV),
        _NO_CLASSIC_MODELS,
        _FLOAT_POOL,
        Rule("slow", "it keeps the Conv before it in float", rules.has_activation_before_quantize),
        Rule("slow", "it takes back what the integer kernel gains", one_of("DynamicQuantizeLinear")),
        Rule("slow", "it is several times slower than in float", one_of("MatMulNBits")),
        Rule("slow", "weights that are widened at load are packed again on every run", rules.multiplies_widened),
    )
)
OPENVINO = Rules(
    (
        _UNKNOWN,
        _lacking(_NOT_ON_OPENVINO),
        replace(_NO_CLASSIC_MODELS, applies=lambda node: node.domain == "ai.onnx.ml" and node.op_type != "Normalizer"),
        Rule(
            "wrong", "scales per channel are applied along the wrong axis; use QDQ", rules.is_per_channel_qlinear_conv
        ),
        Rule("slow", "it has no 8-bit kernel, and the conversions come on top", one_of("MatMulInteger ConvInteger")),
        Rule("slow", "it is not fused into a hard-swish; spell that out, or use HardSwish", rules.gates_its_own_input),
    )
)
TENSORRT = Rules(
    (
        Rule("rejected", "the parser does not support it", _not_on_tensorrt),
        Rule("rejected", "it is one of ONNX Runtime's own operators", lambda node: node.domain == "com.microsoft"),
        Rule("rejected", "codes must be signed, and biases float", rules.is_not_signed),
        Rule("rejected", "zero points must be zero", rules.has_zero_point),
        Rule("rejected", "scales must be positive", rules.has_empty_scale),
        Rule("rejected", "activations take one scale", rules.scales_activation_per_channel),
        Rule("rejected", "only DequantizeLinear may read 8-bit constants", rules.reads_codes_directly),
        Rule("wrong", "without an axis the parser assumes 0, and ONNX 1", rules.lacks_axis),
    ),
    opset=24,
)
