"""A choice as a plan with reasons in a user's words, and the checks on a plan that a user has edited."""

from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from onnxhone.errors import OnnxhoneError
from onnxhone.model.graph import all_nodes, name_of
from onnxhone.model.opsets import opset_of
from onnxhone.precision.calibrate.statistics import Statistics
from onnxhone.precision.emit.half import half_slots
from onnxhone.precision.graph.layers import Layer, key_of
from onnxhone.precision.graph.regions import exits
from onnxhone.precision.plan import DYNAMIC, FP16, FP16_WEIGHTS, FP32, INT8_WEIGHTS, STATIC, Form, LayerPlan, Plan
from onnxhone.precision.search.candidates import Unit
from onnxhone.precision.search.choice import Choice
from onnxhone.precision.search.selection import Selection
from onnxhone.targets.table import Target


def _reason(unit: Unit, form: Form, fastest: Form, measured: Mapping[Form, float], total: float) -> str:
    lowest = unit.ladder[0]
    if form.name == lowest.name:
        return "" if form.is_integer else unit.reason
    if form.name == fastest.name:
        return "an integer kernel would be no faster here" if lowest.is_integer else "fewer bits would not pay here"
    if form == FP16_WEIGHTS and fastest == INT8_WEIGHTS and not measured:
        return "it is so small that 8 bits would save too little for the risk"
    if fastest not in measured:
        return "the Casts around it would cost more than it saves" if lowest == FP16 else "it is faster so on this CPU"
    share = measured[fastest] / total if total else 0
    if share < 0.005:
        return f"it gains too little from {fastest.name} to be worth the error and the conversions"
    return f"as {fastest.name} it causes {share:.0%} of the error in the outputs"


def describe(
    plan: Plan,
    model: ir.Model,
    choice: Choice,
    fastest: Choice,
    measured: Mapping[Unit, Mapping[Form, float]],
    selection: Selection,
) -> Plan:
    total = sum(errors.get(fastest[unit], 0) for unit, errors in measured.items())
    entries = {}
    for unit, chosen in choice.items():
        errors, forms = measured.get(unit, {}), unit.forms(chosen)
        reason = _reason(unit, chosen, fastest[unit], errors, total)
        sensitivity = float(f"{errors[fastest[unit]]:.3g}") if fastest[unit] in errors else None
        for node in unit.nodes:
            entries[node] = LayerPlan(
                node.op_type, forms[key_of(node)], reason, sensitivity, bool(selection.objection(node))
            )
    for node in model.graph:
        if node not in entries and (exclusion := selection.exclusion(node)):
            entries[node] = LayerPlan(node.op_type, FP32, exclusion, pinned=True)
    return replace(plan, layers={key_of(node): entries[node] for node in all_nodes(model.graph) if node in entries})


def _obstacle(
    form: Form, node: ir.Node, layer: Layer | None, model: ir.Model, statistics: Statistics, target: Target
) -> str | None:
    if form == FP32 or (form == FP16_WEIGHTS and layer is not None):
        return None
    if form == FP16:
        return None if half_slots(node, opset_of(model)) else "it cannot compute in half precision"
    if layer is None:
        return "it has no weights"
    if (form.block and form.is_integer) or (form.packed and not form.block):
        return "packed weights need a block, and integer forms take none"
    if form.packed and (layer.kind != "product" or form.is_integer):
        return "only the weights of a MatMul or a Gemm can be packed"
    if form.per_token and (form.name, layer.kind) != (DYNAMIC.name, "product"):
        return "per_token is for an int8-dynamic MatMul or Gemm"
    smoothable = layer.kind == "product" or (layer.kind == "conv" and (layer.groups == 1 or layer.is_depthwise))
    if form.smooth and (target.symmetric or not (form.is_integer and smoothable)):
        return f"smooth is for a MatMul, Gemm or Conv on an integer kernel{', on other targets' * target.symmetric}"
    if form.name == DYNAMIC.name and (layer.kind not in ("product", "recurrent") or opset_of(model) < 11):
        return "it has no dynamic integer kernel at this opset"
    if form.name == STATIC.name:
        needed = [layer.data, *(exits(node) if layer.kind == "conv" else ())]
        if layer.kind not in ("conv", "product") or node.graph is not model.graph or opset_of(model) < 13:
            return "it has no static integer kernel here"
        if any(name_of(value) not in statistics.ranges for value in needed):
            return "its ranges need --data, and the variant int8 or int8-static"
    return None


def check_forms(plan: Plan, model: ir.Model, layers: dict[str, Layer], statistics: Statistics, target: Target) -> None:
    nodes = {key_of(node): node for node in all_nodes(model.graph)}
    for key, form in plan.forms.items():
        if key not in nodes:
            raise OnnxhoneError(
                f"the plan names an unknown layer, {key!r}", "give the data that it was made with, or remove the entry"
            )
        obstacle = _obstacle(form, nodes[key], layers.get(key), model, statistics, target)
        if form == FP16 and any(other.bits <= 8 for other in plan.forms.values()):
            obstacle = "one plan cannot mix fp16 computation with integer forms"
        if obstacle:
            raise OnnxhoneError(f"the plan makes {key!r} {form}, but {obstacle}", "give that layer another form")
