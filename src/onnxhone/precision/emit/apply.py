"""From a plan's forms to a model."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import TypeVar

import onnx_ir as ir

from onnxhone.measure.parallel import in_parallel
from onnxhone.model.graph import all_nodes
from onnxhone.precision.calibrate.ranges import Grids
from onnxhone.precision.emit import dynamic, half, lowerings, static, storage
from onnxhone.precision.emit.editing import prune
from onnxhone.precision.emit.emitter import Emitter
from onnxhone.precision.plan import DYNAMIC, STATIC, Forms
from onnxhone.precision.weights.store import WeightStore
from onnxhone.targets.target import Lowering

T = TypeVar("T")


def _wanted(emit: Emitter, table: Mapping[Lowering, T]) -> Iterator[T]:
    return (entry for lowering, entry in table.items() if lowering in emit.target.lowerings)


def apply_forms(model: ir.Model, forms: Forms, weights: WeightStore, grids: Grids) -> ir.Model:
    """A copy of the model, or of one of its stages, with each layer in its form."""
    emit = Emitter(model.clone(), forms, weights, grids)
    layers = {layer: forms[key] for key, layer in emit.layers.items() if forms[key].bits <= 8}
    # Rounding is most of the work. Tied layers share theirs, so one of each is enough to start it.
    for _ in in_parallel(emit.rounded, {layer.weight.source: layer for layer in layers}.values()):
        pass
    half.write_half(emit)
    write_static = next(_wanted(emit, lowerings.STATIC_WRITERS), static.write_static)
    write_static(emit, [layer for layer, form in layers.items() if form.name == STATIC.name])
    for layer, form in layers.items():
        if form.name == DYNAMIC.name:
            (dynamic.write_lstm if layer.kind == "recurrent" else dynamic.write_product)(emit, layer)
        elif form.packed:
            storage.write_packed(emit, layer)
        elif not form.is_integer:
            usual = storage.write_lookup if layer.kind == "lookup" else storage.write_stored
            next(_wanted(emit, lowerings.WRITERS.get(layer.kind, {})), usual)(emit, layer)
    prune(emit.model.graph)
    if rewrites := list(_wanted(emit, lowerings.REWRITES | (lowerings.SPEED_UPS if layers else {}))):
        for node, rewrite in product(all_nodes(emit.model.graph), rewrites):
            rewrite(emit, node)
        prune(emit.model.graph)
    return emit.model
