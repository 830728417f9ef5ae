"""Targets that are checked against their rules, and what inspect says of any model."""

import json

import networks
import onnx
import pytest
from networks import Net, noise, operators
from onnx import numpy_helper

import onnxhone
from onnxhone import OnnxhoneError
from onnxhone.cli import main


def test_tensorrt_gets_symmetric_int8_on_inputs_only(tmp_path):
    model = networks.residual_cnn()
    result = onnxhone.convert(model, tmp_path / "m.onnx", "int8-static", noise(model), target="tensorrt")
    assert (result.verdict, result.speedup) == ("pass", None) and "not run on TensorRT" in result.notes
    graph = onnx.load(result.path).graph
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    sources = {node.output[0]: node.op_type for node in graph.node}
    for node in graph.node:
        if node.op_type.endswith("Linear"):
            zero = constants[node.input[2]]
            assert zero.dtype == "int8" and not zero.any()
            assert zero.size == 1 or [attribute.name for attribute in node.attribute] == ["axis"]
        elif node.op_type == "Conv":
            assert [sources[name] for name in node.input[:2]] == ["DequantizeLinear"] * 2
            assert constants[node.input[2]].dtype == "float32"
        elif node.op_type == "Add":
            assert [sources[name] for name in node.input] == ["Conv", "DequantizeLinear"]
    assert operators(result.path)["QuantizeLinear"] == 4
    assert {value.name for value in (*graph.value_info, *graph.output)} == set(sources)


def test_tensorrt_reads_embeddings_through_dequantize(tmp_path):
    result = onnxhone.convert(networks.encoder(), tmp_path / "m.onnx", "int8", networks.sentences(), target="tensorrt")
    assert result.verdict == "pass" and result.size < 0.3


def test_a_file_that_breaks_tensorrts_rules_fails(tmp_path):
    model, path = networks.residual_cnn(), tmp_path / "m.onnx"
    onnxhone.convert(model, path, "int8-static", noise(model), check=False)
    (found,) = onnxhone.compare(model, path, target="tensorrt").comparisons
    assert found.verdict == "fail" and "codes must be signed" in found.reason


@pytest.mark.parametrize(("variant", "packed"), [("int4-weights", 3), ("int8-weights", 0), ("int8", 0)])
def test_webgpu_gets_no_integer_activations_and_packs_only_four_bits(variant, packed, tmp_path):
    result = onnxhone.convert(networks.encoder(), tmp_path / "m.onnx", variant, target="webgpu", check=False)
    found = operators(result.path)
    assert result.ok
    assert (found["MatMulNBits"], found["MatMulInteger"], found["QuantizeLinear"]) == (packed, 0, 0)


@pytest.mark.parametrize(
    ("variant", "options", "complaint"),
    [
        ("int8-dynamic", {"target": "ort,tensorrt"}, "no kernels for int8-dynamic"),
        ("int8-static", {"target": "webgpu"}, "no kernels for int8-static"),
        ("int8-weights", {"target": "tensorrt", "block_size": 64}, "only 4-bit weights in blocks"),
        ("int4-weights", {"target": "tensorrt", "block_size": 32}, "of 64 or 128"),
        ("int4-weights", {"target": "tensorrt", "opset": 17}, "from opset 21"),
        ("int8", {"target": "openvino", "format": "qoperator"}, "--format qoperator"),
        ("slim", {"target": "tensorrt", "opset": 25}, "no opset above 24"),
        ("slim", {"target": "opencl"}, "did you mean 'opencv'"),
    ],
)
def test_what_a_target_cannot_take_is_refused(variant, options, complaint, tmp_path):
    with pytest.raises(OnnxhoneError, match=complaint):
        onnxhone.convert(networks.encoder(), tmp_path / "m.onnx", variant, check=False, **options)


def test_inspect_lists_each_targets_objections(tmp_path, capsys):
    net = Net()
    net.op("Det", net.op("Softplus", net.input("x", [1, 4, 4])), name="y")
    onnx.save(net.model(y=[1]), tmp_path / "m.onnx")
    command = ["inspect", str(tmp_path / "m.onnx"), "--target", "tensorrt,webgpu", "--target", "ort"]
    assert main([*command, "--json"]) == 0
    targets = json.loads(capsys.readouterr().out)["models"][0]["targets"]
    assert {name: [(each["subject"], each["effect"]) for each in found] for name, found in targets.items()} == {
        "tensorrt": [("Det", "rejected")],
        "webgpu": [("Softplus", "slow"), ("Det", "slow")],
        "ort": [],
    }
    assert main(command) == 0
    assert "on ort: no rule objects" in capsys.readouterr().out
