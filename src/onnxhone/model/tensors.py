"""Tensors whose bytes stay on disk: in the user's files, or in a scratch file for those we compute."""

import gc
import math
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, BinaryIO

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from onnxhone.errors import OnnxhoneError
from onnxhone.model.io.workspace import Workspace

Array = NDArray[Any]

INLINE_BYTES = 16 * 1024  # Smaller tensors live in the skeleton, where shape inference can read them.
CHUNK_BYTES = 1024 * 1024
_ALIGNMENT = 64
_RENAMES_OPEN_FILES = os.name != "nt"


def _stamp(handle: IO[bytes]) -> tuple[int, int, int]:
    status = os.fstat(handle.fileno())
    return status.st_size, status.st_mtime_ns, status.st_ino


def _close(handle: IO[bytes]) -> None:
    with suppress(OSError):  # A full disk fails the last flush too.
        handle.close()


class WeightFile:
    """The one open handle on a file. It closes with the last tensor that reads from it."""

    def __init__(self, path: Path, mode: str = "rb") -> None:
        self.path = path
        self._handle: Any = path.open(mode)
        self._lock, self._stamp = threading.Lock(), _stamp(self._handle)
        self.size = self._stamp[0]
        self.close = weakref.finalize(self, _close, self._handle)
        _open_files.add(self)

    @contextmanager
    def opened(self) -> Iterator[Any]:
        """The handle, for one thread. Once that is closed, a new one each time."""
        with self._lock:
            if not self._handle.closed:
                yield self._handle
                return
            with self.path.open("rb") as handle:
                if _stamp(handle) != self._stamp:
                    raise self._changed()
                yield handle

    def _changed(self) -> OnnxhoneError:
        return OnnxhoneError(f"{self.path} changed while it was being read", "run the command again")

    def read(self, offset: int, length: int) -> Array:
        buffer = np.empty(length, np.uint8)
        with self.opened() as handle:
            handle.seek(offset)
            if handle.readinto(buffer) != length:
                raise self._changed()
        return buffer


class _Scratch(WeightFile):
    def __init__(self) -> None:
        self._workspace = Workspace()
        super().__init__(self._workspace.path / "weights", "w+b")

    def append(self, data: Array | bytes) -> int:
        with self.opened() as handle:
            offset = handle.seek(-(-handle.seek(0, os.SEEK_END) // _ALIGNMENT) * _ALIGNMENT)
            handle.write(data)
            handle.flush()
            self.size = handle.tell()
        return int(offset)


_open_files: weakref.WeakSet[WeightFile] = weakref.WeakSet()


def is_being_read(path: Path) -> bool:
    return any(file.path == path.resolve() for file in list(_open_files))


def release(path: Path) -> None:
    """Close our handles on a file that is about to be replaced, where the system requires that."""
    if not _RENAMES_OPEN_FILES and is_being_read(path):
        gc.collect()  # A session that is out of use may still have it mapped.
        for file in list(_open_files):
            if file.path == path.resolve():
                file.close()


@dataclass(frozen=True)
class Span:
    """A run of bytes in a file."""

    file: WeightFile
    offset: int
    length: int

    def __len__(self) -> int:
        return self.length

    def chunks(self) -> Iterator[memoryview]:
        for done in range(0, self.length, CHUNK_BYTES):
            yield self.file.read(self.offset + done, min(CHUNK_BYTES, self.length - done)).data

    def copy_to(self, out: BinaryIO) -> None:
        """Append the bytes to a file: within the kernel where it can, and through a buffer for the rest."""
        done = 0
        if hasattr(os, "copy_file_range") and self.length >= CHUNK_BYTES:
            out.flush()
            start = out.tell()
            with suppress(OSError), self.file.opened() as handle:
                ends = handle.fileno(), out.fileno()
                while step := os.copy_file_range(*ends, self.length - done, self.offset + done, start + done):
                    done += step
            out.seek(start + done)
        out.writelines(Span(self.file, self.offset + done, self.length - done).chunks())


class DiskTensor(ir.ExternalTensor):
    """Read afresh on each use, so that memory holds only the weights being worked on."""

    __slots__ = ("file", "start")

    def __init__(self, file: WeightFile, start: int, dtype: ir.DataType, shape: ir.Shape, name: str = "") -> None:
        length = -(-math.prod(shape.numpy()) * dtype.bitwidth // 8)
        super().__init__(file.path, start, length, dtype, shape=shape, name=name)
        self.file, self.start = file, start

    def numpy(self) -> Array:
        raw = self.file.read(self.start, self.nbytes)
        if self.dtype.bitwidth < 8:
            packed = onnx.TensorProto(data_type=self.dtype, dims=self.shape.numpy(), raw_data=raw.tobytes())
            return ir.serde.deserialize_tensor(packed).numpy()
        return raw.view(self.dtype.numpy()).reshape(self.shape.numpy())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    def chunks(self) -> Iterator[memoryview]:
        return Span(self.file, self.start, self.nbytes).chunks()

    def tobytes(self) -> bytes:
        return self.file.read(self.start, self.nbytes).tobytes()

    def tofile(self, file: Any) -> None:
        for chunk in self.chunks():
            file.write(chunk)


def spill(data: Array | bytes, dtype: ir.DataType, shape: ir.Shape) -> DiskTensor:
    """Move a tensor's raw bytes to the scratch file."""
    try:
        scratch = next((file for file in list(_open_files) if isinstance(file, _Scratch)), None) or _Scratch()
        return DiskTensor(scratch, scratch.append(data), dtype, shape)
    except OSError as error:
        raise OnnxhoneError(
            f"cannot write temporary weights: {error.strerror}", "free some space, or set TMPDIR to a larger disk"
        ) from error


def store(array: Array) -> ir.TensorProtocol:
    """A tensor with the array's content: in memory if it is small, else on disk."""
    if array.dtype.kind in "OSU":
        strings = [text.encode() if isinstance(text, str) else text for text in array.ravel().tolist()]
        return ir.StringTensor(np.array(strings, object).reshape(array.shape), shape=ir.Shape(array.shape))
    tensor = ir.Tensor(array)
    if tensor.nbytes < INLINE_BYTES:
        return tensor
    packed = tensor.dtype.bitwidth < 8
    return spill(tensor.tobytes() if packed else array.ravel().view(np.uint8), tensor.dtype, tensor.shape)
