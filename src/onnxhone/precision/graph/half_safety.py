"""Which nodes must not compute in half precision, from the graph's structure and from measured ranges."""

from collections.abc import Container, Iterable, Iterator, Mapping

import numpy as np
import onnx_ir as ir

from onnxhone.model.graph import all_nodes, attribute, constant, constant_tensor, is_op, name_of, operand, reachable
from onnxhone.model.operators import HEAVY, PASSING
from onnxhone.model.tensors import Array
from onnxhone.precision.calibrate.statistics import Range
from onnxhone.precision.graph.regions import data_readers
from onnxhone.precision.weights.store import HALF_MAX

_ROOMY = HALF_MAX / 4  # Other inputs will reach further than the samples did.
_FAINT = 4 * 2.0**-14  # Just above the smallest normal half.
_MASKING = -1e8  # In fp32, a score that is added to this is lost.

_MOVING = (
    *(*PASSING, "Expand", "Tile", "Concat", "Split", "Slice"),
    *("Gather", "GatherElements", "GatherND", "ScatterND", "Pad", "Trilu", "Where"),
)
_ARITHMETIC = (
    *("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Pow", "Sqrt"),
    *("Reciprocal", "Max", "Min", "Clip", "Mod", "Sum"),
)
_REDUCING = ("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin")
_GROWING = ("ReduceSumSquare", "ReduceL2", "ReduceL1", "ReduceSum", "ReduceProd", "CumSum", "Exp")
_CARRYING = (*_MOVING, "ConstantOfShape", "Add", "Sub", "Mul", "Div", "Max", "Min", "Clip", "ReduceMax")
_MASK_ENDS = ("Softmax", "LogSoftmax", "Attention", "Equal", "Less", "Greater")
_ROUNDING = ("Floor", "Ceil", "Round", "Cast", "Range")

# Inputs that half precision is too coarse for, with what they are.
_EXACT_INPUTS = {
    "Sin": ((0,), "an angle"),
    "Cos": ((0,), "an angle"),
    "GridSample": ((1,), "a sampling grid"),
    "RoiAlign": ((1,), "coordinates"),
    "Resize": ((1, 2), "a size"),
    "Upsample": ((1,), "a size"),
    "Range": ((0, 1, 2), "an index"),
    "TopK": ((0,), "scores to be ranked"),
    "NonMaxSuppression": ((0, 1), "boxes and scores to be ranked"),
    **dict.fromkeys(("Floor", "Ceil", "Round", "Mod"), ((0,), "an index")),
}


def _floats(values: Iterable[ir.Value | None]) -> list[ir.Value]:
    return [value for value in values if value is not None and value.dtype == ir.DataType.FLOAT]


def _readers(node: ir.Node) -> list[ir.Node]:
    return [reader for value in _floats(node.outputs) for reader in data_readers(value)]


def _writers(values: Iterable[ir.Value | None]) -> list[ir.Node]:
    return [node for value in _floats(values) if (node := value.producer()) is not None]


def _constants(node: ir.Node) -> Iterator[Array]:
    """The finite values of the node's float constants, or their extremes."""
    filler = attribute(node, "value") if is_op(node, "ConstantOfShape") else None
    tensors = [filler, *map(constant_tensor, node.inputs)]
    for tensor in (
        tensor for tensor in tensors if tensor is not None and tensor.dtype == ir.DataType.FLOAT and tensor.size
    ):
        array = tensor.numpy()
        extremes = np.array([array.min(), array.max()])
        yield extremes if np.isfinite(extremes).all() else array[np.isfinite(array)]


def weights_fit(node: ir.Node) -> bool:
    return all(_FAINT <= np.abs(values).max(initial=0) <= _ROOMY or not values.any() for values in _constants(node))


def _until_ratio(node: ir.Node) -> list[ir.Node]:
    """The readers through which a very large or small value travels, up to the division that brings it back."""
    if (
        is_op(node, "Div", "Log", "Mul")
        and not _squares(node)
        and all(constant_tensor(value) is None for value in node.inputs)
    ):
        return []
    passing = (*_MOVING, *_ARITHMETIC, *_REDUCING, "Log")
    return [reader for reader in _readers(node) if is_op(reader, *passing)] if not is_op(node, "Log") else []


def _squares(node: ir.Node) -> bool:
    exponent = constant(operand(node, 1)) if is_op(node, "Pow") else None
    squares = (exponent is not None and bool(exponent.min() >= 2)) or (
        is_op(node, "Mul") and node.inputs[0] is node.inputs[1]
    )
    return squares and any(is_op(reader, *_REDUCING, "Add") for reader in _readers(node))


def _normalization(square: ir.Node) -> list[ir.Node]:
    """With the centring before it and the scaling after it, since runtimes fuse them only as a whole."""
    core = reachable([square], _until_ratio)
    centring = [node for node in _writers(square.inputs[:1]) if is_op(node, "Sub")]
    centring += [node for sub in centring for node in _writers(sub.inputs[1:]) if is_op(node, "ReduceMean")]

    def affine(node: ir.Node) -> list[ir.Node]:
        return [
            other for other in _readers(node) if is_op(other, "Mul", "Add") and any(map(constant_tensor, other.inputs))
        ]

    return [*centring, *reachable(core, affine)]


def _exact_inputs(node: ir.Node) -> tuple[list[ir.Value], str]:
    if is_op(node, "Cast") and ir.DataType(attribute(node, "to")).is_integer():
        return _floats(node.inputs), "an index"
    slots, what = _EXACT_INPUTS.get("" if node.domain else node.op_type, ((), ""))
    return _floats(operand(node, slot) for slot in slots), what


def _feeding(node: ir.Node) -> list[ir.Node]:
    """The nodes behind this one, back to the last layer."""
    passes_on = is_op(
        node, *_MOVING, *_ARITHMETIC, *_REDUCING, *_ROUNDING, "Sigmoid", "Softmax", "CumSum", "MatMul", "Einsum"
    )
    return [other for other in _writers(node.inputs) if passes_on and not _is_layer(other)]


def _is_layer(node: ir.Node) -> bool:
    """As opposed to an outer product of positions and frequencies."""
    shapes = [tensor.shape.numpy() for tensor in map(constant_tensor, node.inputs) if tensor is not None]
    is_outer = is_op(node, "MatMul", "Einsum") and all(min(shape[-2:], default=1) == 1 for shape in shapes)
    return is_op(node, *HEAVY) and not is_outer


def mask_carriers(seed: ir.Node) -> list[ir.Node] | None:
    """The nodes that carry a very negative constant, if it only ever ends as an attention mask."""
    carriers = reachable([seed], lambda node: [] if is_op(node, *_MASK_ENDS) else _readers(node))
    for node in carriers:
        if not is_op(node, *_MASK_ENDS) and any(value.is_graph_output() for value in node.outputs):
            return None
        if not is_op(node, *_MASK_ENDS, *_CARRYING):
            return None
    return carriers


def find_masks(graph: ir.Graph) -> dict[ir.Node, None]:
    """The nodes that carry attention masks, from the lowest float up to the Softmax."""
    candidates = (node for node in all_nodes(graph) if is_op(node, *_CARRYING))
    seeds = [
        node for node in candidates if any(v.min(initial=0) < _MASKING and v.max() <= _ROOMY for v in _constants(node))
    ]
    return dict.fromkeys(node for seed in seeds for node in mask_carriers(seed) or ())


def assess(graph: ir.Graph, ranges: Mapping[str, Range], masks: Container[ir.Node]) -> dict[ir.Node, str]:
    """The nodes that stay in fp32, each with the reason."""
    wide: dict[ir.Node, str] = {}

    def keep(nodes: Iterable[ir.Node], reason: str) -> None:
        for node in nodes:
            wide.setdefault(node, reason)

    nodes = list(all_nodes(graph))
    for node in nodes:
        for index, values in enumerate(_constants(node)):
            reach = float(np.abs(values[values >= _MASKING] if node in masks else values).max(initial=0))
            if reach > _ROOMY:
                followers = reachable([node], _until_ratio) if not ranges and is_op(node, *_CARRYING, "Pow") else [node]
                keep(followers, f"a constant of {reach:.3g} is too large for fp16")
            elif 0 < reach < _FAINT and (not is_op(node, *HEAVY) or index == 0):
                followers = reachable([node], _until_ratio) if is_op(node, *_ARITHMETIC) else [node]
                keep(followers, f"a constant of {reach:.3g} would vanish in fp16")
        if _squares(node):
            keep(_normalization(node), "sums of squares overflow fp16")
        elif is_op(node, *_GROWING) and not any(name_of(value) in ranges for value in node.outputs):
            keep(reachable([node], _until_ratio), f"the result of {node.op_type} may overflow fp16")
        if _moves_batch_into_product(node):
            keep([node], "ONNX Runtime crashes on loading this Transpose in fp16")
        if is_op(node, "Cast") and _sums_codes(node):
            scaling = _readers(node)
            keep(
                [*scaling, *reachable(_writers(v for n in scaling for v in n.inputs), _feeding)],
                "it scales integer sums",
            )
        exact, what = _exact_inputs(node)
        if exact:
            own = [] if is_op(node, "Resize", "Upsample") else [node]
            sources = [source for source in _writers(exact) if not _is_layer(source)]
            keep([*own, *reachable(sources, _feeding)], f"it computes or takes {what}, which fp16 is too coarse for")
    keep(reachable([node for node in nodes if _counts(node)], _counting), "it computes with sizes or positions")
    for node in nodes:
        for value in _floats((*node.inputs, *node.outputs)):
            reach = float(found.reach.max()) if (found := ranges.get(name_of(value))) else 0
            if reach > _ROOMY and node not in masks:
                keep([node], f"it sees values up to {reach:.3g}, too near the limit of fp16")
            elif 0 < reach < _FAINT:
                keep([node], f"it sees no value above {reach:.3g}, which would vanish in fp16")
    return wide


def _moves_batch_into_product(node: ir.Node) -> bool:
    """As after a recurrent layer. The runtime starts to fuse the two across its own Cast, and gives up half way."""
    perm = list(attribute(node, "perm", ())) if is_op(node, "Transpose") else []
    if len(perm) < 3 or perm[:-2] != list(range(1, len(perm) - 1)) or 0 not in perm[-2:]:
        return False
    products = (reader for reader in _readers(node) if is_op(reader, "MatMul"))
    return any(len(value.shape or ()) != len(perm) for product in products for value in _floats(product.inputs))


def _sums_codes(cast: ir.Node) -> bool:
    """Whether it reads an integer kernel's sums, which are as large as their scales are small."""
    return any(is_op(node, "ConvInteger", "MatMulInteger") for node in reachable([cast], _integer_writers))


def _counts(node: ir.Node) -> bool:
    """Whether the node makes floats from a size or a position."""
    if not _floats(node.outputs) or not is_op(node, "Cast", "Range"):
        return False
    sources = reachable([node], lambda other: [] if is_op(other, "Shape", "Size", "Range") else _integer_writers(other))
    return any(is_op(source, "Shape", "Size", "Range", "ArgMax", "TopK", "NonZero") for source in sources)


def _integer_writers(node: ir.Node) -> list[ir.Node]:
    values = [
        value for value in node.inputs if value is not None and value.dtype in (ir.DataType.INT64, ir.DataType.INT32)
    ]
    return [writer for value in values if (writer := value.producer()) is not None]


def _counting(node: ir.Node) -> list[ir.Node]:
    """The readers that go on computing with such floats and constants alone."""

    def has_no_data(reader: ir.Node) -> bool:
        return all(constant_tensor(value) is not None or value.producer() is node for value in _floats(reader.inputs))

    return [reader for reader in _readers(node) if has_no_data(reader) and not is_op(reader, *HEAVY)]


def needless(half: Container[ir.Node], graph: ir.Graph) -> list[ir.Node]:
    """Small islands of half nodes beside fp32 ones, whose Casts would cost more than the island saves."""
    found: list[ir.Node] = []
    seen: set[ir.Node] = set()
    for start in all_nodes(graph):
        if start in half and start not in seen:
            island = reachable([start], lambda node: [other for other in _neighbours(node) if other in half])
            seen.update(island)
            border = {other for node in island for other in _neighbours(node) if other not in half}
            weights = (
                tensor is not None and tensor.size > 4096
                for node in island
                for tensor in map(constant_tensor, node.inputs)
            )
            if (
                border
                and len(island) <= 2 * len(border)
                and not any(weights)
                and not any(is_op(node, *HEAVY) for node in island)
            ):
                found += island
    return found


def _neighbours(node: ir.Node) -> list[ir.Node]:
    return [*_writers(node.inputs), *_readers(node)]
