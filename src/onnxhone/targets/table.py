"""What each runtime accepts, and what is fast on it."""

import platform
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from onnxhone.arguments import Texts, names_in
from onnxhone.errors import OnnxhoneError, unknown_name
from onnxhone.targets import costs, rulebooks
from onnxhone.targets.costs import Costs
from onnxhone.targets.ort import runtime_name
from onnxhone.targets.rules import Rules
from onnxhone.targets.runtimes import ONNX_RUNTIME, OPENCV, OPENVINO, WEB, Runtime, version_of

# uint8 x int8 products are summed in pairs into 16 bits on x86 without VNNI, and 255 * 64 * 2 just fits.
PAIRWISE_SAFE_LIMIT = 64
FULL_LIMIT = 127


_STATIC_KERNELS = frozenset({("int8-static", "conv"), ("int8-static", "product")})
_ORT_KERNELS = _STATIC_KERNELS | {("int8-dynamic", "product"), ("int8-dynamic", "recurrent")}

# Operators that run on integers between two quantized layers, with the time each value takes beyond float.
_ORT_INTEGER_OPS = {
    **dict.fromkeys(("Add", "Mul", "Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool"), 0.05),
    **dict.fromkeys(("HardSigmoid", "HardSwish", "MaxPool", "Reshape", "Flatten"), 0.0),
    **dict.fromkeys(("Concat", "Split", "Slice", "Resize", "Transpose", "DepthToSpace"), -0.05),
}


@dataclass(frozen=True)
class Target:
    name: str
    runtime: Runtime = ONNX_RUNTIME  # Where the verdict runs it.
    rules: Rules = rulebooks.ORT
    kernels: frozenset[tuple[str, str]] = _ORT_KERNELS  # Each integer form, with a kind of layer that it runs.
    weight_limit: int = PAIRWISE_SAFE_LIMIT  # The largest magnitude of a weight on an integer kernel.
    runtime_operators: bool = True  # Whether it takes ONNX Runtime's own, such as MatMulNBits.
    packed_bits: frozenset[int] = frozenset({4, 8})  # What its MatMulNBits takes.
    computes_half: bool = True  # Otherwise fp16 only stores the weights.
    blocks: bool = True  # Whether weights may have a scale for each block.
    dequantizes_weights: bool = False  # Whether float layers widen their weights by DequantizeLinear, not Cast and Mul.
    dequantizes_tables: bool = False  # Likewise for lookups, which otherwise widen only the rows that they read.
    convolves_products: bool = False  # Whether it prepares widened weights at load only for a Conv.
    multiplies_codes: bool = False  # Whether a static product is quick only as a MatMulInteger.
    mistypes_pools: bool = False  # Whether it takes any MaxPool downstream of a Q for an integer one.
    rescales: bool = True  # Whether a Q and its DQ may differ in scale.
    symmetric: bool = False  # Whether it wants symmetric int8, and only on the inputs of weighted layers.
    refused: frozenset[tuple[str, str]] = frozenset()  # Options, each with a value that it cannot take.
    needs_value_info: bool = False
    tuned: bool = True  # Whether float nodes are rewritten for ONNX Runtime's CPU kernels.
    skipped_rules: frozenset[str] = frozenset()  # Those of slim that make it slower.
    integer_ops: Mapping[str, float] = field(default_factory=lambda: _ORT_INTEGER_OPS)
    # One for each kind of CPU; timing picks among their plans.
    costs: tuple[Costs, ...] = (costs.DOT_PRODUCT, costs.AVX2)
    needs: str = ""  # Hardware that the figures may not have been measured on.
    is_here: Callable[[], bool] = lambda: False  # Whether this machine is such hardware.
    on_gpu: bool = False
    newer: "tuple[tuple[int, int], Target] | None" = None  # From this version of its runtime on, that table holds.

    @property
    def is_timed(self) -> bool:
        """A CPU's times say nothing about a GPU's."""
        return not self.on_gpu or self.is_here()


def _has_vnni() -> bool:
    from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found, unused-ignore]

    return bool(__cpu_features__.get("AVX512VNNI"))


def _is_arm() -> bool:
    return platform.machine().lower() in ("arm64", "aarch64")


def _has_provider(prefix: str) -> Callable[[], bool]:
    return lambda: f"({prefix}" in runtime_name().lower()


_ORT = Target("ort")
_FOREIGN = replace(_ORT, runtime_operators=False, tuned=False, kernels=_STATIC_KERNELS)
_QDQ_ONLY = frozenset({("format", "qoperator"), ("weight_type", "uint8")})
_OPENCV_4 = replace(
    _FOREIGN,
    name="opencv",
    runtime=OPENCV,
    rules=rulebooks.OPENCV_4,
    computes_half=False,
    mistypes_pools=True,  # So that the file runs on version 5 as well.
    dequantizes_weights=True,
    rescales=False,
    refused=_QDQ_ONLY,
    integer_ops={"Add": 0.2, "MaxPool": 0.0},
    costs=(costs.OPENCV_4,),
)
_OPENCV_5 = replace(
    _OPENCV_4,
    rules=rulebooks.OPENCV_5,
    convolves_products=True,
    multiplies_codes=True,
    costs=(costs.OPENCV_AVX2, costs.OPENCV_VNNI),
)
TARGETS = {
    target.name: target
    for target in (
        _ORT,
        replace(
            _ORT,
            name="ort-vnni",
            weight_limit=FULL_LIMIT,
            costs=(costs.DOT_PRODUCT,),
            needs="x86 with VNNI",
            is_here=_has_vnni,
        ),
        replace(
            _ORT,
            name="ort-arm64",
            rules=rulebooks.ORT_ARM,
            weight_limit=FULL_LIMIT,
            costs=(costs.DOT_PRODUCT,),
            needs="ARM",
            is_here=_is_arm,
        ),
        replace(_FOREIGN, name="portable", rules=rulebooks.PORTABLE, kernels=_ORT_KERNELS, rescales=False),
        replace(_ORT, name="web", runtime=WEB, rules=rulebooks.WEB, tuned=False, costs=(costs.WASM,)),
        replace(
            _ORT,
            name="webgpu",
            rules=rulebooks.WEBGPU,
            kernels=frozenset(),
            packed_bits=frozenset({4}),
            tuned=False,
            costs=(costs.GPU,),
            needs="WebGPU",
            is_here=_has_provider("webgpu"),
            on_gpu=True,
        ),
        replace(_OPENCV_4, newer=((5, 0), _OPENCV_5)),
        replace(
            _FOREIGN,
            name="openvino",
            runtime=OPENVINO,
            rules=rulebooks.OPENVINO,
            refused=_QDQ_ONLY,
            # It fuses a spelt-out hard-swish but no HardSigmoid, and splits and joins channels without copying.
            skipped_rules=frozenset({"fuse_hard_swish", "fuse_hard_sigmoid", "cancel_split_and_concat"}),
            # Activations fuse into the convolution in float, so quantizing around them only costs.
            integer_ops={"Add": -0.05, **dict.fromkeys(("MaxPool", "Concat", "Split", "Slice", "Resize"), -0.05)},
            costs=(costs.OPENVINO_AVX2, costs.OPENVINO_VNNI),
        ),
        replace(
            _FOREIGN,
            name="tensorrt",
            rules=rulebooks.TENSORRT,
            weight_limit=FULL_LIMIT,
            blocks=False,
            dequantizes_weights=True,
            dequantizes_tables=True,
            rescales=False,
            symmetric=True,
            refused=_QDQ_ONLY,
            needs_value_info=True,
            integer_ops={},
            costs=(costs.GPU,),
            needs="TensorRT",
            is_here=_has_provider("tensorrt"),
            on_gpu=True,
        ),
    )
}


def _installed_version(runtime: Runtime) -> tuple[int, ...]:
    try:
        return tuple(map(int, re.findall(r"\d+", version_of(runtime))))
    except OnnxhoneError:
        return ()


def find_target(name: str) -> Target:
    """The table for the installed version of its runtime, or for the oldest if there is none."""
    if name not in TARGETS:
        raise unknown_name("target", name, TARGETS)
    target = TARGETS[name]
    return target.newer[1] if target.newer and _installed_version(target.runtime) >= target.newer[0] else target


def find_targets(names: Texts) -> list[Target]:
    return list(map(find_target, names_in(names)))


def combined(targets: Sequence[Target]) -> Target:
    """What all of them accept, at the costs of the first."""
    first = targets[0]
    rules = Rules(
        [rule for target in targets for rule in target.rules.nodes],
        min(filter(None, (target.rules.opset for target in targets)), default=None),
        min(filter(None, (target.rules.ir_version for target in targets)), default=None),
        all(target.rules.reads_data_files for target in targets),
    )
    return replace(
        first,
        rules=rules,
        kernels=frozenset.intersection(*(target.kernels for target in targets)),
        packed_bits=frozenset.intersection(*(target.packed_bits for target in targets)),
        computes_half=all(target.computes_half for target in targets),
        blocks=all(target.blocks for target in targets),
        dequantizes_weights=any(target.dequantizes_weights for target in targets),
        dequantizes_tables=any(target.dequantizes_tables for target in targets),
        multiplies_codes=all(target.multiplies_codes for target in targets),
        mistypes_pools=any(target.mistypes_pools for target in targets),
        rescales=all(target.rescales for target in targets),
        symmetric=any(target.symmetric for target in targets),
        refused=frozenset.union(*(target.refused for target in targets)),
        needs_value_info=any(target.needs_value_info for target in targets),
        tuned=first.tuned and all(target.runtime is ONNX_RUNTIME and not target.on_gpu for target in targets),
        name=",".join(target.name for target in targets),
        weight_limit=min(target.weight_limit for target in targets),
        runtime_operators=all(target.runtime_operators for target in targets),
        integer_ops={
            op: cost for op, cost in first.integer_ops.items() if all(op in target.integer_ops for target in targets)
        },
    )
