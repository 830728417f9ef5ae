"""Lossless rewrites of a graph. `rule` adds one; docs/slim.md shows how."""

from onnxhone.model.operands import Unproven
from onnxhone.simplify.check.checked import CheckFailed, simplify_checked
from onnxhone.simplify.registry import Phase, rule
from onnxhone.simplify.rewriter import Rewriter
from onnxhone.simplify.run import Stats, simplify

__all__ = ["CheckFailed", "Phase", "Rewriter", "Stats", "Unproven", "rule", "simplify", "simplify_checked"]
