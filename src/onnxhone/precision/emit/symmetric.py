"""Symmetric int8 on the inputs of weighted layers, for runtimes that work out the integer regions themselves."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxhone.model.graph import is_op, sole_reader
from onnxhone.precision.calibrate.ranges import STEPS
from onnxhone.precision.emit.emitter import Emitter
from onnxhone.precision.emit.storage import write_stored
from onnxhone.precision.graph.layers import Layer
from onnxhone.targets.target import FULL_LIMIT


def _pair(emit: Emitter, value: ir.Value) -> ir.Value:
    grid, build = emit.grids.whole(value), emit.after(value)
    reach = grid.scale * max(grid.zero, STEPS - grid.zero)
    parameters = emit.constant(np.float32(reach / FULL_LIMIT), "scale"), emit.constant(np.int8(0), "zero")
    return build.op("DequantizeLinear", build.op("QuantizeLinear", value, *parameters), *parameters)


def write_symmetric(emit: Emitter, layers: Sequence[Layer]) -> None:
    pairs = {value: _pair(emit, value) for value in dict.fromkeys(layer.data for layer in layers)}
    for layer in layers:
        layer.node.replace_input_with(0, pairs[layer.data])
        write_stored(emit, layer)
        add = sole_reader(layer.node.outputs[0])
        # A residual Add fuses into the convolution if its other branch is int8 too.
        for slot, value in enumerate(add.inputs if add and is_op(add, "Add") and layer.kind == "conv" else ()):
            if add and value in pairs and value is not layer.node.outputs[0]:
                add.replace_input_with(slot, pairs[value])
