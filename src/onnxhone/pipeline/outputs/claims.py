"""Whose files `STEM.*` in a build's folder are. Many models are called model.onnx, and `out` is everyone's default."""

import hashlib
import json
import os
import random
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from onnxhone.errors import OnnxhoneError
from onnxhone.model.io import hub
from onnxhone.model.io.load import Source
from onnxhone.model.io.save import writing
from onnxhone.model.io.skeleton import map_tensors
from onnxhone.model.io.workspace import Workspace, files_at_work
from onnxhone.model.tensors import is_being_read
from onnxhone.pipeline.outputs.destination import IN_MEMORY, is_same_file, source_name
from onnxhone.pipeline.outputs.shelf import Shelf
from onnxhone.precision.variants import VARIANTS

_REPORTS = ("report.json", "report.html")
_ATTEMPTS, _LONGEST_PAUSE_SECONDS = 4, 0.2


def owner_name(source: Source, model: ir.Model, folder: Path) -> str:
    """A model in memory has only its weights to be known by."""
    if not isinstance(source, onnx.ModelProto):
        return source_name(source, folder)
    digest = hashlib.sha256()

    def note(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if tensor.dtype != ir.DataType.STRING:
            digest.update(tensor.tobytes())
        return tensor

    map_tensors(model, note)
    return f"{IN_MEMORY} {digest.hexdigest()[:16]}"


class Claim:
    def __init__(self, folder: Path, stem: str, owner: str) -> None:
        self._folder, self._stem, self.owner = folder, stem, owner

    def _located(self, owner: str) -> str:
        is_path = not (hub.is_on_hub(owner) or owner.startswith(IN_MEMORY))
        return os.path.normpath(self._folder.resolve() / owner) if is_path else owner

    def _is_mine(self, owner: str) -> bool:
        return owner == self.owner or is_same_file(self._located(owner), self._located(self.owner))

    def is_there(self, owner: str) -> bool:
        return hub.is_on_hub(owner) or Path(self._located(owner)).exists()

    def _taken(self, owner: str, how: str) -> OnnxhoneError:
        return OnnxhoneError(
            f"{self._folder / self._stem}.* {how} another model, {self._located(owner)}",
            "give each model its own folder with -o",
        )

    def _rival(self, mark: Path) -> str | None:
        for other in files_at_work(self._folder):
            with suppress(OSError):
                if other.name == mark.name and not self._is_mine(owner := os.fsdecode(other.read_bytes())):
                    return owner
        return None

    def _staked(self) -> Workspace:
        for attempt in range(_ATTEMPTS):
            time.sleep(attempt and random.SystemRandom().uniform(0, _LONGEST_PAUSE_SECONDS))
            self._folder.mkdir(parents=True, exist_ok=True)
            workspace = Workspace(self._folder)
            mark = workspace.path / f"{self._stem.casefold()}.owner"
            mark.write_bytes(os.fsencode(self.owner))
            if (rival := self._rival(mark)) is None:
                return workspace
            workspace.close()  # Two that start together both step back, and one then comes first.
        raise self._taken(rival or "", "are being built from")

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep the builds of other models out. A folder that is made for this and stays empty is removed."""
        new = list(takewhile(lambda home: not home.exists(), (self._folder, *self._folder.parents)))
        try:
            with writing(self._folder):
                workspace = self._staked()
            with closing(workspace):
                yield
        finally:
            with suppress(OSError):
                for home in new:
                    home.rmdir()

    def _file(self, ending: str) -> Path:
        return self._folder / f"{self._stem}.{ending}"

    def _earlier(self) -> tuple[str, bool] | None:
        """The last build's model, and whether it had samples to judge on."""
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, OnnxhoneError):
            report: dict[str, Any] = json.loads(self._file(_REPORTS[0]).read_bytes())
            owner = report.get("source") or source_name(report["model"], self._folder)
            return str(owner), bool(report["held_out_samples"])
        return None

    def _variants(self) -> list[Path]:
        return [file for variant in VARIANTS if (file := self._file(f"{variant}.onnx")).is_file()]

    def refuse_if_taken(self) -> None:
        """By a model that is still there, and may be built again into another folder."""
        owner, _ = self._earlier() or (self.owner, False)
        if self.is_there(owner) and self._variants() and not self._is_mine(owner):
            raise self._taken(owner, "are the variants of")

    def shelve_earlier(self, shelf: Shelf, is_judged: bool) -> None:
        """Move the files of a model that is gone, and keep reports on samples that this build lacks."""
        owner, was_judged = self._earlier() or (self.owner, False)
        is_foreign = not self._is_mine(owner)
        for variant in self._variants() if is_foreign else ():
            for file in (variant, variant.with_suffix(".plan.json")):
                shelf.keep(file, "another model's file")
                if not is_being_read(file):
                    file.unlink(missing_ok=True)
        if is_foreign or (was_judged and not is_judged):
            shelve_reports(self._folder / self._stem, shelf)


def shelve_reports(stem: Path, shelf: Shelf) -> None:
    for ending in _REPORTS:
        shelf.keep(stem.with_name(f"{stem.name}.{ending}"), "the earlier report")
