"""Which nodes the user's --exclude and --include leave free to change."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import onnx
import onnx_ir as ir

from onnxhone.errors import OnnxhoneError
from onnxhone.model.graph import all_nodes, origins
from onnxhone.precision.graph.unfusing import UNFUSINGS

# A layer that simplifying turned into another operator still answers to the type that the user saw.
_CARRIED_TYPES = ("matmul", "gemm", "conv", "convtranspose", *(op_type.lower() for _, op_type in UNFUSINGS))


@dataclass(frozen=True)
class _Pattern:
    text: str
    op_type: str | None
    nodes: frozenset[str]  # By their original names.

    def matches(self, node: ir.Node) -> bool:
        return node.op_type.lower() == self.op_type or not self.nodes.isdisjoint(origins(node))


def _resolve(text: str, nodes: Sequence[ir.Node], flag: str) -> _Pattern:
    wanted = text.lower()
    op_types = {schema.name.lower() for schema in onnx.defs.get_all_schemas()} | {
        node.op_type.lower() for node in nodes
    }
    named = frozenset(
        name for node in nodes for name in origins(node) if name.lower() == wanted or fnmatchcase(name.lower(), wanted)
    )
    if wanted in op_types:
        carried = (name for node in nodes if node.op_type.lower() == wanted in _CARRIED_TYPES for name in origins(node))
        return _Pattern(text, wanted, named.union(carried))
    if not named:
        example = next(
            (node.name for node in nodes if node.op_type.lower() in _CARRIED_TYPES), nodes[0].name if nodes else ""
        )
        raise OnnxhoneError(
            f"{flag} {text!r} is no operator type, and matches no node's name",
            f"a glob must match the whole name, as '*{text.strip('*')}*' may; names look like {example!r}",
        )
    return _Pattern(text, None, named)


@dataclass(frozen=True)
class Selection:
    excluded: Sequence[_Pattern] = ()
    included: Sequence[_Pattern] = ()

    @classmethod
    def of(cls, original: ir.Model, exclude: Sequence[str], include: Sequence[str]) -> "Selection":
        """Operator types, or globs on the names of the original's nodes, in any letter case."""
        bodies = [node for function in original.functions.values() for node in all_nodes(function.graph)]
        nodes = [*all_nodes(original.graph), *bodies]
        return cls(
            [_resolve(text, nodes, "--exclude") for text in exclude],
            [_resolve(text, nodes, "--include") for text in include],
        )

    def exclusion(self, node: ir.Node) -> str | None:
        return next((f"excluded by {pattern.text!r}" for pattern in self.excluded if pattern.matches(node)), None)

    def objection(self, node: ir.Node) -> str | None:
        """Why the node must stay as it is, if it must."""
        left_out = self.included and not any(pattern.matches(node) for pattern in self.included)
        return self.exclusion(node) or ("not among those included" if left_out else None)
