"""The layouts that other tools expect of a folder of variants."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from onnxhone.errors import unknown_name
from onnxhone.zoo.keys import Table

ORIGINAL = "original"
FOLDER_PATH = "{name}/{variant}"


@dataclass(frozen=True)
class Preset:
    path: str
    variants: Sequence[str]  # Those to build where the recipe lists none.
    labels: Mapping[str, Table] = field(default_factory=dict)
    suffixes: Mapping[str, str] = field(default_factory=dict)
    for_folders: Table = field(default_factory=dict)  # The options of a model that is a folder.

    def suffix(self, label: str) -> str:
        return self.suffixes.get(label, f"_{label}")


_PRESETS = {
    "plain": Preset("{name}.{variant}.onnx", ("slim", "fp16", "int8"), suffixes={ORIGINAL: ""}),
    "transformers.js": Preset(
        "{name}/onnx/{stem}{suffix}.onnx",
        (ORIGINAL, "fp16", "q8", "q4"),
        labels={
            "q8": {"base": "int8-dynamic"},
            "uint8": {"base": "int8-dynamic", "weight_type": "uint8"},
            "q4": {"base": "int4-weights"},
        },
        suffixes={
            **dict.fromkeys((ORIGINAL, "slim", "fp32"), ""),
            **dict.fromkeys(("q8", "int8-dynamic"), "_quantized"),
            "int4-weights": "_q4",
        },
        for_folders={"layout": "transformers.js"},
    ),
}


def find_preset(name: str) -> Preset:
    if name not in _PRESETS:
        raise unknown_name("preset", name, _PRESETS)
    return _PRESETS[name]
