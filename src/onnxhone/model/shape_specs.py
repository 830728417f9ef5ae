"""Shapes as users write them: `x:1,3,224,224`, `x:1x3x224x224`, or a dictionary."""

import operator
import re
from collections.abc import Iterable, Mapping, Sequence

from onnxhone.arguments import listed
from onnxhone.errors import OnnxhoneError

ShapeSpecs = str | Iterable[str] | Mapping[str, Sequence[int] | str]

DYNAMIC = -1

_EXAMPLE = "write it as NAME:1,3,224,224 or NAME:1x3x224x224"


def parse_shape(name: str, sizes: Sequence[int] | str, partial: bool = False) -> tuple[int, ...]:
    """A `partial` shape may have -1 for a dynamic axis."""
    try:
        if isinstance(sizes, str):
            text = sizes.strip("[]() ")
            shape = tuple(int(size) for size in re.split("[,x]", text)) if text else ()
        else:
            shape = tuple(map(operator.index, sizes))
    except (TypeError, ValueError):
        raise OnnxhoneError(f"{sizes!r} is not a shape for {name!r}", _EXAMPLE) from None
    if not all((DYNAMIC if partial else 0) <= size < 2**63 for size in shape):
        raise OnnxhoneError(
            f"the shape of {name!r} has a size that is negative or too large",
            "give -1 for a dynamic axis" if partial else "give every size",
        )
    return shape


def split_spec(spec: str) -> tuple[str, str]:
    """The name and what follows its last colon, since names such as `input:0` hold colons too."""
    name, colon, rest = str(spec).rpartition(":")
    if not colon or not name:
        raise OnnxhoneError(f"{spec!r} does not name an input and its shape", _EXAMPLE)
    return name, rest


def parse_shapes(specs: ShapeSpecs | None, partial: bool = False) -> dict[str, tuple[int, ...]]:
    if isinstance(specs, Mapping):
        return {name: parse_shape(name, sizes, partial) for name, sizes in specs.items()}
    pairs = map(split_spec, listed(specs))
    return {name: parse_shape(name, sizes, partial) for name, sizes in pairs}
