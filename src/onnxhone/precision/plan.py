"""The plan: each layer's form, as JSON that users can edit and replay."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxhone.errors import OnnxhoneError, unknown_name
from onnxhone.model.graph import all_nodes, attribute, constant_tensor, is_op
from onnxhone.options import Options, PlanOptions, check_block

FORMAT_VERSION = 2

# Each form's bits a weight, and its typical squared error beside int8-static.
_FORMS = {
    "fp32": (32, 0.0),
    "fp16-weights": (16, 0.0005),
    "fp16": (16, 0.002),
    "int8-weights": (8, 0.05),
    "int16-static": (8, 0.05),
    "int8-dynamic": (8, 0.7),
    "int8-static": (8, 1.0),
    "int4-weights": (4, 12.0),
}


@dataclass(frozen=True)
class Form:
    """How a layer stores its weights and computes."""

    name: str
    block: int = 0  # Weights that share a scale; 0 for a whole channel.
    packed: bool = False  # The runtime multiplies by the stored weights directly.
    smooth: bool = False  # SmoothQuant: large input channels are scaled down, and their weights up.
    per_token: bool = False  # Each row of the input has its own scale.

    def __post_init__(self) -> None:
        if self.name not in _FORMS:
            raise unknown_name("form", self.name, _FORMS)
        check_block(self.block)

    @property
    def bits(self) -> int:
        return _FORMS[self.name][0]

    @property
    def noise(self) -> float:
        return (
            _FORMS[self.name][1]
            * (0.4 if self.smooth else 1)
            * (0.4 if self.per_token else 1)
            * (1.5 if self.packed else 1)
        )

    @property
    def is_integer(self) -> bool:
        return self.name in ("int8-static", "int16-static", "int8-dynamic")

    def __str__(self) -> str:
        options = [text for text, used in (("smoothed", self.smooth), ("per token", self.per_token)) if used]
        return ", ".join([self.name, *options])


FP32, FP16, FP16_WEIGHTS = Form("fp32"), Form("fp16"), Form("fp16-weights")
INT8_WEIGHTS, DYNAMIC, STATIC = Form("int8-weights"), Form("int8-dynamic"), Form("int8-static")
WIDE_STATIC = Form("int16-static")  # 8-bit weights and 16-bit activations.

Forms = Mapping[str, Form]


@dataclass(frozen=True, kw_only=True)
class Settings(PlanOptions):
    """What applies to all layers alike."""

    activation_type: str = "uint8"
    calibration: str = "minmax"
    balance: bool = True  # Cross-layer equalization, where neighbouring weights can absorb it.
    compensation_span: int = 768  # GPTQ's: how many of a channel's weights make up for each other's rounding.
    fuse_learned: bool = True  # Put the layers of a quantization-aware export on integer kernels.

    def under(self, options: Options) -> "Settings":
        """With what the user has changed."""
        given = {member.name: getattr(options, member.name) for member in fields(PlanOptions)}
        return replace(self, **{name: value for name, value in given.items() if value != getattr(Options, name)})


@dataclass(frozen=True)
class LayerPlan:
    op: str
    form: Form
    reason: str = ""  # Why it is not in the variant's lowest precision.
    sensitivity: float | None = None  # About the agreement that its lowest precision alone would cost.
    pinned: bool = False  # The user excluded it, so its weights are not even rescaled.


@dataclass(frozen=True)
class Plan:
    variant: str
    target: str
    graph_hash: str  # Of the original and of the simplified graph.
    settings: Settings
    layers: Mapping[str, LayerPlan] = field(default_factory=dict)  # By the name of the layer's output.
    format_version: int = FORMAT_VERSION

    @property
    def forms(self) -> dict[str, Form]:
        return {key: layer.form for key, layer in self.layers.items()}

    def to_dict(self) -> dict[str, Any]:
        def describe(layer: LayerPlan) -> dict[str, Any]:
            options = {key: value for key, value in asdict(layer.form).items() if value and key != "name"}
            notes = {"reason": layer.reason or None, "sensitivity": layer.sensitivity, "pinned": layer.pinned or None}
            given = {key: value for key, value in notes.items() if value is not None}
            return {"op": layer.op, "form": layer.form.name, **options, **given}

        head = {"format_version": self.format_version, "variant": self.variant, "target": self.target}
        layers = {key: describe(layer) for key, layer in self.layers.items()}
        return head | {"graph_hash": self.graph_hash, "settings": asdict(self.settings), "layers": layers}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=1, ensure_ascii=False) + "\n"

    @classmethod
    def read(cls, path: Path) -> "Plan":
        try:
            stored = json.loads(path.read_bytes())
            if stored["format_version"] > FORMAT_VERSION:
                raise OnnxhoneError(f"{path} was written by a newer onnxhone", "upgrade onnxhone")
            layers = {key: _read_layer(dict(entry)) for key, entry in stored["layers"].items()}
            settings = Settings(**_typed(stored["settings"], Settings, "setting"))
            return cls(
                stored["variant"],
                stored["target"],
                str(stored["graph_hash"]),
                settings,
                layers,
                stored["format_version"],
            )
        except OSError as error:
            raise OnnxhoneError(f"cannot read the plan {path}: {error.strerror}") from None
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise OnnxhoneError(f"{path} is not a plan: {cause}", "start from one that onnxhone wrote") from None


def _typed(entries: Mapping[str, Any], kind: type[Form | Settings], noun: str) -> dict[str, Any]:
    types = {member.name: member.type for member in fields(kind)}
    for key, value in entries.items():
        if key not in types:
            raise unknown_name(noun, key, types)
        if type(value) is not types[key]:
            raise ValueError(f"{key} cannot be {value!r}")
    return dict(entries)


def _read_layer(entry: dict[str, Any]) -> LayerPlan:
    op, reason, sensitivity = entry.pop("op", ""), entry.pop("reason", ""), entry.pop("sensitivity", None)
    entry["name"], pinned = entry.pop("form"), bool(entry.pop("pinned", False))
    return LayerPlan(
        str(op), Form(**_typed(entry, Form, "layer option")), str(reason), sensitivity and float(sensitivity), pinned
    )


def graph_hash(model: ir.Model) -> str:
    """Of the graph's structure, so that a plan also fits the same model with other weights."""
    digest = hashlib.sha256()
    bodies = (node for function in model.functions.values() for node in all_nodes(function.graph))
    for node in (*all_nodes(model.graph), *bodies):
        operands = [
            tensor.shape if (tensor := constant_tensor(value)) else value and value.name for value in node.inputs
        ]
        if is_op(node, "Constant") and "value" in node.attributes and not node.attributes["value"].is_ref():
            operands.append(attribute(node, "value").shape)
        digest.update(f"{node.op_type}{operands}{[value.name for value in node.outputs]}".encode())
    return digest.hexdigest()[:16]
