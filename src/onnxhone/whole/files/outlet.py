"""A variant as a folder. It is put together aside, and takes its name in one step."""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath

import onnx_ir as ir

from onnxhone.errors import OnnxhoneError
from onnxhone.model.io import hub
from onnxhone.model.io.digests import digest_of, digests_in
from onnxhone.model.io.save import Draft, workspace_near, writing
from onnxhone.options import DECLARED, Options
from onnxhone.pipeline.job import REJECTED
from onnxhone.pipeline.outputs.claims import Claim
from onnxhone.pipeline.outputs.destination import source_name
from onnxhone.pipeline.outputs.outlet import Drafts, Outlet
from onnxhone.pipeline.outputs.shelf import Shelf
from onnxhone.pipeline.results import VariantResult
from onnxhone.precision.variants import VARIANTS, Variant
from onnxhone.whole.files.folder import MANIFEST, PLAN, Folder
from onnxhone.whole.files.layouts import DATA_SUFFIX, describe_files, graph_names


@dataclass(frozen=True)
class _Manifest:
    """Tells a later command that it wrote the folder, and whether anything in it has changed since."""

    source: str  # A hash of the original's path, since the folder may be published.
    verified: bool
    files: dict[str, str]

    @classmethod
    def read(cls, folder: Path) -> "_Manifest | None":
        with suppress(OSError, ValueError, TypeError):
            return cls(**json.loads((folder / MANIFEST).read_bytes()))
        return None


def _contents(folder: Path) -> dict[str, str]:
    return {name: digest for name, digest in digests_in(folder).items() if name != MANIFEST}


def _refuse_folder(output: Path, source: hub.Location) -> None:
    if output.suffix.lower() == ".onnx":
        raise OnnxhoneError(f"the model is a folder, and {output} names a file", "name a folder, or pass an .onnx file")
    with writing(output):
        for taken in (output, output.parent / REJECTED / output.name):
            if not hub.is_on_hub(source) and Path(source).resolve().is_relative_to(taken.resolve()):
                raise OnnxhoneError(f"{taken} holds the model itself", "give another output")
            if Path.cwd().resolve().is_relative_to(taken.resolve()):
                raise OnnxhoneError(f"{taken} holds the working folder, and is replaced whole", "name a new folder")
        if output.exists() and not (output.is_dir() and (_Manifest.read(output) or not any(output.iterdir()))):
            raise OnnxhoneError(
                f"{output} exists, and is not a folder that onnxhone wrote", "give another output, or delete that one"
            )


def _refuse_companion(path: Path, top: Path) -> None:
    """A link in a stranger's folder could have any file of this machine shipped."""
    if not any(path.resolve().is_relative_to(home) for home in (top.resolve(), *hub.blob_folders(path))):
        raise OnnxhoneError(f"{path} is a link that leads out of the model's folder", "put the file itself there")
    try:
        path.open("rb").close()
    except OSError as error:
        raise OnnxhoneError(f"cannot read {path}: {error.strerror}", "repair it or remove it") from None


def _named_files(options: Options) -> set[Path]:
    """Samples, labels and scripts may lie beside the model, and must not be shipped with it."""
    values = (
        getattr(options, name) for name, option in DECLARED.items() if option.kind.names_files or name == "labels"
    )
    items = (
        item
        for value in values
        if value is not options.tokenizer
        for item in (value if isinstance(value, list | tuple) else [value])
    )
    return {
        Path(re.sub(r"(?<=\.py):\w+$", "", str(item))).expanduser().resolve()
        for item in items
        if isinstance(item, str | Path)
    }


class _FolderClaim(Claim):
    def refuse_if_taken(self) -> None:
        """The variants' folders carry no model's name, so any report in the folder may be about them."""
        taken = [folder for name in VARIANTS if _Manifest.read(folder := self._folder / name)]
        for owner in self.folder_owners() if taken else ():
            if self.is_there(owner) and not self._is_mine(owner):
                raise OnnxhoneError(
                    f"{taken[0]} is a variant of another model, {self._located(owner)}",
                    "give each model its own folder with -o",
                )
        super().refuse_if_taken()

    def folder_owners(self) -> Iterator[str]:
        for file in self._folder.glob("*.report.json"):
            with suppress(OSError, ValueError, LookupError, TypeError):
                report = json.loads(file.read_bytes())
                if any(PurePosixPath(each["path"].replace("\\", "/")).name in VARIANTS for each in report["variants"]):
                    yield report["source"]


class FolderOutlet(Outlet):
    def __init__(self, source: hub.Location, folder: Folder) -> None:
        super().__init__(source)
        self._location, self._folder, self.stem = source, folder, hub.folder_name(source)
        self._files = {name: hub.local_path(folder.file(name)) for name in folder.companions}
        for name, path in self._files.items():
            _refuse_companion(path, path.parents[name.count("/")])

    def path_in(self, folder: Path, variant: Variant) -> Path:
        return folder / variant.name

    def claim(self, folder: Path, model: ir.Model) -> Claim:
        return _FolderClaim(folder, self.stem, source_name(self._location, folder))

    def refuse(self, variant: Variant, output: Path, model: ir.Model, options: Options) -> None:
        _refuse_folder(output, self._location)
        graph_names(self._folder, variant, options.layout)

    @contextmanager
    def drafts(self, variant: Variant, output: Path, options: Options) -> Iterator[Drafts]:
        names, home = graph_names(self._folder, variant, options.layout), output.resolve().parent
        with ExitStack() as open_:
            yield {
                role: open_.enter_context(Draft(home / PurePosixPath(name).name, DATA_SUFFIX))
                for role, name in names.items()
            }

    def _fill(self, home: Path, drafts: Drafts, result: VariantResult, options: Options) -> None:
        variant = VARIANTS[result.variant]
        private = _named_files(options)
        for name, path in self._files.items():
            if path.resolve() not in private:
                (home / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(path, home / name)
        for role, name in graph_names(self._folder, variant, options.layout).items():
            drafts[role].publish((home / name).parent)
        describe_files(home, variant, options.layout)
        if result.plan is not None:
            (home / PLAN).write_text(result.plan.to_json(), encoding="utf-8", newline="\n")

    def publish(
        self, drafts: Drafts, result: VariantResult, shelf: Shelf, lossless: bool, options: Options
    ) -> Path | None:
        path = result.path.resolve()
        with writing(result.path), closing(workspace_near(path.parent)) as workspace:
            (home := workspace.path / "new").mkdir()
            self._fill(home, drafts, result, options)
            new = _Manifest(digest_of(source_name(self._location, path.parent)), result.is_verified, _contents(home))
            (home / MANIFEST).write_text(json.dumps(asdict(new), indent=1) + "\n", encoding="utf-8")
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.exists() and _is_worth_keeping(path, new):
                shelf.take(path, "the earlier folder")
            elif path.exists():
                path.rename(workspace.path / "old")
            home.rename(path)
        return result.path / PLAN if result.plan else None


def _is_worth_keeping(folder: Path, new: _Manifest) -> bool:
    """Whether it was changed by hand, or is proven where the new one is not, or is another model's."""
    if (old := _Manifest.read(folder)) is None:
        return not folder.is_dir() or any(folder.iterdir())
    return old.files != _contents(folder) or old.source != new.source or (old.verified and not new.verified)
