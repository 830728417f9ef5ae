"""Simplifying a model in place."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import onnx_ir as ir

import onnxhone.simplify.rules  # noqa: F401
from onnxhone.model.contract import freeze_weight_inputs
from onnxhone.model.graph import all_nodes
from onnxhone.model.legacy import modernize
from onnxhone.model.opsets import inline_functions, opset_of
from onnxhone.model.shapes.inference import OLDEST_OPSET
from onnxhone.simplify import residuals
from onnxhone.simplify.driver import STEPS, Driver
from onnxhone.simplify.registry import RULES
from onnxhone.simplify.skipping import optional_names, resolve


@dataclass
class Stats:
    rewrites: Counter[str] = field(default_factory=Counter)  # How often each rule applied.
    outputs_hold_padding: bool = False  # Whether only the outputs keep some layers from skipping the padding.
    checked: bool = False  # Whether the result ran and gave the original's outputs.
    why_unchecked: str = ""
    left_out: tuple[str, ...] = ()  # The rules that the check found guilty.


def _inline(model: ir.Model) -> None:
    local = {function.domain for function in model.functions.values()}
    inline_functions(model)
    if local and not model.functions:
        for domain in local - {node.domain for node in all_nodes(model.graph)} - {""}:
            model.opset_imports.pop(domain, None)


def simplify(
    model: ir.Model,
    *,
    skip: Iterable[str] = (),
    also: Collection[str] = (),
    size_threshold: int | None = None,
    fixed_shapes: bool = False,
) -> Stats:
    """Apply every rule but those in `skip`, and write the types and shapes of the intermediates.

    `also` names the optional rules to apply. No folded constant is larger than `size_threshold` bytes. `fixed_shapes`
    says that the model will only ever run at its declared input shapes, so that Reshape targets may spell out their
    sizes.
    """
    skipped = resolve(skip) | optional_names().difference(also)
    if model.ir_version < 4:  # There every initializer must be an input, and none can be overridden.
        freeze_weight_inputs(model)
    _inline(model)
    opset = opset_of(model)
    if opset >= OLDEST_OPSET:
        modernize(model)
    rules = [rule for rule in RULES.values() if rule.name not in skipped and opset >= max(rule.opset, OLDEST_OPSET)]
    driver = Driver(model, rules, set(STEPS) - skipped, size_threshold, fixed_shapes)
    declared = residuals.declared_shapes(model.graph)
    driver.run()
    residuals.keep_apart(declared, shapes_were_computed="make_reshape_target_constant" in driver.rewrites)
    return Stats(driver.rewrites, driver.outputs_hold_padding)
