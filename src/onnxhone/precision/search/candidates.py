"""The choices that a variant leaves open: groups of layers, each with a ladder of forms."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from onnxhone.model.graph import all_nodes, name_of
from onnxhone.model.opsets import opset_of
from onnxhone.precision.calibrate.statistics import Statistics, moments_key
from onnxhone.precision.emit.half import half_slots
from onnxhone.precision.emit.storage import PER_AXIS_OPSET
from onnxhone.precision.graph import half_safety
from onnxhone.precision.graph.layers import Layer, key_of, sharing
from onnxhone.precision.plan import DYNAMIC, FP16, FP16_WEIGHTS, FP32, INT8_WEIGHTS, STATIC, Form
from onnxhone.precision.search.selection import Selection
from onnxhone.targets.table import Target

# The kinds of layer that each variant runs on integer kernels, and how.
INTEGER_FORMS: dict[str, dict[str, Form]] = {
    "int8": {"conv": STATIC, "product": DYNAMIC, "recurrent": DYNAMIC},
    "int8-static": {"conv": STATIC, "product": STATIC},
    "int8-dynamic": {"product": DYNAMIC, "recurrent": DYNAMIC},
    "int8-weights": {},
    "int4-weights": {},
}
FIRST_OPSETS = {STATIC: (13, "DequantizeLinear with a scale per channel"), DYNAMIC: (11, "DynamicQuantizeLinear")}
_FEWEST_WEIGHTS = 128  # Below this, the scales and nodes outweigh what is saved.
_BLOCKS = {4: 64, 8: 128}


def kernel_form(variant: str, kind: str, target: Target) -> Form | None:
    """The integer form that the variant gives this kind of layer. Plain int8 makes do with static where it must."""
    wanted = INTEGER_FORMS.get(variant, {}).get(kind)
    forms = [] if wanted is None else [wanted, STATIC] if variant == "int8" else [wanted]
    return next((form for form in forms if (form.name, kind) in target.kernels), None)


@dataclass(frozen=True, eq=False)
class Unit:
    """Nodes whose precision is decided together, such as layers with tied weights."""

    nodes: tuple[ir.Node, ...]
    ladder: tuple[Form, ...]  # The lowest precision first, and fp32 last.
    reason: str = ""  # Why the ladder starts higher than the variant asks.
    layers: tuple[Layer, ...] = ()
    others: Mapping[str, Sequence[Form]] = field(default_factory=dict)  # The own ladders of layers beside the first.

    @property
    def key(self) -> str:
        return key_of(self.nodes[0])

    def forms(self, form: Form) -> dict[str, Form]:
        """A layer that cannot compute as the first does still shares its stored weights."""
        stored = Form(INT8_WEIGHTS.name if form.is_integer else form.name, form.block)
        return {key: form if form in self.others.get(key, [form]) else stored for key in map(key_of, self.nodes)}


@dataclass(frozen=True)
class Ladders:
    variant: str
    target: Target
    statistics: Statistics
    opset: int
    block_size: int | None = None
    scales_per_channel: bool = True  # Whether a static convolution may be smoothed.
    judgeable: bool = True  # Whether the outputs repeat from run to run.
    nested: Container[str] = ()  # The keys of layers inside branches and loops.

    def integer_form(self, layer: Layer) -> Form | None:
        form = kernel_form(self.variant, layer.kind, self.target)
        if form is None or (layer.kind == "recurrent" and not self.target.runtime_operators):
            return None
        return form if self.opset >= FIRST_OPSETS[form][0] or (form == STATIC and not self.statistics.ranges) else None

    def of(self, layer: Layer, tied: bool) -> tuple[list[Form], str]:
        integer, reason = self._integer(layer, tied)
        if layer.weight.tensor.size < _FEWEST_WEIGHTS or layer.weight.depth < 4:
            return [*integer, FP32], reason or "too few weights to be worth storing in fewer bits"
        return [*integer, *self._stored(layer), FP16_WEIGHTS, FP32], reason

    def _integer(self, layer: Layer, tied: bool) -> tuple[list[Form], str]:
        form = self.integer_form(layer)
        if form is None:
            lacks_kernel = INTEGER_FORMS[self.variant] and layer.kind != "lookup" and not layer.is_view
            return (
                [],
                f"{self.variant} has no integer kernel for this {layer.node.op_type} here" if lacks_kernel else "",
            )
        if form == STATIC and self.variant == "int8" and not self.judgeable:
            return [], "a random output would hide what static ranges do to it"
        if form == STATIC and (name_of(layer.data) not in self.statistics.ranges or layer.key in self.nested):
            measured = bool(self.statistics.ranges)
            if layer.kind == "conv" or (DYNAMIC.name, layer.kind) not in self.target.kernels:
                return [], "no ranges are measured inside a branch or loop" if measured else "its ranges need --data"
            form = DYNAMIC
        smooths = layer.kind != "recurrent" and moments_key(layer) in self.statistics.moments and not tied
        smoothing = (False, True) if smooths else (False,)
        if layer.kind == "conv" and self.scales_per_channel and (layer.groups == 1 or layer.is_depthwise):
            return [replace(form, smooth=smooth) for smooth in smoothing], ""
        if layer.kind != "product" or self.target.symmetric:
            return [form], ""
        if form == STATIC:
            return [replace(form, smooth=smooth) for smooth in smoothing], ""
        return [
            replace(form, smooth=smooth, per_token=per_token) for per_token in (False, True) for smooth in smoothing
        ], ""

    def _stored(self, layer: Layer) -> list[Form]:
        if self.target.dequantizes_tables and (len(layer.weight.channel_axes) > 1 or self.opset < PER_AXIS_OPSET):
            return []  # DequantizeLinear cannot widen them, and nothing else may.
        if INTEGER_FORMS[self.variant]:
            return [INT8_WEIGHTS]
        packs = layer.kind == "product" and self.target.runtime_operators and self.block_size != 0
        forms = []
        if self.variant == "int4-weights" and layer.weight.depth >= 16:
            forms.append(Form("int4-weights", self._block(layer, 4), packed=packs))
        if packs and 8 in self.target.packed_bits and layer.weight.depth >= 16:
            forms.append(Form(INT8_WEIGHTS.name, self._block(layer, 8), packed=True))
        blocked = self.variant == "int8-weights" and self.block_size and layer.weight.depth > self.block_size
        return [*forms, replace(INT8_WEIGHTS, block=self.block_size or 0) if blocked else INT8_WEIGHTS]

    def _block(self, layer: Layer, bits: int) -> int:
        if self.block_size is not None:
            return self.block_size
        block = _BLOCKS[bits]
        while block > 16 and -layer.weight.depth % block > layer.weight.depth // 16:  # Too much padding.
            block //= 2
        return block


def layer_units(layers: dict[str, Layer], ladders: Ladders, selection: Selection) -> list[Unit]:
    units = []
    for group in sharing(layers).values():
        free = []
        for layer in group:
            if objection := selection.objection(layer.node):
                units.append(Unit((layer.node,), (FP32,), objection, (layer,)))
            else:
                free.append(layer)
        if free:
            free.sort(key=lambda layer: (layer.is_view, layer.kind == "lookup", layer.kind == "stored"))
            own = {layer.key: ladders.of(layer, tied=len(group) > 1) for layer in free}
            ladder, reason = own[free[0].key]
            others = {key: forms for key, (forms, _) in own.items()}
            units.append(Unit(tuple(layer.node for layer in free), tuple(ladder), reason, tuple(free), others))
    return units


def half_units(
    model: ir.Model, layers: dict[str, Layer], statistics: Statistics, selection: Selection, target: Target
) -> list[Unit]:
    masks = half_safety.find_masks(model.graph)
    wide = half_safety.assess(model.graph, statistics.ranges, masks)
    able = dict.fromkeys(node for node in all_nodes(model.graph) if half_slots(node, opset_of(model)))

    def unit(*nodes: ir.Node) -> Unit:
        objection = next(filter(None, map(selection.objection, nodes)), None)
        reason = objection or next((wide[node] for node in nodes if node in wide), "")
        narrow = key_of(nodes[0]) in layers and not objection
        narrow = narrow and ((nodes[0] in able and not reason) or half_safety.weights_fit(nodes[0]))
        reason = reason or ("" if nodes[0] in able else f"{nodes[0].op_type} is not known to be safe in fp16")
        reason = reason or ("" if target.computes_half else f"{target.name} computes in fp32")
        return Unit(nodes, (*([] if reason else [FP16]), *([FP16_WEIGHTS] if narrow else []), FP32), reason)

    if not target.computes_half:
        return [unit(layer.node) for layer in layers.values()]
    # A mask is half all the way or not at all: its fp32 value would become an infinity at the Cast.
    masking = dict.fromkeys(node for node in masks if node in able)
    alone = (node for node in able | dict.fromkeys(layer.node for layer in layers.values()) if node not in masking)
    return [*map(unit, alone), *([unit(*masking)] if masking else [])]
