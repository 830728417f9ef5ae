"""Holding a job to what its targets accept."""

from dataclasses import asdict, replace

import onnx_ir as ir

from onnxhone.errors import OnnxhoneError
from onnxhone.model.graph import all_nodes
from onnxhone.model.opsets import opset_of
from onnxhone.model.shapes import infer_shapes
from onnxhone.options import Options
from onnxhone.precision.graph.layers import find_layers, key_of
from onnxhone.precision.plan import FP16, FP32, STATIC, Form, Plan
from onnxhone.precision.search.selection import Selection
from onnxhone.simplify.surgery import forget_shapes
from onnxhone.targets.table import Target

_INSTEAD = "use int8, which picks among the forms that it has"
_NEW_PLAN = "leave out --plan, to have one made for this target"


def refuse_unfit(variant: str, options: Options, target: Target) -> None:
    """What the target could only reject, get wrong or run in float."""
    newest = target.rules.opset
    if options.opset and newest and options.opset > newest:
        raise OnnxhoneError(f"{target.name} loads no opset above {newest}", f"give --opset {newest} or lower")
    if variant in ("int8-static", "int8-dynamic") and not any(form == variant for form, _ in target.kernels):
        raise OnnxhoneError(f"{target.name} has no kernels for {variant}", _INSTEAD)
    if variant.startswith("int") and not target.blocks and (variant == "int4-weights" or options.block_size):
        raise OnnxhoneError(f"weights in blocks cannot be written for {target.name}", "use int8-weights, per channel")
    for option, value in target.refused if variant in ("int8", "int8-static") else ():
        if getattr(options, option) == value:
            raise OnnxhoneError(f"{target.name} cannot take --{option.replace('_', '-')} {value}", "leave it out")


def _obstacle(form: Form, kind: str | None, target: Target) -> str | None:
    if form.packed and not (target.runtime_operators and form.bits in target.packed_bits):
        return f"takes no packed {form.bits}-bit weights"
    if (form.block or form.bits == 4) and not target.blocks:
        return "takes no weights in blocks"
    if form.is_integer and kind is not None:
        needs_own_operator = kind == "recurrent" and not target.runtime_operators
        if (form.name, kind) not in target.kernels or needs_own_operator:
            return f"has no {form.name.removeprefix('int8-')} integer kernel for it"
    return "computes in fp32" if form == FP16 and not target.computes_half else None


def fitted_plan(plan: Plan, options: Options, target: Target) -> Plan:
    """For this target, and with the settings that the options ask for in place of the plan's."""
    asked, default = asdict(options.settings()), asdict(Options().settings())
    given = {name: value for name, value in asked.items() if hasattr(options, name) and value != default[name]}
    settings = replace(plan.settings, **given)
    for option, value in target.refused if any(form.name == STATIC.name for form in plan.forms.values()) else ():
        if getattr(settings, option) == value:
            raise OnnxhoneError(f"{target.name} cannot take the plan's {option}, {value}", _NEW_PLAN)
    return replace(plan, target=target.name, settings=settings)


def refuse_unfit_plan(plan: Plan, model: ir.Model, target: Target, selection: Selection) -> None:
    """`model` is the simplified one."""
    layers = find_layers(model)
    for node in all_nodes(model.graph):
        if (entry := plan.layers.get(key := key_of(node))) is None:
            continue
        if obstacle := _obstacle(entry.form, layers[key].kind if key in layers else None, target):
            raise OnnxhoneError(f"the plan makes {key!r} {entry.form}, but {target.name} {obstacle}", _NEW_PLAN)
        if entry.form != FP32 and not entry.pinned and (objection := selection.objection(node)):
            raise OnnxhoneError(
                f"the plan makes {key!r} {entry.form}, but it is {objection}", "edit the plan, or leave out the flag"
            )


def broken_rules(written: ir.Model, original: ir.Model, target: Target) -> str | None:
    """What the target would reject or get wrong in the file, but not in the original."""
    grave = [finding for finding in target.rules.findings(written) if finding.effect != "slow"]
    known = {(finding.subject, finding.reason) for finding in target.rules.findings(original)} if grave else set()
    new = [str(finding) for finding in grave if (finding.subject, finding.reason) not in known]
    return f"it breaks {target.name}'s rules. {'; '.join(new)}" if new else None


def strip(model: ir.Model, original: ir.Model, target: Target) -> None:
    """Leave out what no runtime needs: the intermediates' shapes, and the names that we gave to nodes."""
    if not target.needs_value_info:
        forget_shapes(model)
    theirs = {node.name for node in all_nodes(original.graph)}
    for node in all_nodes(model.graph):
        node.name = node.name if node.name in theirs else None


def opset_for(model: ir.Model, options: Options, target: Target) -> int | None:
    """The opset to convert to, if any."""
    newest = target.rules.opset
    return options.opset or (newest if newest and opset_of(model) > newest else None)


def finish(model: ir.Model, target: Target) -> None:
    model.ir_version = min(model.ir_version, target.rules.ir_version or model.ir_version)
    if target.needs_value_info:
        declared = [(value, value.shape) for value in model.graph.outputs]
        infer_shapes(model)
        for value, shape in declared:
            value.shape = shape
