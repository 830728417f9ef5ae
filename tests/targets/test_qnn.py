"""Models wholly in QDQ, on the emulator of Qualcomm's NPU."""

import sys
from dataclasses import replace

import networks
import numpy as np
import onnx
import pytest
from networks import Net, noise

import onnxhone
from onnxhone import OnnxhoneError
from onnxhone.targets.table import TARGETS

TOKENS = 24
FIXED = {"target": "qnn", "input_shapes": {"input_ids": [1, TOKENS], "attention_mask": [1, TOKENS]}}


def padded(feeds):
    return [{name: np.pad(row, ((0, 0), (0, TOKENS - row.size))) for name, row in feed.items()} for feed in feeds]


def float_nodes(path):
    """Those with a float result that no QuantizeLinear reads."""
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    floats = {value.name for value in (*graph.value_info, *graph.output) if value.type.tensor_type.elem_type == 1}
    bare = floats - {node.input[0] for node in graph.node if node.op_type == "QuantizeLinear"}
    return [node.op_type for node in graph.node if node.output[0] in bare and node.op_type != "DequantizeLinear"]


def boxes_and_scores():
    """A tensor that 8 bits cannot hold, after layers that they can."""
    net = Net()
    x = net.op("Relu", net.conv(net.input("x", [1, 16, 8, 8]), 16, 32, name="stem"))
    x = net.op("HardSwish", net.conv(x, 32, 32, name="body"))
    x = net.op("Concat", net.op("Mul", x, np.float32(20)), net.op("Sigmoid", x), axis=1, name="joined")
    net.op("Conv", x, net.random(16, 64, 1, 1) * (np.arange(64) >= 32).reshape(-1, 1, 1), name="y")
    return net.model(y=[1, 16, 8, 8])


def test_only_the_fragile_nodes_get_16_bits_and_the_plan_replays(qnn, tmp_path):
    model = boxes_and_scores()
    result = onnxhone.convert(model, tmp_path / "m.onnx", "int8", noise(model, 48), target="qnn")
    forms, (found,) = networks.forms(result), result.measurements
    assert (result.verdict, forms["stem"], forms["joined"]) == ("pass", "int8-static", "int16-static"), result.reason
    assert float_nodes(result.path) == [] and found.device.on_cpu == {}
    assert not qnn.emulated or (found.device.samples, result.speedup) == (4, None)
    options = {"target": "qnn", "plan": result.plan_path, "check": False}
    again = onnxhone.convert(model, tmp_path / "again.onnx", "int8", noise(model, 48), **options)
    assert again.path.read_bytes() == result.path.read_bytes()


def test_an_encoder_runs_wholly_on_the_npu_in_16_bits(qnn, tmp_path):
    feeds = padded(networks.sentences())
    result = onnxhone.convert(networks.encoder(), tmp_path / "m.onnx", "int8", feeds, min_agreement=0.9995, **FIXED)
    assert result.verdict == "pass" and result.measurements[0].device.samples <= 8, result.reason
    assert float_nodes(result.path) == [] and "int16-static" in networks.forms(result).values() and result.size < 0.3


def test_a_mask_still_masks_when_no_sample_was_padded(tmp_path):
    rows = np.random.default_rng(0).integers(1, 300, (32, 1, TOKENS))
    full = [{"input_ids": ids, "attention_mask": np.ones_like(ids)} for ids in rows]
    result = onnxhone.convert(networks.encoder(), tmp_path / "m.onnx", "int8", full, search=False, check=False, **FIXED)
    session, mask = networks.session(result.path), np.int64([np.arange(TOKENS) < 8])
    first, second = (
        session.run(None, {"input_ids": np.where(mask, rows[0], other), "attention_mask": mask})[0]
        for other in rows[1:3]
    )
    assert np.array_equal(first[:, :8], second[:, :8]) and not np.array_equal(first, second)


def test_a_mask_that_is_cast_to_booleans_stays_exact_on_the_npu(qnn, tmp_path):
    net = Net()
    x, mask = net.input("x", [1, TOKENS, 32]), net.input("attention_mask", [1, TOKENS], np.int64)
    blocked = net.op("Sub", np.float32(1), net.op("Cast", mask, to=onnx.TensorProto.FLOAT))
    bias = net.op("Where", net.op("Cast", blocked, to=onnx.TensorProto.BOOL), np.finfo(np.float32).min, blocked)
    net.op("Softmax", net.op("Add", net.linear(x, 32, TOKENS), bias), name="y")
    model, options = net.model(y=[1, TOKENS, TOKENS]), {"target": "qnn", "task": "tensor"}
    feeds = [
        feed | {"attention_mask": np.int64([np.arange(TOKENS) < 8 + at])} for at, feed in enumerate(noise(model, 16))
    ]
    plan = onnxhone.convert(model, tmp_path / "a.onnx", "int8", feeds, search=False, check=False, **options).plan_path
    plan.write_text(plan.read_text().replace("int8-static", "int16-static"))
    result = onnxhone.convert(model, tmp_path / "b.onnx", "int8", feeds, plan=plan, **options)
    assert result.ok and result.agreement > 0.999, result.reason


def test_a_dead_channel_keeps_its_bias_beside_16_bit_activations(tmp_path):
    net = Net()
    weights = net.random(16, 16, 3, 3, scale=0.1)
    weights[0] *= 1e-9
    net.op("Conv", net.input("x", [1, 16, 8, 8]), weights, np.full(16, 3, np.float32), name="y")
    model, options = net.model(y=[1, 16, 6, 6]), {"target": "qnn", "check": False}
    plan = onnxhone.convert(model, tmp_path / "a.onnx", "int8", noise(model), search=False, **options).plan_path
    plan.write_text(plan.read_text().replace("int8-static", "int16-static"))
    result = onnxhone.convert(model, tmp_path / "b.onnx", "int8", noise(model), plan=plan, **options)
    np.testing.assert_allclose(networks.session(result.path).run(None, noise(model, 1)[0])[0][0, 0], 3, atol=1e-3)
    with pytest.raises(OnnxhoneError, match="ort takes no 16-bit activations"):
        onnxhone.convert(model, tmp_path / "c.onnx", "int8", noise(model), plan=plan, check=False)


def test_a_node_that_the_npu_lacks_fails_the_file_by_name(qnn, tmp_path):
    net = Net()
    net.op("Det", net.conv(net.input("x", [1, 16, 4, 4]), 16, 16), name="y")
    model = net.model(y=[1, 16])
    result = onnxhone.convert(model, tmp_path / "m.onnx", "slim", target="qnn")
    assert result.verdict == "fail" and result.reason.endswith("the NPU does not take its Det")


def test_dynamic_shapes_are_refused_with_the_flag_that_fixes_them(tmp_path):
    with pytest.raises(OnnxhoneError, match="--input-shapes x:N,32,16,16"):
        onnxhone.convert(networks.residual_cnn(), tmp_path / "m.onnx", "slim", target="qnn", check=False)


def test_without_its_runtime_the_job_stops_with_the_install_command(tmp_path, monkeypatch):
    hardware = TARGETS["qnn"].hardware
    absent = replace(hardware.device, command=(sys.executable, "-c", "import onnxruntime_qnn_absent"))
    monkeypatch.setitem(TARGETS, "qnn", replace(TARGETS["qnn"], hardware=hardware._replace(device=absent)))
    with pytest.raises(OnnxhoneError, match=r"(?s)No module named.*pip install onnxruntime-qnn"):
        onnxhone.convert(boxes_and_scores(), tmp_path / "m.onnx", "slim", target="qnn")
