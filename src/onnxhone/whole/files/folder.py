"""What a model's folder holds: its graphs by role, and the files that loaders read beside them."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from onnxhone import progress
from onnxhone.errors import OnnxhoneError
from onnxhone.model.io import hub
from onnxhone.model.io.workspace import Workspace
from onnxhone.pipeline.outputs.outlet import ONLY_GRAPH
from onnxhone.samples.pool import some
from onnxhone.samples.processors import settings_in

ENCODER, DECODER, STEPS, MERGED, TEXT, VISION = "encoder", "decoder", "steps", "merged", "text", "vision"
MANIFEST, PLAN, MODULES = "onnxhone.json", "onnxhone.plan.json", "modules.json"

# Each role's usual name, and how the names of other files in that role begin. The first that matches holds.
ROLES = {
    MERGED: ("decoder_model_merged", r"decoder.*merged"),
    STEPS: ("decoder_with_past_model", r"decoder.*with_past"),
    DECODER: ("decoder_model", r"decoder"),
    ENCODER: ("encoder_model", r"encoder"),
    TEXT: ("text_model", r"text(ual|_model|_encoder)?($|[_.-])"),
    VISION: ("vision_model", r"(vision|visual|image)(_model|_encoder)?($|[_.-])"),
    ONLY_GRAPH: ("model", r""),
}
_DECODING = (MERGED, DECODER, STEPS)
# The roles that make a whole model, each with those that may come with it. The first that a folder has holds.
_WHOLES = (
    ({ENCODER, MERGED}, _DECODING),
    ({ENCODER, DECODER}, _DECODING),
    ({ONLY_GRAPH}, ()),
    ({MERGED}, _DECODING),
    ({DECODER}, _DECODING),
    ({TEXT, VISION}, ()),
)
# By name, since a model's folder may also hold what must not be shipped.
_COMPANIONS = re.compile(
    r"((generation|(video_pre|pre)?processor|tokenizer|open_clip|sentence_\w+)_)?config\.json"
    r"|(tokenizer|special_tokens_map|added_tokens|(entity_|target_)?vocab(-src|-tgt)?|normalizer|emoji)\.json"
    r"|(modules|config_sentence_transformers|preprocess_cfg)\.json|chat_template\.(json|jinja)"
    r"|(vocab|merges|dict)\.txt|(spiece|spm|tokenizer|sentencepiece(\.bpe)?)\.model|\w+\.(spm|tiktoken)|bpe\.codes"
    r"|(modeling|configuration|tokenization|(image_)?processing|feature_extraction)_\w+\.py"
    r"|(README|LICEN[SC]E|NOTICE)(\.md|\.txt)?"
)
_TEMPLATES = "additional_chat_templates"
_ONE_FILE = "pass one of the .onnx files, with samples of its inputs"


def _listing(location: hub.Location) -> list[str]:
    """Of a local folder, only as deep as a model's files lie."""
    if hub.is_on_hub(location):
        return hub.files_in(location)
    try:
        entries = sorted(Path(location).iterdir())
        entries += [inner for entry in entries if entry.is_dir() for inner in sorted(entry.glob("*"))]
    except OSError as error:
        raise OnnxhoneError(f"cannot read {location}: {error.strerror}", "check its permissions") from None
    return [entry.relative_to(location).as_posix() for entry in entries if not entry.is_dir()]


def _role(name: str) -> str:
    return next(role for role, (_, start) in ROLES.items() if re.match(start, PurePosixPath(name).stem))


def _original_among(names: Sequence[str], role: str) -> list[str]:
    """Without the variants that other tools put beside it, whose names extend its own."""
    stems = {name: PurePosixPath(name).stem for name in names}
    if usual := [name for name in names if stems[name] == ROLES[role][0]]:
        names = [*usual, *(name for name in names if not stems[name].startswith(ROLES[role][0]))]
    return [
        name for name in names if not any(re.match(rf"{re.escape(stem)}[_.-]", stems[name]) for stem in stems.values())
    ]


def _graphs(names: Iterable[str], location: hub.Location) -> dict[str, str]:
    files = [name for name in names if name.lower().endswith(".onnx")]
    files = [name for name in files if "/" not in name] or [name for name in files if re.match("onnx/[^/]*$", name)]
    by_role = {role: _original_among([name for name in files if _role(name) == role], role) for role in ROLES}
    found = {role: names for role, names in by_role.items() if names}
    originals = [name for names in found.values() for name in names]
    if len(originals) == 1 and not found.keys() & set(_DECODING):
        return {ONLY_GRAPH: originals[0]}
    for needed, optional in _WHOLES if len(originals) == len(found) else ():
        # Beside a graph of the whole model, the others are the same model in parts.
        is_whole = ONLY_GRAPH in needed and PurePosixPath(found.get(ONLY_GRAPH, [""])[0]).stem == ONLY_GRAPH
        if needed <= found.keys() and (is_whole or found.keys() <= {*needed, *optional}):
            return {role: found[role][0] for role in reversed(ROLES) if role in found and role in {*needed, *optional}}
    if originals:
        raise OnnxhoneError(f"cannot tell how the graphs of {location} make one model: {some(originals)}", _ONE_FILE)
    return {}


@dataclass(frozen=True)
class Folder:
    location: hub.Location
    names: Sequence[str]  # Of its files, from its top.
    graphs: Mapping[str, str]  # Their names, by role.
    workspace: Workspace | None = field(default=None, repr=False)  # Holds it, if it was exported for this job.

    @classmethod
    def at(cls, location: hub.Location, workspace: Workspace | None = None) -> "Folder":
        names = [name for name in _listing(location) if not re.search(r"(^|/)\.", name)]
        return cls(location, names, _graphs(names, location), workspace)

    @classmethod
    def around(cls, file: hub.Location) -> "Folder":
        """Of one graph and the configs that come with it."""
        if hub.is_on_hub(file):
            top, name = hub.repository_and_file(file)
        else:
            path = Path(file).absolute()
            home = path.parent.parent if path.parent.name == "onnx" else path.parent
            top, name = str(home), path.relative_to(home).as_posix()
        return cls(top, _listing(top), {ONLY_GRAPH: name})

    def file(self, name: str) -> hub.Location:
        return f"{str(self.location).rstrip('/')}/{name}" if hub.is_on_hub(self.location) else Path(self.location, name)

    def graph(self, role: str) -> hub.Location:
        return self.file(self.graphs[role])

    def settings(self, name: str) -> dict[str, Any]:
        return settings_in(hub.local_path(self.file(name))) if name in self.names else {}

    @property
    def companions(self) -> list[str]:
        """No other folder goes along, since it may hold anything, such as the user's data."""
        homes = {".", *(str(PurePosixPath(name).parent) for name in self.graphs.values())}
        whole = {_TEMPLATES, *self._module_folders}
        return [
            str(path)
            for path in map(PurePosixPath, self.names)
            if str(path.parent) in whole or (str(path.parent) in homes and _COMPANIONS.fullmatch(path.name))
        ]

    @property
    def _module_folders(self) -> set[str]:
        """Of sentence-transformers, such as 1_Pooling. They may have weights of their own."""
        if MODULES not in self.names:
            return set()
        try:
            modules = json.loads(hub.local_path(self.file(MODULES)).read_bytes())
            return {str(PurePosixPath(module["path"])) for module in modules} - {"."}
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise OnnxhoneError(f"cannot read {self.file(MODULES)}: {error}", "repair it or fetch it again") from None

    @property
    def left_out(self) -> list[str]:
        """The other graphs."""
        return [
            name
            for name in self.names
            if re.fullmatch(r"(onnx/)?[^/]*\.onnx", name) and name not in self.graphs.values()
        ]

    def announce(self) -> None:
        taken = {*self.graphs.values(), *self.companions, MANIFEST, PLAN}
        others = (name for name in self.names if re.fullmatch(r"(onnx/)?[^/]*\.(onnx|json|txt)", name))
        if left_out := [name for name in others if name not in taken]:
            progress.say(f"taking {', '.join(self.graphs.values())} as the model, and leaving out {some(left_out)}")
