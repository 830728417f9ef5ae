"""A simplified model, rewritten without loss so that a variant reaches all of its weights."""

from functools import partial

import onnx_ir as ir

from onnxhone.model.builder import Builder, Names
from onnxhone.model.graph import all_nodes
from onnxhone.model.shapes import infer_shapes
from onnxhone.precision.emit.editing import prune
from onnxhone.precision.graph import learned
from onnxhone.precision.graph.layers import key_of
from onnxhone.precision.graph.unfusing import UNFUSINGS
from onnxhone.precision.plan import Settings
from onnxhone.precision.variants import Variant
from onnxhone.targets.target import Feature, Target


def unfused(model: ir.Model, variant: Variant, is_fixed: learned.IsFixed = lambda node: False) -> ir.Model:
    """The model itself if there is nothing to take apart. Nodes that `is_fixed` stay as they are."""

    def fused(graph: ir.Graph) -> list[ir.Node]:
        return [node for node in all_nodes(graph) if (node.domain, node.op_type) in UNFUSINGS and not is_fixed(node)]

    if not variant.is_integer or not fused(model.graph):
        return model
    model = model.clone()
    names = Names(model.graph)
    for node in fused(model.graph):
        build = Builder.before(node, names)
        build.prefix = f"{key_of(node)}_"
        build.stand_in(partial(UNFUSINGS[node.domain, node.op_type], node, build, model))
    return _tidied(model)


def prepared(
    model: ir.Model, variant: Variant, target: Target, settings: Settings, is_fixed: learned.IsFixed
) -> ir.Model:
    model = unfused(model, variant, is_fixed)
    if not learned.fake_quantizers(model):
        return model
    model = model.clone()
    names = Names(model.graph)
    learned.store_codes(model, names, is_fixed)
    prune(model.graph)
    if settings.fuse_learned and variant.kernels and target.has(Feature.RUNTIME_OPERATORS) and target.kernels:
        learned.fuse(model, names, target, settings, is_fixed)
    return _tidied(model)


def _tidied(model: ir.Model) -> ir.Model:
    prune(model.graph)
    infer_shapes(model)
    return model
