"""Whether a stored plan belongs to a model."""

from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from onnxhone.errors import OnnxhoneError
from onnxhone.model.graph import all_nodes, is_op, name_of
from onnxhone.model.operands import arg
from onnxhone.model.operators import LINEAR, REARRANGING, RECURRENT
from onnxhone.precision.graph.layers import find_layers, key_of
from onnxhone.precision.plan import FORMAT_VERSION, FP16, LayerPlan, Plan, graph_hash

# Every layer of these types is listed in a plan of version 1.
_FIRST_LAYERS = (*LINEAR, *RECURRENT)
_MOVING = ("Expand", "Gather", *REARRANGING)
_AFTER_A_MOVED_LAYER = (*_MOVING, "Mul", "Resize", "Upsample")
_SAME_MODEL = "use the model and the options that it was made with"


def hashes_of(original: ir.Model, simplified: ir.Model) -> str:
    """The first outlasts changes to the rules, and the second those exports that differ only in their clutter."""
    return f"{graph_hash(original)}-{graph_hash(simplified)}"


def _moved(key: str, op: str, nodes: Mapping[str, ir.Node]) -> str:
    """A rule may put weightless nodes after a layer, such as the Resize that was before it. The last takes its name."""
    node = nodes.get(key)
    while node is not None and is_op(node, *_AFTER_A_MOVED_LAYER) and op in _FIRST_LAYERS:
        node = arg(node).producer()
    return key_of(node) if node is not None and node.op_type == op else key


def _refuse_other_layers(layers: Mapping[str, LayerPlan], nodes: Mapping[str, ir.Node], simplified: ir.Model) -> None:
    # A product of two activations is listed only for fp16, and is no layer.
    ours = {key: nodes[key].op_type for key in find_layers(simplified) if is_op(nodes[key], *_FIRST_LAYERS)}
    theirs = {key: layer.op for key, layer in layers.items() if layer.op in _FIRST_LAYERS}
    strays = [key for key, op in theirs.items() if key not in nodes or nodes[key].op_type != op]
    if strays or not theirs:
        lacking = f": this one has no {theirs[strays[0]]} {strays[0]!r}" if strays else ""
        raise OnnxhoneError(f"the plan was made for another graph{lacking}", _SAME_MODEL)
    if missing := [key for key in ours if key not in layers]:
        raise OnnxhoneError(
            f"the plan was made for another graph: it lacks the {ours[missing[0]]} {missing[0]!r}",
            f"{_SAME_MODEL}; if you removed that entry, put it back with the form fp32",
        )


def fitted(plan: Plan, original: ir.Model, simplified: ir.Model) -> Plan:
    """The plan in the current format, if it was made for this model.

    Version 1 has only the hash of the simplified graph. Where that differs, its layers must be exactly this graph's.
    """
    current = replace(plan, format_version=FORMAT_VERSION, graph_hash=hashes_of(original, simplified))
    same_original, same_simplified = (each in plan.graph_hash.split("-") for each in current.graph_hash.split("-"))
    if same_simplified:
        return current
    if plan.format_version != 1 and not same_original:
        raise OnnxhoneError("the plan was made for another graph", _SAME_MODEL)
    nodes = {key_of(node): node for node in all_nodes(simplified.graph)}
    layers = {_moved(key, layer.op, nodes): layer for key, layer in plan.layers.items()}
    if not same_original:
        _refuse_other_layers(layers, nodes, simplified)
    # Other rules, or another target's, leave other nodes between the layers.
    gone = {key for key, layer in layers.items() if key not in nodes or nodes[key].op_type != layer.op}
    kept = {key: layer for key, layer in layers.items() if key not in gone or layer.op in ("", *_FIRST_LAYERS)}
    for key, node in nodes.items():  # What only moves halves need not widen them.
        source = kept.get(name_of(arg(node))) if is_op(node, *_MOVING) and key not in kept else None
        if source is not None and source.form == FP16 and arg(node).dtype == ir.DataType.FLOAT:
            kept[key] = LayerPlan(node.op_type, FP16)
    return replace(current, layers=kept)
