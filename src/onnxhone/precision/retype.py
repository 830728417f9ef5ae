"""Changing the float type in which a whole model computes, or that of its interface."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnxhone.model.builder import Builder, Names
from onnxhone.model.graph import all_nodes, all_values, attribute, is_op, name_of, producer, required_inputs
from onnxhone.model.io.skeleton import map_tensors
from onnxhone.model.operators import HEAVY
from onnxhone.model.opsets import inline_functions
from onnxhone.model.shapes import infer_shapes
from onnxhone.model.tensors import Array, store
from onnxhone.precision.emit.editing import prune, set_operand, take_over
from onnxhone.precision.emit.half import FLOAT, HALF
from onnxhone.simplify.constants import lift_constants

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "stash_type")
_BFLOAT, _DOUBLE = ir.DataType.BFLOAT16, ir.DataType.DOUBLE
_FLOATS = (FLOAT, HALF, _BFLOAT, _DOUBLE)


def _uses(model: ir.Model, dtype: ir.DataType) -> bool:
    """A Cast there and back only rounds, and does so on purpose."""
    found = (value for value in all_values(model.graph) if value.dtype == dtype)
    return any(
        value.const_value is not None or not all(is_op(node, "Cast") for node in value.consumers()) for value in found
    )


def has_half(model: ir.Model) -> bool:
    """Whether it stores or computes anything in fp16."""
    return _uses(model, HALF)


def _has_double_layers(model: ir.Model) -> bool:
    """Among fp32 layers, a few steps in float64 are there for their digits."""
    operands = [value for node in all_nodes(model.graph) if is_op(node, *HEAVY) for value in node.inputs if value]
    doubles, floats = (
        [value.const_value.size if value.const_value else 1 for value in operands if value.dtype == dtype]
        for dtype in (_DOUBLE, FLOAT)
    )
    return sum(doubles) > sum(floats)


def _typed(model: ir.Model) -> ir.Model:
    """A copy whose values have their types."""
    model = model.clone()
    if any(value.type is None for value in all_values(model.graph)):
        inline_functions(model)
        lift_constants(model.graph, Names(model.graph))
        infer_shapes(model)
    return model


def needs_widening(model: ir.Model) -> bool:
    """Whether it stores or computes in fp16 or bfloat16, or has float64 layers."""
    model = _typed(model)
    return has_half(model) or _uses(model, _BFLOAT) or _has_double_layers(model)


def _insert_casts(value: ir.Value, names: Names, *dtypes: ir.DataType) -> ir.Value:
    """Make the value's readers read it through these Casts, and return the last one's result."""
    graph, source = value.graph, value.producer()
    assert graph is not None
    build = Builder(graph, names, next(iter(graph), None))
    casts = [build.node("Cast", None, to=dtype) for dtype in dtypes]
    if source is not None:
        graph.insert_after(source, casts)
        take_over(value, casts[-1].outputs[0], names)
    else:  # An input keeps its name.
        for node, slot in value.uses():
            node.replace_input_with(slot, casts[-1].outputs[0])
    for cast, dtype in zip(casts, dtypes, strict=True):
        set_operand(cast, 0, value)
        value = cast.outputs[0]
        value.type = ir.TensorType(dtype)
    return value


def widened(model: ir.Model, keep_rounding: bool = False) -> ir.Model:
    """The model computing in fp32, behind the same interface.

    With `keep_rounding`, every value that was half is still rounded to half, as on a GPU. ONNX Runtime's CPU
    kernels would skip that, and so hide overflow.
    """
    model = model.clone() if keep_rounding else _typed(model)
    others = [HALF] if keep_rounding else [HALF, _BFLOAT, *[_DOUBLE] * _has_double_layers(model)]
    graph, names = model.graph, Names(model.graph)
    changed = [value for value in all_values(graph) if value.dtype in others]
    declared = {name_of(value): value.dtype for value in _interface(model) if value.dtype and value.dtype in others}
    map_tensors(model, lambda tensor: store(_as_float(tensor.numpy())) if tensor.dtype in others else tensor)
    for node in all_nodes(graph):
        for name in _TYPE_ATTRIBUTES:
            if not node.domain and attribute(node, name) in others:
                node.attributes[name] = ir.AttrInt64(name, FLOAT)
    for value in changed:
        value.type = _with_element(value.type, FLOAT)
    for value in changed if keep_rounding else ():
        if value.producer() is not None and isinstance(value.type, ir.TensorType):
            _insert_casts(value, names, HALF, FLOAT)
    _convert_interface(model, declared, names)
    return model


def _as_float(array: Array) -> Array:
    """The lowest float64, as in a mask, becomes the lowest fp32."""
    if array.dtype == np.float64:
        largest = float(np.finfo(np.float32).max)
        array = np.where(np.isfinite(array), array.clip(-largest, largest), array)
    return array.astype(np.float32)


def _interface(model: ir.Model) -> list[ir.Value]:
    return [*required_inputs(model), *model.graph.outputs]


def _with_element(kind: ir.TypeProtocol | None, dtype: ir.DataType) -> ir.TypeProtocol:
    if isinstance(kind, ir.SequenceType | ir.OptionalType):
        return type(kind)(_with_element(kind.elem_type, dtype))
    return ir.TensorType(dtype)


def _convert_interface(model: ir.Model, wanted: Mapping[str, ir.DataType], names: Names) -> None:
    """Give these inputs and outputs other types, while the nodes go on computing in theirs."""
    for value in dict.fromkeys(_interface(model)):
        if value.name not in wanted or not isinstance(value.type, ir.TensorType):
            continue
        dtype = wanted[name_of(value)]
        if value.is_graph_input():
            inside = _insert_casts(value, names, value.type.dtype)
            value.type = ir.TensorType(dtype)
            for cast in inside.consumers():
                if is_op(cast, "Cast") and attribute(cast, "to") == dtype and not cast.outputs[0].is_graph_output():
                    cast.outputs[0].replace_all_uses_with(value)
            continue
        last = producer(value, "Cast")
        inner = last.inputs[0] if last is not None and not value.uses() else None
        if inner is not None and inner.dtype == dtype and inner.producer() is not None and not inner.is_graph_output():
            result = inner
        else:
            result = Builder(model.graph, names).op("Cast", value, to=dtype)
        name, value.name = name_of(value), names.fresh(name_of(value))
        result.name, result.type, result.shape = name, ir.TensorType(dtype), value.shape
        for index in [index for index, output in enumerate(model.graph.outputs) if output is value]:
            model.graph.outputs[index] = result
    prune(model.graph)


def convert_interface(model: ir.Model, dtype: ir.DataType) -> None:
    """Give the float inputs and outputs this type."""
    others = (value for value in _interface(model) if value.dtype in _FLOATS and value.dtype != dtype)
    _convert_interface(model, dict.fromkeys(map(name_of, others), dtype), Names(model.graph))


def truly_half(model: ir.Model) -> ir.Model | None:
    """The model with every fp16 value really rounded, which ONNX Runtime's CPU kernels would skip."""
    typed = model.clone()
    infer_shapes(typed)
    return widened(typed, keep_rounding=True) if has_half(typed) else None
