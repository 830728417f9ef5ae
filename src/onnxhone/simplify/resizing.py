"""Fitting a graph to other input sizes than its exporter wrote into it, and proving that by a run."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
import onnx_ir as ir

from onnxhone.errors import OnnxhoneError
from onnxhone.model.builder import Builder, Names
from onnxhone.model.graph import constant, is_op, name_of, operand, required_inputs
from onnxhone.model.limits import check_demands
from onnxhone.model.operands import Unproven, array_of
from onnxhone.model.opsets import inline_functions
from onnxhone.model.shapes import Inference
from onnxhone.model.shapes.inference import inferred
from onnxhone.model.tensors import Array
from onnxhone.samples.feeds import Feed, Outputs
from onnxhone.samples.generated import generate
from onnxhone.simplify.constants import lift_constants
from onnxhone.targets.ort import OnnxRuntime, RuntimeFailure, Session

# The operand in which an exporter spells out the batch.
_SIZES_AT = {"Reshape": 1, "Resize": 3}
_TRIAL_SIZES = (32, 64, 224, 256, 512, 640)
_TOLERANCE = 1e-4
_EXPORT_AGAIN = "export the model at those sizes, or with dynamic axes"


def _size(dim: int | ir.SymbolicDim) -> int | None:
    return dim if isinstance(dim, int) and dim >= 0 else None


def _pairs(model: ir.Model, before: ir.Model) -> Iterator[tuple[ir.Value, ir.Shape, ir.Shape]]:
    """Each input with its old and new shapes."""
    for value, old in zip(model.graph.inputs, before.graph.inputs, strict=True):
        if value.shape and old.shape:
            yield value, old.shape, value.shape


def _replaced_sizes(model: ir.Model, before: ir.Model) -> set[int]:
    """The fixed sizes that have become others, or dynamic."""
    dims = (pair for _, old, new in _pairs(model, before) for pair in zip(old, new, strict=True))
    return {size for old, new in dims if (size := _size(old)) is not None and size != _size(new)}


def _flattened(model: ir.Model) -> ir.Model:
    inline_functions(model)
    lift_constants(model.graph, Names(model.graph))
    return model


def _misfit(model: ir.Model) -> str | None:
    """A Reshape that cannot hold what it is given."""
    known = inferred(model)
    for node in model.graph:
        with suppress(Unproven, IndexError):
            if is_op(node, "Reshape"):
                given, target = known.sizes(node.inputs[0]), array_of(node.inputs[1]).tolist()
                stated = [size or given[axis] for axis, size in enumerate(target) if size != -1]
                count, room = math.prod(given), math.prod(stated)
                if count and room and (count % room if -1 in target else count != room):
                    return f"the Reshape that gives {node.outputs[0].name!r} makes {list(given)} into {target}"
    return None


def _at_old_batch(model: ir.Model, before: ir.Model) -> tuple[ir.Model, dict[str, int]]:
    """A copy whose first axes are as they were, with the sizes of those. One that was only called dynamic was 1."""
    base, batches = model.clone(), {}
    for value, old, new in _pairs(base, before):
        if old[0] != new[0] and (_size(old[0]) or 1) != new[0]:
            batches[name_of(value)] = _size(old[0]) or 1
            value.shape = ir.Shape([batches[name_of(value)], *new[1:]])
    return base, batches


def _freed(node: ir.Node, old_node: ir.Node, known: Inference, old_known: Inference, batch: int) -> list[int] | None:
    """The node's sizes with the new batch first, if they spell out the old one."""
    sizes = constant(operand(node, _SIZES_AT[node.op_type]))
    new, old = known.dims(node.inputs[0])[0], old_known.dims(old_node.inputs[0])[0]
    if sizes is None or not isinstance(old, int) or new == old or sizes[0] <= 0 or sizes[0] % batch:
        return None
    if node.op_type == "Resize":
        if sizes[0] != old or "axes" in node.attributes:
            return None
        if not isinstance(new, int):
            raise OnnxhoneError(f"the Resize that gives {node.outputs[0].name!r} has a fixed batch", _EXPORT_AGAIN)
        return [new, *sizes[1:]]
    result = old_known.dims(old_node.outputs[0])
    rest = [result[axis] if size == -1 else int(size) for axis, size in enumerate(sizes) if axis]
    if not all(isinstance(size, int) for size in rest):
        return [0, *sizes[1:]] if sizes[0] == old else None
    return [-1, *rest]  # type: ignore[list-item]


def _mend(model: ir.Model, base: ir.Model, batch: int) -> bool:
    """Let the sizes that spell out the old batch follow the new one. Returns whether there were any."""
    known, old_known, names, mended = Inference(model), inferred(base), Names(model.graph), False
    for node, old_node in zip(model.graph, base.graph, strict=True):
        with suppress(Unproven, IndexError):
            if is_op(node, *_SIZES_AT) and (sizes := _freed(node, old_node, known, old_known, batch)):
                freed = Builder(model.graph, names).constant(np.array(sizes, np.int64), "sizes")
                node.replace_input_with(_SIZES_AT[node.op_type], freed)
                mended = True
        known.node(node, known.graph)
    return mended


def _session(model: ir.Model, ort: OnnxRuntime) -> Session:
    """The shapes that were declared for the old sizes would be held against the new ones."""
    model = model.clone()
    inferred(model).write()
    for value in model.graph.outputs:
        value.shape = value.shape if value.is_graph_input() else None
    return Session(model, ort, optimize=False)


def _trial(model: ir.Model, ort: OnnxRuntime, sizes: Sequence[int], batch: int = 1) -> tuple[Feed, Outputs] | str:
    """A feed that the model takes, with its answers; or why there is none. `sizes` are tried for dynamic axes."""
    failures: list[str] = []
    is_fixed = all(value.shape is not None and None not in map(_size, value.shape) for value in required_inputs(model))
    check_demands(model)
    try:
        session = _session(model, ort)
        for size in sizes[: 1 if is_fixed else None]:
            try:
                feed = generate(model, size, batch=batch)
                return feed, session.run(feed)
            except RuntimeFailure as failure:
                failures.append(failure.cause)
    except OnnxhoneError as error:
        failures.append(error.cause)
    return failures[0]


def _is_close(expected: Array, got: Array) -> bool:
    if expected.shape != got.shape or expected.dtype.kind != "f":
        return bool(np.array_equal(expected, got))
    tolerance = max(_TOLERANCE, 10 * float(np.finfo(expected.dtype).eps))
    scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    return bool(np.allclose(got, expected, tolerance, tolerance * scale, equal_nan=True))


def _keeps_rows_apart(session: Session, batches: dict[str, int], feed: Feed, outputs: Outputs) -> bool:
    """Whether the first and the last rows of the batch get the answers that the old batch size gives them."""
    sizes = {(old, len(feed[name])) for name, old in batches.items() if name in feed}
    if len(sizes) != 1:
        return False
    old, new = min(sizes)
    for start in {0, max(new - old, 0)}:
        rows = np.arange(start, start + old) % new
        answers = session.run({name: array[rows] if name in batches else array for name, array in feed.items()})
        for expected, got in zip(map(np.asarray, answers), map(np.asarray, outputs), strict=True):
            if expected.shape != got.shape and expected.ndim and len(got) * old == len(expected) * new:
                got = got.reshape(new, -1)[rows].reshape(expected.shape)
            if not _is_close(expected, got):
                return False
    return True


def refit(model: ir.Model, before: ir.Model, ort: OnnxRuntime) -> bool:
    """`model` is `before` with other input shapes. Returns whether it now takes sizes that it could not before.

    Raises if the graph is written for the old sizes in a way that cannot be mended.
    """
    replaced = _replaced_sizes(model, before)
    if not replaced and not _misfit(_flattened(model.clone())):
        return False
    base, batches = _at_old_batch(_flattened(model), before)
    mended = bool(batches) and _mend(model, base, min(batches.values()))
    fault = _misfit(model)
    # An axis that was freed must take some size other than its old one.
    sizes = [size for size in (*_TRIAL_SIZES, *(2 * size for size in sorted(replaced))) if size not in replaced]
    trial = fault or _trial(model, ort, sizes, 2 * max(batches.values(), default=1))
    if isinstance(trial, str):
        if fault or mended or not isinstance(_trial(before, ort, _TRIAL_SIZES), str):
            raise OnnxhoneError(f"the model is written for its old input sizes: {trial}", _EXPORT_AGAIN)
    elif mended:
        with suppress(RuntimeFailure, ValueError):
            if _keeps_rows_apart(_session(base, ort), batches, *trial):
                return True
        raise OnnxhoneError("the model is written for its old batch size, and mixes up a new one", _EXPORT_AGAIN)
    return True
