"""From a plan's forms to a model."""

import onnx_ir as ir

from onnxhone.measure.parallel import in_parallel
from onnxhone.precision.calibrate.ranges import Grids
from onnxhone.precision.emit import dynamic, half, static, storage, symmetric
from onnxhone.precision.emit import lowerings as tuning
from onnxhone.precision.emit.editing import prune
from onnxhone.precision.emit.emitter import Emitter
from onnxhone.precision.plan import DYNAMIC, STATIC, Forms
from onnxhone.precision.weights.store import WeightStore


def apply_forms(model: ir.Model, forms: Forms, weights: WeightStore, grids: Grids) -> ir.Model:
    """A copy of the model, or of one of its stages, with each layer in its form."""
    emit = Emitter(model.clone(), forms, weights, grids)
    layers = {layer: forms[key] for key, layer in emit.layers.items() if forms[key].bits <= 8}
    # Rounding is most of the work. Tied layers share theirs, so one of each is enough to start it.
    for _ in in_parallel(emit.rounded, {layer.weight.source: layer for layer in layers}.values()):
        pass
    half.write_half(emit)
    write_static = symmetric.write_symmetric if emit.target.symmetric else static.write_static
    write_static(emit, [layer for layer, form in layers.items() if form.name == STATIC.name])
    for layer, form in layers.items():
        if form.name == DYNAMIC.name:
            (dynamic.write_lstm if layer.kind == "recurrent" else dynamic.write_product)(emit, layer)
        elif form.packed:
            storage.write_packed(emit, layer)
        elif not form.is_integer and layer.kind == "product" and emit.target.convolves_products:
            storage.write_pointwise(emit, layer)
        elif not form.is_integer:
            by_row = layer.kind == "lookup" and not emit.target.dequantizes_tables
            (storage.write_lookup if by_row else storage.write_stored)(emit, layer)
    prune(emit.model.graph)
    if emit.target.mistypes_pools:
        static.shield_float_pools(emit)
    if layers and emit.target.tuned:
        tuning.tune(emit)
        prune(emit.model.graph)
    return emit.model
