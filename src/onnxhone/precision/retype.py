"""Changing a whole model between fp32 and fp16."""

import numpy as np
import onnx_ir as ir

from onnxhone.model.builder import Builder, Names
from onnxhone.model.graph import all_nodes, all_values, attribute, is_op, name_of, producer
from onnxhone.model.skeleton import map_tensors
from onnxhone.model.tensors import store
from onnxhone.precision.forms.editing import prune, set_operand, take_over
from onnxhone.precision.forms.half import FLOAT, HALF

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")


def has_half(model: ir.Model) -> bool:
    """Whether it stores or computes anything in fp16. A Cast there and back only rounds, and does so on purpose."""
    halves = (value for value in all_values(model.graph) if value.dtype == HALF)
    return any(
        value.const_value is not None or not all(is_op(node, "Cast") for node in value.consumers()) for value in halves
    )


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
    """The model computing in fp32, behind the same interface. Its values must have their types.

    With `keep_rounding`, every value that was half is still rounded to half, as on a GPU. ONNX Runtime's CPU
    kernels would skip that, and so hide overflow.
    """
    model = model.clone()
    graph, names = model.graph, Names(model.graph)
    halves = [value for value in all_values(graph) if value.dtype == HALF]
    inputs, outputs = ([value for value in side if value.dtype == HALF] for side in (graph.inputs, graph.outputs))
    map_tensors(model, lambda tensor: store(tensor.numpy().astype(np.float32)) if tensor.dtype == HALF else tensor)
    for node in all_nodes(graph):
        for name in _TYPE_ATTRIBUTES:
            if not node.domain and attribute(node, name) == HALF:
                node.attributes[name] = ir.AttrInt64(name, FLOAT)
    for value in halves:
        value.type = _with_element(value.type, FLOAT)
    for value in halves if keep_rounding else ():
        if value.producer() is not None and isinstance(value.type, ir.TensorType):
            _insert_casts(value, names, HALF, FLOAT)
    names_out = {name_of(value) for value in outputs}
    _convert_interface(
        model,
        [value for value in inputs if value.const_value is None],
        [value for value in graph.outputs if value in outputs or value.name in names_out],
        HALF,
        names,
    )
    return model


def _with_element(kind: ir.TypeProtocol | None, dtype: ir.DataType) -> ir.TypeProtocol:
    if isinstance(kind, ir.SequenceType | ir.OptionalType):
        return type(kind)(_with_element(kind.elem_type, dtype))
    return ir.TensorType(dtype)


def _convert_interface(
    model: ir.Model, inputs: list[ir.Value], outputs: list[ir.Value], dtype: ir.DataType, names: Names
) -> None:
    """Give these inputs and outputs another type, while the nodes go on computing in theirs."""
    for value in (value for value in inputs if isinstance(value.type, ir.TensorType)):
        inside = _insert_casts(value, names, FLOAT if dtype == HALF else HALF)
        value.type = ir.TensorType(dtype)
        for cast in inside.consumers():
            if is_op(cast, "Cast") and attribute(cast, "to") == dtype and not cast.outputs[0].is_graph_output():
                cast.outputs[0].replace_all_uses_with(value)
    for value in dict.fromkeys(
        value for value in outputs if isinstance(value.type, ir.TensorType) and not value.is_graph_input()
    ):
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
    other = FLOAT if dtype == HALF else HALF
    inputs = [value for value in model.graph.inputs if value.dtype == other and value.const_value is None]
    outputs = [value for value in model.graph.outputs if value.dtype == other]
    _convert_interface(model, inputs, outputs, dtype, Names(model.graph))
