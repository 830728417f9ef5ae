"""Sparse weights, which are dense from loading to saving."""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import onnx
import onnx_ir as ir

from onnxhone.errors import OnnxhoneError
from onnxhone.model.io.maps import Scope
from onnxhone.model.io.skeleton import all_scopes, graph_protos, place, point_at
from onnxhone.model.limits import LARGEST_TENSOR
from onnxhone.model.tensors import Array, WeightFile, spill

_MOST_WIDENING = 100  # Past LARGEST_TENSOR, over the bytes that are stored.
_INDEX_BYTES, _HEADER_BYTES = 8, 32


def _sparse_values(scope: Scope) -> Iterator[onnx.AttributeProto]:
    constants = (node for node in scope.node if node.op_type == "Constant")
    return (attr for node in constants for attr in node.attribute if attr.HasField("sparse_tensor"))


def has_sparse(scopes: Iterable[Scope]) -> bool:
    return any(getattr(scope, "sparse_initializer", ()) or any(_sparse_values(scope)) for scope in scopes)


def _scattered(values: Array, indices: Array, dims: list[int]) -> Array:
    """An index is flat, or has an entry for each axis."""
    if values.dtype.kind in "OSU" or values.shape != indices.shape[:1] or (indices < 0).any():
        raise ValueError("its indices and values do not fit")
    dense = np.zeros(math.prod(dims), values.dtype)
    if values.size:
        dense[np.ravel_multi_index(tuple(indices.T), dims) if indices.ndim == 2 else indices] = values
    return dense


def densify(proto: onnx.ModelProto, read: Callable[[onnx.TensorProto], Array], label: str) -> dict[str, WeightFile]:
    """Move each sparse tensor, dense, to the scratch file. Returns that file by the location which refers to it."""
    files: dict[str, WeightFile] = {}
    room = LARGEST_TENSOR

    def dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
        nonlocal room
        name, dims, dtype = sparse.values.name, list(sparse.dims), ir.DataType(sparse.values.data_type)
        values, indices = read(sparse.values), read(sparse.indices)
        room += _MOST_WIDENING * values.nbytes - math.prod(dims) * values.itemsize
        if room < 0:
            raise OnnxhoneError(
                f"{label} has sparse weights that widen to more than {LARGEST_TENSOR / 2**30:g} GiB",
                "export it in parts",
            )
        try:
            content = _scattered(values, indices, dims).view(np.uint8)
        except (ValueError, IndexError, TypeError) as error:
            raise ValueError(f"the sparse tensor {name!r} is damaged: {error}") from None
        stored = spill(content, dtype, ir.Shape(dims))
        tensor, location = onnx.TensorProto(name=name, dims=dims, data_type=dtype), f"#{id(stored.file)}"
        files[location] = stored.file
        point_at(tensor, location, stored.start, content.nbytes)
        return tensor

    for scope in all_scopes(proto):
        for attr in _sparse_values(scope):
            attr.CopyFrom(onnx.helper.make_attribute("value", dense(attr.sparse_tensor)))
        if isinstance(scope, onnx.GraphProto):
            scope.initializer.extend(map(dense, scope.sparse_initializer))
            names = {sparse.values.name for sparse in scope.sparse_initializer}
            del scope.sparse_initializer[:]
            for info in (*scope.input, *scope.value_info):
                if info.name in names and info.type.HasField("sparse_tensor_type"):
                    kind = info.type.sparse_tensor_type
                    info.type.CopyFrom(onnx.TypeProto(tensor_type={"elem_type": kind.elem_type, "shape": kind.shape}))
    return files


def _sparse_form(tensor: onnx.TensorProto, files: dict[str, WeightFile]) -> onnx.SparseTensorProto | None:
    """None unless that is smaller. Elements count as zero by their bits, which keeps -0."""
    dtype = ir.DataType(tensor.data_type)
    if not dtype.is_floating_point() or dtype.bitwidth not in (16, 32):
        return None
    if tensor.data_location == tensor.EXTERNAL:
        location, offset, length = place(tensor)
        raw = files[location].read(offset, length)
    else:
        raw = onnx.numpy_helper.to_array(tensor).ravel()
    bits = raw.view(f"u{dtype.bitwidth // 8}")
    if np.count_nonzero(bits) * (bits.itemsize + _INDEX_BYTES) + _HEADER_BYTES >= bits.nbytes:
        return None
    indices = np.flatnonzero(bits)
    values = onnx.numpy_helper.from_array(bits[indices].view(dtype.numpy()), tensor.name)
    return onnx.helper.make_sparse_tensor(values, onnx.numpy_helper.from_array(indices), tensor.dims)


def sparsify(proto: onnx.ModelProto, files: dict[str, WeightFile]) -> None:
    """Store a skeleton's float initializers sparse, where that is smaller."""
    for graph in graph_protos(proto.graph):
        interface = {value.name for value in (*graph.input, *graph.output)}
        for index in reversed(range(len(graph.initializer))):
            tensor = graph.initializer[index]
            if tensor.name not in interface and (sparse := _sparse_form(tensor, files)) is not None:
                graph.sparse_initializer.append(sparse)
                del graph.initializer[index]
