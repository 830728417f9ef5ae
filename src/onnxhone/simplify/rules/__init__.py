"""The built-in rules, a family to a file. For each node they are tried in the order in which they are imported."""

# isort: off
# What makes a node vanish comes before what would only change it.
from onnxhone.simplify.rules import no_ops, folding, duplicates, control_flow, sequences

# Composite operators are recognized before their arithmetic is rearranged.
from onnxhone.simplify.rules import activations, normalizations
from onnxhone.simplify.rules import views, transposes, slices, convolutions, matmuls, attention, arithmetic

__all__ = [
    "activations",
    "arithmetic",
    "attention",
    "control_flow",
    "convolutions",
    "duplicates",
    "folding",
    "matmuls",
    "no_ops",
    "normalizations",
    "sequences",
    "slices",
    "transposes",
    "views",
]
