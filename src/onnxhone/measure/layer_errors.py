"""Where in a graph another model departs from its original.

Tensors are paired by name. Each has two errors: all that has accumulated up to it, and its own, which is what remains
when the original's layer is given the other model's inputs. Only the second tells a cause from an amplifier.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import onnx_ir as ir

from onnxhone import progress
from onnxhone.measure.differences import relative_error
from onnxhone.model.builder import Names, expose
from onnxhone.model.graph import attribute, is_op, name_of, producer, reachable
from onnxhone.model.shapes import infer_shapes
from onnxhone.model.tensors import Array
from onnxhone.samples.feeds import Feed
from onnxhone.targets.ort import OnnxRuntime, Session

Tensors = dict[str, Array]
Errors = dict[str, float]

_ROUNDING = 1e-4  # Reordered fp32 arithmetic stays below this.
_LARGE, _CLEARLY = 0.05, 3
_DWARFED = 10
_HORIZON = 3  # Tensors. Much further on, pooling or a head with large values dilutes every error alike.


@dataclass(frozen=True)
class LayerError:
    tensor: str
    op: str
    accumulated: float
    own: float
    lasting: float  # Its own, less what the next layers discard, as an activation does with clipped values.
    note: str = ""


@dataclass(frozen=True)
class LayerErrors:
    layers: Sequence[LayerError]  # Those that could be paired, in the original's order.
    tensors: int  # How many float tensors the original computes.

    @property
    def culprit(self) -> LayerError | None:
        """The first layer whose lasting error is near the largest. None if all are mere rounding."""
        largest = max((layer.lasting for layer in self.layers), default=0)
        return next((layer for layer in self.layers if layer.lasting >= max(0.75 * largest, _ROUNDING)), None)


def _is_float(value: ir.Value) -> bool:
    return type(value.type) is ir.TensorType and value.type.dtype.is_floating_point()


def _float_results(model: ir.Model) -> dict[str, ir.Value]:
    values = (value for node in model.graph if not is_op(node, "Constant") for value in node.outputs)
    return {name_of(value): value for value in values if value.name and _is_float(value)}


def _as_read(value: ir.Value) -> ir.Value:
    """The value after the quantization that all its readers see it through, if there is one."""
    rounded = value
    for op in ("QuantizeLinear", "DequantizeLinear"):
        readers = rounded.consumers()
        if (
            not readers
            or rounded.is_graph_output()
            or {(node.op_type, node.graph) for node in readers} != {(op, value.graph)}
        ):
            return value
        rounded = readers[0].outputs[0]
    return rounded


def _watching(
    model: ir.Model, ort: OnnxRuntime, watched: dict[str, str], replaced: Collection[str] = ()
) -> Callable[..., Tensors]:
    """A function from a feed to the watched tensors, by their keys.

    Readers of the `replaced` tensors read, in their place, those that the function gets as its second argument.
    """
    model = model.clone()
    graph, names = model.graph, Names(model.graph)
    values = ir.convenience.create_value_mapping(graph)
    stand_ins = {name: ir.Value(name=names.fresh(name), type=values[name].type) for name in replaced}
    for name, stand_in in stand_ins.items():
        graph.inputs.append(stand_in)
        for node, slot in values[name].uses():
            node.replace_input_with(slot, stand_in)
    exposed = expose(graph, names, (values[name] for name in watched.values()))
    session = Session(model, ort)
    types = {name_of(value): value.dtype.numpy() for value in graph.inputs if value.dtype and _is_float(value)}

    def run(feed: Feed, given: Tensors | None = None) -> Tensors:
        feed = feed | {name_of(stand_ins[name]): array for name, array in (given or {}).items() if name in stand_ins}
        typed = {name: array.astype(types.get(name, array.dtype), copy=False) for name, array in feed.items()}
        return dict(zip(watched, session.run(typed, exposed), strict=True))

    return run


def _operands(value: ir.Value) -> list[str]:
    """Of the Concat that makes the value, if one does."""
    concat = producer(value, "Concat")
    return [name_of(part) for part in concat.inputs if part is not None] if concat else []


def _span(array: Array) -> str:
    return f"{array.min():.3g} to {array.max():.3g}"


def _error(value: ir.Value, expected: Tensors, got: Array) -> tuple[float, str]:
    """With a remark. A Concat is as wrong as its worst part, since a part with small values hides in the whole."""
    whole, concat, parts = expected[name_of(value)], value.producer(), _operands(value)
    if concat is None or not parts or whole.shape != got.shape or not whole.size:
        return relative_error(whole, got), ""
    axis = attribute(concat, "axis", 1)
    cuts = np.cumsum([expected[name].shape[axis] for name in parts])[:-1]
    pieces = zip(parts, np.split(whole, cuts, axis), np.split(got, cuts, axis), strict=True)
    error, name, part = max(((relative_error(a, b), name, a) for name, a, b in pieces), key=lambda found: found[0])
    if error < _LARGE or not np.abs(whole).max() > _DWARFED * np.abs(part).max():
        return error, ""
    return error, f"it joins {name}, which spans {_span(part)}, with values of {_span(whole)}; no one scale fits both"


class _Pairing:
    def __init__(self, original: ir.Model, other: ir.Model, feeds: Sequence[Feed], ort: OnnxRuntime) -> None:
        self.original, other, self.feeds, self.ort = original.clone(), other.clone(), feeds, ort
        infer_shapes(self.original)
        infer_shapes(other)
        self.values, theirs = _float_results(self.original), _float_results(other)
        self.counterparts = {name: name_of(_as_read(theirs[name])) for name in self.values if name in theirs}
        self.run_other = _watching(other, ort, self.counterparts)

    def errors(self, names: Collection[str], isolated: bool) -> tuple[Errors, dict[str, str]]:
        """Means over the feeds, and remarks. Tensors whose shapes differ are mere namesakes, and are left out."""
        if not names:
            return {}, {}
        watched = {each: each for name in names for each in (name, *_operands(self.values[name]))}
        run = _watching(self.original, self.ort, watched, names if isolated else ())
        found: dict[str, list[tuple[float, str]]] = defaultdict(list)
        for feed in progress.track(self.feeds, "Isolating each layer" if isolated else "Comparing layers"):
            got = self.run_other(feed)
            expected = run(feed, got)
            for name in names:
                if expected[name].shape == got[name].shape:
                    found[name].append(_error(self.values[name], expected, got[name]))
            del got, expected  # Or two samples' activations would be held at once.
        whole = {name: each for name, each in found.items() if len(each) == len(self.feeds)}
        means = {name: fmean(error for error, _ in each) for name, each in whole.items()}
        return means, {name: max(each)[1] for name, each in whole.items()}


def _far_upstream(start: ir.Value, accumulated: Errors, far: float) -> list[str]:
    """The unbroken run of paired tensors before this one whose errors are above `far`."""

    def operands(value: ir.Value) -> list[ir.Value]:
        read = source.inputs if (source := value.producer()) else ()
        return [each for each in read if each is not None and accumulated.get(name_of(each), math.inf) > far]

    return [name_of(value) for value in reachable([start], operands)[1:] if name_of(value) in accumulated]


def _rescaled(values: dict[str, ir.Value], own: Errors, accumulated: Errors) -> set[str]:
    """Tensors that the other model scales or shifts on purpose: far off, yet a later layer makes up for them."""
    making_up = [name for name in own if own[name] > max(_CLEARLY * accumulated[name], _ROUNDING)]
    return {
        earlier
        for name in making_up
        for earlier in _far_upstream(values[name], accumulated, max(_CLEARLY * accumulated[name], _LARGE))
    }


def _surviving(graph: ir.Graph, accumulated: Errors) -> Errors:
    """How much of each tensor's error is left a few paired tensors later, along the path that keeps most."""
    left = accumulated
    for _ in range(_HORIZON):
        onward: dict[ir.Value, float] = {}
        for value in (value for node in reversed(graph) for value in node.outputs):
            later = [result for reader in value.consumers() for result in reader.outputs]
            errors = [left.get(name_of(result), onward.get(result, math.inf)) for result in later]
            onward[value] = math.inf if value.is_graph_output() else max(errors, default=0)
        left = {name: min(left[name], error) for value, error in onward.items() if (name := name_of(value)) in left}
    return left


def layer_errors(original: ir.Model, other: ir.Model, feeds: Sequence[Feed], ort: OnnxRuntime) -> LayerErrors:
    pairing = _Pairing(original, other, feeds, ort)
    accumulated, _ = pairing.errors(pairing.counterparts, isolated=False)
    own, notes = pairing.errors(accumulated, isolated=True)
    while rescaled := _rescaled(pairing.values, own, accumulated):
        accumulated = {name: accumulated[name] for name in own if name not in rescaled}
        own, notes = pairing.errors(accumulated, isolated=True)
    # A ruined part of a Concat only seems to fade, since the tensors after it are measured whole.
    left = _surviving(original.graph, accumulated) | {name: math.inf for name in own if notes[name]}
    operators = {name_of(value): node.op_type for node in original.graph for value in node.outputs}
    layers = [
        LayerError(name, operators[name], accumulated[name], error, min(error, left[name]), notes[name])
        for name, error in own.items()
    ]
    return LayerErrors(layers, len(pairing.values))
