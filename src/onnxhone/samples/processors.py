"""A model's own tokenizer, image processor or feature extractor, as `transformers` runs it.

The library runs in a child process, from which torch is hidden. It would import torch wherever that is installed,
and hiding it in this process would break the program that called us.
"""

import atexit
import codecs
import json
import os
import pickle
import re
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from onnxhone.errors import OnnxhoneError
from onnxhone.model.io import hub
from onnxhone.model.io.workspace import Workspace

MODEL_CONFIG = "config.json"
VOCABULARY = "vocab.json"
PROCESSOR_CONFIGS = ("preprocessor_config.json", "processor_config.json")
_FRAMEWORKS = ("torch", "torchvision", "torchaudio", "tensorflow", "jax", "flax", "sklearn", "timm", "accelerate")
_QUIET_AND_OFFLINE = {"HF_HUB_OFFLINE": "1", "TRANSFORMERS_VERBOSITY": "error", "TOKENIZERS_PARALLELISM": "false"}

Files = dict[str, Path]  # By the names that the library knows.


def companions(location: hub.Location | None, names: Sequence[str]) -> Files:
    return {name: path for name in names if location is not None and (path := hub.companion(location, name))}


def processor_files(location: hub.Location | None) -> Files:
    """What an image processor or a feature extractor is made from. Empty if the model has neither."""
    files = companions(location, PROCESSOR_CONFIGS)
    return files and files | companions(location, [MODEL_CONFIG])


def _content(path: Path) -> bytes:
    try:
        return path.read_bytes().removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise OnnxhoneError(f"cannot read {path}: {error.strerror}", "check its permissions") from None


def settings_in(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(_content(path)))
    except (ValueError, TypeError) as error:
        raise OnnxhoneError(f"cannot read {path} as a JSON object: {error}", "repair it or fetch it again") from None


class _Worker:
    """One for all of a program's jobs, since it takes a second or two to start."""

    def __init__(self, hidden: Sequence[str]) -> None:
        self._command = [sys.executable, "-P", str(Path(__file__).with_name("processor_worker.py")), *hidden]
        self._forget()
        atexit.register(self._stop)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def _stop(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(OSError), process:
                process.kill()

    def _exchange(self, request: object) -> Any:
        if self._process is None:
            environment = os.environ | _QUIET_AND_OFFLINE | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
            self._process = subprocess.Popen(
                self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment
            )
        assert self._process.stdin and self._process.stdout
        try:
            pickle.dump(request, self._process.stdin, pickle.HIGHEST_PROTOCOL)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except BaseException:  # Half an exchange would put every later one out of step.
            self._stop()
            raise

    def ask(self, request: object) -> tuple[str | None, Any]:
        """The error or the answer."""
        with self._lock:
            for _ in range(2):  # It may have left for want of work.
                with suppress(OSError, EOFError, pickle.UnpicklingError):
                    error, answer = self._exchange(request)
                    return error, answer
        return "the process that runs transformers crashed", None


_LIGHT, _WITH_TORCH = _Worker(_FRAMEWORKS), _Worker(())


class Processor:
    """What the library makes of the files, as "text", "image", "plain image" or "audio". Failures get `hint`."""

    def __init__(self, kind: str, files: Files, hint: str, changes: Mapping[str, Any] | None = None) -> None:
        self._folder, self._hint, self._worker = Workspace(), hint, _LIGHT
        self._origin = next(iter(files.values()))
        for name, path in files.items():  # They may lie in several folders.
            (self._folder.path / name).write_bytes(_content(path))
        self._source = kind, self._folder.path, pickle.dumps(changes or {})
        self.facts: dict[str, Any] = self.ask("describe", f"use {self._origin}")

    def ask(self, action: str, aim: str, *arguments: object) -> Any:
        """Run one of the worker's actions. `aim` completes "cannot …"."""
        error, answer = self._worker.ask((self._source, action, arguments))
        if error is None:
            return answer
        # A few cannot do without torch, and some versions of the library then say that they know no such class.
        if self._worker is _LIGHT and re.search("torch|^Unrecognized", error, re.IGNORECASE) and find_spec("torch"):
            self._worker = _WITH_TORCH
            return self.ask(action, aim, *arguments)
        lacks = re.search(r"torch|requires the \w+ library", error, re.IGNORECASE)
        hint = f"install what it needs, or {self._hint}" if lacks else self._hint
        raise OnnxhoneError(f"transformers cannot {aim}: {self._gist(error)}", hint)

    def _gist(self, error: str) -> str:
        if "trust_remote_code" in error:
            return "it needs code from the model's repository, which onnxhone never runs"
        if error.startswith("Unrecognized"):  # It goes on to list every class.
            return "it names no class that this version of the library has for such data"
        error = " ".join(error.replace(str(self._folder.path), str(self._origin.parent)).split())
        return re.split(r"(?<=\.) (?=Check out|You can|Please)", error)[0][:400]
