"""OpenCV's dnn module, versions 4 and 5."""

from dataclasses import replace

from onnxhone.targets import rules
from onnxhone.targets.costs import Costs
from onnxhone.targets.rules import NO_CLASSIC_MODELS, UNKNOWN, Caveat, Caveats, lacking, one_of
from onnxhone.targets.runtimes import Runtime, python_runner
from onnxhone.targets.target import QDQ_ONLY, Feature, Lowering, Target

# What the importers of OpenCV 5.1 and 4.14 do not know.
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
_FLOAT_POOL = Caveat("wrong", "OpenCV 5 takes its floats for integers, and fails", rules.pools_floats_after_quantize)
_RULES_4 = (
    *(UNKNOWN, lacking(_NOT_ON_OPENCV + _NOT_ON_OPENCV_4), NO_CLASSIC_MODELS, _FLOAT_POOL),
    Caveat("rejected", "OpenCV 4 needs its kernel_shape", rules.lacks_kernel_shape),
)
_RULES_5 = (
    *(UNKNOWN, lacking(_NOT_ON_OPENCV), NO_CLASSIC_MODELS, _FLOAT_POOL),
    Caveat("slow", "it keeps the Conv before it in float", rules.has_activation_before_quantize),
    Caveat("slow", "it takes back what the integer kernel gains", one_of("DynamicQuantizeLinear")),
    Caveat("slow", "it is several times slower than in float", one_of("MatMulNBits")),
    Caveat("slow", "weights that are widened at load are packed again on every run", rules.multiplies_widened),
)
_COSTS_4 = Costs(integer_mac=0.08, integer_product_mac=0.045, float_depthwise_tap=0.1, integer_depthwise_tap=0.2)
_AVX2 = replace(_COSTS_4, integer_product_mac=0.017)

_VERSION_4 = Target(
    "opencv",
    Caveats(_RULES_4, reads_data_files=False),
    (_COSTS_4,),
    integer_ops={"Add": 0.2, "MaxPool": 0.0},
    lacks=frozenset({Feature.RUNTIME_OPERATORS, Feature.HALF_ARITHMETIC, Feature.RESCALING}),
    lowerings=frozenset({Lowering.DEQUANTIZE_WEIGHTS, Lowering.DETACH_FLOAT_POOLS}),  # So that it runs on 5 too.
    refused=QDQ_ONLY,
    child=Runtime("OpenCV", python_runner("on_opencv"), "pip install opencv-python-headless"),
)
_VERSION_5 = replace(
    _VERSION_4,
    rules=Caveats(_RULES_5),
    costs=(_AVX2, replace(_AVX2, integer_mac=0.011)),
    lowerings=_VERSION_4.lowerings | {Lowering.CONVOLVE_PRODUCTS, Lowering.MULTIPLY_CODES},
)
TARGETS = (replace(_VERSION_4, newer=((5, 0), _VERSION_5)),)
