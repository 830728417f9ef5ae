"""Which releases of ONNX Runtime load a model. `.ci/survey_releases.py` writes the table from their own registries."""

import json
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from onnxhone.errors import OnnxhoneError
from onnxhone.model.graph import RUNTIME_DOMAIN, all_nodes, attribute, is_op, operand
from onnxhone.model.operands import arg
from onnxhone.model.operators import RECURRENT
from onnxhone.model.shapes import infer_shapes
from onnxhone.model.shapes.fallback import schema_of

Version = tuple[int, int]
Need = tuple[str, Version | None]  # A part of a model, and the first release that takes it, if that is known.

_PACKED = f"{RUNTIME_DOMAIN}:MatMulNBits:1"
# What no registry shows: the kernel refuses other widths when it is made.
_PACKED_BITS = {4: (1, 17), 8: (1, 22)}
_ROTATES_HEADS = (1, 18)  # Before it, RotaryEmbedding may not take an axis of heads.
# Attributes that old releases know, and yet refuse when all of them are set.
_LATE_SETTINGS = {"DFT": ("inverse", "onesided"), **dict.fromkeys(RECURRENT, ("layout",))}
_BIAS_SLOT = 5


class Abilities(NamedTuple):
    release: str
    opset: int
    ir_version: int
    packed_bits: frozenset[int]
    packs_bias: bool
    rotates_heads: bool


def parse(version: str) -> Version:
    found = re.fullmatch(r"(\d+)(?:\.(\d+))?(?:\.\d+)*", version) if isinstance(version, str) else None
    if found is None:
        raise OnnxhoneError(f"--runtime-version cannot be {version!r}", 'give a version as text, such as "1.21"')
    return int(found[1]), int(found[2] or 0)


def _text(version: Version) -> str:
    return ".".join(map(str, version))


@cache
def _table() -> dict[str, dict[str, str]]:
    """For each IR version, opset and version of an operator, the traits that each release added."""
    return dict(json.loads(Path(__file__).with_suffix(".json").read_bytes()))


@cache
def _traits(subject: str) -> dict[str, Version]:
    """`*` is the subject itself, `@` an attribute and `#` an input.

    `i0=float` is a type that a kernel takes in a slot, and `o0~i0` an output that has an input's type.
    """
    found: dict[str, Version] = {}
    for release, traits in _table().get(subject, {}).items():
        for slots, sign, types in (trait.partition("=") for trait in traits.split()):
            found |= {slot + sign + kind: parse(release) for slot in slots.split(",") for kind in types.split(",")}
    return found


@cache
def _versions(prefix: str) -> list[int]:
    return sorted(int(subject.removeprefix(prefix)) for subject in _table() if subject.startswith(prefix))


def _surveyed_from() -> Version:
    return _traits("IR 3")["*"]


def abilities(version: Version) -> Abilities:
    if version < _surveyed_from() or version[0] > 1:
        hint = f"give a version of ONNX Runtime from {_text(_surveyed_from())} on"
        raise OnnxhoneError(f"nothing is known of ONNX Runtime {_text(version)}", hint)
    opset, ir_version = (
        max(each for each in _versions(prefix) if _traits(f"{prefix}{each}")["*"] <= version)
        for prefix in ("opset :", "IR ")
    )
    bits = frozenset(bits for bits, first in _PACKED_BITS.items() if first <= version)
    packs_bias = _traits(_PACKED)[f"#{_BIAS_SLOT}"] <= version
    return Abilities(_text(version), opset, ir_version, bits, packs_bias, version >= _ROTATES_HEADS)


@cache
def _operator(domain: str, op_type: str, opset: int) -> dict[str, Version]:
    prefix = f"{domain}:{op_type}:"
    since = max((each for each in _versions(prefix) if each <= opset), default=0)
    return _traits(f"{prefix}{since}")


def _pass_types_on(node: ir.Node, traits: dict[str, Version]) -> None:
    """Shape inference knows few of the runtime's own operators."""
    for trait in traits if any(value.type is None for value in node.outputs) else ():
        if (link := re.fullmatch(r"o(\d+)~i(\d+)", trait)) and (source := operand(node, int(link[2]))):
            for value in node.outputs[int(link[1]) :][:1]:
                value.type = value.type or source.type


@cache
def _types(domain: str, op_type: str, opset: int, slot: str) -> dict[str, Version]:
    traits = _operator(domain, op_type, opset).items()
    return {trait.removeprefix(f"{slot}="): first for trait, first in traits if trait.startswith(f"{slot}=")}


def _type_needs(node: ir.Node, opset: int) -> Iterator[Need]:
    for side, values in (("i", node.inputs), ("o", node.outputs)):
        for slot, value in enumerate(values):
            types = _types(node.domain, node.op_type, opset, f"{side}{slot}")
            if value is None or not value.name or not types:
                continue
            if value.type is None:  # The latest is right whichever it has.
                yield node.op_type, max(types.values())
            elif isinstance(value.type, ir.TensorType):
                name = value.type.dtype.name.lower()
                widened = types.get("float") if name == "float16" else None  # The runtime adds the Casts.
                yield f"{node.op_type} on {name}", min(filter(None, (types.get(name), widened)), default=None)


def _node_needs(node: ir.Node, opset: int) -> Iterator[Need]:
    traits, name = _operator(node.domain, node.op_type, opset), node.op_type
    yield name, traits.get("*")
    if not traits:
        return
    _pass_types_on(node, traits)
    yield from ((f"{name}'s {key}", traits.get(f"@{key}")) for key in node.attributes)
    slots = [slot for slot in range(len(node.inputs)) if f"#{slot}" in traits]  # The others repeat the last.
    yield from ((f"{name}'s input {slot + 1}", traits[f"#{slot}"]) for slot in slots)
    if "kernel" not in traits and (schema := schema_of(name, node.domain, opset)) and schema.has_function:  # type: ignore[attr-defined]
        steps = {step.op_type for step in schema.function_body.node} - {"Constant", "CastLike"}  # It is spelt out.
        yield from ((name, _operator("", step, opset).get("kernel")) for step in steps)
    elif not is_op(node, "Constant", "CastLike"):
        yield name, traits.get("kernel")
        yield from _type_needs(node, opset)
    if (node.domain, name) == (RUNTIME_DOMAIN, "RotaryEmbedding") and len(arg(node).shape or ()) != 3:
        yield f"{name} on heads", _ROTATES_HEADS
    if (settings := _LATE_SETTINGS.get(name)) and all(attribute(node, key) for key in settings):
        yield f"{name} with {' and '.join(settings)}", None
    if name == "MatMulNBits":
        yield f"{name} in {(bits := attribute(node, 'bits', 4))} bits", _PACKED_BITS.get(bits)


def needs_of(model: ir.Model) -> dict[str, Version | None]:
    typed = model.clone()
    infer_shapes(typed)
    needs = [(f"IR version {model.ir_version}", _traits(f"IR {model.ir_version}").get("*"))]
    for domain, version in model.opset_imports.items():
        if _versions(f"opset {domain}:"):
            needs.append((f"{domain} opset {version}".strip(), _traits(f"opset {domain}:{version}").get("*")))
    for graph in (typed.graph, *(function.graph for function in typed.functions.values())):
        for node in all_nodes(graph):
            if node.op_identifier() not in model.functions:
                needs += _node_needs(node, graph.opset_imports.get(node.domain, 1))
    return dict(sorted(needs, key=lambda need: (need[1] is None, need[1])))  # Of equal names, the latest stays.


def oldest_release(model: ir.Model) -> str | None:
    """None if it has a part that no release registers. The first that was surveyed stands for older ones too."""
    firsts = list(needs_of(model).values())
    return None if None in firsts else _text(max(filter(None, firsts)))


def too_new(model: ir.Model, release: str | None) -> str | None:
    """Why that release cannot be counted on to load the model."""
    if release is None:
        return None
    late = [
        f"{part} needs {_text(first)}" if first else f"no release is known to take {part}"
        for part, first in reversed(needs_of(model).items())
        if first is None or first > parse(release)
    ]
    return f"it must load on ONNX Runtime {release}, but {'; '.join(late[:3])}" if late else None
