"""A choice as a plan with reasons in a user's words."""

from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from onnxhone.model.graph import all_nodes
from onnxhone.precision.graph.layers import key_of
from onnxhone.precision.plan import FP16, FP16_WEIGHTS, FP32, INT8_WEIGHTS, Form, LayerPlan, Plan
from onnxhone.precision.search.candidates import Unit
from onnxhone.precision.search.choice import Choice
from onnxhone.precision.search.selection import Selection


def _reason(unit: Unit, form: Form, fastest: Form, measured: Mapping[Form, float], total: float) -> str:
    lowest = unit.candidates[0]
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
