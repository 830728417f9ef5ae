"""OpenVINO's CPU device."""

from dataclasses import replace

from onnxhone.targets import rules
from onnxhone.targets.costs import Costs
from onnxhone.targets.rules import NO_CLASSIC_MODELS, UNKNOWN, Caveat, Caveats, lacking, one_of
from onnxhone.targets.runtimes import Runtime, python_runner
from onnxhone.targets.target import QDQ_ONLY, Feature, Target

# What the importer of OpenVINO 2026.5 does not know.
_NOT_ON_OPENVINO = """Bernoulli BitCast CausalConvWithState CumProd DequantizePacked Det Expm1 GeGLU GroupedMatMul
    ImageDecoder LinearAttention Log1p LogCumSumExp MelWeightMatrix Optional OptionalGetElement OptionalHasElement Pack
    RegexFullMatch SequenceMap StringConcat StringNormalizer StringSplit SwiGLU TfIdfVectorizer Unpack"""
_RULES = (
    UNKNOWN,
    lacking(_NOT_ON_OPENVINO),
    replace(NO_CLASSIC_MODELS, applies=lambda node: node.domain == "ai.onnx.ml" and node.op_type != "Normalizer"),
    Caveat("wrong", "scales per channel are applied along the wrong axis; use QDQ", rules.is_per_channel_qlinear_conv),
    Caveat("slow", "it has no 8-bit kernel, and the conversions come on top", one_of("MatMulInteger ConvInteger")),
    Caveat("slow", "it is not fused into a hard-swish; spell that out, or use HardSwish", rules.gates_its_own_input),
)
_AVX2 = Costs(
    integer_mac=0.0115,
    integer_product_mac=0.045,  # High, since its float products read 8-bit weights too, and are as quick.
    float_output=0.15,
    integer_output=0.15,
    float_depthwise_tap=0.07,
    integer_depthwise_tap=0.07,
    thin_penalty=0.5,
    border=0.1,
)
_OPENVINO = Target(
    "openvino",
    Caveats(_RULES),
    (_AVX2, replace(_AVX2, integer_mac=0.0055, integer_product_mac=0.008)),
    # Activations fuse into the convolution in float, so quantizing around them only costs.
    integer_ops=dict.fromkeys(("Add", "MaxPool", "Concat", "Split", "Slice", "Resize"), -0.05),
    lacks=frozenset({Feature.RUNTIME_OPERATORS}),
    refused=QDQ_ONLY,
    # It fuses a spelt-out hard-swish but no HardSigmoid, and splits and joins channels without copying.
    skipped_rules=frozenset({"fuse_hard_swish", "fuse_hard_sigmoid", "cancel_split_and_concat"}),
    child=Runtime("OpenVINO", python_runner("on_openvino"), "pip install openvino"),
)
TARGETS = (_OPENVINO,)
