"""What a model says of itself, in its metadata and its config.json: its task, and the names of its classes."""

import ast
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from onnxhone.errors import OnnxhoneError
from onnxhone.model.io import hub
from onnxhone.progress import say
from onnxhone.samples.processors import MODEL_CONFIG, VOCABULARY, companions, settings_in
from onnxhone.samples.text.tokenizer import SETTINGS

_BY_PROBLEM = {
    "multi_label_classification": "multilabel",
    "single_label_classification": "classify",
    "regression": "tensor",
}
# How the name of a Hugging Face architecture ends. Those that are missing leave the task open.
_BY_ARCHITECTURE = {
    "CausalLM|LMHeadModel|ConditionalGeneration|MaskedLM|TokenClassification": "classify",
    "QuestionAnswering(Simple)?": "span",
    "ImageClassification(WithTeacher)?|VisionEncoderDecoderModel": "classify",
    "CTC": "text",
    "SemanticSegmentation": "segment",
    "PoseEstimation": "keypoints",
    "DepthEstimation|SuperResolution|ImageMatting": "tensor",
}
_BY_ULTRALYTICS = {
    **dict.fromkeys(("detect", "segment", "pose", "obb"), "detect"),
    "classify": "classify",
    "semantic": "segment",
    "depth": "tensor",
}
_HEADS = r"(.*_)?logits|heatmaps|predicted_depth|reconstruction|alphas"  # The config may be that of a larger model.


@dataclass(frozen=True)
class Hints:
    task: str | None = None
    outputs: str = ".*"  # A pattern for the names of those that have the task.
    names: Mapping[int, str] = field(default_factory=dict)
    blank: int | None = None  # CTC's.

    def task_of(self, output: str) -> str | None:
        return self.task if re.fullmatch(self.outputs, output) else None


def _numbered(names: Any) -> dict[int, str]:
    """Nothing, unless they are a list or a mapping from numbers."""
    pairs = names.items() if isinstance(names, dict) else enumerate(names) if isinstance(names, list) else ()
    return {int(key): str(name) for key, name in pairs if str(key).isdecimal() and name != f"LABEL_{key}"}


def _names_in(metadata: Mapping[str, str]) -> dict[int, str]:
    if "character" in metadata:  # PaddleOCR's alphabet, which follows the blank and leaves out the space.
        return dict(enumerate([*metadata["character"].splitlines(), " "], 1))
    for key in ("names", "labels", "classes", "class_names", "id2label"):
        with suppress(KeyError, ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return _numbered(ast.literal_eval(metadata[key]))
    return {}


def _config(location: hub.Location | None, name: str = MODEL_CONFIG) -> dict[str, Any]:
    try:
        return next(map(settings_in, companions(location, [name]).values()), {})
    except OnnxhoneError as error:
        say(f"working out the task without the model's config: {error.cause}")
        return {}


def _alphabet(location: hub.Location | None) -> dict[int, str]:
    """A speech model's. That of a multilingual one is a table for each language."""
    settings, vocabulary = _config(location, SETTINGS), _config(location, VOCABULARY)
    vocabulary = own if isinstance(own := vocabulary.get(str(settings.get("target_lang"))), dict) else vocabulary
    space = settings.get("word_delimiter_token", "|")
    return {key: " " if token == space else token for token, key in vocabulary.items() if isinstance(key, int)}


def read_hints(metadata: Mapping[str, str], location: hub.Location | None) -> Hints:
    if metadata.get("task") in _BY_ULTRALYTICS and "names" in metadata:
        return Hints(_BY_ULTRALYTICS[metadata["task"]], names=_names_in(metadata))
    config = _config(location)
    architectures, labels = str(config.get("architectures")), config.get("id2label")
    task = next((task for end, task in _BY_ARCHITECTURE.items() if re.search(rf"({end})\b", architectures)), None)
    if "SequenceClassification" in architectures and isinstance(labels, dict) and len(labels) == 1:
        task = "tensor"  # A rating, unless the samples show that it ranks.
    task = _BY_PROBLEM.get(str(config.get("problem_type")), task)
    if task == "text" and isinstance(blank := config.get("pad_token_id"), int):
        return Hints(task, _HEADS, _alphabet(location) or _names_in(metadata), blank)
    return Hints(task, ".*" if task == "span" else _HEADS, _numbered(labels) or _names_in(metadata))
