"""A file that gets its name loads, suits its target, and is no larger than its original."""

import numpy as np
import onnx
import pytest
from graphs import assert_same_outputs, operators, parse
from zoo.support import write_linear

import onnxhone
from onnxhone import OnnxhoneError
from onnxhone.cli import main
from onnxhone.model.io.load import load


@pytest.fixture(autouse=True)
def desk(tmp_path, monkeypatch, brief_timing):
    monkeypatch.chdir(tmp_path)
    write_linear(tmp_path / "model.onnx")


def spoil(model, *_, **__):
    """Valid ONNX, for which the runtime has no kernel."""
    model.opset_imports["example"] = 1
    model.graph[-1].domain = "example"


@pytest.mark.parametrize(
    ("command", "step"),
    [
        ("convert {} a.onnx --to fp16 --no-check", "onnxhone.pipeline.fitting.finish"),
        ("slim {} a.onnx --no-model-check --no-shape-infer", "onnxhone.api.slim.forget_shapes"),
        ("slim {} a.onnx --dtype fp16", "onnxhone.api.slim.infer_shapes"),
    ],
)
def test_a_file_that_cannot_load_gets_no_name_unless_its_original_cannot_either(command, step, tmp_path, monkeypatch):
    monkeypatch.setattr(step, spoil)
    assert main(command.format("model.onnx").split()) == 1
    assert not (tmp_path / "a.onnx").exists()
    strange = onnx.load("model.onnx")
    strange.opset_import.add(domain="example", version=1)
    strange.graph.node[0].output[0] = "t"
    strange.graph.node.append(onnx.helper.make_node("Mystery", ["t"], ["y"], domain="example"))
    onnx.save(strange, "strange.onnx")
    assert main(command.format("strange.onnx").split()) == 0


@pytest.mark.parametrize(
    ("variant", "options", "message"),
    [
        ("int4-weights", {"target": "portable"}, "portable takes no packed 4-bit weights"),
        ("int8", {"target": "webgpu"}, "webgpu has no dynamic integer kernel"),
        ("fp16", {"target": "opencv"}, "opencv computes in fp32"),
        ("fp16", {"exclude": "MatMul"}, "it is excluded by 'MatMul'"),
    ],
)
def test_a_replayed_plan_is_held_to_the_target_and_the_flags(variant, options, message):
    data = np.random.default_rng(0).normal(size=(8, 96)).astype(np.float32)
    first = onnxhone.convert("model.onnx", "a.onnx", variant, data, search=False, check=False)
    with pytest.raises(OnnxhoneError, match=message):
        onnxhone.convert("model.onnx", "b.onnx", variant, data, plan=first.plan_path, check=False, **options)


@pytest.mark.parametrize("check", [True, False])
def test_the_written_file_is_held_to_the_targets_rules_too(check, monkeypatch):
    first = onnxhone.convert("model.onnx", "a.onnx", "int4-weights", check=False)
    monkeypatch.setattr("onnxhone.precision.search.candidates.Candidates.check", lambda *_: None)
    second = onnxhone.convert(
        "model.onnx", "b.onnx", "int4-weights", plan=first.plan_path, target="portable", check=check
    )
    assert second.verdict == "fail" and "MatMulNBits" in second.reason


def test_io_types_apply_to_a_replay_and_stay_in_its_plan():
    plan = onnxhone.convert("model.onnx", "a.onnx", "fp16").plan_path
    for options in ({"io_types": "fp16"}, {}):
        result = onnxhone.convert("model.onnx", "b.onnx", "fp16", plan=plan, **options)
        assert result.ok and load(result.path).graph.inputs[0].dtype == onnx.TensorProto.FLOAT16
        plan = result.plan_path


CHAIN = "a = Identity(x) b = MatMul(a, w) c = Tanh(b) d = Sin(c) y = Cos(d)"
OUTER_PRODUCT = "a = Identity(x) b = Identity(a) p = Mul(column, row) y = MatMul(b, p)"


@pytest.mark.parametrize("variant", ["slim", "fp16", "int8", "int4-weights"])
@pytest.mark.parametrize(
    ("width", "body", "constants"),
    [(2, CHAIN, "float[2,2] w"), (20, OUTER_PRODUCT, "float[20,1] column, float[1,20] row"), (2, "y = Sin(x)", "")],
)
def test_no_variant_is_larger_than_its_original(variant, width, body, constants, tmp_path):
    model = parse(f"(float[N,{width}] x) => (float[N,{width}] y)", body, constants)
    onnx.save(model, "small.onnx")
    result = onnxhone.convert("small.onnx", "a.onnx", variant)
    assert result.ok and result.path.stat().st_size <= (tmp_path / "small.onnx").stat().st_size
    assert "Identity" not in operators(onnx.load(result.path).graph)
    if result.plan is None:
        assert_same_outputs(model, onnx.load(result.path))
        assert variant == "slim" or "would be larger" in result.notes[0]


def test_a_data_files_padding_does_not_count_against_a_variant(monkeypatch):
    monkeypatch.setattr("onnxhone.pipeline.maker.Maker._unsimplified", None)
    result = onnxhone.convert("model.onnx", "a.onnx", "slim", save_as_external_data=True)
    assert result.verdict == "pass" and 1 < result.size < 1.01
