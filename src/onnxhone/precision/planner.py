"""From a simplified model and a request to a variant and its plan."""

import onnx_ir as ir
from threadpoolctl import threadpool_limits

from onnxhone.precision.graph.layers import find_layers
from onnxhone.precision.graph.learned import fake_quantizers
from onnxhone.precision.graph.preparing import unfused
from onnxhone.precision.half_planner import HalfPlanner
from onnxhone.precision.integer_planner import IntegerPlanner
from onnxhone.precision.npu_planner import NpuPlanner
from onnxhone.precision.plan import (
    STATIC,
)
from onnxhone.precision.planning import Planner, Quantized, Request
from onnxhone.precision.search.candidates import FIRST_OPSETS, kernel_form, lowerings_need
from onnxhone.precision.variants import Variant
from onnxhone.targets.table import TARGETS
from onnxhone.targets.target import Lowering, Target


def has_wide_weights(model: ir.Model) -> bool:
    """Whether any layer has float weights left to narrow."""
    return bool(find_layers(model) or fake_quantizers(model))


def opset_needed(model: ir.Model, variant: Variant, has_data: bool, target: Target = TARGETS["ort"]) -> tuple[int, str]:
    """The lowest opset for the variant's forms, and the operator that asks for it."""
    forms = {kernel_form(variant, layer.kind, target) for layer in find_layers(unfused(model, variant)).values()}
    needs = [need for form, need in FIRST_OPSETS.items() if form in forms and (has_data or form != STATIC)]
    needs += lowerings_need(variant, target)
    needs += [FIRST_OPSETS[STATIC]] * bool(variant.kernels and fake_quantizers(model))
    return max(needs, default=(7, "Mul with broadcasting"))


def _planner_for(request: Request) -> type[Planner]:
    target, variant = request.target, request.variant
    if Lowering.QUANTIZE_EVERY_NODE in target.lowerings and target.kernels and variant.kernels and request.samples:
        return NpuPlanner
    return IntegerPlanner if variant.is_integer else HalfPlanner


def quantize(model: ir.Model, request: Request) -> Quantized:
    """The model is left as it is."""
    with threadpool_limits(1, "blas"):  # The cores are shared out by layer and by sample instead.
        return _planner_for(request)(model, request).run()
