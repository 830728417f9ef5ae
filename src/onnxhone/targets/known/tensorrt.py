"""TensorRT, as its ONNX parser takes a model."""

from onnxhone.targets import rules
from onnxhone.targets.costs import GPU
from onnxhone.targets.rules import Caveat, Caveats, one_of
from onnxhone.targets.runtimes import Runtime, python_runner
from onnxhone.targets.target import FULL_LIMIT, QDQ_ONLY, Feature, Hardware, Lowering, Target

# From docs/operators.md in onnx-tensorrt 10.15.
_not_on_tensorrt = one_of(
    """AffineGrid Bernoulli BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CenterCropPad Col2Im Compress
    ConcatFromSequence ConvInteger DFT Det DynamicQuantizeLinear ImageDecoder MatMulInteger MaxRoiPool MaxUnpool
    MelWeightMatrix Multinomial NegativeLogLikelihoodLoss Optional OptionalGetElement OptionalHasElement QLinearConv
    QLinearMatMul RegexFullMatch SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength
    SequenceMap SoftmaxCrossEntropyLoss SplitToSequence StringConcat StringNormalizer StringSplit TfIdfVectorizer
    Unique"""
)
_RULES = (
    Caveat("rejected", "the parser does not support it", _not_on_tensorrt),
    Caveat("rejected", "it is one of ONNX Runtime's own operators", lambda node: node.domain == "com.microsoft"),
    Caveat("rejected", "codes must be signed, and biases float", rules.is_not_signed),
    Caveat("rejected", "zero points must be zero", rules.has_zero_point),
    Caveat("rejected", "scales must be positive", rules.has_empty_scale),
    Caveat("rejected", "activations take one scale", rules.scales_activation_per_channel),
    Caveat("rejected", "only DequantizeLinear may read 8-bit constants", rules.reads_codes_directly),
    Caveat("rejected", "4-bit weights must be in whole blocks of 64 or 128", rules.has_odd_blocks),
    Caveat("wrong", "without an axis the parser of 10.1 assumes 0, and ONNX 1", rules.lacks_axis),
)
_WIDENING = {Lowering.DEQUANTIZE_WEIGHTS, Lowering.DEQUANTIZE_TABLES, Lowering.DEQUANTIZE_BLOCKS}
_PROVIDER = Runtime(
    "ONNX Runtime's TensorRT provider",
    python_runner("on_cuda", "Tensorrt,CUDA"),
    "use a machine with an NVIDIA GPU, TensorRT and onnxruntime-gpu",
)
_TENSORRT = Target(
    "tensorrt",
    Caveats(_RULES, opset=24),
    (GPU,),
    weight_limit=FULL_LIMIT,
    lacks=frozenset({Feature.RUNTIME_OPERATORS, Feature.BLOCKS, Feature.RESCALING}),
    lowerings=frozenset({*_WIDENING, Lowering.SYMMETRIC_INPUTS, Lowering.DECLARE_SHAPES}),
    refused=QDQ_ONLY,
    hardware=Hardware("TensorRT", device=_PROVIDER),
)
TARGETS = (_TENSORRT,)
