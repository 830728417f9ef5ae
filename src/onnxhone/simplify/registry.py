"""The rules, by name."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import TypeVar

import onnx_ir as ir

from onnxhone.errors import OnnxhoneError
from onnxhone.simplify.rewriter import Rewriter

Replacement = ir.Value | Sequence[ir.Value | None] | None
Apply = Callable[[ir.Node, Rewriter], Replacement]
F = TypeVar("F", bound=Apply)


class Phase(IntEnum):
    """When a rule joins in. Each phase also runs the rules of those before it."""

    CLEAN = 0  # Removes clutter and recognizes composite operators, while their parts are as the exporter left them.
    FOLD = 1  # Moves constants into weights, which would hide those parts.
    MERGE = 2  # Joins layers, after which nothing more could be folded into one of them.


@dataclass(frozen=True)
class Rule:
    name: str
    op_types: tuple[str, ...]
    apply: Apply
    phase: Phase
    opset: int
    optional: bool


RULES: dict[str, Rule] = {}


def rule(*op_types: str, phase: Phase = Phase.CLEAN, opset: int = 0, optional: bool = False) -> Callable[[F], F]:
    """Register a rewrite of nodes of these types, or of all standard nodes if none is given.

    The function gets the node and a `Rewriter`, and returns the values that replace the node's outputs, or None to
    decline. It runs only on models of `opset` or later. Write another domain's operator as `domain::Type`.
    An `optional` rule runs only where it is asked for, since not every runtime takes what it writes.
    """
    if not all(isinstance(op_type, str) for op_type in op_types):
        raise OnnxhoneError("@rule takes operator types", 'write it as @rule("Transpose")')

    def register(apply: F) -> F:
        name, known = apply.__name__, RULES.get(apply.__name__)
        if known is not None and known.apply.__module__ != apply.__module__:
            raise OnnxhoneError(f"there is already a rule named {name!r}", "give the function another name")
        RULES[name] = Rule(name, op_types, apply, phase, opset, optional)
        return apply

    return register
