"""What the files of an output folder are called."""

import json
from collections.abc import Mapping
from pathlib import Path

from onnxhone.errors import OnnxhoneError
from onnxhone.precision.variants import Variant
from onnxhone.samples.processors import MODEL_CONFIG, settings_in
from onnxhone.whole.files.folder import DECODER, MERGED, ROLES, Folder

TRANSFORMERS_JS = "transformers.js"
DATA_SUFFIX = "_data"  # After the graph's file name. Optimum and transformers.js fetch no other from a hub.

# By the bits of the narrowest weights: transformers.js's `dtype`, and how its files' names end.
_DTYPES = {32: ("fp32", ""), 16: ("fp16", "_fp16"), 8: ("q8", "_quantized"), 4: ("q4", "_q4")}
_JS_CONFIG = "transformers.js_config"
_OF_OTHER_FILES = ("kv_cache_dtype", "dtype", "use_external_data_format")


def graph_names(folder: Folder, variant: Variant, layout: str) -> Mapping[str, str]:
    """By role."""
    if layout != TRANSFORMERS_JS:
        return folder.graphs
    if DECODER in folder.graphs and MERGED not in folder.graphs:
        raise OnnxhoneError(
            f"{TRANSFORMERS_JS} loads only a merged decoder, and this one is not",
            "export the model again with its cache, and without --no-post-process",
        )
    return {role: f"onnx/{ROLES[role][0]}{_DTYPES[variant.bits][1]}.onnx" for role in folder.graphs}


def describe_files(home: Path, variant: Variant, layout: str) -> None:
    """Tell transformers.js which files these are, so that it needs no argument to load them."""
    config = settings_in(home / MODEL_CONFIG) if (home / MODEL_CONFIG).is_file() else None
    if layout != TRANSFORMERS_JS or config is None:
        return

    def kept(settings: object) -> dict[str, object]:
        pairs = settings.items() if isinstance(settings, dict) else ()
        return {
            key: kept(value) if isinstance(value, dict) else value for key, value in pairs if key not in _OF_OTHER_FILES
        }

    own = kept(config.get(_JS_CONFIG)) | {"dtype": _DTYPES[variant.bits][0]}
    if chunks := {file.name.removesuffix(DATA_SUFFIX): 1 for file in sorted(home.glob(f"onnx/*{DATA_SUFFIX}"))}:
        own["use_external_data_format"] = chunks
    (home / MODEL_CONFIG).write_text(json.dumps(config | {_JS_CONFIG: own}, indent=2) + "\n", encoding="utf-8")
