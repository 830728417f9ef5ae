"""Computing a node whose inputs are all constants: with NumPy where that is exact, else with ONNX Runtime."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxhone.model.graph import attribute, is_op, operand
from onnxhone.model.kernels import MOVES
from onnxhone.model.operands import Unproven, array_of, tensor_of
from onnxhone.model.tensors import Array
from onnxhone.targets.ort import OnnxRuntime, RuntimeFailure, Session

_RANDOM = ("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")

# These give the same bits everywhere. Exp, Sin and their kin do not, so the runtime computes them.
_EXACT: dict[str, np.ufunc] = {
    "Abs": np.absolute,
    "Add": np.add,
    "And": np.logical_and,
    "Ceil": np.ceil,
    "Equal": np.equal,
    "Floor": np.floor,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
}


def is_random(node: ir.Node) -> bool:
    """Whether the node may draw new numbers on each run."""
    return is_op(node, *_RANDOM) or (is_op(node, "Dropout") and operand(node, 2) is not None)


def _is_native(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biuf" and dtype.type.__module__ == "numpy"


def _cast(node: ir.Node, data: Array) -> Array | None:
    to = ir.DataType(attribute(node, "to")).numpy()
    if not _is_native(to):
        return None
    result = data.astype(to)
    if data.dtype.kind == "f" and to.kind in "iu" and not np.array_equal(result, np.trunc(data)):
        raise Unproven  # Out of range, where each processor has its own answer.
    return None if (data.itemsize, to.name) == (8, "float16") else result  # The runtime rounds twice.


def _divide(node: ir.Node, a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        return a / b
    if not b.all():
        raise Unproven
    return (a - np.fmod(a, b)) // b  # type: ignore[no-any-return]


def _remainder(node: ir.Node, a: Array, b: Array) -> Array | None:
    if a.dtype.kind == "f":
        return None
    if not b.all():
        raise Unproven
    return np.fmod(a, b) if attribute(node, "fmod", 0) else np.mod(a, b)


def _fill(node: ir.Node, shape: Array) -> Array:
    fill = attribute(node, "value")
    element = np.zeros((), np.float32) if fill is None else fill.numpy().reshape(())
    return np.full(shape.tolist(), element)


def _range(node: ir.Node, start: Array, limit: Array, step: Array) -> Array | None:
    return np.arange(start.item(), limit.item(), step.item(), dtype=start.dtype) if start.dtype.kind == "i" else None


_OTHERS: dict[str, Callable[..., Array | None]] = {
    "Cast": _cast,
    "Concat": lambda node, *parts: np.concatenate(parts, attribute(node, "axis")),
    "ConstantOfShape": _fill,
    "Div": _divide,
    "Mod": _remainder,
    "Range": _range,
    "Tile": lambda node, data, repeats: np.tile(data, repeats),
    "Where": lambda node, test, a, b: np.asarray(np.where(test, a, b)),
}


def _with_numpy(node: ir.Node) -> Array | None:
    if node.op_type in MOVES:
        return MOVES[node.op_type](node, array_of(node.inputs[0]))
    if node.op_type not in _EXACT and node.op_type not in _OTHERS:
        return None
    arrays = list(map(array_of, node.inputs))
    if not all(_is_native(array.dtype) for array in arrays):
        return None
    with np.errstate(all="ignore"):
        return _EXACT[node.op_type](*arrays) if node.op_type in _EXACT else _OTHERS[node.op_type](node, *arrays)


def _with_runtime(node: ir.Node, opset: int) -> list[Array | None]:
    copies = {
        value: ir.Value(name=value.name, const_value=tensor_of(value)) for value in node.inputs if value is not None
    }
    outputs = [ir.Value(name=value.name) for value in node.outputs]
    inputs = [None if value is None else copies[value] for value in node.inputs]
    copy = ir.Node("", node.op_type, inputs, node.attributes.values(), outputs=outputs)
    named = [value for value in outputs if value.name]
    graph = ir.Graph(
        [], named, nodes=[copy], initializers=list(copies.values()), opset_imports={"": opset}, name="fold"
    )
    version = max(4, onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)], ignore_unknown=True))
    try:
        results = Session(ir.Model(graph, ir_version=version), OnnxRuntime(), threads=1, optimize=False).run({})
    except RuntimeFailure:
        raise Unproven from None
    if not all(isinstance(result, np.ndarray) for result in results):
        raise Unproven
    return [results.pop(0) if value.name else None for value in node.outputs]


def evaluate(node: ir.Node, opset: int) -> list[Array | None]:
    """The node's outputs, with None for those that it omits."""
    try:
        result = _with_numpy(node)
    except (IndexError, ValueError, TypeError, ZeroDivisionError):  # It would fail at run time too, if it ever ran.
        raise Unproven from None
    return _with_runtime(node, opset) if result is None else [np.asarray(result, order="C")]
