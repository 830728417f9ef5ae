"""Writing a model atomically, streaming its weights from wherever they are."""

import filecmp
import hashlib
import io
import os
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir

from onnxhone.errors import OnnxhoneError
from onnxhone.model.io import wire
from onnxhone.model.io.digests import file_digest
from onnxhone.model.io.load import data_names_in, source_files, sparse_size, was_sparse
from onnxhone.model.io.skeleton import embed, forget_place, place, point_at, references, to_skeleton, weight_files
from onnxhone.model.io.sparse import sparsify
from onnxhone.model.io.traces import drop_traces
from onnxhone.model.io.workspace import Workspace, files_at_work
from onnxhone.model.tensors import CHUNK_BYTES, Span, WeightFile, is_being_read, release

PROTOBUF_LIMIT = 2**31 - 2**20
_MAPPING_ALIGNMENT = 64 * 1024  # What Windows needs to map a weight.
_RAW_DATA = 9
_SAMPLE_BYTES = 16 * 1024


def _span(tensor: onnx.TensorProto, files: dict[str, WeightFile]) -> Span:
    location, offset, length = place(tensor)
    return Span(files[location], offset, length)


def _outgoing(model: ir.Model, sparse: bool) -> tuple[onnx.ModelProto, dict[str, WeightFile]]:
    """The skeleton as users get it, and the files that it refers to."""
    proto, files = to_skeleton(model), weight_files(model)
    drop_traces(proto)
    if sparse:
        sparsify(proto, files)
    return proto, files


def to_proto(model: ir.Model, sparse: bool = False) -> onnx.ModelProto:
    """The model with all its weights in memory."""
    proto, files = _outgoing(model, sparse)
    for tensor in references(proto):
        embed(tensor, files)
    return proto


def _write_embedded(proto: onnx.ModelProto, files: dict[str, WeightFile], out: BinaryIO) -> None:
    skeleton, marker = proto.SerializeToString(), b"\x0a\x08location"

    def fill(start: int, end: int) -> list[wire.Piece]:
        tensor = onnx.TensorProto.FromString(skeleton[start:end])
        if tensor.data_location != tensor.EXTERNAL:
            return [skeleton[start:end]]
        span = _span(tensor, files)
        forget_place(tensor)
        return [tensor.SerializeToString(), wire.header(_RAW_DATA, span.length), span]

    def has_reference(start: int, end: int) -> bool:
        return skeleton.find(marker, start, end) >= 0

    for piece in wire.swap_tensors(io.BytesIO(skeleton), len(skeleton), has_reference, fill):
        if isinstance(piece, Span):
            piece.copy_to(out)
        else:
            out.write(piece)  # type: ignore[call-overload]


def _write_data(
    proto: onnx.ModelProto, files: dict[str, WeightFile], model_path: Path, home: Path, suffix: str
) -> None:
    """Write the weights beside the model, and point the proto at them. Without a `suffix`, their content names them."""
    digest, placed = hashlib.sha256(), []
    draft = model_path.with_name(model_path.name + ".data")
    with draft.open("wb") as out:
        for tensor in references(proto):
            span = _span(tensor, files)
            out.write(bytes(-out.tell() % (_MAPPING_ALIGNMENT if span.length >= CHUNK_BYTES else 64)))
            placed.append((tensor, out.tell(), span.length))
            digest.update(str(out.tell()).encode())
            for start in range(0, span.length, CHUNK_BYTES):  # Hashing every byte would take longer than copying it.
                digest.update(span.file.read(span.offset + start, min(_SAMPLE_BYTES, span.length - start)).data)
            span.copy_to(out)
    name = model_path.name + (suffix or f".{digest.hexdigest()[:12]}.data")
    if not suffix and (home / name).exists() and not filecmp.cmp(home / name, draft, shallow=False):
        name = f"{model_path.name}.{file_digest(draft)[:12]}.data"
    draft.rename(draft.with_name(name))
    for tensor, offset, length in placed:
        point_at(tensor, name, offset, length)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the system's refusal to write `path` into a message."""
    try:
        yield
    except OSError as error:
        raise OnnxhoneError(f"cannot write {path}: {error.strerror}", "choose a writable folder with room") from None


def workspace_near(folder: Path) -> Workspace:
    """The nearest folder that exists is on the right disk, and leaves nothing behind on failure."""
    return Workspace(next(home for home in (folder, *folder.absolute().parents) if home.exists()))


def check_writable(folder: Path) -> None:
    with writing(folder), closing(workspace_near(folder)):
        pass


def _needed_by(file: Path, names: Collection[str]) -> set[str]:
    """Those of the data files that the file may need."""
    try:
        return {Path(name).name for name in (data_names_in(file) if file.is_file() else None) or ()}
    except FileNotFoundError:
        return set()
    except OSError:
        return set(names)


def _delete_superseded(model: Path, spare_inputs: bool) -> None:
    """Delete the data files of the path's earlier models, unless a renamed or copied one still reads them."""
    ours = re.compile(rf"{re.escape(model.name)}\.[0-9a-f]{{12}}\.data")
    unread = {file.name for file in model.parent.glob("*.data") if ours.fullmatch(file.name)}
    # Drafts come first, since another command may be moving one into the folder.
    for file in chain([model], files_at_work(model.parent), model.parent.iterdir()):
        if not unread:
            return
        unread -= _needed_by(file, unread)
    for old in map(model.with_name, unread):
        if not (spare_inputs and is_being_read(old)):
            release(old)
            old.unlink(missing_ok=True)


class Draft:
    """Files in a hidden folder beside their destination, where they can be tried before they get their names."""

    def __init__(self, destination: Path, data_suffix: str = "") -> None:
        """A fixed `data_suffix` is safe only where the whole folder is replaced at once."""
        self.destination, self._data_suffix = destination, data_suffix
        with writing(destination):
            if destination.is_dir():
                raise OnnxhoneError(f"{destination} is a folder", "give the path of the file to write")
            self._workspace = workspace_near(destination.parent)
        self._folder = self._workspace.path
        self.path = self._folder / destination.name
        self.layout_bytes = 0  # What a data file's padding, and the references to it, add to the size.

    def __enter__(self) -> "Draft":
        return self

    def __exit__(self, *_: object) -> None:
        for file in self._folder.iterdir():
            release(file)
        self._workspace.close()

    def write(self, model: ir.Model, external_data: bool = False, sparse: bool = False) -> None:
        """Weights go to a data file on request, or when one file could not hold them."""
        proto, files = _outgoing(model, sparse)
        for earlier in list(self._folder.iterdir()):
            earlier.unlink()
        weight_bytes = sum(place(tensor)[2] for tensor in references(proto))
        with writing(self.destination), self.path.open("wb") as out:
            if weight_bytes and (external_data or weight_bytes + proto.ByteSize() > PROTOBUF_LIMIT):
                _write_data(proto, files, self.path, self.destination.parent, self._data_suffix)
                out.write(proto.SerializeToString())
                out.flush()
                places = sum(entry.ByteSize() + 2 for tensor in references(proto) for entry in tensor.external_data)
                self.layout_bytes = self.size - proto.ByteSize() - weight_bytes + places
            else:
                self.layout_bytes = 0
                _write_embedded(proto, files, out)

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self._folder.iterdir())

    def publish(self, folder: Path | None = None) -> Path:
        """Move the files to their destination, or to another folder, the model last. Then delete superseded data."""
        target = (folder or self.destination.parent) / self.destination.name
        data = [file for file in self._folder.iterdir() if file != self.path]
        replaces, replaces_input = target.exists(), is_being_read(target)
        with writing(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            for file in (*data, self.path):
                release(file)
                release(target.with_name(file.name))
                file.replace(target.with_name(file.name))
            if replaces:
                _delete_superseded(target, spare_inputs=not replaces_input)
        return target


def save(model: ir.Model, path: str | os.PathLike[str], external_data: bool = False) -> int:
    """Write the model, whole or not at all, and return its size in bytes."""
    with Draft(Path(path)) as draft:
        draft.write(model, external_data)
        size = draft.size
        draft.publish()
    return size


def save_text(text: str, path: Path) -> None:
    with Draft(path) as draft, writing(path):
        draft.path.write_text(text, encoding="utf-8", newline="\n")
        draft.publish()


def save_copy(source: Path, path: Path) -> None:
    with Draft(path) as draft, writing(path):
        shutil.copyfile(source, draft.path)
        draft.publish()


def stored_size(model: ir.Model, as_loaded: bool = True, sparse: bool = False) -> int:
    """The bytes of the files that the model was loaded from, or else of the file it would be saved as."""
    if as_loaded and (files := source_files(model)):
        return sum(file.stat().st_size for file in files)
    if as_loaded and was_sparse(model):
        return sparse_size(model)
    proto = to_skeleton(model) if as_loaded else _outgoing(model, sparse)[0]
    return int(proto.ByteSize() + sum(place(tensor)[2] for tensor in references(proto)))
