"""Variants on the real runtimes."""

from contextlib import nullcontext

import networks
import numpy as np
import onnx
import onnxruntime_extensions as extensions
import pytest
from networks import Net, noise, operators

import onnxhone
from onnxhone.targets.ort import RuntimeFailure
from onnxhone.targets.table import TARGETS


def test_a_cnn_is_judged_where_it_ships(target, tmp_path):
    model = networks.residual_cnn()
    built = onnxhone.build(model, tmp_path, ["fp16", "int8-static"], noise(model), target=target)
    for variant in built.variants:
        (found,) = variant.measurements
        assert (variant.verdict, found.target) == ("pass", target), variant.reason
        assert found.runtime.startswith(f"{TARGETS[target].runtime.title} ") and found.runtime[-1].isdigit()
        assert variant.agreement > 0.995 and variant.speedup > 0
    assert built.variants[1].size < 0.3 and operators(built.variants[1].path)["QuantizeLinear"] >= 5


def test_an_encoder_is_verified_on_each_target_in_forms_that_all_take(web, tmp_path):
    names = ["opencv", "openvino", "web"]
    result = onnxhone.convert(networks.encoder(), tmp_path / "m.onnx", "int8", networks.sentences(), target=names)
    assert [(found.target, found.verdict) for found in result.measurements] == [(name, "pass") for name in names]
    assert result.size < 0.3 and not operators(result.path)["MatMulInteger"]


def test_weights_in_a_data_file_reach_the_runtime(target, tmp_path):
    model = networks.residual_cnn()
    onnx.save(networks.residual_cnn(), tmp_path / "m.onnx", save_as_external_data=True, location="weights.bin")
    (feed,) = noise(model, 1)
    (inspected,) = onnxhone.inspect(tmp_path / "m.onnx", target=target)
    is_rejected = "external data" in [finding.subject for finding in inspected.findings[target]]
    assert is_rejected == TARGETS[target].runtime.name.startswith("OpenCV 4")
    outcome = pytest.raises(RuntimeFailure) if is_rejected else nullcontext()
    with outcome, TARGETS[target].runtime.load(tmp_path / "m.onnx") as run:
        np.testing.assert_allclose(run(feed)[0], networks.session(model).run(None, feed)[0], atol=1e-4)


def test_opencv_gets_fp16_as_stored_weights(tmp_path):
    net = Net()
    x = net.op("LayerNormalization", net.linear(net.input("x", [1, 8, 128]), 128, 128), 1 + net.random(128))
    net.linear(x, 128, 128, name="y")
    model = net.model(y=[1, 8, 128])
    result = onnxhone.convert(model, tmp_path / "m.onnx", "fp16", noise(model), target="opencv")
    assert result.verdict == "pass" and result.size < 0.55
    assert set(networks.forms(result).values()) == {"fp16-weights"}


def test_compare_fails_a_file_that_is_wrong_only_on_the_target(tmp_path):
    model = networks.residual_cnn()
    feeds, path = noise(model), tmp_path / "m.onnx"
    onnxhone.convert(model, path, "int8-static", feeds, format="qoperator", check=False)
    (found,) = onnxhone.compare(model, path, data=feeds, target="ort,openvino").comparisons
    assert [each.verdict for each in found.measurements] == ["pass", "fail"]
    (inspected,) = onnxhone.inspect(path, target="openvino")
    assert [(each.subject, each.effect) for each in inspected.findings["openvino"]] == [("QLinearConv", "wrong")]


def test_versions_are_lowered_to_what_the_web_loads(web, tmp_path):
    net = Net()
    net.linear(net.input("x", [1, 16]), 16, 16, name="y")
    model = net.model(y=[1, 16])
    model.ir_version = 14
    result = onnxhone.convert(model, tmp_path / "m.onnx", "slim", target="web")
    assert (result.verdict, onnx.load(result.path).ir_version) == ("pass", 13)
    assert result.speedup is None and "the original does not run on onnxruntime-web" in result.notes


@pytest.mark.parametrize("variant", ["int8", "int8-static"])
def test_opencv_runs_a_float_pool_after_an_integer_layer(variant, tmp_path):
    net = Net()
    x = net.op("Tanh", net.conv(net.input("x", [1, 32, 16, 16]), 32, 32))
    net.op("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2], name="y")
    model = net.model(y=[1, 32, 8, 8])
    result = onnxhone.convert(model, tmp_path / "m.onnx", variant, noise(model), target="opencv")
    assert result.verdict == "pass", result.reason


@pytest.mark.parametrize(("version", "kernels"), [("5.1.0", 3), ("4.14.0", 0)])
def test_opencv_gets_integer_products_only_from_version_5(version, kernels, tmp_path, monkeypatch):
    monkeypatch.setattr("onnxhone.targets.table.version_of", lambda runtime: version)
    options = {"target": "opencv", "search": False, "check": False}
    result = onnxhone.convert(networks.encoder(), tmp_path / "m.onnx", "int8", networks.sentences(), **options)
    assert operators(result.path)["MatMulInteger"] == kernels
    assert networks.relative_error(networks.encoder(), result.path, networks.sentences(seed=2)) < 0.06
    assert onnxhone.inspect(result.path, target="opencv")[0].findings == {"opencv": []}


def test_openvino_keeps_the_hard_swish_that_it_fuses_itself(tmp_path):
    net = Net(opset=12)
    x = net.conv(net.input("x", [1, 8, 8, 8]), 8, 8)
    gate = net.op("Clip", net.op("Add", x, np.float32(3)), np.float32(0), np.float32(6))
    net.op("Div", net.op("Mul", x, gate), np.float32(6), name="y")
    for target, fused in (("ort", 1), ("openvino", 0)):
        result = onnxhone.convert(net.model(y=[1, 8, 8, 8]), tmp_path / "m.onnx", "slim", target=target)
        assert (result.verdict, operators(result.path)["HardSigmoid"]) == ("pass", fused)
        assert len(onnxhone.inspect(result.path, target="openvino")[0].findings["openvino"]) == fused


@pytest.mark.parametrize("name", ["opencv", "openvino"])
def test_what_inspect_calls_rejected_does_not_load(name, tmp_path):
    net = Net()
    net.op("Bernoulli", net.input("x", [2, 2]), name="y")
    onnx.save(net.model(y=[2, 2]), tmp_path / "m.onnx")
    assert [each.effect for each in onnxhone.inspect(tmp_path / "m.onnx", target=name)[0].findings[name]] == [
        "rejected"
    ]
    with (
        pytest.raises(onnxhone.OnnxhoneError, match=r"cannot load.*Bernoulli"),
        TARGETS[name].runtime.load(tmp_path / "m.onnx"),
    ):
        pass


def test_a_library_of_operators_lets_their_model_be_verified(tmp_path):
    net = Net()
    x = net.linear(net.input("x", [4, 64]), 64, 64)
    net.nodes.append(onnx.helper.make_node("NegPos", [x], ["negative", "positive"], domain="ai.onnx.contrib"))
    net.linear("positive", 64, 64, name="y")
    model = net.model(y=[4, 64])
    model.opset_import.add(domain="ai.onnx.contrib", version=1)
    assert onnxhone.inspect(model, target="ort")[0].findings["ort"][0].subject == "NegPos"
    assert onnxhone.convert(model, tmp_path / "m.onnx", "int8", noise(model)).verdict == "unverified"
    built = onnxhone.build(model, tmp_path, data=noise(model), custom_op_library=extensions.get_library_path())
    assert [variant.verdict for variant in built.variants] == ["pass"] * 3
