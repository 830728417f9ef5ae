"""Small seeded networks with realistic structure, and ways to run them."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper


class Net:
    """Builds a graph one call a node. Arrays among the inputs become initializers."""

    def __init__(self, seed=0, opset=17):
        self.rng, self.opset = np.random.default_rng(seed), opset
        self.nodes, self.weights, self.inputs = [], [], []

    def input(self, name, shape, dtype=np.float32):
        self.inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape))
        return name

    def constant(self, array):
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def random(self, *shape, scale=1.0):
        return (self.rng.standard_normal(shape) * scale).astype(np.float32)

    def op(self, op_type, *inputs, name=None, **attributes):
        name = name or f"{op_type.lower()}{len(self.nodes)}"
        inputs = [item if isinstance(item, str) else self.constant(item) for item in inputs]
        self.nodes.append(helper.make_node(op_type, inputs, [name], name=f"/{name}", **attributes))
        return name

    def conv(self, x, inputs, outputs, kernel=3, group=1, gains=1, name=None):
        weight = self.random(outputs, inputs // group, kernel, kernel, scale=(inputs // group * kernel**2) ** -0.5)
        weight *= np.float32(gains).reshape(-1, 1, 1, 1)
        bias = self.random(outputs, scale=0.1) * np.float32(gains)
        return self.op(
            "Conv", x, weight, bias, kernel_shape=[kernel] * 2, pads=[kernel // 2] * 4, group=group, name=name
        )

    def linear(self, x, inputs, outputs, name=None):
        product = self.op(
            "MatMul", x, self.random(inputs, outputs, scale=inputs**-0.5), name=name and f"{name}_product"
        )
        return self.op("Add", product, self.random(outputs, scale=0.1), name=name)

    def model(self, **outputs):
        """Each keyword names an output and gives its shape."""
        declared = [
            helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in outputs.items()
        ]
        graph = helper.make_graph(self.nodes, "net", self.inputs, declared, self.weights)
        opsets = [helper.make_opsetid("", self.opset)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=helper.find_min_ir_version_for(opsets))
        model.doc_string = "a test network"
        helper.set_model_props(model, {"names": "cat, dog"})
        return model


def residual_cnn(opset=17, activation="Relu"):
    net = Net(opset=opset)
    x = net.op(activation, net.conv(net.input("x", ["n", 32, 16, 16]), 32, 64, name="stem"))
    inner = net.op(activation, net.conv(x, 64, 64, name="inner"))
    x = net.op("Relu", net.op("Add", net.conv(inner, 64, 64, name="outer"), x))
    x = net.op("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
    net.conv(x, 64, 32, name="y")
    return net.model(y=["n", 32, 8, 8])


def encoder(opset=17, width=128, vocabulary=300):
    """Token ids and a mask, through one attention block."""
    net = Net(opset=opset)
    ids, mask = (net.input(name, ["batch", "tokens"], np.int64) for name in ("input_ids", "attention_mask"))
    x = net.op("Gather", net.random(vocabulary, width), ids)
    blocked = net.op("Sub", np.float32(1), net.op("Cast", mask, to=onnx.TensorProto.FLOAT))
    bias = net.op("Unsqueeze", net.op("Mul", blocked, np.finfo(np.float32).min), np.array([1]))
    keys = net.op("Transpose", net.op("Tanh", net.linear(x, width, width)), perm=[0, 2, 1])
    scores = net.op("Mul", net.op("MatMul", x, keys), np.float32(width**-0.5))
    x = net.op("Add", x, net.op("MatMul", net.op("Softmax", net.op("Add", scores, bias)), x))
    x = net.op("LayerNormalization", x, 1 + net.random(width, scale=0.1), net.random(width, scale=0.1))
    hidden = net.op("Relu", net.linear(x, width, 4 * width, name="up"))
    net.linear(hidden, 4 * width, width, name="last_hidden_state")
    return net.model(last_hidden_state=["batch", "tokens", width])


def pair_scorer(layers=2):
    """Two sequences whose axes share their names, each averaged over its own length."""
    net, means = Net(), []
    for name in ("query", "passage"):
        x = net.op("Relu", net.linear(net.input(name, ["batch", "tokens", 32]), 32, 64))
        length = net.op("Cast", net.op("Shape", name, start=1, end=2), to=onnx.TensorProto.FLOAT)
        means.append(net.op("Div", net.op("ReduceSum", x, np.array([1]), keepdims=0), length))
    x = net.op("Mul", *means)
    for _ in range(layers - 1):
        x = net.op("Relu", net.linear(x, 64, 64))
    net.linear(x, 64, 64, name="y")
    return net.model(y=["batch", 64])


def noise(model, count=24, seed=1, size=2):
    """Normal feeds for the model's float inputs, with `size` for each dynamic dimension."""
    rng = np.random.default_rng(seed)
    shapes = {v.name: [dim.dim_value or size for dim in v.type.tensor_type.shape.dim] for v in model.graph.input}
    return [{name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()} for _ in range(count)]


def sentences(count=32, seed=1, vocabulary=300):
    rng = np.random.default_rng(seed)
    rows = [rng.integers(1, vocabulary, (1, rng.integers(8, 24))) for _ in range(count)]
    return [{"input_ids": ids, "attention_mask": np.ones_like(ids)} for ids in rows]


def session(model, optimized_to=None):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.optimized_model_filepath = str(optimized_to or "")
    return onnxruntime.InferenceSession(
        model.SerializeToString() if isinstance(model, onnx.ModelProto) else model, options
    )


def kernels(path):
    """The operators of ONNX Runtime's optimized graph."""
    optimized = path.with_name("optimized.onnx")
    session(path, optimized)
    return operators(optimized)


def operators(path):
    return Counter(node.op_type for node in onnx.load(path).graph.node)


def relative_error(original, variant, feeds):
    """Of the worst output, over all the feeds."""
    sides = [[model.run(None, feed) for feed in feeds] for model in (session(original), session(variant))]
    expected, got = (
        [np.concatenate([a.ravel() for a in output]) for output in zip(*side, strict=True)] for side in sides
    )
    return max(np.linalg.norm(a - b.astype(float)) / np.linalg.norm(a) for a, b in zip(expected, got, strict=True))


def forms(result):
    return {key: str(layer.form) for key, layer in result.plan.layers.items()}


def decoder(forgetful=False, width=64, vocabulary=300):
    """Attention over a key/value cache. A forgetful one is the same only while that is empty."""
    net = Net()
    ids = net.input("input_ids", ["batch", "tokens"], np.int64)
    mask = net.input("attention_mask", ["batch", "total"], np.int64)
    past = net.input("past_key_values.0.key", ["batch", "past", width])
    x = net.op("Gather", net.random(vocabulary, width), ids)
    past = net.op("Mul", past, np.float32(not forgetful))
    keys = net.op("Concat", past, net.linear(x, width, width), axis=1, name="present.0.key")
    scores = net.op("MatMul", net.op("Mul", x, np.float32(0.1)), net.op("Transpose", keys, perm=[0, 2, 1]))
    bias = net.op("Unsqueeze", net.op("Log", net.op("Cast", mask, to=onnx.TensorProto.FLOAT)), np.array([1]))
    net.op("MatMul", net.op("Softmax", net.op("Add", scores, bias)), keys, name="hidden")
    return net.model(hidden=["batch", "tokens", width], **{keys: ["batch", "total", width]})
