"""What a runtime would reject or run slowly, read from a model without running it."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import onnx
import onnx_ir as ir

from onnxhone.model.graph import all_nodes, attribute, constant, constant_tensor, is_op, operand, producer
from onnxhone.model.io.load import data_names
from onnxhone.model.opsets import opset_of

Effect = Literal["rejected", "wrong", "slow"]
Test = Callable[[ir.Node], bool]

# ONNX Runtime registers these in the standard domain.
_RUNTIME_EXTRAS = frozenset({"SimplifiedLayerNormalization", "Affine", "Crop", "ImageScaler", "ScaledTanh", "Scale"})
FALLS_BACK = "it has no kernel there, so it falls back to the CPU"
WHOLE_BLOCKS = (64, 128)
_QDQ = ("QuantizeLinear", "DequantizeLinear")


@dataclass(frozen=True)
class Caveat:
    effect: Effect
    reason: str
    applies: Test


@dataclass(frozen=True)
class Finding:
    effect: Effect
    subject: str  # An operator, or a trait of the file.
    reason: str
    nodes: int = 0

    def __str__(self) -> str:
        return f"{self.subject}{f' ({self.nodes} nodes)' if self.nodes > 1 else ''}: {self.reason}"


@dataclass(frozen=True)
class Caveats:
    nodes: Sequence[Caveat] = ()  # Of those that apply to a node, the first counts.
    opset: int | None = None  # The newest that it loads.
    ir_version: int | None = None
    reads_data_files: bool = True

    def findings(self, model: ir.Model) -> list[Finding]:
        """The gravest first."""
        versions = (("opset", opset_of(model), self.opset), ("IR version", model.ir_version, self.ir_version))
        found = [
            Finding("rejected", f"{kind} {version}", f"the newest that it loads is {newest}")
            for kind, version, newest in versions
            if newest is not None and version > newest
        ]
        if data_names(model) and not self.reads_data_files:
            found.append(Finding("rejected", "external data", "it reads only weights that are inside the model's file"))
        counts: Counter[tuple[str, Caveat]] = Counter()
        for graph in (model.graph, *(function.graph for function in model.functions.values())):
            for node in all_nodes(graph):
                if node.op_identifier() not in model.functions:
                    counts.update([(node.op_type, rule) for rule in self.nodes if rule.applies(node)][:1])
        found += [Finding(rule.effect, op_type, rule.reason, count) for (op_type, rule), count in counts.items()]
        return sorted(found, key=lambda finding: finding.effect == "slow")


def one_of(names: str) -> Test:
    op_types = frozenset(names.split())
    return lambda node: node.op_type in op_types


def is_custom(node: ir.Node) -> bool:
    return not onnx.defs.has(node.op_type, node.domain)


def is_unknown(node: ir.Node) -> bool:
    """Neither standard nor ONNX Runtime's own."""
    return is_custom(node) and not node.domain.startswith("com.microsoft") and node.op_type not in _RUNTIME_EXTRAS


def _dtype(node: ir.Node, slot: int) -> ir.DataType | None:
    value = operand(node, slot)
    return None if value is None else value.dtype


def _is_per_channel(node: ir.Node, slot: int) -> bool:
    scales = constant_tensor(operand(node, slot))
    return scales is not None and scales.size > 1


def _dequantized(node: ir.Node, slot: int) -> bool:
    return producer(operand(node, slot), "DequantizeLinear") is not None


def dequantizes_on_each_run(node: ir.Node) -> bool:
    """A convolution or a lookup whose weights pass through DequantizeLinear, and which has no integer kernel."""
    if is_op(node, "Gather"):
        source = producer(operand(node, 0), "DequantizeLinear")
        return source is not None and constant_tensor(source.inputs[0]) is not None
    if not is_op(node, "Conv", "ConvTranspose") or not _dequantized(node, 1):
        return False
    readers = list(node.outputs[0].consumers())
    if len(readers) == 1 and is_op(readers[0], "Relu", "Clip"):
        readers = list(readers[0].outputs[0].consumers())
    requantized = len(readers) == 1 and is_op(readers[0], "QuantizeLinear")
    return not (is_op(node, "Conv") and _dequantized(node, 0) and requantized)


def multiplies_widened(node: ir.Node) -> bool:
    """A float product whose weights are stored narrow."""
    source = producer(operand(node, 1), "DequantizeLinear", "Cast") if is_op(node, "MatMul", "Gemm") else None
    return source is not None and constant_tensor(source.inputs[0]) is not None and not _dequantized(node, 0)


def gates_its_own_input(node: ir.Node) -> bool:
    readers = node.outputs[0].consumers() if is_op(node, "HardSigmoid") else ()
    return any(is_op(reader, "Mul") and node.inputs[0] in reader.inputs for reader in readers)


def has_signed_operands(node: ir.Node) -> bool:
    return is_op(node, "QLinearConv", "QLinearMatMul") and _dtype(node, 2) == ir.DataType.INT8


def is_per_channel_qlinear_conv(node: ir.Node) -> bool:
    return is_op(node, "QLinearConv") and _is_per_channel(node, 4)


def has_activation_before_quantize(node: ir.Node) -> bool:
    conv = producer(operand(node, 0), "Conv") if is_op(node, "Relu", "Clip") else None
    quantized = any(is_op(reader, "QuantizeLinear") for reader in node.outputs[0].consumers())
    return conv is not None and _dequantized(conv, 0) and quantized


def pools_floats_after_quantize(node: ir.Node) -> bool:
    """A MaxPool whose result is not quantized, with a QuantizeLinear anywhere up the chain of first inputs."""
    readers = node.outputs[0].consumers() if is_op(node, "MaxPool") else None
    if readers is None or (readers and all(is_op(reader, "QuantizeLinear") for reader in readers)):
        return False
    source: ir.Node | None = node
    while source is not None and not is_op(source, "QuantizeLinear"):
        source = value.producer() if (value := operand(source, 0)) is not None else None
    return source is not None


def is_not_signed(node: ir.Node) -> bool:
    """Q or DQ on uint8 or int32. QuantizeLinear without a zero point gives uint8."""
    if is_op(node, "QuantizeLinear") and operand(node, 2) is None:
        return attribute(node, "output_dtype", 0) in (0, ir.DataType.UINT8)
    codes = _dtype(node, 2) or _dtype(node, 0)
    return is_op(node, *_QDQ) and codes in (ir.DataType.UINT8, ir.DataType.UINT4, ir.DataType.INT32)


def has_zero_point(node: ir.Node) -> bool:
    zero = constant(operand(node, 2)) if is_op(node, *_QDQ) else None
    return zero is not None and bool(zero.astype(float).any())


def has_empty_scale(node: ir.Node) -> bool:
    scale = constant(operand(node, 1)) if is_op(node, *_QDQ) else None
    return scale is not None and not bool((scale > 0).all())


def lacks_kernel_shape(node: ir.Node) -> bool:
    return is_op(node, "Conv") and "kernel_shape" not in node.attributes


def lacks_axis(node: ir.Node) -> bool:
    return is_op(node, *_QDQ) and _is_per_channel(node, 1) and "axis" not in node.attributes


def scales_activation_per_channel(node: ir.Node) -> bool:
    return is_op(node, "QuantizeLinear") and _is_per_channel(node, 1) and constant_tensor(node.inputs[0]) is None


def reads_codes_directly(node: ir.Node) -> bool:
    tensors = map(constant_tensor, () if is_op(node, *_QDQ) else node.inputs)
    return any(tensor is not None and tensor.dtype in (ir.DataType.INT8, ir.DataType.UINT8) for tensor in tensors)


def has_packed_bias(node: ir.Node) -> bool:
    return node.op_type == "MatMulNBits" and operand(node, 5) is not None


def multiplies_unsigned(node: ir.Node) -> bool:
    return is_op(node, "MatMulInteger") and not _dtype(node, 0) == _dtype(node, 1) == ir.DataType.INT8


def has_odd_blocks(node: ir.Node) -> bool:
    """Four-bit codes that are not in whole blocks of 64 or 128, along one of the last two axes."""
    codes = constant_tensor(operand(node, 0)) if is_op(node, "DequantizeLinear") else None
    if codes is None or codes.dtype != ir.DataType.INT4:
        return False
    dims, block, axis = codes.shape.numpy(), attribute(node, "block_size", 0), attribute(node, "axis", 1)
    return block not in WHOLE_BLOCKS or axis % len(dims) < len(dims) - 2 or bool(dims[axis] % block)


def lacking(names: str) -> Caveat:
    return Caveat("rejected", "the importer does not know it", one_of(names))


UNKNOWN = Caveat("rejected", "it is no operator of ONNX, so it needs a plug-in", is_unknown)
NO_CLASSIC_MODELS = Caveat("rejected", "the importer does not know it", lambda node: node.domain == "ai.onnx.ml")
