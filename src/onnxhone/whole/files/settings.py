"""How two folders differ in what no graph shows: the tokenizer, the preprocessing, and how text is generated."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from onnxhone.pipeline.judging.comparison import Comparison
from onnxhone.samples.pool import some
from onnxhone.whole.files.folder import Folder

# The settings that bear on the answers, by their files. Libraries add and drop others whenever they save them.
_TELLING = {
    r"tokenizer\.json": "vocab",
    r"vocab\.json|.+/config\.json": ".*",
    r"config\.json": r"id2label|\w+_token_id",
    r"generation_config\.json": r"(?!_|transformers_version|use_cache).*",
    r"preprocessor_config\.json": r"(?!\w*(_type|_class)$).*",
}


def _telling(folder: Folder, name: str, keys: str) -> Mapping[str, Any]:
    settings = folder.settings(name)
    inner = settings["model"] if name == "tokenizer.json" and isinstance(settings.get("model"), dict) else settings
    return {key: value for key, value in inner.items() if re.fullmatch(keys, key) and value is not None}


def _differences(original: Folder, other: Folder) -> Iterator[str]:
    for name in sorted({*original.companions} & {*other.companions}):
        for keys in (keys for pattern, keys in _TELLING.items() if re.fullmatch(pattern, name)):
            ours, theirs = (_telling(folder, name, keys) for folder in (original, other))
            if changed := [key for key in ours if theirs.get(key, ours[key]) != ours[key]]:
                yield f"{name} has another {changed[0]}"


def with_folders(found: Comparison, original: Folder | None, other: Folder) -> Comparison:
    """Only the other's graphs were run, on what the original's files made of the samples."""
    notes = [f"{', '.join(other.graphs.values())} judged, and not {some(other.left_out)}"] * bool(other.left_out)
    if original is None:
        return replace(found, notes=[*notes, *found.notes])
    needed = (name for name in original.companions if any(re.fullmatch(pattern, name) for pattern in _TELLING))
    lacking = [name for name in needed if name not in other.names]
    lacking += [name for role, name in original.graphs.items() if role not in other.graphs and len(original.graphs) > 1]
    found = replace(found, notes=[*notes, *[f"it lacks {some(lacking)}"] * bool(lacking), *found.notes])
    if found.ok and (differences := list(_differences(original, other))):
        return replace(found, verdict="unverified", reason=f"only its graphs were run, and its {some(differences)}")
    return found
