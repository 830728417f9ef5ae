"""A model as a ModelProto without its large weights, which stay behind as references to their files."""

import tempfile
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path

import onnx
import onnx_ir as ir

from onnxhone.errors import OnnxhoneError, root_cause
from onnxhone.model.graph import all_graphs, all_nodes
from onnxhone.model.io.maps import Scope, hide_maps, restore_maps
from onnxhone.model.tensors import DiskTensor, WeightFile


def _inner_graphs(scope: Scope) -> Iterator[onnx.GraphProto]:
    for attr in (attr for node in scope.node for attr in node.attribute):
        for body in [attr.g] if attr.HasField("g") else attr.graphs:
            yield from graph_protos(body)


def graph_protos(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    yield from _inner_graphs(graph)


def all_scopes(proto: onnx.ModelProto) -> list[Scope]:
    """The main graph, the functions, and every graph within them."""
    roots: list[Scope] = [proto.graph, *proto.functions]
    return [*roots, *(body for root in roots for body in _inner_graphs(root))]


def _tensor_protos(scope: Scope) -> Iterator[onnx.TensorProto]:
    if isinstance(scope, onnx.GraphProto):
        yield from scope.initializer
    for attr in (attr for node in scope.node for attr in node.attribute):
        if attr.type == attr.TENSOR and attr.HasField("t"):
            yield attr.t
        elif attr.type == attr.TENSORS:
            yield from attr.tensors
        elif attr.type in (attr.GRAPH, attr.GRAPHS):
            for body in (attr.g, *attr.graphs):
                yield from _tensor_protos(body)


def references(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """The tensors whose bytes are outside the proto."""
    tensors = chain(_tensor_protos(proto.graph), *map(_tensor_protos, proto.functions))
    return (tensor for tensor in tensors if tensor.data_location == tensor.EXTERNAL)


def place(tensor: onnx.TensorProto) -> tuple[str, int, int]:
    """The file, offset and length of one of a skeleton's references."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    return entries["location"], int(entries["offset"]), int(entries["length"])


def point_at(tensor: onnx.TensorProto, location: str, offset: int, length: int) -> None:
    tensor.data_location = tensor.EXTERNAL
    del tensor.external_data[:]
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def forget_place(tensor: onnx.TensorProto) -> None:
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def embed(tensor: onnx.TensorProto, files: dict[str, WeightFile]) -> None:
    location, offset, length = place(tensor)
    tensor.raw_data = files[location].read(offset, length).tobytes()
    forget_place(tensor)


def map_tensors(model: ir.Model, change: Callable[[ir.TensorProtocol], ir.TensorProtocol]) -> None:
    """Replace each initializer and tensor attribute, in every scope."""
    for root in (model.graph, *(function.graph for function in model.functions.values())):
        for value in (value for graph in all_graphs(root) for value in graph.initializers.values()):
            if value.const_value is not None:
                value.const_value = change(value.const_value)
        for node in all_nodes(root):
            for attr in [attr for attr in node.attributes.values() if not attr.is_ref()]:
                if attr.type == ir.AttributeType.TENSOR:
                    node.attributes[attr.name] = ir.AttrTensor(attr.name, change(attr.value))
                elif attr.type == ir.AttributeType.TENSORS:
                    node.attributes[attr.name] = ir.AttrTensors(attr.name, [change(tensor) for tensor in attr.value])


def weight_files(model: ir.Model) -> dict[str, WeightFile]:
    """The open files that hold the model's weights, by the location that its skeleton gives them."""
    files = {}

    def note(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if isinstance(tensor, DiskTensor):
            files[str(tensor.location)] = tensor.file
        return tensor

    map_tensors(model, note)
    return files


def to_skeleton(model: ir.Model) -> onnx.ModelProto:
    try:
        proto = ir.serde.serialize_model(model)
    except ir.serde.SerdeError as error:
        raise OnnxhoneError(f"the model is damaged: {root_cause(error)}", "export or download it again") from error
    scopes = all_scopes(proto)
    for graph in (scope for scope in scopes if isinstance(scope, onnx.GraphProto)):
        weights = {tensor.name for tensor in graph.initializer}
        described = [info for info in graph.value_info if info.name not in weights]  # A weight describes itself.
        del graph.value_info[:]
        graph.value_info.extend(described)
    restore_maps(scopes)
    return proto


def from_skeleton(proto: onnx.ModelProto, files: dict[str, WeightFile]) -> ir.Model:
    """Undo `to_skeleton`, given the `weight_files` of the model that it came from."""

    def reattach(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        return DiskTensor(files[str(tensor.location)], tensor.offset or 0, tensor.dtype, tensor.shape, tensor.name)

    hide_maps(all_scopes(proto))
    model = ir.serde.deserialize_model(proto)
    map_tensors(model, reattach)
    return model


def serialize_for_runtime(model: ir.Model) -> tuple[bytes, str]:
    """The skeleton's bytes, and the folder to which its references are relative."""
    proto, files = to_skeleton(model), weight_files(model)
    root = Path(tempfile.gettempdir()).resolve().anchor
    for tensor in references(proto):
        location, offset, length = place(tensor)
        path = files[location].path
        if path.anchor == root:
            point_at(tensor, path.relative_to(root).as_posix(), offset, length)
        else:  # No relative path leads to another drive.
            embed(tensor, files)
    return proto.SerializeToString(), root
