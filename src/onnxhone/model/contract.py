"""What callers rely on in a model, and whether a variant keeps it."""

import re
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from onnxhone.model.graph import is_op, name_of
from onnxhone.model.io.skeleton import place, point_at, references, to_skeleton

_CHECKER_NOISE = re.compile(r"\[\w+InferenceError\] |Inference error\(s\): |\S+\.(?:cc|h):\d+: (?:\w+: )?")
_CHECKER_NODE = re.compile(r"\(op_type:(\w+)(?:, node name: (.*?))?\):")


def freeze_weight_inputs(model: ir.Model) -> int:
    """Take initializers out of the inputs, where listing them is the exporter's habit. Returns how many."""
    listed = [value for value in model.graph.inputs if value.const_value is not None]
    weights = (use.idx == 1 and is_op(use.node, "Conv", "MatMul", "Gemm") for value in listed for use in value.uses())
    if model.ir_version >= 4 and not any(weights):
        return 0
    for value in listed:
        model.graph.inputs.remove(value)
    model.ir_version = max(model.ir_version, 4)  # The first to allow initializers that are not inputs.
    return len(listed)


def _describe(value: ir.Value) -> str:
    return f"{name_of(value)}: {value.type}{'' if value.shape is None else value.shape}"


@dataclass(frozen=True)
class Contract:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    metadata: frozenset[tuple[str, str]]
    doc_string: str

    @classmethod
    def of(cls, model: ir.Model) -> "Contract":
        return cls(
            tuple(_describe(value) for value in model.graph.inputs if value.const_value is None),
            tuple(map(_describe, model.graph.outputs)),
            frozenset(model.metadata_props.items()),
            model.doc_string or "",
        )

    def breaks(self, model: ir.Model) -> list[str]:
        """How the model departs from this contract, in a user's words."""
        other, found = Contract.of(model), []
        for side, ours, theirs in (("inputs", self.inputs, other.inputs), ("outputs", self.outputs, other.outputs)):
            if ours != theirs:
                found.append(f"the {side} were ({', '.join(ours)}) and are ({', '.join(theirs)})")
        if lost := sorted(key for key, _ in self.metadata - other.metadata):
            found.append(f"metadata is lost or changed: {', '.join(lost)}")
        if self.doc_string and self.doc_string != other.doc_string:
            found.append("the doc string is lost or changed")
        return found


def checker_complaint(model: ir.Model) -> str | None:
    """Why the ONNX checker rejects the model, if it does."""
    proto = to_skeleton(model)
    for tensor in references(proto):
        point_at(tensor, "#weights", *place(tensor)[1:])  # The checker takes "#" for data held in memory.
    try:
        onnx.checker.check_model(proto, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        text = _CHECKER_NOISE.sub("", str(error).strip().splitlines()[0])
        return _CHECKER_NODE.sub(lambda node: f"in {node[1]} node{f' {node[2]!r}' if node[2] else ''}:", text)
    return None
