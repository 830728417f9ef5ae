"""Arrays that stay on disk and are cheap to read again: in the user's files where possible, else in scratch."""

import math
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx_ir as ir
from numpy.lib import format as npy

from onnxhone.errors import OnnxhoneError
from onnxhone.model.tensors import Array, spill
from onnxhone.samples.feeds import Feed
from onnxhone.samples.inputs import Shape

_ZIP_HEADER = struct.Struct("<26xHH")  # Ends with the lengths of the name and the extra field, which come next.


@dataclass(frozen=True)
class StoredArray:
    shape: Shape
    rows: Callable[[slice], Array]  # A fresh copy of part of the first axis.

    def read(self) -> Array:
        return self.rows(slice(None))


def _read_rows(read: Callable[[int, int], Array], dtype: np.dtype[Any], shape: Shape, rows: slice) -> Array:
    start, stop, _ = rows.indices(shape[0] if shape else 1)
    step = math.prod(shape[1:]) * dtype.itemsize
    return read(start * step, (stop - start) * step).view(dtype).reshape((stop - start, *shape[1:]) if shape else ())


def in_memory(array: Array) -> StoredArray:
    return StoredArray(array.shape, lambda rows: (array[rows] if array.ndim else array).copy())


def keep(array: Array) -> StoredArray:
    """A copy of the array in the scratch file."""
    if array.dtype.hasobject or not array.nbytes:
        return in_memory(array.copy())
    raw = spill(array.ravel().view(np.uint8), ir.DataType.UINT8, ir.Shape([array.nbytes]))
    read = lambda offset, length: raw.file.read(raw.start + offset, length)  # noqa: E731
    return StoredArray(array.shape, partial(_read_rows, read, array.dtype, array.shape))


def keep_feed(feed: Mapping[str, Array]) -> Callable[[], Feed]:
    kept = {name: keep(array) for name, array in feed.items()}
    return lambda: {name: array.read() for name, array in kept.items()}


def keep_pixels(images: Array) -> Callable[[], Array]:
    """Floats that were made from bytes take few values in each channel, and so keep in a quarter of the space."""
    planes = images.reshape(-1, *images.shape[-2:])
    tables = [np.unique(plane) for plane in planes]
    if (most := max(map(len, tables))) > 2**9:
        return keep(images).read
    codes = np.stack([np.searchsorted(table, plane) for table, plane in zip(tables, planes, strict=True)])
    kept, shape = keep(codes.astype(np.min_scalar_type(most - 1))), images.shape
    return lambda: np.stack([t.take(plane) for t, plane in zip(tables, kept.read(), strict=True)]).reshape(shape)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, struct.error) as error:
        reason = error.strerror if isinstance(error, OSError) and error.strerror else error
        raise OnnxhoneError(f"cannot read {path}: {reason}", "save it again with np.save or np.savez") from None


def _read_file(path: Path, start: int, offset: int, length: int) -> Array:
    buffer = np.empty(length, np.uint8)
    with _reading(path), path.open("rb", buffering=0) as file:
        file.seek(start + offset)
        rest = buffer.data
        while rest:
            if not (count := file.readinto(rest)):
                raise EOFError("the file ends early")
            rest = rest[count:]
    return buffer


def _unpacked(path: Path, member: str | None) -> Callable[[slice], Array]:
    """Reads an array that is compressed or in Fortran order, decoding it the first time only."""
    kept: list[StoredArray] = []

    def rows(which: slice) -> Array:
        if not kept:
            with _reading(path), ExitStack() as stack:
                stream: IO[bytes] = stack.enter_context(path.open("rb"))
                if member is not None:
                    stream = stack.enter_context(zipfile.ZipFile(stream).open(member))
                kept.append(keep(npy.read_array(stream, allow_pickle=False)))
        return kept[0].rows(which)

    return rows


def _locate(stream: IO[bytes], path: Path, member: str | None, start: int | None) -> StoredArray:
    """The array whose header the stream holds. `start` is where that lies in the file, unless it is compressed."""
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, fortran, dtype = read_header(stream)
    if dtype.hasobject:
        return StoredArray(shape, partial(_refuse_pickle, path))
    if start is None or fortran:
        return StoredArray(shape, _unpacked(path, member))
    return StoredArray(shape, partial(_read_rows, partial(_read_file, path, start + stream.tell()), dtype, shape))


def _refuse_pickle(path: Path, rows: slice) -> Array:
    raise OnnxhoneError(
        f"{path} holds pickled Python objects, which could run code when loaded",
        "save plain arrays, as np.savez(file, NAME=array) does; samples of different shapes need a file each",
    )


def arrays_in(path: Path) -> dict[str, StoredArray]:
    """The arrays of an .npz or .npy file, from their headers alone. np.load would checksum them on every read."""
    with _reading(path), path.open("rb") as file:
        is_archive = file.read(2) == b"PK"
        file.seek(0)
        if not is_archive:
            return {"arr_0": _locate(file, path, None, 0)}
        arrays, archive = {}, zipfile.ZipFile(file)
        for member in archive.infolist():
            start = None
            if member.compress_type == zipfile.ZIP_STORED:
                file.seek(member.header_offset)
                start = member.header_offset + _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size)))
            with archive.open(member) as stream:
                arrays[member.filename.removesuffix(".npy")] = _locate(stream, path, member.filename, start)
        return arrays


def only_array(path: Path) -> Array:
    return next(iter(arrays_in(path).values())).read()
