"""What a verdict says of a GPU that is there, emulated or missing."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import networks
import onnx
import psutil
import pytest
from networks import Net, noise, operators

import onnxhone
from onnxhone.report.as_json import measurement_dict
from onnxhone.report.figures import versioned_json
from onnxhone.targets.child import Untried
from onnxhone.targets.runtimes import Runtime, greeting_in, python_runner
from onnxhone.targets.table import TARGETS

CUDA = TARGETS["cuda"]
HONEST = {"emulated": True, "has_half": True, "noise": 0, "on_device": 2, "on_cpu": {}}


@pytest.fixture
def convert_on(monkeypatch, tmp_path):
    def convert(variant="int8-weights", data=True, command=None, **told):
        command = command or (sys.executable, str(Path(__file__).with_name("pretend.py")), json.dumps(HONEST | told))
        hardware = TARGETS["cuda"].hardware._replace(device=Runtime("Pretend", command, "buy one"))
        monkeypatch.setitem(TARGETS, "cuda", replace(TARGETS["cuda"], hardware=hardware))
        net = Net()
        net.linear(net.op("Relu", net.linear(net.input("x", [8, 64]), 64, 64)), 64, 64, name="y")
        model = net.model(y=[8, 64])
        feeds = noise(model, 48) if data else None
        return onnxhone.convert(model, tmp_path / "m.onnx", variant, feeds, target="cuda", search=False)

    return convert


def test_an_emulator_confirms_a_few_samples_and_is_never_timed(convert_on):
    result = convert_on(on_cpu={"Cast": 2})
    (found,) = result.measurements
    assert (result.verdict, result.speedup) == ("pass", None) and found.runtime.endswith("(CPU)")
    assert found.notes == [
        "an emulator of CUDA gave the CPU's answers on 4 samples",
        "on CUDA, these nodes fall back to the CPU: 2 Cast",
    ]
    stored = json.loads(versioned_json(measurement_dict(found)))["device"]
    assert stored == {"runtime": "Pretend 9", "emulated": True, "samples": 4, "nodes": 2, "on_cpu": {"Cast": 2}}


@pytest.mark.parametrize(
    ("variant", "spoil", "verdict", "samples"),
    [("slim", 0.3, "fail", 12), ("slim", 3, "fail", 4), ("slim", float("nan"), "fail", 4), ("int8", 0.04, "pass", 12)],
)
def test_an_emulator_that_contradicts_the_cpu_is_the_judge(variant, spoil, verdict, samples, convert_on):
    result = convert_on(variant, noise=spoil)
    (found,) = result.measurements
    assert (result.verdict, found.runtime, found.device.samples) == (verdict, "Pretend 9, emulated", samples)
    assert result.speedup is None and (result.agreement or 0) < 0.9995


def test_a_contradiction_on_generated_inputs_is_no_pass(convert_on):
    assert convert_on("slim", data=False, noise=0.3).verdict == "unverified"


@pytest.mark.parametrize(("is_required", "verdict"), [(False, "pass"), (True, "unverified")])
def test_an_emulator_that_takes_too_long_has_not_run_it(is_required, verdict, convert_on, monkeypatch):
    def give_up(*_):
        raise Untried("it gave no answer")

    monkeypatch.setattr("onnxhone.targets.child.ChildSession.run", give_up)
    monkeypatch.setitem(TARGETS, "cuda", replace(CUDA, hardware=CUDA.hardware._replace(is_required=is_required)))
    result = convert_on()
    assert (result.verdict, result.measurements[0].notes) == (verdict, ["not run on CUDA", "it gave no answer"])


def test_a_real_device_gives_the_agreement_and_the_speed(convert_on):
    result = convert_on(emulated=False, noise=0.05)
    (found,) = result.measurements
    assert (result.verdict, found.runtime, found.notes) == ("pass", "Pretend 9", ["every node runs on CUDA"])
    assert result.agreement < 0.999 and result.speedup > 0 and not found.device.emulated


def test_a_provider_that_leaves_every_node_to_the_cpu_has_not_run_it(convert_on):
    result = convert_on(command=python_runner("on_cuda", "CPU"))
    assert (result.verdict, result.speedup, result.measurements[0].device) == ("unverified", None, None)
    assert "not run on CUDA" in result.notes


def test_fp16_is_not_run_on_an_emulator_without_it(convert_on):
    result = convert_on("fp16", has_half=False, noise=1)
    assert result.verdict == "pass" and {"not run on CUDA", "Pretend 9 has no fp16"} <= set(result.notes)


def test_a_missing_provider_is_named_with_its_remedy(convert_on):
    result = convert_on(command=python_runner("on_cuda", "Absent"))
    assert (result.verdict, result.speedup, result.measurements[0].device) == ("pass", None, None)
    assert result.notes[-2] == "not run on CUDA" and result.notes[-1].endswith("To run it there, buy one")


def test_webgpu_runs_packed_weights_in_a_browser_and_leaves_none_behind(webgpu, tmp_path):
    options = {"target": "webgpu", "min_agreement": 0.95, "search": False, "save_as_external_data": True}
    before = set(psutil.Process().children(recursive=True))
    result = onnxhone.convert(networks.encoder(), tmp_path / "m.onnx", "int4-weights", networks.sentences(), **options)
    (found,) = result.measurements
    assert result.verdict == "pass" and operators(result.path)["MatMulNBits"] == 3
    assert found.device.nodes > 15 and found.device.on_cpu == {"Cast": 1}  # Of the mask. No row is looked up there.
    assert not webgpu.emulated or (found.device.samples, result.speedup) == (4, None)
    assert set(psutil.Process().children(recursive=True)) <= before


def test_webgpu_without_a_browser_says_how_to_get_one(web, tmp_path, monkeypatch):
    monkeypatch.setenv("CHROME_PATH", str(tmp_path / "nothing"))
    monkeypatch.setattr("onnxhone.targets.table.greeting_of", lambda device: greeting_in(device, None))
    result = onnxhone.convert(networks.encoder(), tmp_path / "m.onnx", "int8-weights", target="webgpu")
    assert result.ok and "not run on WebGPU" in result.notes
    assert any("Chromium cannot start" in note and "CHROME_PATH" in note for note in result.notes)


@pytest.mark.parametrize(("target", "effects"), [("webgpu", ["wrong"]), ("cuda", ["rejected"])])
def test_the_cpus_packed_weights_do_not_suit_a_gpu_and_its_own_do(target, effects, tmp_path):
    for name, expected in (("ort", effects), (target, [])):
        path = tmp_path / f"{name}.onnx"
        onnxhone.convert(networks.encoder(), path, "int4-weights", target=name, check=False)
        findings = onnxhone.inspect(path, target=target)[0].findings[target]
        assert [finding.effect for finding in findings if finding.subject == "MatMulNBits"] == expected
        assert operators(path)["MatMulNBits"] == 3
        assert networks.relative_error(networks.encoder(), path, networks.sentences(4)) < 0.25


def test_cuda_keeps_in_fp32_what_it_has_no_fp16_kernel_for(tmp_path):
    net = Net()
    x = net.conv(net.input("x", [1, 16, 8, 8]), 16, 32)
    net.conv(net.op("GridSample", x, net.input("grid", [1, 8, 8, 2]), name="sampled"), 32, 32, name="y")
    plan = onnxhone.convert(net.model(y=[1, 32, 8, 8]), tmp_path / "m.onnx", "fp16", target="cuda", check=False).plan
    assert (plan.layers["sampled"].form.name, plan.layers["y"].form.name) == ("fp32", "fp16")


def test_tensorrt_gets_four_bits_as_whole_blocks_with_positive_scales(tmp_path):
    net = Net()
    x = net.op("Gemm", net.input("x", [8, 128]), net.random(192, 128, scale=0.1), net.random(192), transB=1)
    net.linear(net.op("Tanh", net.linear(net.op("Tanh", x), 192, 80)), 80, 64, name="y")
    model = net.model(y=[8, 64])
    options = {"target": "tensorrt", "min_agreement": 0.95, "search": False}
    result = onnxhone.convert(model, tmp_path / "m.onnx", "int4-weights", noise(model), **options)
    assert result.verdict == "pass" and list(networks.forms(result).values()) == ["int4-weights"] * 2 + ["int8-weights"]
    graph = onnx.load(result.path).graph
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    blocked = [
        node for node in graph.node if tensors.get(node.input[0], onnx.TensorProto()).data_type == onnx.TensorProto.INT4
    ]
    scales = [onnx.numpy_helper.to_array(tensors[node.input[1]]) for node in blocked]
    assert [each.shape for each in scales] == [(192, 2), (3, 80)] and all(each.min() > 0 for each in scales)
    next(each for each in blocked[0].attribute if each.name == "block_size").i = 32
    (inspected,) = onnxhone.inspect(onnx.helper.make_model(graph, opset_imports=model.opset_import), target="tensorrt")
    assert ["whole blocks" in finding.reason for finding in inspected.findings["tensorrt"]] == [True]
