import json
from dataclasses import replace

import numpy as np
import pytest
from networks import Net, encoder, forms, kernels, noise, relative_error, residual_cnn, sentences

import onnxhone
from onnxhone.pipeline import maker
from onnxhone.precision.search.trials import winning_place


def with_one_fragile_layer():
    """The second layer's result rides on a large pattern, which is then subtracted again."""
    net = Net()
    pattern = net.random(1, 32, 16, 16, scale=60)
    x = net.op("Tanh", net.conv(net.input("x", [1, 32, 16, 16]), 32, 32, name="first"))
    identity = np.eye(32, dtype=np.float32)[..., None, None]
    x = net.op("Conv", net.op("Add", x, pattern), identity, name="fragile")
    x = net.op("Tanh", net.op("Sub", x, pattern))
    net.conv(net.op("Relu", net.conv(x, 32, 64, name="third")), 64, 32, name="y")
    return net.model(y=[1, 32, 16, 16])


@pytest.mark.parametrize("to", ["int8", "int8-static"])
def test_only_the_fragile_layer_leaves_the_integer_kernels(tmp_path, to):
    model = with_one_fragile_layer()
    result = onnxhone.convert(model, tmp_path / "out.onnx", to=to, data=noise(model))
    assert result.verdict == "pass"
    assert relative_error(model, result.path, noise(model, seed=2)) < 0.1
    assert not result.plan.layers["fragile"].form.is_integer
    if to == "int8-static":
        assert kernels(result.path)["QLinearConv"] == 3
        assert "of the error" in result.plan.layers["fragile"].reason


def test_a_plan_that_does_not_hold_is_rejected_and_can_be_accepted(tmp_path):
    model, output = with_one_fragile_layer(), tmp_path / "out.onnx"
    output.write_bytes(b"older")
    result = onnxhone.convert(model, output, to="int8-static", data=noise(model), search=False)
    assert (result.verdict, result.path) == ("fail", tmp_path / "rejected" / "out.onnx")
    assert output.read_bytes() == b"older"
    assert any("stale" in note for note in result.notes)
    _, plan, _, limit = result.accepting_flags.split()
    again = onnxhone.convert(model, output, to="int8-static", data=noise(model), plan=plan, min_agreement=float(limit))
    assert again.ok
    assert output.read_bytes() == result.path.read_bytes()


@pytest.mark.parametrize(("misled", "verdict"), [(1, "pass"), (2, "fail")])
def test_a_searched_plan_that_fails_on_held_out_samples_gets_one_safer_search(tmp_path, monkeypatch, misled, verdict):
    model, quantize, aims = with_one_fragile_layer(), maker.quantize, []

    def too_hopeful(model, request):
        aims.append(request.min_agreement)
        return quantize(model, replace(request, min_agreement=-10) if len(aims) <= misled else request)

    monkeypatch.setattr(maker, "quantize", too_hopeful)
    result = onnxhone.convert(model, tmp_path / "out.onnx", to="int8-static", data=noise(model))
    assert result.verdict == verdict and aims == pytest.approx([0.99, 1 - 0.01 / 3])
    assert (tmp_path / "rejected").exists() == (verdict == "fail")


@pytest.mark.parametrize(
    ("speedups", "errors", "winner"),
    [
        ([1, 1.02, 0.98], [9, 9, 5], 0),
        ([1, 1.02, 0.98], [9, 9, 1], 2),
        ([1, 1.2, 0.98], [9, 9, 1], 1),
        ([1, 0.9], [9, 1], 0),
        ([0, 0], [9, 1], 0),
    ],
)
def test_of_finalists_that_are_level_a_far_safer_one_wins(speedups, errors, winner):
    assert winning_place(speedups, errors) == winner


def test_a_time_limit_falls_back_to_a_plan_that_holds(tmp_path):
    model = with_one_fragile_layer()
    result = onnxhone.convert(model, tmp_path / "out.onnx", to="int8-static", data=noise(model), time_limit=0)
    assert result.verdict == "pass"
    assert result.size < 0.6
    assert any("cut short" in note for note in result.notes)


@pytest.mark.parametrize("to", ["int8", "int8-static", "int4-weights", "fp16"])
@pytest.mark.parametrize("network", [encoder, with_one_fragile_layer])
def test_a_replayed_plan_gives_the_same_bytes(tmp_path, to, network):
    model = network()
    options = {"to": to, "data": sentences() if network is encoder else noise(model)}
    first = onnxhone.convert(
        model, tmp_path / "first.onnx", exclude="*up_product" if network is encoder else (), **options
    )
    second = onnxhone.convert(model, tmp_path / "second.onnx", plan=first.plan_path, **options)
    assert first.path.read_bytes() == second.path.read_bytes()
    assert first.plan_path.read_text() == second.plan_path.read_text()


def edited(tmp_path, edit):
    model = residual_cnn()
    options = {"to": "int8-static", "data": noise(model)}
    path = onnxhone.convert(model, tmp_path / "first.onnx", **options).plan_path
    plan = json.loads(path.read_text())
    edit(plan)
    path.write_text(json.dumps(plan), encoding="utf-8-sig", newline="\r\n")
    return onnxhone.convert(model, tmp_path / "second.onnx", plan=path, **options)


def test_an_edited_plan_is_followed(tmp_path):
    result = edited(tmp_path, lambda plan: plan["layers"]["inner"].update(form="fp16-weights"))
    assert kernels(result.path)["QLinearConv"] == 3


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda plan: plan["layers"]["inner"].update(form="int8-statik"), "did you mean 'int8-static'"),
        (lambda plan: plan["layers"]["inner"].update(form="int8-dynamic"), "no dynamic integer kernel"),
        (lambda plan: plan["layers"]["inner"].update(smooth="no"), "smooth cannot be 'no'"),
        (lambda plan: plan["layers"].update(nowhere={"form": "fp32"}), "unknown layer"),
        (lambda plan: plan.update(graph_hash="0"), "another graph"),
        (lambda plan: plan.update(format_version=99), "newer"),
        (lambda plan: plan.pop("layers"), "is not a plan"),
    ],
)
def test_a_wrong_plan_is_refused(tmp_path, edit, message):
    with pytest.raises(onnxhone.OnnxhoneError, match=message):
        edited(tmp_path, edit)
    assert not (tmp_path / "second.onnx").exists()


def test_patterns_follow_nodes_through_fusions(tmp_path):
    net = Net()
    statistics = [np.abs(net.random(32)) + 0.5 for _ in range(4)]
    x = net.op("BatchNormalization", net.conv(net.input("x", [1, 32, 4, 4]), 32, 32, name="Head"), *statistics)
    x = net.op("Flatten", net.conv(net.op("Relu", x), 32, 32, name="body"))
    net.linear(x, 512, 16, name="y")
    model = net.model(y=[1, 16])

    def in_fp32(**options):
        result = onnxhone.convert(model, tmp_path / "out.onnx", to="int8-weights", check=False, **options)
        return [form == "fp32" for form in forms(result).values()]

    assert in_fp32(exclude="*HEAD") == [True, False, False]
    assert in_fp32(exclude="matmul") == [False, False, True]
    assert in_fp32(include="Conv", exclude="/body") == [False, True, True]
    with pytest.raises(onnxhone.OnnxhoneError, match="matches no node"):
        in_fp32(exclude="head")
