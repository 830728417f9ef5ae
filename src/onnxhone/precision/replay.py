"""Whether a stored plan belongs to a model."""

from dataclasses import replace

import onnx_ir as ir

from onnxhone.errors import OnnxhoneError
from onnxhone.model.graph import all_nodes, is_op
from onnxhone.model.operators import LINEAR, RECURRENT
from onnxhone.precision.graph.layers import find_layers, key_of
from onnxhone.precision.plan import FORMAT_VERSION, Plan, graph_hash

# Every layer of these types is listed in a plan of version 1.
_FIRST_LAYERS = (*LINEAR, *RECURRENT)
_SAME_MODEL = "use the model and the options that it was made with"


def hashes_of(original: ir.Model, simplified: ir.Model) -> str:
    """The first outlasts changes to the rules, and the second those exports that differ only in their clutter."""
    return f"{graph_hash(original)}-{graph_hash(simplified)}"


def fitted(plan: Plan, original: ir.Model, simplified: ir.Model) -> Plan:
    """The plan in the current format, if it was made for this model.

    Version 1 has only the hash of the simplified graph. Where that differs, its layers must be exactly this graph's.
    """
    current = replace(plan, format_version=FORMAT_VERSION, graph_hash=hashes_of(original, simplified))
    if set(plan.graph_hash.split("-")) & set(current.graph_hash.split("-")):
        return current
    if plan.format_version != 1:
        raise OnnxhoneError("the plan was made for another graph", _SAME_MODEL)
    nodes = {key_of(node): node for node in all_nodes(simplified.graph)}
    # A product of two activations is listed only for fp16, and is no layer.
    ours = {key: nodes[key].op_type for key in find_layers(simplified) if is_op(nodes[key], *_FIRST_LAYERS)}
    theirs = {key: layer.op for key, layer in plan.layers.items() if layer.op in _FIRST_LAYERS}
    strays = [key for key, op in theirs.items() if key not in nodes or nodes[key].op_type != op]
    if strays or not theirs:
        lacking = f": this one has no {theirs[strays[0]]} {strays[0]!r}" if strays else ""
        raise OnnxhoneError(f"the plan was made for another graph{lacking}", _SAME_MODEL)
    if missing := [key for key in ours if key not in plan.layers]:
        raise OnnxhoneError(
            f"the plan was made for another graph: it lacks the {ours[missing[0]]} {missing[0]!r}",
            f"{_SAME_MODEL}; if you removed that entry, put it back with the form fp32",
        )
    kept = {key: layer for key, layer in plan.layers.items() if key in nodes and nodes[key].op_type == layer.op}
    return replace(current, layers=kept)
