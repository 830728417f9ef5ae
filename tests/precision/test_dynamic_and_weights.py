import numpy as np
import onnx
import pytest
from networks import Net, encoder, forms, kernels, noise, operators, relative_error, residual_cnn, sentences
from onnx import helper

import onnxhone


def convert(model, tmp_path, to, **options):
    return onnxhone.convert(model, tmp_path / "out.onnx", to=to, **options)


def large_tensors(path):
    return [tensor for tensor in onnx.load(path).graph.initializer if np.prod(tensor.dims) > 8000]


@pytest.mark.parametrize("data", [None, sentences()], ids=["no data", "data"])
@pytest.mark.parametrize("opset", [17, 18])
def test_dynamic_products_fuse_and_the_mask_stays_in_float(tmp_path, data, opset):
    model = encoder(opset)
    result = convert(model, tmp_path, "int8-dynamic", data=data)
    ran = kernels(result.path)
    assert ran["DynamicQuantizeMatMul"] + ran["MatMulIntegerToFloat"] == result.integer_layers == 3
    assert not ran["MatMulInteger"]
    assert result.verdict == ("pass" if data else "unverified")
    assert result.size < 0.28
    padded = {"input_ids": np.array([[5, 6, 7, 0, 0]]), "attention_mask": np.array([[1, 1, 1, 0, 0]])}
    assert relative_error(model, result.path, [padded, *sentences(seed=2)]) < 0.04


def outlier_tokens(seed):
    rows = np.random.default_rng(seed).standard_normal((1, 16, 64), np.float32)
    rows[:, 0] *= 300
    return {"x": rows}


def test_only_the_layer_with_outlier_tokens_gets_a_scale_per_token(tmp_path):
    net = Net()
    x = net.op("LayerNormalization", net.linear(net.input("x", [1, 16, 64]), 64, 64, name="first"), np.ones(64, "f"))
    net.linear(x, 64, 64, name="y")
    result = convert(net.model(y=[1, 16, 64]), tmp_path, "int8-dynamic", data=list(map(outlier_tokens, range(40))))
    assert forms(result) == {"first_product": "int8-dynamic, per token", "y_product": "int8-dynamic"}
    assert result.verdict == "pass"


def test_outlier_channels_are_smoothed_into_the_weights(tmp_path):
    net = Net()
    gains = np.float32([300, *[1] * 63])
    net.op("MatMul", net.input("x", [1, 16, 64]), net.random(64, 64) / gains[:, None], name="y")
    model = net.model(y=[1, 16, 64])
    result = convert(model, tmp_path, "int8-dynamic", data=[{"x": feed["x"] * gains} for feed in noise(model)])
    assert forms(result) == {"y": "int8-dynamic, smoothed"}
    assert result.agreement > 0.998


def tied(width=64, vocabulary=500):
    net = Net()
    table = net.constant(net.random(vocabulary, width, scale=0.2))
    x = net.op("Gather", table, net.input("input_ids", [1, "tokens"], np.int64))
    x = net.op("LayerNormalization", x, np.geomspace(0.2, 3, width, dtype="f"), 3 * net.random(width))
    net.op("MatMul", x, net.op("Transpose", table), name="y")
    return net.model(y=[1, "tokens", vocabulary])


@pytest.mark.parametrize("to", ["int8", "int8-static", "int8-dynamic", "int8-weights", "int4-weights", "fp16"])
def test_tied_weights_stay_stored_once(tmp_path, to):
    data = [{"input_ids": feed["input_ids"]} for feed in sentences()]
    result = convert(tied(), tmp_path, to, data=data, task="tensor", min_agreement=0.95)
    assert result.verdict == "pass"
    assert len(large_tensors(result.path)) == 1
    assert result.size < (0.52 if to == "fp16" else 0.35)


def recurrent(op_type, gates, hidden=48):
    net = Net()
    weights = [net.random(2, gates * hidden, depth, scale=depth**-0.5) for depth in (32, hidden)]
    x = net.input("x", ["steps", 1, 32])
    net.op(
        op_type, x, *weights, net.random(2, 2 * gates * hidden), hidden_size=hidden, direction="bidirectional", name="y"
    )
    return net.model(y=["steps", 2, 1, hidden])


@pytest.mark.parametrize(
    ("op_type", "gates", "target", "kernel"),
    [("LSTM", 4, "ort", "DynamicQuantizeLSTM"), ("LSTM", 4, "portable", "LSTM"), ("GRU", 3, "ort", "GRU")],
)
def test_recurrent_layers(tmp_path, op_type, gates, target, kernel):
    model = recurrent(op_type, gates)
    result = convert(model, tmp_path, "int8-dynamic", data=noise(model, size=6), target=target)
    assert kernels(result.path)[kernel] == 1
    assert result.agreement > 0.998
    assert result.size < 0.35


def test_layers_inside_a_branch_are_quantized(tmp_path):
    net, branches = Net(), {}
    for side in ("then_branch", "else_branch"):
        product = helper.make_node("MatMul", ["x", net.constant(net.random(128, 128))], [f"{side}_y"])
        result = helper.make_tensor_value_info(f"{side}_y", onnx.TensorProto.FLOAT, [4, 128])
        branches[side] = helper.make_graph([product], side, [], [result])
    total = net.op("ReduceSum", net.input("x", [4, 128]), keepdims=0)
    net.op("If", net.op("Greater", total, np.float32(0)), name="y", **branches)
    model = net.model(y=[4, 128])
    for to, form in [("int8-static", "int8-dynamic"), ("int8-dynamic", "int8-dynamic"), ("fp16", "fp16")]:
        result = convert(model, tmp_path, to, data=noise(model))
        assert forms(result)["then_branch_y"] == forms(result)["else_branch_y"] == form
        assert relative_error(model, result.path, noise(model, seed=2)) < 0.03


@pytest.mark.parametrize(("to", "size", "error"), [("int8-weights", 0.3, 0.02), ("int4-weights", 0.19, 0.25)])
@pytest.mark.parametrize("block_size", [None, 0, 32])
@pytest.mark.parametrize("target", ["ort", "portable"])
@pytest.mark.parametrize("network", [encoder, residual_cnn])
def test_weights_only(tmp_path, to, size, error, block_size, target, network):
    model = network()
    result = convert(model, tmp_path, to, block_size=block_size, target=target, check=False)
    assert result.size < size
    assert relative_error(model, result.path, sentences() if network is encoder else noise(model, 4)) < error
    assert "DequantizeLinear" not in kernels(result.path)
    if target == "portable":
        assert {node.domain for node in onnx.load(result.path).graph.node} == {""}
    elif to == "int4-weights" and network is encoder and block_size != 0:
        assert operators(result.path)["MatMulNBits"] == 3


@pytest.mark.parametrize("target", ["ort", "portable"])
def test_a_depth_that_fills_no_whole_block(tmp_path, target):
    net = Net()
    rows = net.op("Gather", net.random(300, 75), net.input("input_ids", [1, "tokens"], np.int64))
    net.op(
        "Gemm",
        net.op("Squeeze", rows, np.array([0])),
        net.random(40, 75),
        net.random(40),
        transB=1,
        alpha=0.5,
        name="y",
    )
    model = net.model(y=["tokens", 40])
    result = convert(model, tmp_path, "int4-weights", block_size=32, target=target)
    assert set(forms(result).values()) == {"int4-weights"}
    assert relative_error(model, result.path, [{"input_ids": np.arange(-9, 60)[None]}]) < 0.15


def test_a_transposed_convolution_stores_narrow_weights(tmp_path):
    net = Net()
    net.op("ConvTranspose", net.input("x", [1, 32, 4, 4]), net.random(32, 16, 2, 2), strides=[2, 2], group=2, name="y")
    model = net.model(y=[1, 32, 8, 8])
    result = convert(model, tmp_path, "int8", data=noise(model))
    assert forms(result) == {"y": "int8-weights"}
    assert "no integer kernel" in result.plan.layers["y"].reason
    assert relative_error(model, result.path, noise(model, seed=2)) < 0.01


def test_samples_let_weights_make_up_for_each_others_rounding(tmp_path):
    net = Net()
    net.op("MatMul", net.input("x", [32, 128]), net.random(128, 64), name="y")
    model, mixing = net.model(y=[32, 64]), net.random(128, 128) * np.geomspace(0.01, 1, 128, dtype="f")[:, None]
    seen, unseen = ([{"x": feed["x"] @ mixing} for feed in noise(model, 40, seed)] for seed in (1, 2))
    plain, compensated = (
        relative_error(model, convert(model, tmp_path, "int4-weights", data=data, search=False).path, unseen)
        for data in (None, seen)
    )
    assert compensated < 0.6 * plain


@pytest.mark.parametrize("to", ["int8-dynamic", "int4-weights"])
def test_what_all_logits_share_costs_them_no_precision(tmp_path, to):
    net, shared = Net(), np.float32([40] * 4 + [0] * 60)
    table = net.constant(net.random(500, 64, scale=0.3) + shared)
    x = net.op("Tanh", net.op("Sub", net.op("Gather", table, net.input("input_ids", [1, "tokens"], np.int64)), shared))
    net.op("MatMul", x, net.op("Transpose", table), name="logits")
    data = [{"input_ids": feed["input_ids"]} for feed in sentences()]
    result = convert(net.model(logits=[1, "tokens", 500]), tmp_path, to, data=data, search=False, task="classify")
    assert result.agreement > 0.99
    assert len(large_tensors(result.path)) == 1


def test_slow_float_kernels_are_avoided_on_onnx_runtime_only(tmp_path):
    net = Net()
    x = net.op("Add", net.linear(net.input("x", [1, 8, 64]), 64, 64), "x")
    net.op("Softmax", net.op("LayerNormalization", x, net.random(64), net.random(64)), axis=1, name="y")
    model = net.model(y=[1, 8, 64])
    for target, slow in [("ort", 0), ("portable", 1)]:
        path = convert(model, tmp_path, "int8-dynamic", target=target).path
        assert kernels(path)["SkipLayerNormalization"] == kernels(path)["Softmax"] == slow
        assert relative_error(model, path, noise(model)) < 0.02


def test_without_samples_the_slightest_convolutions_keep_16_bits(tmp_path):
    net = Net()
    net.conv(net.op("Relu", net.conv(net.input("x", [1, 3, 8, 8]), 3, 64, name="stem")), 64, 128, name="y")
    result = onnxhone.convert(net.model(y=[1, 128, 8, 8]), tmp_path / "out.onnx", "int8")
    assert forms(result) == {"stem": "fp16-weights", "y": "int8-weights"}
    assert result.size < 0.27
