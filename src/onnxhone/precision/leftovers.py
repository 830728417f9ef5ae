"""The weights that a variant leaves wide, and why."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnxhone.model.graph import all_nodes, all_values, constant_tensor, name_of
from onnxhone.precision.emit.half import stores_in_half
from onnxhone.precision.graph.layers import Layer, key_of
from onnxhone.precision.graph.regions import data_readers
from onnxhone.precision.plan import FP16, FP16_WEIGHTS, LayerPlan, Plan
from onnxhone.precision.variants import VARIANTS

_LONG_LIST = 64  # A shorter list in an attribute is a setting.
_LISTS = (ir.AttributeType.FLOATS, ir.AttributeType.INTS)


@dataclass(frozen=True)
class Leftover:
    """The tensors that stay wide for one reason."""

    reason: str
    share: float  # Of all the model's weights, by their number.
    largest: str
    tensors: int


def _why_in_plan(entry: LayerPlan | None) -> str:
    if entry is None:
        return "the plan does not list their layer"
    if entry.sensitivity is not None:
        return "fewer bits would cost too much agreement"
    return entry.reason or f"the plan has them as {entry.form}"


def _why_wide(value: ir.Value, tensor: ir.TensorProtocol, readers: list[Layer], plan: Plan, bits: int) -> str | None:
    if readers:
        entries = [plan.layers.get(layer.key) for layer in readers]
        return next((_why_in_plan(entry) for entry in entries if entry is None or entry.form.bits > bits), None)
    if tensor.dtype != ir.DataType.FLOAT:
        return f"they are {tensor.dtype.name.lower()}, which is never narrowed"
    for node in data_readers(value):
        entry = plan.layers.get(key_of(node))
        if entry and bits == 16 and (entry.form == FP16 or (entry.form == FP16_WEIGHTS and stores_in_half(tensor))):
            continue
        if bits == 16 and entry:
            return _why_in_plan(entry)
        is_vector = tensor.size in (1, *tensor.shape.numpy())
        return "biases and other vectors keep their bits" if is_vector else f"{node.op_type} has no narrower form"
    return None


def _weights(
    model: ir.Model, layers: Mapping[str, Layer], plan: Plan, bits: int
) -> Iterator[tuple[str, int, str | None]]:
    """The name and the number of each set of weights, and why they stay wide if they do."""
    readers: dict[ir.Value, list[Layer]] = {}
    for layer in layers.values():
        for weight in layer.weights:
            readers.setdefault(weight.source, []).append(layer)
    for value in all_values(model.graph):
        if (tensor := value.const_value) is None or tensor.dtype == ir.DataType.STRING:
            continue
        if tensor.dtype.bitwidth <= bits:
            yield name_of(value), tensor.size, None
        elif constant_tensor(value) is None:
            yield name_of(value), tensor.size, "they are inputs that a caller may override"
        else:
            yield name_of(value), tensor.size, _why_wide(value, tensor, readers.get(value, []), plan, bits)
    for node in all_nodes(model.graph):
        for attr in node.attributes.values():
            size = attr.value.size if attr.type == ir.AttributeType.TENSOR else attr.type in _LISTS and len(attr.value)
            if size >= _LONG_LIST:
                yield attr.name, size, f"{node.op_type} keeps them in its attributes"


def leftovers(model: ir.Model, layers: Mapping[str, Layer], plan: Plan) -> list[Leftover]:
    """What stays wider than 16 bits for fp16, or than 8 for the other variants. The largest share comes first."""
    weights = sorted(_weights(model, layers, plan, max(VARIANTS[plan.variant].bits, 8)), key=lambda found: -found[1])
    total, sizes, names = sum(size for _, size, _ in weights), Counter[str](), dict[str, list[str]]()
    for name, size, reason in weights:
        if reason and size:
            sizes[reason] += size
            names.setdefault(reason, []).append(name)
    return [
        Leftover(reason, size / total, names[reason][0], len(names[reason])) for reason, size in sizes.most_common()
    ]
