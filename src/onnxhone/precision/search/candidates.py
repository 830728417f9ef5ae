"""The choices that a variant leaves open: groups of layers, each with the forms that it could take."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product

import onnx_ir as ir

from onnxhone.errors import OnnxhoneError
from onnxhone.model.graph import all_nodes, name_of
from onnxhone.model.opsets import opset_of
from onnxhone.precision.calibrate.statistics import Statistics, moments_key
from onnxhone.precision.emit.half import half_slots
from onnxhone.precision.emit.storage import BLOCKS_OPSET, PER_AXIS_OPSET
from onnxhone.precision.graph.layers import Layer, key_of, sharing
from onnxhone.precision.graph.npu import activations_of, is_float, is_quantizable, takes_16_bits
from onnxhone.precision.graph.regions import exits
from onnxhone.precision.plan import DYNAMIC, FP16, FP16_WEIGHTS, FP32, INT8_WEIGHTS, STATIC, WIDE_STATIC, Form, Plan
from onnxhone.precision.search.selection import Selection
from onnxhone.precision.variants import Variant
from onnxhone.targets.rules import WHOLE_BLOCKS
from onnxhone.targets.target import Feature, Lowering, Target

FIRST_OPSETS = {STATIC: (13, "DequantizeLinear with a scale per channel"), DYNAMIC: (11, "DynamicQuantizeLinear")}
_WIDE_OPSET = (21, "QuantizeLinear with 16 bits")
_FEWEST_WEIGHTS = 128  # Below this, the scales and nodes outweigh what is saved.
_BLOCKS = {4: 64, 8: 128}  # By bits. Shorter ones are more exact, and store more scales.
_BLOCK_RULE = "packed weights need a block, and integer forms take none"


def kernel_form(variant: Variant, kind: str, target: Target) -> Form | None:
    """The integer form that the variant would give this kind of layer first."""
    return next((Form(name) for name in variant.kernels.get(kind, ()) if (name, kind) in target.kernels), None)


def lowerings_need(variant: Variant, target: Target) -> list[tuple[int, str]]:
    """The opsets that the target's way of writing the variant asks for, each with its operator."""
    wanted = {
        Lowering.DEQUANTIZE_WEIGHTS: (variant.is_integer, FIRST_OPSETS[STATIC]),
        Lowering.QUANTIZE_EVERY_NODE: (bool(variant.kernels), _WIDE_OPSET),
        Lowering.DEQUANTIZE_BLOCKS: (variant.bits == 4, (BLOCKS_OPSET, "DequantizeLinear with blocks")),
    }
    return [need for lowering, (applies, need) in wanted.items() if applies and lowering in target.lowerings]


@dataclass(frozen=True, eq=False)
class Unit:
    """Nodes whose precision is decided together, such as layers with tied weights."""

    nodes: tuple[ir.Node, ...]
    candidates: tuple[Form, ...]  # The lowest precision first, and fp32 last.
    reason: str = ""  # Why even the first is higher than the variant asks.
    layers: tuple[Layer, ...] = ()
    others: Mapping[str, Sequence[Form]] = field(default_factory=dict)  # The candidates of layers beside the first.

    @property
    def key(self) -> str:
        return key_of(self.nodes[0])

    def forms(self, form: Form) -> dict[str, Form]:
        """A layer that cannot compute as the first does still shares its stored weights."""
        stored = Form(INT8_WEIGHTS.name if form.is_integer else form.name, form.block)
        return {key: form if form in self.others.get(key, [form]) else stored for key in map(key_of, self.nodes)}


@dataclass(frozen=True)
class Candidates:
    """Which forms a node can take, and why not the others. The search and a replayed plan are both held to this."""

    model: ir.Model
    variant: Variant
    target: Target
    statistics: Statistics
    selection: Selection
    block_size: int | None = None
    per_channel: bool = True
    judgeable: bool = True  # Whether the outputs repeat from run to run.

    def obstacle(self, form: Form, node: ir.Node, layer: Layer | None) -> str | None:
        if form == FP32 or (form == FP16_WEIGHTS and layer is not None):
            return None
        if form == FP16 and not half_slots(node, opset_of(self.model)):
            return f"{node.op_type} is not known to be safe in fp16"
        if form == FP16 and node.op_type in self.target.wide_ops:
            return f"{self.target.name} has no fp16 kernel for {node.op_type}"
        if form == FP16:
            return None if self.target.has(Feature.HALF_ARITHMETIC) else f"{self.target.name} computes in fp32"
        if form.name in (STATIC.name, WIDE_STATIC.name) and Lowering.QUANTIZE_EVERY_NODE in self.target.lowerings:
            return next((why for applies, why in self._objections_on_npu(form, node) if applies), None)
        if layer is None:
            return "it has no weights"
        return next((why for applies, why in self._objections(form, layer) if applies), None)

    def _objections_on_npu(self, form: Form, node: ir.Node) -> Iterator[tuple[object, str]]:
        name, opset = self.target.name, opset_of(self.model)
        yield not (self.target.kernels and is_quantizable(node)), f"{name} has no integer kernel for it"
        yield form != Form(form.name), f"{name} takes no option on a static layer"
        yield form == WIDE_STATIC and not takes_16_bits(node), f"{name} has no 16-bit {node.op_type}"
        yield node.graph is not self.model.graph, "no ranges are measured inside a branch or loop"
        values = (*activations_of(node), *filter(is_float, node.outputs))
        yield any(name_of(value) not in self.statistics.ranges for value in values), "its ranges need --data"
        first = (_WIDE_OPSET if form == WIDE_STATIC else FIRST_OPSETS[STATIC])[0]
        yield opset < first, f"{name} has no {form.name} at opset {opset}"

    def _objections(self, form: Form, layer: Layer) -> Iterator[tuple[object, str]]:
        target, kind, opset = self.target, layer.kind, opset_of(self.model)
        has_own_operators = target.has(Feature.RUNTIME_OPERATORS)
        yield form.block if form.is_integer else form.packed and not form.block, _BLOCK_RULE
        yield (
            form.packed and (kind != "product" or form.is_integer),
            "only a MatMul's or a Gemm's weights can be packed",
        )
        packs = has_own_operators and form.bits in target.packed_bits
        yield form.packed and not packs, f"{target.name} takes no packed {form.bits}-bit weights"
        longest = target.longest_packed_block
        yield form.packed and form.block > longest, f"{target.name} packs no blocks longer than {longest}"
        if form.bits == 4 and Lowering.DEQUANTIZE_BLOCKS in target.lowerings:
            is_own = kind == "product" and len(layer.weight.source.uses()) == 1
            yield not is_own, f"{target.name} takes 4 bits only for a product's own weights"
            yield (
                form.block not in WHOLE_BLOCKS or layer.weight.depth % form.block,
                "it has no whole blocks of 64 or 128",
            )
            yield opset < BLOCKS_OPSET, f"DequantizeLinear has no blocks at opset {opset}"
        else:
            yield (form.block or form.bits == 4) and not target.has(Feature.BLOCKS), f"{target.name} takes no blocks"
        yield form.per_token and (form.name, kind) != (DYNAMIC.name, "product"), "per_token is for a dynamic product"
        smoothable = kind == "product" or (kind == "conv" and (layer.groups == 1 or layer.is_depthwise))
        yield form.smooth and not (form.is_integer and smoothable), "smooth is for an integer product or Conv"
        yield form.smooth and Lowering.SYMMETRIC_INPUTS in target.lowerings, f"{target.name} takes no smooth layer"
        if not form.is_integer:
            one_axis = len(layer.weight.channel_axes) <= 1 and opset >= PER_AXIS_OPSET
            yield Lowering.DEQUANTIZE_TABLES in target.lowerings and not one_axis, "DequantizeLinear cannot widen it"
            return
        yield form.name == WIDE_STATIC.name, f"{target.name} takes no 16-bit activations"
        lacking = f"{target.name} has no {form.name.removeprefix('int8-')} integer kernel for it"
        yield (form.name, kind) not in target.kernels or (kind == "recurrent" and not has_own_operators), lacking
        if form.name == STATIC.name:
            needed = map(name_of, [layer.data, *(exits(layer.node) if kind == "conv" else ())])
            nested = layer.node.graph is not self.model.graph and self.statistics.ranges
            yield nested, "no ranges are measured inside a branch or loop"
            yield any(name not in self.statistics.ranges for name in needed), "its ranges need --data"
        yield opset < FIRST_OPSETS[Form(form.name)][0], f"{lacking} at opset {opset}"

    def _able(self, layer: Layer, forms: Iterable[Form]) -> list[Form]:
        return [form for form in forms if not self.obstacle(form, layer.node, layer)]

    def of(self, layer: Layer, tied: bool) -> tuple[list[Form], str]:
        """The lowest precision first, with the reason if that is higher than the variant asks."""
        integer, reason = self._integer(layer, tied)
        if layer.weight.tensor.size < _FEWEST_WEIGHTS or layer.weight.depth < 4:
            return [*integer, FP32], reason or "too few weights to be worth storing in fewer bits"
        return [*integer, *self._stored(layer), FP16_WEIGHTS, FP32], reason

    def _integer(self, layer: Layer, tied: bool) -> tuple[list[Form], str]:
        first, variant = kernel_form(self.variant, layer.kind, self.target), self.variant
        if first is None:
            lacks_kernel = bool(variant.kernels) and layer.kind != "lookup" and not layer.is_view
            return [], f"{variant.name} has no integer kernel for this {layer.node.op_type} here" * lacks_kernel
        if first == STATIC and not variant.insists_on and not self.judgeable:
            return [], "a random output would hide what static ranges do to it"
        if not (able := self._able(layer, map(Form, variant.kernels[layer.kind]))):
            return [], self.obstacle(first, layer.node, layer) or ""
        rescales = layer.kind != "conv" or (self.per_channel and self.target.has(Feature.RESCALING))
        smooths = rescales and moments_key(layer) in self.statistics.moments and not tied
        options = product((False, True), (False, True) if smooths else (False,))
        return self._able(layer, (replace(able[0], per_token=token, smooth=smooth) for token, smooth in options)), ""

    def _stored(self, layer: Layer) -> list[Form]:
        if self.variant.kernels:
            return self._able(layer, [INT8_WEIGHTS])
        depth, forms = layer.weight.depth, []
        if self.variant.bits == 4 and depth >= 16:
            plain = Form("int4-weights", self._block(layer, 4))
            forms += self._able(layer, [replace(plain, packed=True), plain])[:1]
        forms += [Form(INT8_WEIGHTS.name, self._block(layer, 8), packed=True)] * (depth >= 16)
        block = self.block_size if self.variant.bits == 8 and self.block_size and depth > self.block_size else 0
        return self._able(layer, [*forms, replace(INT8_WEIGHTS, block=block)])

    def _block(self, layer: Layer, bits: int) -> int:
        if self.block_size is not None:
            return self.block_size
        block = min(_BLOCKS[bits], self.target.longest_packed_block)
        while block > 16 and -layer.weight.depth % block > layer.weight.depth // 16:  # Too much padding.
            block //= 2
        return block

    def units(self, layers: dict[str, Layer]) -> list[Unit]:
        units = []
        for group in sharing(layers).values():
            objections = {layer: self.selection.objection(layer.node) for layer in group}
            units += [Unit((layer.node,), (FP32,), why, (layer,)) for layer, why in objections.items() if why]
            if free := [layer for layer in group if not objections[layer]]:
                free.sort(key=lambda layer: (layer.is_view, layer.kind == "lookup", layer.kind == "stored"))
                own = {layer.key: self.of(layer, tied=len(group) > 1) for layer in free}
                forms, reason = own[free[0].key]
                others = {key: each for key, (each, _) in own.items()}
                units.append(Unit(tuple(layer.node for layer in free), tuple(forms), reason, tuple(free), others))
        return units

    def check(self, plan: Plan, layers: dict[str, Layer]) -> None:
        """Refuse a plan that was edited, or made for another target or other flags, if it cannot be followed."""
        nodes = {key_of(node): node for node in all_nodes(self.model.graph)}
        has_integers = any(form.bits <= 8 for form in plan.forms.values())
        for key, entry in plan.layers.items():
            if key not in nodes:
                hint = "give the data that it was made with, or remove the entry"
                raise OnnxhoneError(f"the plan names an unknown layer, {key!r}", hint)
            obstacle = self.obstacle(entry.form, nodes[key], layers.get(key))
            if entry.form == FP16 and has_integers:
                obstacle = "one plan cannot mix fp16 computation with integer forms"
            if entry.form != FP32 and not entry.pinned and (objection := self.selection.objection(nodes[key])):
                obstacle = f"it is {objection}"
            if obstacle:
                hint = "give that layer another form, or leave out --plan to have a new one made"
                raise OnnxhoneError(f"the plan makes {key!r} {entry.form}, but {obstacle}", hint)
