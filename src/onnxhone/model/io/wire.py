"""Protobuf's wire format, just enough to swap the tensors of a model without parsing their bytes."""

from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple, Protocol

MAX_NESTING = 100  # Protobuf's own limit.
VARINT, FIXED64, DELIMITED, FIXED32 = 0, 1, 2, 5

# The fields of each message through which a tensor can be reached.
_PATHS_TO_TENSORS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph"},
}


class WireError(ValueError):
    """The bytes are not a protobuf message."""


class TruncatedError(WireError):
    """A field runs past the end of its message."""


class NestingError(WireError):
    """Messages are nested deeper than protobuf reads."""


class Piece(Protocol):
    """Bytes, or a stand-in for bytes that are still on disk."""

    def __len__(self) -> int: ...


class Field(NamedTuple):
    number: int
    kind: int
    start: int
    payload: int
    end: int


def varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def header(number: int, length: int) -> bytes:
    """What precedes the payload of a length-delimited field."""
    return varint(number << 3 | DELIMITED) + varint(length)


def read(file: BinaryIO, start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(end - start)


def _read_varint(window: bytes, at: int) -> tuple[int, int]:
    number = 0
    for shift, byte in enumerate(window[at : at + 10]):
        number |= (byte & 0x7F) << 7 * shift
        if byte < 0x80:
            return number, at + shift + 1
    raise WireError("unterminated number")


def fields(file: BinaryIO, start: int, end: int) -> Iterator[Field]:
    """The fields of the message that occupies [start, end)."""
    while start < end:
        window = read(file, start, min(start + 20, end))
        tag, at = _read_varint(window, 0)
        kind, length = tag & 7, 0
        if kind == DELIMITED:
            length, at = _read_varint(window, at)
        elif kind == VARINT:
            _, at = _read_varint(window, at)
        elif kind in (FIXED32, FIXED64):
            length = 4 if kind == FIXED32 else 8
        else:
            raise WireError(f"wire type {kind}")
        field = Field(tag >> 3, kind, start, start + at, start + at + length)
        if field.end > end:
            raise TruncatedError(f"{field.end - end} bytes are missing")
        yield field
        start = field.end


def swap_tensors(
    file: BinaryIO,
    size: int,
    worth_entering: Callable[[int, int], bool],
    swap: Callable[[int, int], list[Piece]],
) -> list[Piece]:
    """The serialized model in `file`, with each tensor that is worth entering replaced by `swap(start, end)`."""

    def rewrite(message: str, start: int, end: int, depth: int) -> list[Piece]:
        if depth > MAX_NESTING:
            raise NestingError(f"messages are nested more than {MAX_NESTING} deep")
        if message == "tensor":
            return swap(start, end)
        pieces: list[Piece] = []
        copied_to = start
        for field in fields(file, start, end):
            inner = _PATHS_TO_TENSORS[message].get(field.number)
            if inner and field.kind == DELIMITED and worth_entering(field.payload, field.end):
                payload = rewrite(inner, field.payload, field.end, depth + 1)
                pieces += [read(file, copied_to, field.start), header(field.number, sum(map(len, payload))), *payload]
                copied_to = field.end
        return [*pieces, read(file, copied_to, end)]

    return rewrite("model", 0, size, 0)
