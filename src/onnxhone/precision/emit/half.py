"""Half precision: the chosen nodes take and give fp16, and Casts join them to the rest."""

from collections.abc import Collection
from functools import cache

import numpy as np
import onnx
import onnx_ir as ir

from onnxhone.model.graph import all_nodes, attribute, constant_tensor, is_op, name_of, producer, subgraphs
from onnxhone.model.tensors import INLINE_BYTES, store
from onnxhone.precision.emit.editing import set_operand, take_over
from onnxhone.precision.emit.emitter import Emitter
from onnxhone.precision.graph.half_safety import find_masks
from onnxhone.precision.graph.layers import key_of
from onnxhone.precision.plan import FP16, FP16_WEIGHTS
from onnxhone.precision.weights.store import MASK_IN_HALF, to_half

FLOAT, HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
_MASKED_SCORE = np.float16(0.75 * MASK_IN_HALF)

# Their type comes from an attribute or from another kind of value, or runtimes have no half kernel to fall back from.
_ALWAYS_WIDE = frozenset(
    (
        *("Constant", "EyeLike", "Bernoulli", "Multinomial", "CastLike", "BitCast", "Range", "OneHot"),
        *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
        *("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "QLinearMatMul", "QLinearConv"),
        *("HannWindow", "HammingWindow", "BlackmanWindow", "MelWeightMatrix", "DFT", "STFT"),
    )
)
# Slots that could be half, but hold coordinates or statistics.
_WIDE_INPUTS = {"Resize": (1, 2), "Upsample": (1,), "Dropout": (1,)}


@cache
def _half_parameters(op_type: str, opset: int) -> tuple[tuple[bool, ...], tuple[bool, ...]]:
    """For each formal input and output, whether the operator's schema allows fp16."""
    try:
        schema = onnx.defs.get_schema(op_type, opset)
    except onnx.defs.SchemaError:
        return (), ()
    inputs, outputs = (
        tuple("tensor(float16)" in formal.types for formal in side) for side in (schema.inputs, schema.outputs)
    )
    return inputs, outputs


def half_slots(node: ir.Node, opset: int) -> tuple[list[int], list[int]] | None:
    """The inputs and outputs that are fp16 if the node computes in half. None if it cannot."""
    values = [value for value in (*node.inputs, *node.outputs) if value is not None and value.name]
    if node.domain or node.op_type in _ALWAYS_WIDE or any(subgraphs(node)):
        return None
    if not all(isinstance(value.type, ir.TensorType) for value in values):
        return None
    allowed_in, allowed_out = _half_parameters(node.op_type, opset)

    def slots(actual: Collection[ir.Value | None], allowed: tuple[bool, ...]) -> list[int]:
        floats = [slot for slot, value in enumerate(actual) if value is not None and value.dtype == FLOAT]
        return [slot for slot in floats if allowed and allowed[min(slot, len(allowed) - 1)]]

    inputs = [slot for slot in slots(node.inputs, allowed_in) if slot not in _WIDE_INPUTS.get(node.op_type, ())]
    outputs = slots(node.outputs, allowed_out)
    return (inputs, outputs) if inputs or outputs else None


def _halve_attributes(node: ir.Node) -> None:
    if is_op(node, "Cast"):
        node.attributes["to"] = ir.AttrInt64("to", HALF)
    elif is_op(node, "ConstantOfShape"):
        filler = attribute(node, "value") or ir.tensor([0.0], FLOAT)
        node.attributes["value"] = ir.AttrTensor("value", store(to_half(filler.numpy())))


def _cast(emit: Emitter, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    def convert() -> ir.Value:
        build = emit.after(value)
        if dtype == HALF and constant_tensor(value) is not None:
            return build.constant(emit.weights.half(value), f"{name_of(value)}_half")
        result = build.op("Cast", value, to=dtype)
        result.type, result.shape = ir.TensorType(dtype), value.shape
        return result

    return value if value.dtype == dtype else emit.once(("cast", value, dtype), convert)


def stores_in_half(tensor: ir.TensorProtocol) -> bool:
    """Whether fp16-weights narrows this constant of a layer."""
    return len(tensor.shape) > 1 or tensor.nbytes >= INLINE_BYTES


def _narrow_tied_weights(emit: Emitter) -> None:
    """A layer that reads its weight through a Transpose would keep the wide one beside the narrow one."""
    for key, layer in emit.layers.items():
        for weight in layer.weights if emit.forms[key] == FP16_WEIGHTS else ():
            view = producer(layer.node.inputs[weight.slot], "Transpose")
            if view is not None and key_of(view) not in emit.forms:
                restored = _cast(emit, _cast(emit, weight.source, HALF), FLOAT)
                set_operand(layer.node, weight.slot, emit.before(layer.node).op("Transpose", restored, perm=[1, 0]))


def write_half(emit: Emitter) -> None:
    _narrow_tied_weights(emit)
    forms = {node: emit.forms.get(key_of(node)) for node in all_nodes(emit.model.graph)}
    if not {FP16, FP16_WEIGHTS} & set(forms.values()):
        return
    halved = {node: slots for node, form in forms.items() if form == FP16 and (slots := half_slots(node, emit.opset))}
    masked = [node for node in find_masks(emit.model.graph) if node in halved and is_op(node, "Softmax")]
    was_float = {value for node in forms for value in node.inputs if value is not None and value.dtype == FLOAT}
    for node, form in forms.items():
        inputs, outputs = halved.get(node, ((), ()))
        for slot, value in enumerate(node.inputs):
            if value is None or value not in was_float:
                continue
            tensor = constant_tensor(value)
            if form == FP16_WEIGHTS and tensor is not None and stores_in_half(tensor):
                value = _cast(emit, value, HALF)
            if not is_op(node, "Shape", "Size") or constant_tensor(value) is not None:
                node.replace_input_with(slot, _cast(emit, value, HALF if slot in inputs else FLOAT))
        if outputs:
            _halve_attributes(node)
        for result in (node.outputs[slot] for slot in outputs):
            if result.is_graph_output():
                _keep_output_wide(emit, result)
            result.type = ir.TensorType(HALF)
    for softmax in masked:
        if producer(softmax.inputs[0], "Add"):
            # The lowest float swallows the scores that it is added to, so a fully masked row is uniform. So must ours.
            level = emit.before(softmax).op("Max", softmax.inputs[0], emit.constant(_MASKED_SCORE, "masked"))
            level.type = ir.TensorType(HALF)
            softmax.replace_input_with(0, level)


def _keep_output_wide(emit: Emitter, result: ir.Value) -> None:
    cast, readers = emit.after(result).node("Cast", None, to=FLOAT), result.uses()
    take_over(result, cast.outputs[0], emit.names)
    for node, slot in (*readers, (cast, 0)):
        set_operand(node, slot, result)
    emit.once(("cast", result, FLOAT), lambda: cast.outputs[0])
