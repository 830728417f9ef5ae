"""Reading a model's skeleton, with its large weights left on disk."""

import copy
import logging
import os
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import BinaryIO

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from onnxhone.errors import OnnxhoneError, root_cause
from onnxhone.model import limits
from onnxhone.model.builder import make_names_unique
from onnxhone.model.graph import all_nodes, all_values, name_of, subgraphs
from onnxhone.model.io import hub, lookalikes, maps, sparse, wire
from onnxhone.model.io.skeleton import all_scopes, map_tensors, point_at, references
from onnxhone.model.opsets import opset_of
from onnxhone.model.tensors import INLINE_BYTES, Array, DiskTensor, WeightFile, spill

Source = hub.Location | onnx.ModelProto

_RAW_DATA, _FLOAT_DATA = 9, 4
_FIRST_BYTE = b"\x08"  # A model starts with its IR version.
_FILES, _DATA_NAMES, _SPARSE = "files", "data names", "sparse"
_MOST_HANDLES = 32  # Some exporters write a file for each weight, and macOS allows 256 open ones.
_EXPORT_AGAIN = "export or download the model again"

# The faults that it logs are raised as errors here.
logging.getLogger("onnx_ir.serde").addHandler(logging.NullHandler())


def load(source: Source) -> ir.Model:
    """The model in a file, on the hub or in a proto: sorted, and with unique names. The source is not changed."""
    if isinstance(source, onnx.ModelProto):
        return _deserialize(source, "the model", None, None)
    if not isinstance(source, str | os.PathLike):
        raise OnnxhoneError(f"a {type(source).__name__} is not a model", "pass a path or an onnx.ModelProto")
    try:
        file = WeightFile(hub.local_path(source).resolve())
    except OSError as error:
        raise OnnxhoneError(f"cannot read {source}: {error.strerror}", "give the path of an .onnx file") from None
    with file.opened() as handle:
        skeleton = _read_skeleton(file, handle, str(source))
    return _deserialize(skeleton, str(source), source, file)


def _read_skeleton(file: WeightFile, handle: BinaryIO, label: str) -> onnx.ModelProto:
    start = handle.read(32)
    if not start:
        raise OnnxhoneError(f"{label} is empty", _EXPORT_AGAIN)
    lookalikes.refuse_by_content(start, label)
    try:
        pieces = wire.swap_tensors(
            handle, file.size, lambda low, high: high - low >= INLINE_BYTES, partial(_hollow, file, handle)
        )
        return onnx.ModelProto.FromString(b"".join(pieces))  # type: ignore[arg-type]
    except (wire.WireError, DecodeError) as error:
        if isinstance(error, wire.NestingError) or "MaxDepth" in str(error):
            raise limits.too_deep(label) from None
        if isinstance(error, wire.TruncatedError) and start.startswith(_FIRST_BYTE):
            raise OnnxhoneError(f"{label} is truncated: {error}", _EXPORT_AGAIN) from None
        lookalikes.refuse_by_suffix(label)
        raise OnnxhoneError(f"{label} is not an ONNX model, or is damaged ({error})", _EXPORT_AGAIN) from None


def _hollow(file: WeightFile, handle: BinaryIO, start: int, end: int) -> list[wire.Piece]:
    """The serialized tensor, with its bytes replaced by a reference to where they are."""
    fields = []
    for field in wire.fields(handle, start, end):
        fields.append(field)
        if len(fields) > 100:  # Unpacked or string data, which only protobuf can read.
            return [wire.read(handle, start, end)]
    data = [field for field in fields if field.number in (_RAW_DATA, _FLOAT_DATA) and field.kind == wire.DELIMITED]
    if len(data) == 1:
        rest = wire.read(handle, start, data[0].start) + wire.read(handle, data[0].end, end)
        tensor = onnx.TensorProto.FromString(rest)
        if tensor.data_location != tensor.EXTERNAL and (
            data[0].number == _RAW_DATA or tensor.data_type == tensor.FLOAT
        ):
            point_at(tensor, _own_location(file), data[0].payload, data[0].end - data[0].payload)
            return [tensor.SerializeToString()]
    return [wire.read(handle, start, end)]


def _own_location(file: WeightFile) -> str:
    return f"#{id(file)}"


def _deserialize(
    proto: onnx.ModelProto, label: str, location: hub.Location | None, file: WeightFile | None
) -> ir.Model:
    if not proto.HasField("graph") or not proto.graph.output:
        lookalikes.refuse_by_suffix(label)
        raise OnnxhoneError(f"{label} is not an ONNX model: it has no graph with outputs", _EXPORT_AGAIN)
    if not proto.opset_import:
        raise OnnxhoneError(f"{label} declares no opset: it is truncated, or predates ONNX 1.0", _EXPORT_AGAIN)

    defaults = (attr for function in proto.functions for attr in function.attribute_proto)
    if any(attr.t.external_data or attr.tensors or attr.HasField("g") or attr.graphs for attr in defaults):
        raise OnnxhoneError(
            f"{label} has a function whose default attribute is a graph or is stored outside it",
            "inline its functions, as onnx.inliner does",
        )
    files = {_own_location(file): file} if file else {}
    densified: dict[str, WeightFile] = {}

    def open_data(name: str) -> WeightFile:
        if name in densified:
            return densified[name]
        if name not in files:
            try:
                files[name] = WeightFile(_data_path(name, label, location))
            except OSError as error:
                raise OnnxhoneError(
                    f"cannot read {name!r} of {label}: {error.strerror}", "check its permissions"
                ) from None
            if len(files) > _MOST_HANDLES:
                files[name].close()
        return files[name]

    def attach(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if isinstance(tensor, ir.ExternalTensor):
            return _on_disk(tensor, open_data(str(tensor.location)), label)
        if isinstance(tensor, ir.StringTensor):
            _check_length(tensor, len(tensor.string_data()), label, "strings")
        elif isinstance(tensor, ir.TensorProtoTensor):
            content = tensor.tobytes()
            _check_length(tensor, len(content), label)
            if len(content) >= INLINE_BYTES:
                return spill(content, tensor.dtype, tensor.shape)
        if isinstance(tensor, ir.TensorProtoTensor) and file is None:  # Renaming it would change the caller's proto.
            return ir.TensorProtoTensor(onnx.TensorProto.FromString(tensor.raw.SerializeToString()))
        return tensor

    def read(tensor: onnx.TensorProto) -> Array:
        _check_place(tensor, label)
        return attach(ir.serde.deserialize_tensor(tensor)).numpy()

    for tensor in references(proto):
        _check_place(tensor, label)
    try:
        scopes = all_scopes(proto)
        stored = proto.ByteSize() if sparse.has_sparse(scopes) else 0
        if stored or maps.has_maps(scopes):
            proto = proto if file else copy.deepcopy(proto)
            densified |= sparse.densify(proto, read, label)
            maps.hide_maps(all_scopes(proto))
        model = ir.serde.deserialize_model(proto)
        map_tensors(model, attach)
    except (ir.serde.SerdeError, ValueError, TypeError, NotImplementedError) as error:
        raise OnnxhoneError(f"{label} cannot be read: {root_cause(error)}", _EXPORT_AGAIN) from error
    texts = [
        text for node in all_nodes(model.graph) for text in (node.name, node.op_type, node.domain, *node.attributes)
    ]
    texts += [model.graph.name, model.doc_string, *model.opset_imports, *map(name_of, all_values(model.graph))]
    if any(isinstance(text, bytes) for text in texts):  # What protobuf gives for invalid UTF-8.
        raise OnnxhoneError(f"{label} is damaged: it has names that are not UTF-8", _EXPORT_AGAIN)
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    if opset_of(model) > (newest := onnx.defs.onnx_opset_version()):
        raise OnnxhoneError(
            f"{label} has opset {opset_of(model)}, and this onnx knows none above {newest}",
            "upgrade onnx, or export it at a lower opset",
        )
    limits.check_calls(model, label)
    _sort(model.graph, label)
    make_names_unique(model.graph)
    model.meta[_FILES] = list(files.values()) if file else []
    model.meta[_DATA_NAMES] = [name for name, opened in files.items() if opened is not file]
    model.meta[_SPARSE] = stored
    return model


def load_tensor(path: Path) -> tuple[str, Array]:
    """The name and the content of a file that holds one TensorProto."""
    try:
        tensor = onnx.load_tensor(path)
        return tensor.name, onnx.numpy_helper.to_array(tensor, str(path.parent))
    except (OSError, DecodeError, ValueError, TypeError, KeyError, onnx.checker.ValidationError) as error:
        raise OnnxhoneError(f"cannot read {path}: {error}", "it must hold one TensorProto") from None


def source_files(model: ir.Model) -> list[Path]:
    """The model file and data files that `load` read the model from."""
    return sorted({file.path for file in model.meta.get(_FILES, [])})


def data_names(model: ir.Model) -> list[str]:
    """The data files that `load` read, as the model's file spells them."""
    return list(model.meta.get(_DATA_NAMES, []))


def was_sparse(model: ir.Model) -> bool:
    """Whether `load` made any weight dense."""
    return bool(model.meta.get(_SPARSE))


def sparse_size(model: ir.Model) -> int:
    """The bytes of a proto before `load` made its weights dense."""
    return int(model.meta[_SPARSE])


def data_names_in(path: Path) -> set[str] | None:
    """The data files that a file refers to, whether or not they exist. None if it is no ONNX model."""
    file = WeightFile(path)
    try:
        with file.opened() as handle:
            if handle.read(1) != _FIRST_BYTE:
                return None
            handle.seek(0)
            proto = _read_skeleton(file, handle, str(path))
    except OnnxhoneError:
        return None
    finally:
        file.close()
    entries = (entry for tensor in references(proto) for entry in tensor.external_data)
    names = {entry.value for entry in entries if entry.key == "location"} - {_own_location(file)}
    return names if proto.graph.output else None


def _data_path(name: str, label: str, location: hub.Location | None) -> Path:
    """The real path of an external data file, which must be in the model's folder."""
    escapes = OnnxhoneError(f"{label} keeps weights outside its folder, in {name!r}", "move them beside the model")
    if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
        raise escapes
    location = location or Path("model.onnx")  # A proto's data is relative to the working directory.
    path = hub.sibling(location, name)
    if path is None:
        raise OnnxhoneError(f"{label} needs its weights file {name!r}, which is missing", "put it beside the model")
    model = hub.local_path(location)
    homes = (model.parent.resolve(), model.resolve().parent, *hub.blob_folders(model))
    if not any(path.resolve().is_relative_to(home) for home in homes):
        raise escapes
    return path.resolve()


def _check_place(tensor: onnx.TensorProto, label: str) -> None:
    for entry in tensor.external_data:
        if entry.key in ("offset", "length") and not entry.value.isdecimal():
            raise OnnxhoneError(f"{label} is damaged: a weight has the {entry.key} {entry.value!r}", _EXPORT_AGAIN)


def _check_length(tensor: ir.TensorProtocol, length: int, label: str, unit: str = "bytes") -> None:
    needed = tensor.nbytes if unit == "bytes" else tensor.size
    if length != needed or min(tensor.shape.numpy(), default=0) < 0:
        raise OnnxhoneError(
            f"{label} is damaged: tensor {tensor.name!r} {tensor.shape} has {length} {unit}, not {needed}",
            _EXPORT_AGAIN,
        )


def _on_disk(tensor: ir.ExternalTensor, file: WeightFile, label: str) -> ir.TensorProtocol:
    _check_length(tensor, tensor.nbytes if tensor.length is None else tensor.length, label)
    start = tensor.offset or 0
    if start + tensor.nbytes > file.size:
        raise OnnxhoneError(f"{file.path.name} is truncated: it ends before tensor {tensor.name!r}", _EXPORT_AGAIN)
    disk = DiskTensor(file, start, tensor.dtype, tensor.shape, tensor.name)
    return disk if disk.nbytes >= INLINE_BYTES else ir.Tensor(disk.numpy(), name=tensor.name)


def _sort(root: ir.Graph, label: str) -> None:
    defined: set[ir.Value] = set()
    early: list[ir.Value] = []

    def visit(graph: ir.Graph) -> None:
        defined.update(graph.inputs, graph.initializers.values())
        for node in graph:
            early.extend(value for value in node.inputs if value is not None and value not in defined)
            for body in subgraphs(node):
                visit(body)
            defined.update(node.outputs)
        early.extend(value for value in graph.outputs if value not in defined)

    visit(root)
    for value in early:
        if value not in defined:
            raise OnnxhoneError(f"{label} is damaged: nothing computes the tensor {value.name!r}", _EXPORT_AGAIN)
    if early:
        try:
            root.sort()
        except ValueError:
            raise OnnxhoneError(f"{label} is damaged: its graph has a cycle", _EXPORT_AGAIN) from None
