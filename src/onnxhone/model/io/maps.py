"""Map types, as scikit-learn's models have. onnx_ir has none, so from loading to saving they pass for opaque ones."""

from collections.abc import Iterable, Iterator

import onnx

_DOMAIN = "map"
_WRAPPERS = ("sequence_type", "optional_type")

Scope = onnx.GraphProto | onnx.FunctionProto


def _innermost(scopes: Iterable[Scope]) -> Iterator[onnx.TypeProto]:
    """The type of each declared value, or of its elements."""
    for scope in scopes:
        interface = (*scope.input, *scope.output) if isinstance(scope, onnx.GraphProto) else ()
        for info in (*interface, *scope.value_info):
            kind = info.type
            while (field := kind.WhichOneof("value")) in _WRAPPERS:
                kind = getattr(kind, field).elem_type
            if field != "tensor_type":
                yield kind


def has_maps(scopes: Iterable[Scope]) -> bool:
    return any(kind.HasField("map_type") for kind in _innermost(scopes))


def hide_maps(scopes: Iterable[Scope]) -> None:
    """The name is for people, and the denotation holds the whole type."""
    for kind in _innermost(scopes):
        if kind.HasField("map_type"):
            elements = kind.map_type.key_type, kind.map_type.value_type.tensor_type.elem_type
            name = ",".join(onnx.TensorProto.DataType.Name(element).lower() for element in elements)
            hidden = onnx.TypeProto(opaque_type={"domain": _DOMAIN, "name": name})
            hidden.denotation = kind.SerializeToString().hex()
            kind.CopyFrom(hidden)


def restore_maps(scopes: Iterable[Scope]) -> None:
    for kind in _innermost(scopes):
        if kind.opaque_type.domain == _DOMAIN and kind.denotation:
            kind.ParseFromString(bytes.fromhex(kind.denotation))
