import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from networks import Net, forms, kernels, noise, operators, relative_error, residual_cnn, session

import onnxhone


def static(model, tmp_path, **options):
    return onnxhone.convert(model, tmp_path / "out.onnx", **{"to": "int8-static", "data": noise(model), **options})


@pytest.mark.parametrize("activation", ["Relu", "HardSwish", "LeakyRelu", "Sigmoid"])
def test_a_residual_network_runs_on_integer_kernels_throughout(tmp_path, activation):
    model = residual_cnn(activation=activation)
    result = static(model, tmp_path, search=False)
    ran = kernels(result.path)
    assert (ran["QLinearConv"], ran["QuantizeLinear"], ran["DequantizeLinear"]) == (4, 1, 1)
    assert not {"Conv", "Add", "Relu", "MaxPool", activation} & set(ran)
    assert result.integer_layers == 4
    assert relative_error(model, result.path, noise(model, seed=2)) < 0.06
    assert result.size < 0.3


@pytest.mark.parametrize(
    "options",
    [
        {"format": "qoperator"},
        {"weight_type": "uint8"},
        {"activation_type": "int8"},
        {"per_channel": False},
        {"calibration": "mse"},
        {"calibration": "percentile"},
        {"target": "ort-vnni"},
        {"target": "portable"},
    ],
)
@pytest.mark.parametrize("to", ["int8-static", "int8"])
def test_each_setting_gives_the_answers(tmp_path, options, to):
    net = Net()
    x = net.op("Relu", net.conv(net.input("x", ["n", 32, 8, 8]), 32, 64))
    x = net.op("Flatten", net.op("GlobalAveragePool", net.conv(x, 64, 64)))
    net.linear(net.op("Tanh", net.linear(x, 64, 256)), 256, 8, name="y")
    model = net.model(y=["n", 8])
    result = static(model, tmp_path, to=to, search=False, **options)
    assert result.verdict == "pass", result.reason
    saturates_here = options.get("target") == "ort-vnni"  # On a CPU without VNNI, where only the verdict avoids that.
    assert (
        result.agreement > 0.995 if saturates_here else relative_error(model, result.path, noise(model, 24, 2)) < 0.055
    )
    assert result.integer_layers == 4 if to == "int8-static" else result.integer_layers >= 2


def test_the_settings_shape_the_file(tmp_path):
    model = residual_cnn()
    assert operators(static(model, tmp_path, format="qoperator").path)["QLinearConv"] == 4

    def stored(**options):
        tensors = onnx.load(static(model, tmp_path, search=False, **options).path).graph.initializer
        return [onnx.numpy_helper.to_array(tensor) for tensor in tensors]

    assert {array.dtype.name for array in stored(weight_type="uint8") if array.ndim == 4} == {"uint8"}
    assert not any(array.dtype == np.uint8 for array in stored(activation_type="int8"))
    assert not any(array.dtype == np.float32 and array.size > 1 for array in stored(per_channel=False))
    assert max(np.abs(array).max() for array in stored() if array.ndim == 4) == 64
    assert max(np.abs(array).max() for array in stored(target="ort-arm64") if array.ndim == 4) == 127


@pytest.mark.parametrize("shape", [[2, 5, 64], ["n", "tokens", 64], ["n", 64]])
def test_static_products_fuse_whatever_their_shape(tmp_path, shape):
    net = Net()
    net.linear(net.input("x", shape), 64, 48, name="y")
    result = static(net.model(y=[*shape[:-1], 48]), tmp_path)
    ran = kernels(result.path)
    assert ran["QGemm"] + ran["MatMulIntegerToFloat"] == 1
    assert not ran["Gemm"] + ran["MatMul"]


def test_a_static_product_before_a_residual_stays_on_its_kernel(tmp_path):
    net = Net()
    net.op("Add", net.op("MatMul", net.input("x", [4, 64]), net.random(64, 64)), "x", name="y")
    assert static(net.model(y=[4, 64]), tmp_path).integer_layers == 1


def test_an_excluded_layer_between_integer_ones_really_runs_in_float(tmp_path):
    net = Net()
    x = net.op("Relu", net.conv(net.input("x", [1, 32, 8, 8]), 32, 32))
    net.conv(net.op("Relu", net.conv(x, 32, 32, name="Middle")), 32, 32, name="y")
    model = net.model(y=[1, 32, 8, 8])
    result = static(model, tmp_path, exclude="*middle")
    assert kernels(result.path)["QLinearConv"] == 2
    assert result.plan.layers["Middle"].reason == "excluded by '*middle'"
    assert model.graph.initializer[2].raw_data in [
        tensor.raw_data for tensor in onnx.load(result.path).graph.initializer
    ]


def test_an_excluded_operator_without_weights_stays_in_float(tmp_path):
    net = Net()
    x = net.conv(net.input("x", [1, 32, 8, 8]), 32, 32)
    net.conv(net.op("Mul", x, net.op("Sigmoid", x)), 32, 32, name="y")
    for exclude, integer in [((), 1), (["Sigmoid", "LSTM"], 0)]:
        ran = kernels(static(net.model(y=[1, 32, 8, 8]), tmp_path, exclude=exclude, search=False).path)
        assert (ran["QLinearConv"], ran["QLinearSigmoid"], ran["QLinearMul"]) == (2, integer, integer)


def test_a_decode_tail_keeps_small_scores_beside_large_boxes(tmp_path):
    net = Net()
    features = net.op("Relu", net.conv(net.input("x", [1, 32, 8, 8]), 32, 32))
    boxes = net.op("Mul", net.op("Add", net.conv(features, 32, 4), net.random(1, 4, 8, 8)), np.float32(300))
    net.op("Concat", boxes, net.op("Sigmoid", net.conv(features, 32, 2)), axis=1, name="y")
    model = net.model(y=[1, 6, 8, 8])
    result = static(model, tmp_path, search=False)
    assert not {"QLinearConcat", "QLinearSigmoid", "QLinearMul"} & set(kernels(result.path))
    assert [output.outputs for output in result.measurements[0].outputs] == ["y[:,0:4]", "y[:,4:6]"]
    assert result.agreement > 0.998


@pytest.mark.parametrize(("activation", "form"), [("Relu", "int8-static"), ("Tanh", "int8-static, smoothed")])
@pytest.mark.parametrize("format", ["qdq", "qoperator"])
def test_uneven_channels_stay_on_integer_kernels(tmp_path, activation, form, format):
    """A Relu lets the weights on either side even them out; otherwise each channel gets its own grid."""
    net = Net()
    gains = np.geomspace(0.01, 1, 32) * (1 if activation == "Relu" else 0.5)
    x = net.op(activation, net.conv(net.input("x", [1, 32, 8, 8]), 32, 32, gains=gains, name="uneven"))
    x = net.op("Conv", x, net.random(32, 32, 1, 1, scale=0.2) / np.float32(gains)[:, None, None], name="y")
    model = net.model(y=[1, 32, 8, 8])
    result = static(model, tmp_path, format=format, min_agreement=0.997)
    assert set(forms(result).values()) == {form}
    assert kernels(result.path)["QLinearConv"] == 2
    assert relative_error(model, result.path, noise(model, seed=2)) < 0.05


def test_an_old_opset_rises_only_as_far_as_needed(tmp_path):
    model = residual_cnn(opset=11)
    written = onnx.load(static(model, tmp_path).path)
    assert (written.opset_import[0].version, written.ir_version) == (13, 7)
    assert onnx.load(static(model, tmp_path, to="int8-weights").path).opset_import[0].version == 11
    capped = static(model, tmp_path, to="int8", opset=11)
    assert onnx.load(capped.path).opset_import[0].version == 11
    assert set(forms(capped).values()) == {"int8-weights"}
    with pytest.raises(onnxhone.OnnxhoneError, match="DequantizeLinear"):
        static(model, tmp_path, opset=11)


WORST_CASE = """
import sys, numpy as np, onnxruntime
for path in sys.argv[1:]:
    session = onnxruntime.InferenceSession(path)
    print(session.run(None, {"x": np.ones(session.get_inputs()[0].shape, np.float32)})[0].mean())
"""


@pytest.mark.skipif(not shutil.which("valgrind"), reason="valgrind hides VNNI from the runtime")
def test_the_largest_products_do_not_saturate_without_vnni(tmp_path):
    paths = []
    for to, op_type, shape, weight in [
        ("int8-static", "Conv", [1, 64, 4, 4], (64, 64, 1, 1)),
        ("int8-static", "MatMul", [4, 64], (64, 32)),
        ("int8-dynamic", "MatMul", [4, 64], (64, 32)),
    ]:
        net = Net()
        net.op(op_type, net.input("x", shape), np.ones(weight, np.float32), name="y")
        data = [{"x": np.random.default_rng(seed).random(shape, np.float32) ** (seed % 2)} for seed in range(16)]
        result = onnxhone.convert(
            net.model(y=[shape[0], weight[1], *shape[2:]]), tmp_path / f"{len(paths)}.onnx", to=to, data=data
        )
        assert result.integer_layers == 1
        paths.append(result.path)
    command = ["valgrind", "-q", "--tool=none", sys.executable, "-c", WORST_CASE, *paths]
    sums = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert list(map(float, sums)) == pytest.approx([64] * 3, rel=0.01)


def test_a_head_that_no_sample_triggered_can_still_fire(tmp_path):
    net, weight = Net(), np.full((4, 32, 1, 1), 0.4, np.float32)
    logits = net.op("Conv", net.input("x", [1, 32, 8, 8]), weight, np.full(4, -10, np.float32))
    net.op("Sigmoid", net.op("Reshape", logits, np.array([1, 4, 64])), name="y")
    background = [{"x": np.random.default_rng(seed).random((1, 32, 8, 8), np.float32) ** 3} for seed in range(16)]
    result = static(net.model(y=[1, 4, 64]), tmp_path, data=background, search=False, check=False)
    (scores,) = session(result.path).run(None, {"x": np.ones((1, 32, 8, 8), np.float32)})
    assert scores == pytest.approx(1 / (1 + np.exp(-2.8)), abs=0.02)


def test_a_residual_streams_channels_are_evened_out_together(tmp_path):
    net, gains = Net(), np.geomspace(0.01, 1, 32, dtype="f")

    def reading(x, **options):
        return net.op("Conv", x, net.random(32, 32, 1, 1, scale=0.2) / gains[:, None, None], **options)

    stream = net.op("Relu", net.conv(net.input("x", [1, 32, 8, 8]), 32, 32, gains=gains))
    reading(
        net.op("Relu", net.op("Add", net.conv(net.op("Relu", reading(stream)), 32, 32, gains=gains), stream)), name="y"
    )
    model = net.model(y=[1, 32, 8, 8])
    result = static(model, tmp_path, search=False)
    assert kernels(result.path)["QLinearAdd"] == 1
    assert relative_error(model, result.path, noise(model, seed=2)) < 0.06


@pytest.mark.parametrize("clamp", [("Max", -0.4), ("Min", 0.5), ("Clip", -0.3, 0.7)])
def test_a_clamp_around_zero_is_left_to_the_range(tmp_path, clamp):
    net, (op_type, *bounds) = Net(), clamp
    x = net.op("LeakyRelu", net.conv(net.input("x", [1, 32, 8, 8]), 32, 32), alpha=0.2)
    net.conv(net.op(op_type, x, *np.float32(bounds)), 32, 32, name="y")
    model = net.model(y=[1, 32, 8, 8])
    result = static(model, tmp_path, search=False)
    ran = kernels(result.path)
    assert (ran["QLinearLeakyRelu"], ran["QuantizeLinear"], ran[op_type]) == (1, 1, 0)
    assert relative_error(model, result.path, noise(model, seed=2)) < 0.04


@pytest.mark.parametrize("target", ["ort", "openvino", "opencv"])
def test_a_static_product_smooths_uneven_inputs(tmp_path, target):
    net, gains = Net(), np.geomspace(0.01, 1, 64, dtype="f")
    net.op("MatMul", net.input("x", [1, 16, 64]), net.random(64, 64) / gains[:, None], name="y")
    model = net.model(y=[1, 16, 64])
    feeds = [{"x": feed["x"] * gains} for feed in noise(model, 48)]
    result = static(model, tmp_path, data=feeds, target=target)
    assert forms(result) == {"y": "int8-static, smoothed"}
    assert result.agreement > 0.998


def test_after_a_transpose_channels_are_evened_out_without_a_q_for_each(tmp_path):
    net, gains = Net(), np.geomspace(0.01, 1, 32, dtype="f")
    x = net.op("Transpose", net.input("x", [1, 8, 8, 32]), perm=[0, 3, 1, 2])
    net.op("Conv", x, net.random(32, 32, 1, 1) / gains[:, None, None], name="y")
    model = net.model(y=[1, 32, 8, 8])
    result = static(model, tmp_path, data=[{"x": feed["x"] * gains} for feed in noise(model)])
    assert forms(result) == {"y": "int8-static, smoothed"} and result.agreement > 0.998
    assert not any(node.attribute for node in onnx.load(result.path).graph.node if node.op_type == "QuantizeLinear")


@pytest.mark.parametrize("format", ["qdq", "qoperator"])
def test_after_an_integer_convolution_no_q_is_per_channel_on_the_last_axis(tmp_path, format):
    net, gains = Net(), np.geomspace(0.005, 0.5, 32)
    x = net.conv(net.input("x", [1, 32, 8, 8]), 32, 32, gains=gains, name="uneven")
    x = net.op("Mul", x, net.op("Sigmoid", x))
    net.op("Conv", x, net.random(32, 32, 1, 1, scale=0.2) / np.float32(gains)[:, None, None], name="y")
    result = static(net.model(y=[1, 32, 8, 8]), tmp_path, format=format, min_agreement=0.997)
    assert forms(result)["y"] == "int8-static, smoothed" and kernels(result.path)["QLinearConv"] == 2
    quantizers = [
        node for node in onnx.load(tmp_path / "optimized.onnx").graph.node if node.op_type == "QuantizeLinear"
    ]
    assert 3 not in [each.i for node in quantizers for each in node.attribute if each.name == "axis"]


def test_a_random_output_gets_no_static_ranges_unasked(tmp_path):
    net = Net()
    x = net.input("x", [1, 64, 16, 16])
    net.conv(net.conv(net.op("Add", x, net.op("RandomNormalLike", x)), 64, 64), 64, 64, name="y")
    result = static(net.model(y=[1, 64, 16, 16]), tmp_path, to="int8")
    assert (result.verdict, set(forms(result).values())) == ("unverified", {"int8-weights"})
