import subprocess
import sys

import numpy as np
import onnx
import pytest
from networks import Net, encoder, forms, noise, operators, relative_error, residual_cnn, sentences, session
from onnx.reference import ReferenceEvaluator

import onnxhone

FLOAT, HALF = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16


def half(model, tmp_path, **options):
    return onnxhone.convert(model, tmp_path / "half.onnx", to="fp16", **options)


def true_half_error(model, path, feed):
    """NumPy computes fp16 in fp16, which ONNX Runtime's CPU does not."""
    (expected,), (got,) = session(model).run(None, feed), ReferenceEvaluator(str(path)).run(None, feed)
    return np.linalg.norm(expected - got) / np.linalg.norm(expected)


def interface(path):
    graph = onnx.load(path).graph
    return [value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)]


def test_casts_stand_only_at_the_interface(tmp_path):
    model = residual_cnn()
    result = half(model, tmp_path, data=noise(model))
    assert (result.verdict, operators(result.path)["Cast"], interface(result.path)) == ("pass", 2, [FLOAT, FLOAT])
    assert result.size < 0.51
    assert any("GPU" in note for note in result.notes)


def test_io_types_and_back(tmp_path):
    model = residual_cnn()
    result = half(model, tmp_path, data=noise(model), io_types="fp16")
    assert (result.verdict, operators(result.path)["Cast"], interface(result.path)) == ("pass", 0, [HALF, HALF])
    wide = onnxhone.convert(result.path, tmp_path / "wide.onnx", to="fp32", io_types="fp32")
    assert (operators(wide.path)["Cast"], interface(wide.path)) == (0, [FLOAT, FLOAT])
    assert relative_error(model, wide.path, noise(model)) < 0.001


@pytest.mark.parametrize("io_types", ["keep", "fp16"])
@pytest.mark.parametrize("to", ["slim", "fp32", "fp16", "int8", "int8-weights"])
def test_every_variant_takes_a_half_model(tmp_path, to, io_types):
    model = residual_cnn()
    source = half(model, tmp_path, io_types=io_types).path
    data = [{"x": feed["x"].astype(np.float16 if io_types == "fp16" else np.float32)} for feed in noise(model)]
    result = onnxhone.convert(source, tmp_path / "out.onnx", to=to, data=data)
    assert result.verdict == "pass"
    assert interface(result.path) == interface(source)
    assert result.size == pytest.approx({"fp32": 2, "int8": 0.53, "int8-weights": 0.53}.get(to, 1), abs=0.05)


@pytest.mark.parametrize("data", [None, sentences()], ids=["no data", "data"])
def test_a_mask_is_half_and_a_fully_masked_row_is_unchanged(tmp_path, data):
    model = encoder()
    result = half(model, tmp_path, data=data)
    assert {form for key, form in forms(result).items() if key.startswith("softmax")} == {"fp16"}
    feed = {"input_ids": np.array([[5, 6, 7], [8, 9, 1]]), "attention_mask": np.array([[1, 1, 0], [0, 0, 0]])}
    assert true_half_error(model, result.path, feed) < 0.005
    assert relative_error(model, result.path, [feed]) < 0.005


def test_measured_overflow_stays_in_fp32(tmp_path):
    net = Net()
    large = net.op("MatMul", net.input("x", [4, 64]), net.random(64, 64, scale=100), name="large")
    net.linear(net.op("Tanh", net.op("MatMul", large, net.random(64, 64, scale=3e-4))), 64, 64, name="y")
    model = net.model(y=[4, 64])
    data = [{"x": feed["x"] * 100} for feed in noise(model)]
    result = half(model, tmp_path, data=data)
    assert forms(result)["large"] == "fp16-weights"
    assert "too near the limit" in result.plan.layers["large"].reason
    assert true_half_error(model, result.path, data[0]) < 0.02


def test_the_verdict_sees_overflow_that_the_cpu_hides(tmp_path):
    net = Net()
    product = net.op("MatMul", net.input("x", [4, 64]), net.random(64, 64, scale=100))
    net.op("MatMul", net.op("Relu", product), net.random(64, 64, scale=1e-3), name="y")
    model = net.model(y=[4, 64])
    result = half(model, tmp_path, data=noise(model), test_data=[{"x": feed["x"] * 300} for feed in noise(model)])
    assert result.verdict == "fail"


def test_the_search_finds_a_loss_of_digits_that_no_range_shows(tmp_path):
    net = Net()
    offsets = np.full(64, 2000, np.float32)
    shifted = net.op("Relu", net.op("Add", net.op("Tanh", net.linear(net.input("x", [1, 4, 64]), 64, 64)), offsets))
    net.linear(net.op("Tanh", net.op("Sub", shifted, offsets)), 64, 64, name="y")
    model = net.model(y=[1, 4, 64])
    result = half(model, tmp_path, data=noise(model))
    assert true_half_error(model, result.path, noise(model, seed=2)[0]) < 0.01
    assert result.size < 0.6


def structural_hazards():
    def rms_norm(net, x):
        large = net.op("Mul", x, np.float32(900))
        squares = net.op("ReduceMean", net.op("Mul", large, large), axes=[-1])
        return net.op("Div", large, net.op("Sqrt", net.op("Add", squares, np.float32(1e-6))))

    def epsilon(net, x):
        return net.op("Log", net.op("Add", net.op("Relu", x), np.float32(1e-10)))

    def angles(net, x):
        return net.op("Sin", net.op("Add", x, np.arange(3000, 3064, dtype=np.float32)))

    def large_constants(net, x):
        return net.op("Div", net.op("Abs", net.op("Mul", x, np.float32(9e4))), np.float32(2e5))

    def index(net, x):
        positions = net.op("Add", net.op("Floor", net.op("Tanh", x)), np.arange(4001, 4065, dtype=np.float32))
        return net.op("Gather", net.random(4100), net.op("Cast", positions, to=onnx.TensorProto.INT64))

    return [rms_norm, epsilon, angles, large_constants, index]


@pytest.mark.parametrize("hazard", structural_hazards(), ids=lambda hazard: hazard.__name__)
def test_structure_alone_protects(tmp_path, hazard):
    net = Net()
    net.linear(hazard(net, net.input("x", [1, 4, 64])), 64, 64, name="y")
    model = net.model(y=[1, 4, 64])
    result = half(model, tmp_path)
    assert result.verdict == "unverified"
    assert true_half_error(model, result.path, noise(model)[0]) < 0.005
    assert HALF in {tensor.data_type for tensor in onnx.load(result.path).graph.initializer}


def test_excluded_neighbours_have_no_casts_between_them(tmp_path):
    model = residual_cnn()
    result = half(model, tmp_path, exclude=["/inner", "/OUTER"])
    nodes = onnx.load(result.path).graph.node
    between = [node.op_type for node in nodes][[node.name for node in nodes].index("/inner") :][:3]
    assert between == ["Conv", "Relu", "Conv"]
    assert forms(result)["inner"] == forms(result)["outer"] == "fp32"


def test_rounding_that_the_model_does_on_purpose_is_kept(tmp_path):
    net = Net()
    rounded = net.op("Cast", net.op("Cast", net.input("x", [4, 64]), to=HALF), to=FLOAT)
    net.op("MatMul", net.op("Sub", rounded, "x"), net.random(64, 64), name="y")
    model = net.model(y=[4, 64])
    assert onnxhone.convert(model, tmp_path / "out.onnx", "int8-weights", noise(model)).verdict == "pass"


@pytest.mark.parametrize("perm", [[1, 0, 2], [1, 2, 0]])
def test_a_time_major_tensor_before_a_product_loads(tmp_path, perm):
    net = Net()
    x = net.op("Transpose", net.input("x", [64, "n", 64]), perm=perm)
    net.op("MatMul", net.op("Tanh", net.op("MatMul", x, net.random(64, 64))), net.random(64, 64), name="y")
    command = [sys.executable, "-c", "import onnxruntime, sys; onnxruntime.InferenceSession(sys.argv[1])"]
    onnx.save(onnxhone.slim(net.model(y=["n", 64, 64]), dtype="fp16"), tmp_path / "half.onnx")
    subprocess.run([*command, tmp_path / "half.onnx"], check=True)  # Apart, since the failure is a crash.


def test_the_sums_of_an_integer_kernel_are_scaled_in_fp32(tmp_path):
    net = Net()
    codes = net.op("QuantizeLinear", net.input("x", ["n", 64]), np.float32(0.02), np.uint8(128))
    sums = net.op("MatMulInteger", codes, np.full((64, 64), 60, np.int8))
    x = net.op("Mul", net.op("Cast", sums, to=onnx.TensorProto.FLOAT), np.float32(1e-3))
    net.linear(x, 64, 256, name="y")
    model = net.model(y=["n", 256])
    assert onnxhone.convert(model, tmp_path / "half.onnx", to="fp16").ok
