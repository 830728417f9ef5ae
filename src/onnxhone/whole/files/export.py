"""Checkpoints without a graph, exported by their own tools. Those run apart, since they import torch and unpickle."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from onnxhone import progress
from onnxhone.errors import OnnxhoneError
from onnxhone.model.io import hub
from onnxhone.model.io.load import Source
from onnxhone.model.io.workspace import Workspace
from onnxhone.samples.processors import MODEL_CONFIG
from onnxhone.whole.files.folder import MODULES, Folder

# Optimum's task for an architecture, which it cannot work out for a folder. The first that matches holds.
_TASKS = {
    "(Whisper|Speech2Text|Moonshine)ForConditionalGeneration": "automatic-speech-recognition-with-past",
    "ForConditionalGeneration|MarianMTModel|T5WithLMHeadModel": "text2text-generation-with-past",
    "ForCausalLM|LMHeadModel": "text-generation-with-past",
    "VisionEncoderDecoderModel": "image-to-text-with-past",
    "ForAudioClassification|(Wav2Vec2|Hubert|WavLM)ForSequenceClassification": "audio-classification",
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "ForMaskedLM": "fill-mask",
    "ForCTC": "automatic-speech-recognition",
    "ForImageClassification(WithTeacher)?": "image-classification",
    "ForObjectDetection": "object-detection",
    "ForSemanticSegmentation": "semantic-segmentation",
    "ForDepthEstimation": "depth-estimation",
    "(CLIP|Siglip)Model": "zero-shot-image-classification",
}
_EMBEDDING = "feature-extraction"
_WEIGHTS = (r"model(-.*)?\.safetensors(\.index\.json)?", r"pytorch_model(-.*)?\.bin(\.index\.json)?")  # Safest first.
_TOOLS = {"optimum-cli": "optimum.exporters.onnx", "yolo": "ultralytics"}  # With the module that each needs.
_LAST_WORDS = 400
_UNATTENDED = {"HF_HUB_DISABLE_TELEMETRY": "1", "YOLO_AUTOINSTALL": "false", "YOLO_OFFLINE": "true"}


def _program(tool: str) -> str | None:
    """Beside this Python, whose environment may not be active, or else on the path."""
    try:
        is_here = find_spec(_TOOLS[tool].partition(".")[0]) is not None
    except ValueError:
        is_here = False
    return (is_here and shutil.which(tool, path=Path(sys.executable).parent)) or shutil.which(tool)


def _run(program: str, arguments: Sequence[str], folder: Path, by_hand: str) -> None:
    """With no input, it cannot be told to run a repository's own code."""
    progress.say(f"exporting with {Path(program).name}")
    done = subprocess.run(
        [program, *arguments],
        cwd=folder,
        env=os.environ | _UNATTENDED,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    )
    if done.returncode or not any(folder.rglob("*.onnx")):
        cause = done.stdout.strip().rpartition("\n")[2][-_LAST_WORDS:]
        if "trust_remote_code" in done.stdout:
            cause = "it needs code from the model's repository, which onnxhone never runs"
        raise OnnxhoneError(f"{Path(program).name} cannot export the model: {cause}", f"see why with `{by_hand}`")


def _task_flags(checkpoint: Folder) -> list[str]:
    config = checkpoint.settings(MODEL_CONFIG)
    if "pretrained_cfg" in config:
        return ["--task", "image-classification", "--library-name", "timm"]
    architectures = str(config.get("architectures"))
    task = next((task for end, task in _TASKS.items() if re.search(rf"({end})\b", architectures)), _EMBEDDING)
    # sentence-transformers pools by itself, so it needs the graph of the bare encoder.
    is_encoder = MODULES in checkpoint.names and task != "text-classification"
    return ["--task", _EMBEDDING if is_encoder else task, "--library-name", "transformers"]


def _copy(checkpoint: Folder, names: Sequence[str], folder: Path) -> None:
    for name in names:
        if not (folder / name).exists():
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(hub.local_path(checkpoint.file(name)), folder / name)


def checkpoint_weights(checkpoint: Folder) -> list[str]:
    location = checkpoint.location
    kinds = ([name for name in checkpoint.names if re.fullmatch(kind, name)] for kind in _WEIGHTS)
    if not (weights := next(filter(None, kinds), None)) or MODEL_CONFIG not in checkpoint.names:
        raise OnnxhoneError(
            f"{location} holds no .onnx file, and no checkpoint with a {MODEL_CONFIG}",
            "give the folder that the exporter wrote, or an .onnx file",
        )
    return weights


def _exported_folder(checkpoint: Folder) -> Folder:
    location, weights = checkpoint.location, checkpoint_weights(checkpoint)
    flags, name = _task_flags(checkpoint), str(location).removeprefix(hub.SCHEME)
    model = name.partition("@")[0] if hub.is_on_hub(location) else name
    by_hand = shlex.join(["optimum-cli", "export", "onnx", "--model", model, *flags, "exported"])
    if not (program := _program("optimum-cli")):
        raise OnnxhoneError(
            f"{location} is a checkpoint without ONNX files, and Optimum is not installed",
            f"install onnxhone's extra `export`, or run `{by_hand}` elsewhere and pass the folder `exported`",
        )
    fetched = [hub.local_path(checkpoint.file(name)) for name in (MODEL_CONFIG, *weights, *checkpoint.companions)]
    workspace = Workspace()
    home = workspace.path
    arguments = ["export", "onnx", f"--model={fetched[0].parent.absolute()}", *flags, str(home)]
    _run(program, arguments, home, by_hand)
    _copy(checkpoint, checkpoint.companions, home)
    if MODULES in checkpoint.names:  # That library looks there.
        (home / "onnx").mkdir(exist_ok=True)
        for file in home.glob("*.onnx*"):
            file.rename(home / "onnx" / file.name)
    return Folder.at(home, workspace)


def is_ultralytics(source: hub.Location) -> bool:
    """Only its name tells, since to look inside would be to unpickle it."""
    return os.fspath(source).lower().endswith(".pt")


def _exported_file(source: hub.Location) -> Folder:
    by_hand = shlex.join(["yolo", "export", f"model={source}", "format=onnx"])
    if not (path := hub.local_path(source)).is_file():
        raise OnnxhoneError(f"{source} does not exist", "give the path of a model")
    if not (program := _program("yolo")):
        raise OnnxhoneError(
            f"{source} is a PyTorch checkpoint, not an ONNX model, and Ultralytics is not installed",
            f"if it is an Ultralytics model, install that or run `{by_hand}`; else export it to ONNX first",
        )
    workspace = Workspace()
    shutil.copyfile(path, workspace.path / "model.pt")  # It writes beside its input, over whatever is there.
    _run(program, ["export", "model=model.pt", "format=onnx", "simplify=False"], workspace.path, by_hand)
    return Folder.at(workspace.path, workspace)


def folder_of(source: Source) -> Folder | None:
    """Exported first, if need be. None for a lone graph."""
    if not isinstance(source, str | os.PathLike):
        return None
    if hub.is_folder(source):
        folder = Folder.at(source)
        return folder if folder.graphs else _exported_folder(folder)
    return _exported_file(source) if is_ultralytics(source) else None
