"""Operators and attributes that ONNX has dropped and ONNX Runtime still runs, rewritten as standard ones."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxhone.model.builder import Builder, Names
from onnxhone.model.graph import all_nodes, attribute, operand
from onnxhone.model.kernels import TO_THE_END
from onnxhone.model.operands import Unproven, arg, tensor_of

_DROPPED_AT = 10  # From this opset on, ONNX Runtime refuses them.


def _floats(content: Any) -> ir.TensorProtocol:
    return ir.Tensor(np.array(content, np.float32))


def _times(build: Builder, data: ir.Value, factor: float) -> ir.Value:
    return build.op("Mul", data, build.constant(_floats(factor)))


def _plus(build: Builder, data: ir.Value, shift: Any) -> ir.Value:
    return build.op("Add", data, build.constant(_floats(shift)))


def _affine(node: ir.Node, build: Builder) -> ir.Value:
    return _plus(build, _times(build, arg(node), attribute(node, "alpha", 1)), attribute(node, "beta", 0))


def _image_scaler(node: ir.Node, build: Builder) -> ir.Value:
    shifts = np.reshape(attribute(node, "bias") or [0], (-1, 1, 1))
    return _plus(build, _times(build, arg(node), attribute(node, "scale", 1)), shifts)


def _stretched(curve: str) -> Callable[[ir.Node, Builder], ir.Value]:
    def rewrite(node: ir.Node, build: Builder) -> ir.Value:
        inner = build.op(curve, _times(build, arg(node), attribute(node, "beta", 1)))
        return _times(build, inner, attribute(node, "alpha", 1))

    return rewrite


def _thresholded_relu(node: ir.Node, build: Builder) -> ir.Value:
    """Relu comes first, since an infinity times 0 is NaN."""
    data, level = arg(node), attribute(node, "alpha", 1)
    passes = build.op("Cast", build.op("Greater", data, build.constant(_floats(level))), to=ir.DataType.FLOAT)
    floor = build.op("Relu", data) if level >= 0 else build.op("Clip", data, min=float(level))
    return build.op("Mul", floor, passes)


def _crop(node: ir.Node, build: Builder) -> ir.Value:
    left, top, right, bottom = attribute(node, "border")
    size = attribute(node, "scale")
    ends = [top + size[0], left + size[1]] if size else [-bottom or TO_THE_END, -right or TO_THE_END]
    return build.op("Slice", arg(node), starts=[top, left], ends=ends, axes=[2, 3])


def _mean_variance(node: ir.Node, build: Builder) -> ir.Value:
    """The runtime pools each channel over the batch as well."""
    axes = [0, 1, 2, 3] if attribute(node, "across_channels", 0) else [0, 2, 3]
    centred = build.op("Sub", arg(node), build.op("ReduceMean", arg(node), axes=axes))
    if not attribute(node, "normalize_variance", 1):
        return centred
    return build.op(
        "Div", centred, build.op("Sqrt", build.op("ReduceMean", build.op("Mul", centred, centred), axes=axes))
    )


def _batch_norm(node: ir.Node, build: Builder) -> ir.Value:
    """With spatial=0 there is a statistic for each position, though MXNet wrote it beside one for each channel."""
    if any(value.name for value in node.outputs[1:]):
        raise Unproven
    gain = tensor_of(operand(node, 1))
    if len(gain.shape) == 1:
        kept = {name: attr for name, attr in node.attributes.items() if name != "spatial"}
        return build.op("BatchNormalization", *node.inputs, **kept)
    epsilon = np.array(attribute(node, "epsilon", 1e-5), gain.dtype.numpy())
    scale = build.op("Div", arg(node, 1), build.op("Sqrt", build.op("Add", arg(node, 4), epsilon)))
    shift = build.op("Sub", arg(node, 2), build.op("Mul", arg(node, 3), scale))
    return build.op("Add", build.op("Mul", arg(node), scale), shift)


# Each with the opset from which the name is gone, or means a standard operator.
_REWRITES: dict[str, tuple[int, Callable[[ir.Node, Builder], ir.Value]]] = {
    "Affine": (_DROPPED_AT, _affine),
    "BatchNormalization": (9, _batch_norm),
    "Crop": (_DROPPED_AT, _crop),
    "ImageScaler": (_DROPPED_AT, _image_scaler),
    "MeanVarianceNormalization": (9, _mean_variance),
    "ParametricSoftplus": (_DROPPED_AT, _stretched("Softplus")),
    "Scale": (_DROPPED_AT, lambda node, build: _times(build, arg(node), attribute(node, "scale", 1))),
    "ScaledTanh": (_DROPPED_AT, _stretched("Tanh")),
    "ThresholdedRelu": (_DROPPED_AT, _thresholded_relu),
}


def legacy_nodes(model: ir.Model) -> list[ir.Node]:
    opset = model.opset_imports.get("", 0)
    return [
        node
        for node in (all_nodes(model.graph) if opset < _DROPPED_AT else ())
        if not node.domain and node.op_type in _REWRITES and opset < _REWRITES[node.op_type][0]
        if node.op_type != "BatchNormalization" or not attribute(node, "spatial", 1)
    ]


def modernize(model: ir.Model) -> None:
    """Rewrite them in place. The model's opset must be 7 or later, to broadcast."""
    if found := legacy_nodes(model):
        names = Names(model.graph)
        for node in found:
            build = Builder.before(node, names)
            build.stand_in(partial(_REWRITES[node.op_type][1], node, build))
