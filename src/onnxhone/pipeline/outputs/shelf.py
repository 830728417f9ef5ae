"""The folder replaced/, which takes what a command is about to overwrite and the user could not make again."""

import shutil
from contextlib import suppress
from functools import cached_property
from itertools import count
from pathlib import Path

from onnxhone import progress
from onnxhone.model.io.load import data_names_in
from onnxhone.model.io.save import save_copy, writing

REPLACED = "replaced"


class Shelf:
    """The next free one of replaced/1, replaced/2 and so on, made when it is first needed."""

    def __init__(self, folder: Path) -> None:
        self._home, self._folder = folder, folder / REPLACED

    @cached_property
    def _path(self) -> Path:
        with writing(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            for number in count(1):
                with suppress(FileExistsError):
                    (path := self._folder / str(number)).mkdir()
                    break
        return path

    @property
    def is_used(self) -> bool:
        return "_path" in vars(self)

    def keep(self, file: Path, what: str) -> None:
        """Copy the file, if there is one, with any data files that it reads. A hard link would fail ONNX's checker."""
        name = file.relative_to(self._home) if file.is_relative_to(self._home) else file.name
        if not file.is_file() or (kept := self._path / name).exists():
            return
        with writing(self._folder):
            for data in map(Path, data_names_in(file) or ()):
                if not data.anchor and ".." not in data.parts and (file.parent / data).is_file():
                    save_copy(file.parent / data, kept.parent / data)
        save_copy(file, kept)
        progress.say(f"kept {what} as {kept}")

    def take(self, folder: Path, what: str) -> None:
        """Move a whole folder here."""
        name = folder.relative_to(home) if folder.is_relative_to(home := self._home.resolve()) else folder.name
        with writing(self._folder):
            (kept := self._path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(folder, kept)
        progress.say(f"kept {what} as {kept}")
