"""ONNX Runtime on a CPU, and plain ONNX as that runs it."""

import platform
from dataclasses import replace

import numpy as np

from onnxhone.targets import rules
from onnxhone.targets.costs import Costs
from onnxhone.targets.rules import UNKNOWN, Caveat, Caveats, one_of
from onnxhone.targets.target import FULL_LIMIT, STATIC_KERNELS, Feature, Hardware, Lowering, Target

UNFUSED = Caveat("slow", "its weights are dequantized on every run", rules.dequantizes_on_each_run)
SIGNED = Caveat("slow", "int8 activations have no fast kernel here; use uint8", rules.has_signed_operands)
SHORTCUTS = frozenset({Lowering.SKIP_PADDING, Lowering.FUSE_ROTARY})
_CONV_INTEGER = Caveat("slow", "it is no faster than a float Conv", one_of("ConvInteger"))
_DOT_PRODUCT = Costs(
    integer_mac=0.0055,
    integer_product_mac=0.0055,
    packed_mac={4: 0.019, 8: 0.019},
    float_output=0.06,
    integer_output=0.22,
    float_depthwise_tap=0.06,
    integer_depthwise_tap=0.09,
    border=0.33,
)


def _has_vnni() -> bool:
    core = getattr(np, "_core" if int(np.__version__.partition(".")[0]) > 1 else "core")
    return bool(core._multiarray_umath.__cpu_features__.get("AVX512VNNI"))


ORT = Target(
    "ort",
    Caveats((UNKNOWN, UNFUSED, SIGNED, _CONV_INTEGER)),
    (_DOT_PRODUCT, Costs()),
    kernels=STATIC_KERNELS | {("int8-dynamic", "product"), ("int8-dynamic", "recurrent")},
    integer_ops={
        **dict.fromkeys(("Add", "Mul", "Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool"), 0.05),
        **dict.fromkeys(("HardSigmoid", "HardSwish", "MaxPool", "Reshape", "Flatten"), 0.0),
        **dict.fromkeys(("Concat", "Split", "Slice", "Resize", "Transpose", "DepthToSpace"), -0.05),
    },
    lowerings=SHORTCUTS | {Lowering.SUM_RESIDUALS, Lowering.SPELL_OUT_SOFTMAX},
    follows_ort=True,
)
_UNSATURATED = replace(ORT, weight_limit=FULL_LIMIT, costs=(_DOT_PRODUCT,))
_ARM = replace(
    _UNSATURATED,
    name="ort-arm64",
    rules=Caveats((UNKNOWN, UNFUSED, _CONV_INTEGER)),
    lowerings=ORT.lowerings | {Lowering.SIGN_ACTIVATIONS},
    hardware=Hardware("ARM", lambda: platform.machine().lower() in ("arm64", "aarch64")),
)
_STANDARD = Caveats((Caveat("rejected", "it is not a standard operator", rules.is_custom),))
_EXTRAS = frozenset({Feature.RUNTIME_OPERATORS, Feature.RESCALING})
TARGETS = (
    ORT,
    replace(_UNSATURATED, name="ort-vnni", hardware=Hardware("x86 with VNNI", _has_vnni, is_timed_elsewhere=True)),
    _ARM,
    replace(ORT, name="portable", rules=_STANDARD, lacks=_EXTRAS, lowerings=frozenset()),
)
