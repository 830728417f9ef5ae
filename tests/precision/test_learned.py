"""Quantization-aware exports keep their scales, and get integer weights and kernels."""

import numpy as np
import onnx
import pytest
from networks import Net, kernels, noise, relative_error

import onnxhone

pytestmark = pytest.mark.usefixtures("brief_timing")
SCALES = (0.031, 0.017, 0.023, 0.011)


def rounded(net, x, scale, zero, **axis):
    return net.op("DequantizeLinear", net.op("QuantizeLinear", x, scale, zero, **axis), scale, zero, **axis)


def weight(net, *shape):
    floats = net.random(*shape, scale=np.prod(shape[1:]) ** -0.5)
    scales = np.abs(floats).reshape(len(floats), -1).max(1) / 127
    return rounded(net, floats, scales, np.zeros(len(floats), np.int8), axis=0)


def conv(net, x, normalized):
    x = net.op("Conv", x, weight(net, 32, 32, 3, 3), net.random(32, scale=0.1), pads=[1] * 4)
    statistics = net.random(32), net.random(32, scale=0.2), net.random(32, scale=0.2), 1 + np.abs(net.random(32))
    return net.op("BatchNormalization", x, *statistics) if normalized else x


def trained(signed):
    """Signed codes come with unfolded batch norms, as NVIDIA's toolkit writes them. Unsigned ones are PyTorch's."""
    net = Net(opset=13)
    grids = [(np.float32(scale), np.int8(0) if signed else np.uint8(128 * (scale > 0.03))) for scale in SCALES]
    x = rounded(net, net.input("x", ["n", 32, 4, 4]), *grids[0])
    x = rounded(net, net.op("Relu", conv(net, x, signed)), *grids[1])
    inner = rounded(net, net.op("Relu", conv(net, x, signed)), *grids[2])
    x = net.op("Flatten", net.op("Relu", net.op("Add", conv(net, inner, signed), x)))
    net.op("Gemm", rounded(net, x, *grids[3]), weight(net, 16, 512), net.random(16), transB=1, name="y")
    return net.model(y=["n", 16])


def as_pytorch_trains_it():
    """The weight is scaled by the batch norm's gain and the result divided again; codes keep to seven bits."""
    net = Net(opset=13)

    def seven_bits(x, scale, zero):
        grid = np.float32(scale), np.uint8(zero)
        return net.op("DequantizeLinear", net.op("Clip", net.op("QuantizeLinear", x, *grid), "", np.uint8(127)), *grid)

    x = net.op("MaxPool", seven_bits(net.input("x", ["n", 32, 8, 8]), 0.05, 64), kernel_shape=[2, 2])
    x = net.op("Div", conv(net, x, False), 1 + np.abs(net.random(32, 1, 1)))
    x = net.op("BatchNormalization", x, *1 + np.abs(net.random(4, 32, scale=0.2)))
    net.op("Identity", seven_bits(net.op("Relu", x), 0.03, 0), name="y")
    return net.model(y=["n", 32, 7, 7])


def constants(path):
    return [onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer]


@pytest.mark.parametrize("target", ["ort", "ort-vnni"])
@pytest.mark.parametrize("signed", [False, True])
def test_the_layers_run_on_integers(tmp_path, signed, target):
    model = trained(signed)
    result = onnxhone.convert(model, tmp_path / "a.onnx", to="int8", data=noise(model), target=target)
    assert result.ok and result.size < 0.32 and "every layer stayed in fp32" not in result.notes
    assert relative_error(model, result.path, noise(model)) < 0.03
    ran = kernels(result.path)
    assert ran["QLinearConv"] == 2 and ran["MatMulInteger"] == 1
    assert set(np.float32(SCALES)) <= {array[()] for array in constants(result.path) if not array.ndim}


def test_a_layer_that_is_newly_fused_cannot_saturate(tmp_path):
    result = onnxhone.convert(trained(signed=True), tmp_path / "a.onnx", to="int8", check=False)
    assert sorted(array.dtype.name for array in constants(result.path) if array.size > 4096) == ["int8", *["uint8"] * 3]


def test_seven_bit_activations_keep_the_faster_signed_weights(tmp_path):
    model = as_pytorch_trains_it()
    result = onnxhone.convert(model, tmp_path / "a.onnx", to="int8", check=False)
    assert kernels(result.path)["QLinearConv"] and relative_error(model, result.path, noise(model)) < 0.002
    assert [array.dtype for array in constants(result.path) if array.size > 4096] == [np.int8]


def test_kernels_that_cost_too_much_agreement_are_left_out(tmp_path):
    model = trained(signed=True)
    options = {
        "to": "int8",
        "data": noise(model),
        "task": lambda expected, got: float(np.allclose(expected, got, 0, 1e-5)),
    }
    result = onnxhone.convert(model, tmp_path / "a.onnx", **options)
    assert result.ok and result.size < 0.32 and not result.plan.settings.fuse_learned
    again = onnxhone.convert(model, tmp_path / "b.onnx", plan=result.plan_path, **options)
    assert again.path.read_bytes() == result.path.read_bytes()


@pytest.mark.parametrize("to", ["int8-weights", "fp16"])
def test_other_variants_store_the_codes(tmp_path, to):
    model = trained(signed=False)
    result = onnxhone.convert(model, tmp_path / "a.onnx", to=to, check=False)
    assert result.size < 0.32 and relative_error(model, result.path, noise(model)) < 0.03
