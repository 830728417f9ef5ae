"""Seeded, plausible inputs, for when there is no real data."""

import math
from collections.abc import Container, Mapping

import numpy as np
import onnx_ir as ir

from onnxhone.errors import OnnxhoneError, unknown_name
from onnxhone.model.graph import attribute, constant, constant_tensor, is_op, name_of, reachable, required_inputs
from onnxhone.model.operators import PASSING
from onnxhone.model.shapes.inference import is_placeholder
from onnxhone.model.tensors import Array
from onnxhone.samples.feeds import Feed
from onnxhone.samples.inputs import Shape, inputs_of

_MAX_ELEMENTS = 2**28


def _readers(value: ir.Value) -> list[tuple[ir.Node, int]]:
    """The nodes that use the value's elements, each with the input that it fills."""

    def passes(node: ir.Node, index: int) -> bool:
        return is_op(node, *PASSING) and index == 0

    copies = reachable([value], lambda each: (use.node.outputs[0] for use in each.uses() if passes(*use)))
    return [(node, index) for each in copies for node, index in each.uses() if not passes(node, index)]


def _integers(value: ir.Value, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Rows of the table that the input indexes, a number that it is compared with, or else zeros and ones."""
    if "mask" in name_of(value).lower():
        return np.ones(shape, np.int64)
    rows, choices = [], []
    for node, index in _readers(value):
        table = constant_tensor(node.inputs[0]) if is_op(node, "Gather") and index == 1 else None
        if table is not None and table.size:
            rows.append(table.shape.numpy()[attribute(node, "axis", 0)])
        elif is_op(node, "Equal") and (other := constant(node.inputs[1 - index])) is not None and other.size == 1:
            choices.append(other.item())
    if rows:
        return rng.integers(0, min(rows), shape)
    if math.prod(shape) == 1:  # A count or a setting, for which 0 is seldom valid.
        return np.full(shape, rng.choice(choices) if choices else 1)
    return rng.integers(0, 2, shape)


def _elements(value: ir.Value, dtype: ir.DataType, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    if math.prod(shape) > _MAX_ELEMENTS:
        raise OnnxhoneError(f"the input {value.name!r} {list(shape)} is too large to generate", "give a smaller shape")
    if dtype == ir.DataType.STRING:
        return np.asarray(rng.choice(["a", "bee", "The sea", "42"], shape), object)
    elements: Array
    if dtype == ir.DataType.UINT8 and len(shape) >= 3:
        elements = rng.integers(0, 256, shape)
    elif dtype == ir.DataType.BOOL and "mask" not in name_of(value).lower():
        elements = rng.integers(0, 2, shape)
    elif dtype.is_integer() or dtype == ir.DataType.BOOL:
        elements = _integers(value, shape, rng)
    elif math.prod(shape) == 1:  # A speed, a temperature or a scale.
        elements = rng.uniform(0.75, 1.25, shape)
    else:
        elements = rng.standard_normal(shape, np.float32)
    return np.asarray(elements).astype(dtype.numpy())


def _channels(value: ir.Value) -> int | None:
    """How many channels a convolution that reads the input expects."""
    for node, index in value.uses():
        if is_op(node, "Conv") and index == 0 and (weight := constant_tensor(node.inputs[1])) is not None:
            return int(weight.shape.numpy()[1] * attribute(node, "group", 1))
    return None


def _shape(value: ir.Value, size: int, batch: int, named: dict[str, int]) -> tuple[int, ...]:
    if value.shape is None:
        raise OnnxhoneError(f"the input {value.name!r} declares no shape", "give it a shape, or real samples")
    sizes = []
    for axis, dim in enumerate(value.shape):
        if isinstance(dim, int) and dim >= 0:
            sizes.append(dim)
            continue
        name = "" if isinstance(dim, int) or is_placeholder(dim.value) else str(dim.value)
        # Where an inner axis comes before fixed ones only, as in a recurrent state, it is the batch too.
        is_state = not name and axis == 1 and len(value.shape) == 3 and "state" in name_of(value).lower()
        is_batch = "batch" in name.lower() or is_state or (axis == 0 and len(value.shape) > 1)
        guess = (_channels(value) if axis == 1 else None) or (batch if is_batch else size)
        sizes.append(named.setdefault(name, guess) if name else guess)
    return tuple(sizes)


def input_shapes(
    model: ir.Model, size: int, shapes: Mapping[str, tuple[int, ...]] | None = None, batch: int = 1
) -> dict[str, tuple[int, ...]]:
    """Shapes whose batch axes have the length `batch`, and whose other dynamic axes have the length `size`.

    An input in `shapes` has that shape, and passes its sizes on to the axes of the same names in other inputs.
    """
    inputs, shapes = {name_of(value): value for value in required_inputs(model)}, shapes or {}
    named: dict[str, int] = {}
    for name, shape in shapes.items():
        if name not in inputs:
            raise unknown_name("input", name, inputs)
        named |= {str(dim): length for dim, length in zip(inputs[name].shape or (), shape, strict=False)}
    sized = {
        name: tuple(shapes[name]) if name in shapes else _shape(value, size, batch, named)
        for name, value in inputs.items()
        if type(value.type) is ir.TensorType
    }
    return sized | _mask_over_past(model, sized, shapes)


def _mask_over_past(model: ir.Model, sized: Mapping[str, Shape], given: Container[str]) -> dict[str, Shape]:
    """A decoder's mask covers its cached tokens as well as its new ones."""
    by_role = {spec.role: spec for spec in reversed(inputs_of(model).values()) if spec.required}
    ids, mask, past = (by_role.get(role) for role in ("ids", "mask", "past"))
    if not (ids and ids.dims and mask and mask.dims and past and past.cache_axis) or mask.name in given:
        return {}
    if "encoder" in mask.name:  # It covers the source, which does not grow.
        return {}
    length = sized[past.name][past.cache_axis] + sized[ids.name][-1]
    is_free = mask.size(-1) is None and (mask.dims[-1] != ids.dims[-1] or is_placeholder(str(mask.dims[-1])))
    return {mask.name: (*sized[mask.name][:-1], length)} if is_free else {}


def generate(
    model: ir.Model, size: int, seed: int = 0, shapes: Mapping[str, tuple[int, ...]] | None = None, batch: int = 1
) -> Feed:
    """A feed of the shapes that `input_shapes` gives."""
    sized, rng, feed = input_shapes(model, size, shapes, batch), np.random.default_rng([seed, size]), {}
    for value in required_inputs(model):
        name = name_of(value)
        if type(value.type) is not ir.TensorType:
            raise OnnxhoneError(f"cannot generate the input {name!r}, which is not a tensor", "give real samples")
        feed[name] = _elements(value, value.type.dtype, sized[name], rng)
        if value.dtype == ir.DataType.BOOL and any(is_op(node, "If") for node, _ in _readers(value)):
            feed[name] = np.full(sized[name], seed % 2 == 0)  # So that two feeds take both branches.
    return feed
