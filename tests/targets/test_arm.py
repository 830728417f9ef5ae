"""What is written for ARM, and with `.ci/arm` how its kernels run that under QEMU."""

import os
import platform

import networks
import numpy as np
import onnx
import pytest
from networks import noise, operators

import onnxhone
from onnxhone.options import Options
from onnxhone.targets.ort import Session
from onnxhone.targets.table import targets_of


def activation_types(path):
    graph = onnx.load(path).graph
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    zeros = (types[node.input[2]] for node in graph.node if node.op_type == "QuantizeLinear")
    return {onnx.TensorProto.DataType.Name(kind) for kind in zeros}


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"target": "ort-arm64"}, "INT8"),
        ({"target": "ort-arm64", "activation_type": "uint8"}, "UINT8"),
        ({"target": "ort-arm64,ort"}, "UINT8"),
    ],
)
def test_activations_are_signed_unless_the_user_or_another_target_objects(options, kind, tmp_path):
    model = networks.residual_cnn()
    result = onnxhone.convert(model, tmp_path / "m.onnx", "int8-static", noise(model, 8), check=False, **options)
    assert activation_types(result.path) == {kind} and result.plan.settings.activation_type == kind.lower()


@pytest.mark.parametrize(("machine", "is_run"), [("x86_64", False), ("aarch64", True)])
def test_only_an_arm_machine_gives_a_speed_up(machine, is_run, tmp_path, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: machine)
    model = networks.residual_cnn()
    result = onnxhone.convert(model, tmp_path / "m.onnx", "int8-static", noise(model), target="ort-arm64")
    assert (result.verdict, "not run on ARM" not in result.notes, bool(result.speedup)) == ("pass", is_run, is_run)


@pytest.mark.skipif("ARM_PYTHON" not in os.environ, reason="run .ci/arm")
@pytest.mark.parametrize(
    ("make", "variant", "kernels"),
    [
        (networks.residual_cnn, "int8-static", {"QLinearConv": 4, "QLinearAdd": 1}),
        (networks.encoder, "int8-dynamic", {"DynamicQuantizeMatMul": 3}),
        (networks.encoder, "int8-static", {"MatMulIntegerToFloat": 3}),
        (networks.encoder, "int4-weights", {"MatMulNBits": 3}),
    ],
)
def test_arm_runs_its_integer_kernels_and_gives_the_predicted_answers(make, variant, kernels, run_elsewhere, tmp_path):
    model = make()
    feeds = networks.sentences() if make is networks.encoder else noise(model)
    result = onnxhone.convert(
        model, tmp_path / "m.onnx", variant, feeds[1:], target="ort-arm64", search=False, check=False
    )
    found = run_elsewhere([os.environ["ARM_PYTHON"]], result.path, feeds[0])
    ran = operators(tmp_path / "result.onnx")
    assert found["machine"] == "aarch64" and {name: ran[name] for name in kernels} == kernels
    expected = networks.session(model).run(None, feeds[0])[0]
    (target,) = targets_of(Options(target="ort-arm64"))
    predicted = Session(result.path, target.ort).run(feeds[0])[0]
    assert np.linalg.norm(found["output"] - expected) < 1.2 * np.linalg.norm(predicted - expected)
