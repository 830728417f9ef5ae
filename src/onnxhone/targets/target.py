"""What is said of a target: what it accepts, what is fast on it, how it is run and what it needs rewritten."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

from onnxhone.targets.costs import Costs
from onnxhone.targets.ort import OnnxRuntime
from onnxhone.targets.rules import Caveats
from onnxhone.targets.runtimes import Runtime

# uint8 x int8 products are summed in pairs into 16 bits on x86 without VNNI, and 255 * 64 * 2 just fits.
PAIRWISE_SAFE_LIMIT, FULL_LIMIT = 64, 127
STATIC_KERNELS = frozenset({("int8-static", "conv"), ("int8-static", "product")})
QDQ_ONLY = frozenset({("format", "qoperator"), ("weight_type", "uint8")})


class Feature(Enum):
    RUNTIME_OPERATORS = auto()  # ONNX Runtime's own, such as MatMulNBits.
    HALF_ARITHMETIC = auto()
    BLOCKS = auto()  # A scale for each block of weights.
    RESCALING = auto()  # A Q and its DQ that differ in scale.
    PACKED_BIAS = auto()  # As an input of MatMulNBits.
    DYNAMIC_SHAPES = auto()


class Lowering(Enum):
    """A way of writing a plan that only some targets want. See precision/emit/lowerings.py."""

    SYMMETRIC_INPUTS = auto()
    QUANTIZE_EVERY_NODE = auto()
    SIGN_ACTIVATIONS = auto()
    DEQUANTIZE_BLOCKS = auto()
    DEQUANTIZE_WEIGHTS = auto()
    DEQUANTIZE_TABLES = auto()
    WIDEN_TABLES = auto()
    DETACH_FLOAT_POOLS = auto()
    DECLARE_SHAPES = auto()
    CONVOLVE_PRODUCTS = auto()
    MULTIPLY_CODES = auto()
    SUM_RESIDUALS = auto()
    SPELL_OUT_SOFTMAX = auto()
    SKIP_PADDING = auto()  # While simplifying. The sizes of tensors then depend on the mask's values.
    FUSE_ROTARY = auto()  # While simplifying, into ONNX Runtime's RotaryEmbedding.


# These are only for speed, and another target may not take them. Any other is applied if one target wants it.
_IF_ALL_WANT = {Lowering.SIGN_ACTIVATIONS, Lowering.MULTIPLY_CODES, Lowering.SUM_RESIDUALS, Lowering.SPELL_OUT_SOFTMAX}
_IF_ALL_WANT |= {Lowering.SKIP_PADDING, Lowering.FUSE_ROTARY}
_IF_FIRST_WANTS = {Lowering.CONVOLVE_PRODUCTS}


class Hardware(NamedTuple):
    """What the figures may not have been measured on."""

    name: str
    is_here: Callable[[], bool] = lambda: False  # For a kind of CPU.
    device: Runtime | None = None  # For any other: what runs a model on it, or on its emulator.
    is_required: bool = False  # Without its runtime, too little would be known of a file.
    is_timed_elsewhere: bool = False  # Whether another CPU's times say something about it.


@dataclass(frozen=True)
class Target:
    name: str
    rules: Caveats
    costs: tuple[Costs, ...]  # One for each kind of CPU; timing picks among their plans.
    kernels: frozenset[tuple[str, str]] = STATIC_KERNELS  # Each integer form, with a kind of layer that it runs.
    # Operators that run on integers between two quantized layers, with the time each value takes beyond float.
    integer_ops: Mapping[str, float] = field(default_factory=dict)
    weight_limit: int = PAIRWISE_SAFE_LIMIT  # The largest magnitude of a weight on an integer kernel.
    packed_bits: frozenset[int] = frozenset({4, 8})  # What its MatMulNBits takes.
    longest_packed_block: int = 256
    wide_ops: frozenset[str] = frozenset()  # Those that it runs in fp32, but not in fp16.
    lacks: frozenset[Feature] = frozenset()
    lowerings: frozenset[Lowering] = frozenset()
    refused: frozenset[tuple[str, str]] = frozenset()  # Options, each with a value that it cannot take.
    skipped_rules: frozenset[str] = frozenset()  # Those of slim that make it slower.
    hardware: Hardware | None = None
    child: Runtime | None = None  # Its own runtime, if that is not ONNX Runtime on the CPU.
    emulator: Runtime | None = None  # Confirms a few of the CPU's answers, where the hardware is absent.
    remedy: str = ""  # Why it has neither, and how to get one.
    follows_ort: bool = False  # Whether its runtime's versions are ONNX Runtime's.
    release: str | None = None  # The oldest of those that must load the file.
    ort: OnnxRuntime = field(default_factory=OnnxRuntime)  # The job's, on which the search measures its errors.
    newer: "tuple[tuple[int, int], Target] | None" = None  # From this version of its runtime on, that table holds.

    @property
    def runtime(self) -> Runtime | OnnxRuntime:
        """Where the verdict runs it."""
        return self.child or self.ort

    @property
    def device(self) -> Runtime | None:
        """Whether or not it is installed."""
        return self.hardware.device if self.hardware else None

    @property
    def absent_hardware(self) -> str:
        return self.hardware.name if self.hardware and not self.child and not self.hardware.is_here() else ""

    @property
    def is_timed(self) -> bool:
        """This CPU's times say nothing about a GPU's, and nor do an emulator's."""
        return not (self.hardware and self.absent_hardware and not self.hardware.is_timed_elsewhere)

    @property
    def activation_type(self) -> str:
        return "int8" if Lowering.SIGN_ACTIVATIONS in self.lowerings else "uint8"

    def has(self, feature: Feature) -> bool:
        return feature not in self.lacks


def combined(targets: Sequence[Target]) -> Target:
    """What all of them accept, at the costs of the first."""
    first, wanted = targets[0], [target.lowerings for target in targets]
    rules = Caveats(
        [rule for target in targets for rule in target.rules.nodes],
        min(filter(None, (target.rules.opset for target in targets)), default=None),
        min(filter(None, (target.rules.ir_version for target in targets)), default=None),
        all(target.rules.reads_data_files for target in targets),
    )
    needed = frozenset.union(*wanted) - _IF_ALL_WANT - _IF_FIRST_WANTS
    return replace(
        first,
        name=",".join(target.name for target in targets),
        rules=rules,
        kernels=frozenset.intersection(*(target.kernels for target in targets)),
        integer_ops={op: cost for op, cost in first.integer_ops.items() if all(op in t.integer_ops for t in targets)},
        weight_limit=min(target.weight_limit for target in targets),
        packed_bits=frozenset.intersection(*(target.packed_bits for target in targets)),
        longest_packed_block=min(target.longest_packed_block for target in targets),
        wide_ops=frozenset.union(*(target.wide_ops for target in targets)),
        release=next((target.release for target in targets if target.release), None),
        lacks=frozenset.union(*(target.lacks for target in targets)),
        lowerings=needed | frozenset.intersection(*wanted) | (first.lowerings & _IF_FIRST_WANTS),
        refused=frozenset.union(*(target.refused for target in targets)),
    )
