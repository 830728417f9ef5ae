"""The names by which rules can be left out: their own, their family's, and those that onnxslim's users know."""

from collections.abc import Iterable

from onnxhone.arguments import listed
from onnxhone.errors import unknown_name
from onnxhone.simplify.driver import DEAD_NODES, EQUAL_CONSTANTS, OPTIONAL_STEPS, STEPS, UNREAD_POSITIONS
from onnxhone.simplify.registry import RULES, Rule

_INTO_CONV = ("fold_affine_into_conv",)

ONNXSLIM_PATTERNS: dict[str, tuple[str, ...]] = {
    "EliminationConcat": ("merge_concats",),
    "EliminationReshape": ("merge_reshapes",),
    "EliminationReshapeAs": ("reuse_shape_values",),
    "EliminationSlice": ("merge_slices",),
    "EliminationTranspose": ("merge_transposes",),
    "EliminationTransposeAsReshape": ("absorb_trivial_transpose", "reshape_instead_of_transpose"),
    "EliminationTransposeViewTranspose": ("merge_transposes_across_view",),
    "EliminationUnsqueeze": ("merge_squeezes",),
    "FusionConcatReshape": ("make_reshape_target_constant",),
    "FusionConvAdd": _INTO_CONV,
    "FusionConvBN": _INTO_CONV,
    "FusionConvMul": _INTO_CONV,
    "FusionConvTransposeAdd": _INTO_CONV,
    "FusionConvTransposeBN": _INTO_CONV,
    "FusionConvTransposeMul": _INTO_CONV,
    "FusionGelu": ("fuse_gelu",),
    "FusionGemm": ("fuse_gemm",),
    "FusionGemmAdd": ("fold_affine_into_gemm",),
    "FusionGemmMul": ("fold_affine_into_gemm",),
    "FusionPadConv": ("fold_pad_into_conv",),
    "FusionReduce": ("keep_reduced_axes",),
}


def family(rule: Rule) -> str:
    return rule.apply.__module__.rpartition(".")[2]


def optional_names() -> set[str]:
    """The rules and steps that run only where they are asked for."""
    return {*OPTIONAL_STEPS, *(rule.name for rule in RULES.values() if rule.optional)}


def groups() -> dict[str, tuple[str, ...]]:
    """Every accepted name, with the rules and steps that it stands for."""
    families: dict[str, tuple[str, ...]] = {}
    for rule in RULES.values():
        families[family(rule)] = (*families.get(family(rule), ()), rule.name)
    plain = {"folding", "duplicates", "no_ops"}
    fusions = (name for group, names in families.items() if group not in plain for name in names)
    return {
        **families,
        **ONNXSLIM_PATTERNS,
        "constant_folding": families["folding"],
        "graph_fusion": (UNREAD_POSITIONS, *fusions),
        "dead_node_elimination": (DEAD_NODES, *families["no_ops"]),
        "subexpression_elimination": families["duplicates"],
        "weight_tying": (EQUAL_CONSTANTS, "tie_transposed_weights"),
        **{name: (name,) for name in (*RULES, *STEPS)},
    }


def resolve(names: Iterable[str]) -> set[str]:
    """The rules and steps that the names stand for."""
    known, found = groups(), set[str]()
    for name in listed(names):
        if name not in known:
            raise unknown_name("rule", name, known)
        found.update(known[name])
    return found
