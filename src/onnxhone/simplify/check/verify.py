"""Whether two models give the same outputs, allowing for what rounding alone can do to them."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxhone.model.builder import Names, expose
from onnxhone.model.graph import all_nodes, is_op, name_of
from onnxhone.model.operands import arg
from onnxhone.model.opsets import inline_functions
from onnxhone.model.shapes import infer_shapes
from onnxhone.model.shapes.operators import COMPARISONS
from onnxhone.model.tensors import Array
from onnxhone.samples.feeds import Feed, Outputs
from onnxhone.simplify.evaluate import is_random
from onnxhone.simplify.matching import FLOATS
from onnxhone.targets.ort import OnnxRuntime, RuntimeFailure, Session

# The error, relative to a tensor's own size, that reordered arithmetic may cause.
_TOLERANCE = {2: 1e-2, 4: 1e-4, 8: 1e-9}
_NOISE_MARGIN = 8

# Where the last digit of an input can decide the output.
_DECISIONS = (
    *COMPARISONS,
    *("ArgMax", "ArgMin", "Atan", "Cast", "Ceil", "DynamicQuantizeLinear", "Floor", "Hardmax", "Mod"),
    *("NonMaxSuppression", "NonZero", "QuantizeLinear", "Round", "Sign", "TopK"),
)


def error(expected: Any, got: Any) -> float:
    """How far `got` is from `expected`, in units of the tolerance for its type: over 1 is too far."""
    if isinstance(expected, dict) and isinstance(got, dict) and expected.keys() == got.keys():
        return error(
            np.array(list(expected.values()), np.float32), np.array([got[key] for key in expected], np.float32)
        )
    if isinstance(expected, list) and isinstance(got, list) and len(expected) == len(got):
        return max(map(error, expected, got), default=0)
    if not isinstance(expected, np.ndarray) or not isinstance(got, np.ndarray):
        return 0 if expected is None and got is None else np.inf
    if expected.shape != got.shape or expected.dtype != got.dtype:
        return np.inf
    if expected.dtype.kind != "f":
        return 0 if np.array_equal(expected, got) else np.inf
    # A mask's huge numbers are compared one by one, or they would hide an error in the rest.
    limit = _TOLERANCE[expected.itemsize]
    ordinary = np.abs(expected) < min(1e9, float(np.finfo(expected.dtype).max) / 2)
    if not np.allclose(got[~ordinary], expected[~ordinary], rtol=limit, atol=0, equal_nan=True):
        return np.inf
    a, b = expected[ordinary].astype(np.float64), got[ordinary].astype(np.float64)
    if not np.isfinite(b).all():
        return np.inf
    size = np.linalg.norm(a) + 1e-3 * np.sqrt(a.size)  # An output that should be 0 is left with rounding alone.
    return float(np.linalg.norm(a - b) / size / limit) if a.size else 0


def with_seeds(model: ir.Model) -> ir.Model:
    """A copy whose random nodes draw the same numbers as their namesakes in another such copy."""
    copy = model.clone()
    for node in filter(is_random, all_nodes(copy.graph)):
        seed = zlib.crc32((node.name or "").encode()) % 2**20
        node.attributes.add(ir.AttrInt64("seed", seed) if is_op(node, "Dropout") else ir.AttrFloat32("seed", seed))
    return copy


def name_random_nodes(model: ir.Model) -> None:
    """Give each random node a name of its own, by which it can be found after simplifying."""
    scopes = [model.graph, *(function.graph for function in model.functions.values())]
    if not any(is_random(node) for scope in scopes for node in all_nodes(scope)):
        return
    inline_functions(model)
    names, taken = Names(model.graph), set()
    for node in all_nodes(model.graph):
        if not node.name or node.name in taken:
            node.name = names.fresh(node.name or node.op_type)
        taken.add(node.name)


def _nudged(feed: Feed) -> Feed:
    """The feed with its floats moved by a few units in their last digit."""
    rng, nudged = np.random.default_rng(0), dict(feed)
    for name, array in feed.items():
        if isinstance(array, np.ndarray) and array.dtype.kind == "f":
            noise = 2 * np.finfo(array.dtype).eps * rng.standard_normal(array.shape)
            nudged[name] = np.asarray(array * (1 + noise), array.dtype)
    return nudged


def _is_decision(node: ir.Node) -> bool:
    reads_floats = is_op(node, *_DECISIONS) and node.inputs[0] is not None and node.inputs[0].dtype in FLOATS
    return reads_floats and not (is_op(node, "Cast") and node.outputs[0].dtype in FLOATS)


def _decisions(model: ir.Model) -> dict[tuple[str, str], ir.Node]:
    return {(node.op_type, name_of(node.outputs[0])): node for node in model.graph if _is_decision(node)}


def _opened(model: ir.Model, keys: Sequence[tuple[str, str]], pinned: bool) -> tuple[ir.Model, list[str]]:
    """A copy that also outputs what each decision reads.

    If `pinned`, it is told the decisions, through new inputs whose names are returned. Else it outputs them, last.
    """
    copy = model.clone()
    graph, names, found = copy.graph, Names(copy.graph), _decisions(copy)
    exposed = [arg(found[key]) for key in keys]
    decided = [value for key in keys for value in found[key].outputs if value.name]
    expose(graph, names, exposed if pinned else exposed + decided)
    given = [ir.Value(name=names.fresh("decided"), type=value.type) for value in decided if pinned]
    for value, replacement in zip(decided, given, strict=False):
        value.replace_all_uses_with(replacement, replace_graph_outputs=True)
        graph.inputs.append(replacement)
    return copy, list(map(name_of, given))


def _unmasked(output: Any, masks: Sequence[Array]) -> Any:
    mask = next((mask for mask in masks if isinstance(output, np.ndarray) and output.shape[:2] == mask.shape), None)
    return output if mask is None else output[mask != 0]


class Expected:
    """A model's outputs on some feeds, with the runtime's optimizations off. What its `masks` hide is not compared."""

    def __init__(
        self,
        model: ir.Model,
        feeds: Sequence[Feed],
        outputs: Sequence[Outputs],
        ort: OnnxRuntime,
        masks: Sequence[str] = (),
    ) -> None:
        self._model, self._feeds, self._outputs, self._ort = model, feeds, outputs, ort
        self._masks = [[feed[name] for name in masks if name in feed] for feed in feeds]

    def _errors(self, expected: Sequence[Outputs], got: Sequence[Outputs]) -> Array:
        """The error of each output, in a row for each feed."""
        rows = zip(expected, got, self._masks, strict=True)
        return np.array(
            [
                [error(_unmasked(a, masks), _unmasked(b, masks)) for a, b in zip(*pair, strict=False)]
                for *pair, masks in rows
            ]
        )

    def _run(self, model: ir.Model, feeds: Sequence[Feed], optimize: bool = False) -> list[Outputs]:
        return list(map(Session(with_seeds(model), self._ort, optimize=optimize).run, feeds))

    def complaint(self, candidate: ir.Model) -> str | None:
        """How the candidate differs, if it does by more than rounding explains."""
        try:
            errors = self._errors(self._outputs, self._run(candidate, self._feeds))
            if errors.max() <= 1 or self._is_rounding(candidate):
                return None
        except RuntimeFailure as failure:
            return failure.cause
        return f"the output {self._model.graph.outputs[int(errors.max(0).argmax())].name!r} differs"

    def _is_rounding(self, candidate: ir.Model) -> bool:
        """Judge again, with near-ties decided as the original did, and against how far the original itself wanders."""
        original = self._model.clone()
        inline_functions(original)
        infer_shapes(original)
        theirs = _decisions(candidate)
        keys = [key for key in _decisions(original) if key in theirs]
        shared = len(original.graph.outputs) + len(keys)
        expected = self._run(_opened(original, keys, pinned=False)[0], self._feeds)

        def errors_when_told(model: ir.Model, feeds: Sequence[Feed], optimize: bool) -> Array:
            pinned, names = _opened(model, keys, pinned=True)
            told = [
                feed | dict(zip(names, row[shared:], strict=True)) for feed, row in zip(feeds, expected, strict=True)
            ]
            return self._errors(expected, self._run(pinned, told, optimize))

        found = errors_when_told(candidate, self._feeds, optimize=False)
        if found.max() <= 1 or np.isinf(found).any():
            return bool(found.max() <= 1)
        # The runtime's fusions reorder arithmetic just as rules do.
        noise = errors_when_told(original, list(map(_nudged, self._feeds)), optimize=True)
        return bool((found <= np.maximum(1, _NOISE_MARGIN * np.where(np.isinf(noise), 0, noise).max(0))).all())
