"""Random graphs keep their outputs, and the shapes written on them are true. ONNXHONE_EXAMPLES says how many."""

import os
from typing import Any

import numpy as np
import onnx
from graphs import feeds, session, simplified
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

Shape = list[int | None]  # None is a size that depends on the batch.


class Grower:
    """Appends random nodes that are valid at every batch size."""

    def __init__(self, data: st.DataObject) -> None:
        self.draw, self.rng = data.draw, np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def pick(self, *choices: Any) -> Any:
        return self.draw(st.sampled_from(choices))

    def add(self, op_type: str, *inputs: Any, **attributes: Any) -> str:
        names = []
        for item in inputs:
            if not isinstance(item, str):
                array = np.asarray(item)
                array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
                self.constants.append(onnx.numpy_helper.from_array(array, item := f"k{len(self.constants)}"))
            names.append(item)
        self.nodes.append(onnx.helper.make_node(op_type, names, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def grow(self, x: str, shape: Shape) -> tuple[str, Shape]:
        axis = self.pick(*range(len(shape)))
        step = self.pick("affine", "affine", "unary", "transpose", "view", "reshape", "slice", "join", "conv", "sum")
        return getattr(self, step)(x, list(shape), axis, self.pick(axis, axis - len(shape)))

    def affine(self, x: str, shape: Shape, axis: int, _: int) -> tuple[str, Shape]:
        sizes = [shape[axis] or 1] + [1] * (len(shape) - axis - 1)
        k = self.pick(0.0, 1.0, 3.0, -0.5, None)
        k = self.rng.uniform(0.5, 2, sizes) if k is None else k
        op_type = self.pick("Add", "Mul", "Sub", "Max", "Min", *["Div"] * bool(np.all(k)))
        return self.add(op_type, *((x, k) if op_type == "Div" else self.pick((x, k), (k, x)))), shape

    def unary(self, x: str, shape: Shape, *_: int) -> tuple[str, Shape]:
        return self.add(self.pick("Relu", "Neg", "Identity", "Abs", "Tanh"), x), shape

    def transpose(self, x: str, shape: Shape, *_: int) -> tuple[str, Shape]:
        perm = self.draw(st.permutations(range(len(shape))))
        return self.add("Transpose", x, perm=perm), [shape[axis] for axis in perm]

    def view(self, x: str, shape: Shape, axis: int, spelt: int) -> tuple[str, Shape]:
        if shape[axis] == 1 and len(shape) > 1:
            return self.add("Squeeze", x, [spelt]), shape[:axis] + shape[axis + 1 :]
        return self.add("Unsqueeze", x, [axis]), [*shape[:axis], 1, *shape[axis:]]

    def reshape(self, x: str, shape: Shape, axis: int, _: int) -> tuple[str, Shape]:
        rest = None if None in shape[axis:] else int(np.prod(shape[axis:]))
        tail = [2, -1] if rest and rest % 2 == 0 and self.pick(True, False) else [-1]
        sizes = self.add("Shape", x)
        head = [self.add("Unsqueeze", self.add("Gather", sizes, index), [0]) for index in range(axis)]
        target = self.pick([0] * axis + tail, self.add("Concat", *head, tail, axis=0))
        return self.add("Reshape", x, target), shape[:axis] + tail[:-1] + [rest and rest // len(tail)]

    def slice(self, x: str, shape: Shape, axis: int, spelt: int) -> tuple[str, Shape]:
        start, end, step = self.pick((0, 2**63 - 1, 1), (0, 2, 1), (0, 9, 2), (-2, 9, 1), (-1, -(2**62), -1), (1, 3, 1))
        size = shape[axis] and len(range(shape[axis])[start:end:step])
        if size == 0 or (size is None and start == 1):
            return x, shape
        return self.add("Slice", x, [start], [end], [spelt], [step]), [*shape[:axis], size, *shape[axis + 1 :]]

    def join(self, x: str, shape: Shape, axis: int, spelt: int) -> tuple[str, Shape]:
        shape[axis] = shape[axis] and shape[axis] * 2
        return self.add("Concat", x, self.pick(x, self.add("Neg", x)), axis=spelt), shape

    def conv(self, x: str, shape: Shape, *_: int) -> tuple[str, Shape]:
        if len(shape) in (3, 4) and shape[1]:
            spatial, size = len(shape) - 2, self.pick(1, 3)
            weight, pads = self.rng.uniform(-0.5, 0.5, [2, shape[1], *[size] * spatial]), [size // 2] * spatial
            if self.pick(True, False):
                return self.add("Conv", self.add("Pad", x, [0, 0, *pads] * 2), weight), [shape[0], 2, *shape[2:]]
            return self.add("Conv", x, weight, pads=pads * 2), [shape[0], 2, *shape[2:]]
        if shape[-1]:
            return self.add("MatMul", x, self.rng.uniform(-0.5, 0.5, (shape[-1], 3))), [*shape[:-1], 3]
        return x, shape

    def sum(self, x: str, shape: Shape, axis: int, spelt: int) -> tuple[str, Shape]:
        keeps = int(len(shape) == 1 or self.pick(True, False))
        return self.add("ReduceSum", x, [spelt], keepdims=keeps), shape[:axis] + [1] * keeps + shape[axis + 1 :]


def assert_written_shapes_are_true(model: onnx.ModelProto) -> None:
    opened = onnx.ModelProto.FromString(model.SerializeToString())
    opened.graph.output.extend(onnx.ValueInfoProto(name=info.name) for info in model.graph.value_info)
    del opened.graph.value_info[:]
    runner = session(opened)
    for feed in feeds(model):
        sizes: dict[str, int] = {}
        for info, array in zip(model.graph.value_info, runner.run(None, feed)[len(model.graph.output) :], strict=True):
            for dim, size in zip(info.type.tensor_type.shape.dim, array.shape, strict=True):
                assert size == (sizes.setdefault(dim.dim_param, size) if dim.dim_param else dim.dim_value)


@settings(
    max_examples=int(os.environ.get("ONNXHONE_EXAMPLES", 150)),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(st.data())
def test_random_graphs_keep_their_outputs(data: st.DataObject) -> None:
    grower = Grower(data)
    start = grower.pick([None, 2, 4], [None, 3, 1, 4], [1, 2, 3, 2], [None, 6], [2, None, 3])
    grown = [("x", start)]
    for _ in range(data.draw(st.integers(2, 12))):
        grown.append(grower.grow(*grower.pick(grown[-1], grown[-1], grown[-1], grown[len(grown) // 2])))

    def declared(name: str, shape: Any) -> onnx.ValueInfoProto:
        return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)

    outputs = [declared(grower.add("Identity", name), shape) for name, shape in (grown[-1], grower.pick(*grown))]
    inputs = [declared("x", [size or "N" for size in start])]
    graph = onnx.helper.make_graph(grower.nodes, "g", inputs, outputs, grower.constants)
    opset = onnx.helper.make_opsetid("", grower.pick(13, 18, 21))
    assert_written_shapes_are_true(simplified(onnx.helper.make_model(graph, opset_imports=[opset], ir_version=10))[0])
