"""ONNX Runtime's CUDA provider."""

from onnxhone.targets import rules
from onnxhone.targets.costs import GPU
from onnxhone.targets.rules import FALLS_BACK, UNKNOWN, Caveat, Caveats, one_of
from onnxhone.targets.runtimes import Runtime, python_runner
from onnxhone.targets.target import Feature, Hardware, Target

# The CPU has kernels for these in onnxruntime-gpu 1.32, and CUDA has none. Its MatMulInteger takes no uint8.
_not_on_cuda = one_of(
    """Acos Acosh AffineGrid Asin Asinh Atan Atanh AttnLSTM BifurcationDetector BitCast BlackmanWindow CDist Celu Col2Im
    ConvInteger Cosh CropAndResize CumProd DFT Det DynamicQuantizeLSTM DynamicQuantizeLinear DynamicQuantizeMatMul
    ExpandDims FusedGemm GlobalLpPool HammingWindow HannWindow Hardmax LpPool MatMulFpQ4 MatMulInteger16
    MatMulIntegerToFloat MaxRoiPool MaxUnpool MaxpoolWithMask Mean MeanVarianceNormalization MelWeightMatrix Multinomial
    MurmurHash3 NhwcMaxPool Optional OptionalGetElement OptionalHasElement QEmbedLayerNormalization QGemm QLinearAdd
    QLinearAveragePool QLinearConcat QLinearConv QLinearGlobalAveragePool QLinearLeakyRelu QLinearMatMul QLinearMul
    QLinearSigmoid QLinearSoftmax QLinearWhere RegexFullMatch STFT Scale Sinh SparseToDenseMatMul SplitToSequence
    StringConcat StringNormalizer StringSplit Tan TfIdfVectorizer Tokenizer Unique WordConvEmbedding"""
)
_RULES = (
    UNKNOWN,
    Caveat("rejected", "older releases take no bias in it on CUDA", rules.has_packed_bias),
    Caveat("slow", FALLS_BACK, _not_on_cuda),
    Caveat("slow", FALLS_BACK, lambda node: node.domain == "ai.onnx.ml" and node.op_type != "LabelEncoder"),
    Caveat("slow", FALLS_BACK, rules.multiplies_unsigned),
    Caveat("slow", "CUDA has no integer kernel for what it feeds", one_of("QuantizeLinear")),
)
_PROVIDER = Runtime(
    "ONNX Runtime's CUDA provider",
    python_runner("on_cuda", "CUDA"),
    "use a machine with an NVIDIA GPU and onnxruntime-gpu",
)
_CUDA = Target(
    "cuda",
    Caveats(_RULES),
    (GPU,),
    kernels=frozenset(),
    wide_ops=frozenset({"EyeLike", "GridSample", "Range"}),
    lacks=frozenset({Feature.PACKED_BIAS}),
    hardware=Hardware("CUDA", device=_PROVIDER),
    follows_ort=True,
)
TARGETS = (_CUDA,)
