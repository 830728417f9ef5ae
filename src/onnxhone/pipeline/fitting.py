"""Holding a job to what its targets accept."""

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from onnxhone import progress
from onnxhone.errors import OnnxhoneError
from onnxhone.model.graph import all_nodes, name_of, required_inputs
from onnxhone.model.opsets import opset_of
from onnxhone.model.shapes import infer_shapes
from onnxhone.options import Options
from onnxhone.precision.emit.storage import BLOCKS_OPSET
from onnxhone.precision.plan import STATIC, Plan
from onnxhone.precision.variants import Variant
from onnxhone.simplify.surgery import forget_shapes
from onnxhone.targets.releases import too_new
from onnxhone.targets.rules import WHOLE_BLOCKS
from onnxhone.targets.target import Feature, Lowering, Target

_INSTEAD = "use int8, which picks among the forms that it has"
_NEW_PLAN = "leave out --plan, to have one made for this target"


def refuse_unfit(variant: Variant, options: Options, target: Target) -> None:
    """What the target could only reject, get wrong or run in float."""
    newest = target.rules.opset
    if options.opset and newest and options.opset > newest:
        raise OnnxhoneError(f"{target.name} loads no opset above {newest}", f"give --opset {newest} or lower")
    if variant.insists_on and not any(form == variant.insists_on for form, _ in target.kernels):
        raise OnnxhoneError(f"{target.name} has no kernels for {variant.name}", _INSTEAD)
    if variant.is_integer and (options.block_size or variant.bits == 4) and not target.has(Feature.BLOCKS):
        if Lowering.DEQUANTIZE_BLOCKS not in target.lowerings:
            raise OnnxhoneError(
                f"weights in blocks cannot be written for {target.name}", "use int8-weights, per channel"
            )
        if variant.bits != 4 or options.block_size not in (None, *WHOLE_BLOCKS):
            cause = f"{target.name} takes only 4-bit weights in blocks, of 64 or 128"
            raise OnnxhoneError(cause, "leave out --block-size")
        if (options.opset or BLOCKS_OPSET) < BLOCKS_OPSET:
            raise OnnxhoneError(f"{target.name} takes blocks from opset {BLOCKS_OPSET} on", "leave out --opset")
    for option, value in target.refused if any(STATIC.name in forms for forms in variant.kernels.values()) else ():
        if getattr(options, option) == value:
            raise OnnxhoneError(f"{target.name} cannot take --{option.replace('_', '-')} {value}", "leave it out")


def refuse_dynamic(model: ir.Model, target: Target) -> None:
    for value in () if target.has(Feature.DYNAMIC_SHAPES) else required_inputs(model):
        if value.shape is None or not value.shape.is_static():
            sizes = ",".join(str(dim) if isinstance(dim, int) else "N" for dim in value.shape or ["N"])
            raise OnnxhoneError(
                f"{target.name} takes only static shapes, and {name_of(value)!r} has a dynamic one",
                f"fix every input's shape, as in --input-shapes {name_of(value)}:{sizes} with a number for each N",
            )


def fitted_plan(plan: Plan, options: Options, target: Target) -> Plan:
    """For this target, and with the settings that the options ask for in place of the plan's."""
    settings = plan.settings.under(options)
    for option, value in target.refused if any(form.name == STATIC.name for form in plan.forms.values()) else ():
        if getattr(settings, option) == value:
            raise OnnxhoneError(f"{target.name} cannot take the plan's {option}, {value}", _NEW_PLAN)
    return replace(_within_blocks(plan, target), target=target.name, settings=settings)


def _within_blocks(plan: Plan, target: Target) -> Plan:
    """All blocks get shorter together, so that tied layers still share theirs. That only makes them more exact."""
    longest = target.longest_packed_block
    if not any(form.packed and form.block > longest for form in plan.forms.values()):
        return plan
    progress.say(f"shortening the plan's blocks to {longest}, since {target.name} gets longer ones wrong")
    forms = {key: replace(form, block=min(form.block, longest)) for key, form in plan.forms.items()}
    return replace(plan, layers={key: replace(layer, form=forms[key]) for key, layer in plan.layers.items()})


def broken_rules(written: ir.Model, original: ir.Model, target: Target) -> str | None:
    """What the target would reject or get wrong in the file, but not in the original."""
    grave = [finding for finding in target.rules.findings(written) if finding.effect != "slow"]
    known = {(finding.subject, finding.reason) for finding in target.rules.findings(original)} if grave else set()
    new = [str(finding) for finding in grave if (finding.subject, finding.reason) not in known]
    return f"it breaks {target.name}'s rules. {'; '.join(new)}" if new else None


def unfit(written: ir.Model, original: ir.Model, targets: Sequence[Target], will_run: bool) -> list[str]:
    """A run on another runtime shows more than its rules do, and the verdict applies a device's rules itself."""
    unrun = [target for target in targets if not (will_run and (target.child or target.device))]
    late = [] if will_run else [too_new(written, release) for release in {target.release for target in targets}]
    return list(filter(None, [*late, *(broken_rules(written, original, target) for target in unrun)]))


def strip(model: ir.Model, original: ir.Model, target: Target) -> None:
    """Leave out what no runtime needs: the intermediates' shapes, and the names that we gave to nodes."""
    if Lowering.DECLARE_SHAPES not in target.lowerings:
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
    if Lowering.DECLARE_SHAPES in target.lowerings:
        declared = [(value, value.shape) for value in model.graph.outputs]
        infer_shapes(model)
        for value, shape in declared:
            value.shape = shape
