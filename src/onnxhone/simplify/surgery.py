"""The changes to a model's interface that a user can ask for."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnxhone.errors import OnnxhoneError, unknown_name
from onnxhone.model.builder import Builder, Names
from onnxhone.model.graph import all_nodes, name_of
from onnxhone.model.opsets import inline_functions
from onnxhone.model.shape_specs import DYNAMIC
from onnxhone.model.shapes import infer_shapes
from onnxhone.model.shapes.inference import inferred, is_placeholder
from onnxhone.simplify.edits import remove_dead_nodes, remove_unread_initializers
from onnxhone.simplify.matching import use_count
from onnxhone.simplify.resizing import refit
from onnxhone.targets.ort import OnnxRuntime

_Dim = int | ir.SymbolicDim
_Type = ir.DataType
DTYPES = {
    "fp16": _Type.FLOAT16,
    "fp32": _Type.FLOAT,
    "fp64": _Type.DOUBLE,
    "int8": _Type.INT8,
    "uint8": _Type.UINT8,
    "int32": _Type.INT32,
    "int64": _Type.INT64,
    "bool": _Type.BOOL,
}


def _requested(value: ir.Value, sizes: Sequence[int]) -> list[_Dim]:
    """0 leaves an axis as it is declared, and so does -1 if it is dynamic already."""
    name, declared = name_of(value), value.shape
    if declared is not None and len(declared) != len(sizes):
        raise OnnxhoneError(
            f"the input {name!r} {declared} has {len(declared)} axes, not {len(sizes)}", "give a size for each axis"
        )
    dims: list[_Dim] = []
    for axis, size in enumerate(sizes):
        old = ir.SymbolicDim(None) if declared is None else declared[axis]
        is_freed = size == DYNAMIC and isinstance(old, int) and old >= 0
        dims.append(size if size > 0 else ir.SymbolicDim(f"{name}_{axis}") if is_freed else old)
    return dims


def declare_inputs(model: ir.Model, shapes: Mapping[str, Sequence[int]]) -> None:
    """A dimension's name is fixed wherever it occurs, so that an input which is not listed still fits the others."""
    inputs = {name_of(value): value for value in model.graph.inputs}
    named: dict[str, set[int]] = {}
    for name, sizes in shapes.items():
        if name not in inputs:
            raise unknown_name("input", name, inputs)
        for dim, size in zip(inputs[name].shape or (), sizes, strict=False):
            if size > 0 and not isinstance(dim, int) and not is_placeholder(dim.value):
                named.setdefault(str(dim.value), set()).add(size)
    agreed = {name: min(sizes) for name, sizes in named.items() if len(sizes) == 1}
    for name, value in inputs.items():
        if name in shapes:
            value.shape = ir.Shape(_requested(value, shapes[name]))
        elif value.shape is not None:
            value.shape = ir.Shape([agreed.get(str(dim), dim) for dim in value.shape])


def fix_input_shapes(model: ir.Model, shapes: Mapping[str, Sequence[int]], ort: OnnxRuntime) -> None:
    """Give the inputs these shapes, fit the graph to them, and declare the output shapes that follow."""
    if shapes:
        before = model.clone()
        declare_inputs(model, shapes)
        declare_outputs(model, keep_sizes=not refit(model, before, ort))


def declare_outputs(model: ir.Model, keep_sizes: bool = True) -> None:
    """Declare each output size that is proven to be a number. Without `keep_sizes`, forget the other numbers."""
    known = inferred(model)
    known.write()
    axes = {str(dim) for value in model.graph.inputs for dim in value.shape or () if not isinstance(dim, int)}
    for value in model.graph.outputs:
        dims, declared = known.about(value).dims, value.shape
        if value.is_graph_input():
            continue
        if dims is not None and (declared is None or len(declared) != len(dims)):
            declared = ir.Shape([None] * len(dims))
        if declared is not None:
            sizes: list[_Dim | str | None] = []
            for found, old in zip(dims or [None] * len(declared), declared, strict=True):
                if isinstance(found, int):
                    sizes.append(found)
                elif keep_sizes or not isinstance(old, int):
                    sizes.append(old)
                else:
                    sizes.append(str(found) if found is not None and str(found) in axes else None)
            value.shape = ir.Shape(sizes)


def forget_shapes(model: ir.Model) -> None:
    """Of the intermediates. Only its author knows those of a custom operator."""
    for node in all_nodes(model.graph):
        for value in node.outputs:
            if not value.is_graph_output() and not node.domain:
                value.type = value.shape = None


def _locate(spec: str, values: Mapping[str, ir.Value]) -> tuple[ir.Value, ir.DataType | None]:
    """The tensor and the type in `NAME` or `NAME:TYPE`. The name may hold colons."""
    name, _, suffix = spec.rpartition(":")
    if spec in values:
        value, dtype = values[spec], None
    elif name in values:
        if suffix not in DTYPES:
            raise unknown_name("type", suffix, DTYPES)
        value, dtype = values[name], DTYPES[suffix]
    else:
        error = unknown_name("tensor", name if suffix in DTYPES else spec, values)
        raise error if len(error.hint) < 200 else OnnxhoneError(error.cause, "name a tensor of the main graph")
    if value.type is None:
        raise OnnxhoneError(f"the type of {value.name!r} is unknown", "cut at a tensor that a standard operator makes")
    return value, None if dtype == value.dtype else dtype


def _located(specs: Sequence[str], model: ir.Model) -> list[tuple[ir.Value, ir.DataType | None]]:
    graph = model.graph
    everything = [*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)]
    values = {name_of(value): value for value in everything if value.name}
    found = [_locate(spec, values) for spec in specs]
    if len({value for value, _ in found}) < len(found):
        raise OnnxhoneError(f"a tensor is listed twice in {' '.join(specs)}", "list each once")
    return found


def _cut_outputs(model: ir.Model, specs: Sequence[str]) -> None:
    graph, names, outputs = model.graph, Names(model.graph), []
    for value, dtype in _located(specs, model):
        if dtype is not None:
            if value.is_graph_input():
                raise OnnxhoneError(f"{value.name!r} cannot be an input and an output of two types", "drop the type")
            converted = Builder(graph, names).op("Cast", value, to=int(dtype))
            converted.name, value.name = value.name, names.fresh(f"{value.name}_before_cast")
            converted.type, converted.shape = ir.TensorType(dtype), value.shape
            value = converted
        outputs.append(value)
    graph.outputs.clear()
    graph.outputs.extend(outputs)


def _cut_inputs(model: ir.Model, specs: Sequence[str]) -> list[ir.Value]:
    graph, names, inputs = model.graph, Names(model.graph), []
    for value, dtype in _located(specs, model):
        if value.is_graph_input() and dtype is None:
            inputs.append(value)
            continue
        if value.is_graph_output():
            raise OnnxhoneError(
                f"{value.name!r} is an output, so nothing is left to compute", "cut at an earlier tensor"
            )
        fed = ir.Value(name=value.name, type=value.type if dtype is None else ir.TensorType(dtype), shape=value.shape)
        value.name = names.fresh(f"{value.name}_cut")
        build = Builder(graph, names, anchor=graph[0])
        value.replace_all_uses_with(fed if dtype is None else build.op("Cast", fed, to=int(value.dtype or 0)))
        inputs.append(fed)
    return inputs


def cut(model: ir.Model, inputs: Sequence[str] = (), outputs: Sequence[str] = ()) -> None:
    """Keep the part of the graph between these tensors, each given as `NAME` or `NAME:TYPE`.

    The new inputs come first. Of the old ones, those that the cut leaves unread are dropped, and the others stay.
    """
    if not inputs and not outputs:
        return
    graph = model.graph
    inline_functions(model)
    infer_shapes(model)
    never_read = {value for value in graph.inputs if not use_count(value)}
    if outputs:
        _cut_outputs(model, outputs)
    fed = _cut_inputs(model, inputs)
    remove_dead_nodes(graph)
    needed = [v for v in graph.inputs if v not in fed and (use_count(v) or (v in never_read and not inputs))]
    graph.inputs.clear()
    graph.inputs.extend(fed + needed)
    remove_unread_initializers(graph)
    for value in (*graph.inputs, *graph.outputs):
        if value.shape is None and type(value.type) is ir.TensorType:
            raise OnnxhoneError(f"the rank of {value.name!r} is unknown", "cut elsewhere, or fix the input shapes")


def reshape_and_cut(
    model: ir.Model, shapes: Mapping[str, Sequence[int]], inputs: Sequence[str], outputs: Sequence[str]
) -> None:
    """The shapes of the old inputs come first, so that the tensors at the cut inherit them."""
    declared, ort = {name_of(value): value.shape for value in model.graph.inputs}, OnnxRuntime()
    of_old = {name: shape for name, shape in shapes.items() if name in declared or not inputs}
    if inputs:
        fix_input_shapes(model, of_old, ort)
        cut(model, inputs, outputs)
        fix_input_shapes(model, {name: shape for name, shape in shapes.items() if name not in of_old}, ort)
        return
    declare_inputs(model, of_old)
    cut(model, (), outputs)
    left = [value for value in model.graph.inputs if value.name in shapes]
    for value in left:  # Only the part that is left need fit the new shapes.
        value.shape = declared[name_of(value)]
    fix_input_shapes(model, {name_of(value): shapes[name_of(value)] for value in left}, ort)
