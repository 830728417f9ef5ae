"""`slim` as its users call it."""

import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pytest
from graphs import assert_same_outputs, operators, parse, session

import onnxhone
from onnxhone import OnnxhoneError
from onnxhone.cli import main
from onnxhone.model.shape_specs import parse_shapes


def network() -> onnx.ModelProto:
    model = parse(
        "(float[N,2,H,4] x, float[N,1] gain, int64 unused) => (float[N,?] y)",
        """c = Conv(x, w)  b = BatchNormalization(c, s, s, s, s)  r = Relu(b)  i = Identity(r)
           f = Reshape(i, flat)  y = Mul(f, gain)""",
        "float[3,2,1,1] w, float[3] s, int64[2] flat = {0, -1}",
    )
    onnx.helper.set_model_props(model, {"names": "cat, dog"})
    return model


def interface(values: Any) -> list[str]:
    return [onnx.helper.printable_value_info(value).lstrip("%") for value in values]


@pytest.fixture
def path(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> str:
    monkeypatch.chdir(tmp_path)
    onnx.save(network(), "in.onnx")
    return "in.onnx"


def test_a_proto_is_simplified_and_not_changed() -> None:
    model = network()
    result = onnxhone.slim(model)
    assert model == network()
    assert list(operators(result.graph)) == ["Conv", "Relu", "Reshape", "Mul"]
    assert (result.metadata_props, result.ir_version) == (model.metadata_props, model.ir_version)
    assert interface(result.graph.value_info)[0] == "b[FLOAT, Nx3xHx4]"
    assert_same_outputs(model, result)


def test_the_command_writes_the_same_bytes_again(path: str, capsys: pytest.CaptureFixture[str]) -> None:
    assert main(["slim", path, "a.onnx", "--verbose"]) == main(["slim", "a.onnx", "b.onnx"]) == 0
    subprocess.run([sys.executable, "-m", "onnxhone", "slim", path, "c.onnx", "--no-model-check"], check=True)
    assert Path("a.onnx").read_bytes() == Path("b.onnx").read_bytes() == Path("c.onnx").read_bytes()
    shown = capsys.readouterr().out
    assert "fold_affine_into_conv" in shown and "same outputs as the original" in shown
    assert ["BatchNormalization", "1", "0"] in [line.split() for line in shown.splitlines()]


def test_without_an_output_nothing_is_written(path: str) -> None:
    assert main(["slim", path]) == 0
    assert [file.name for file in Path().iterdir()] == [path]


def test_external_weights_come_back_in_memory(tmp_path: Path) -> None:
    model = parse("(float[N,80] x) => (float[N,80] y)", "y = MatMul(x, w)", "float[80,80] w")
    onnxhone.slim(model, tmp_path / "out.onnx", save_as_external_data=True)
    result = onnxhone.slim(tmp_path / "out.onnx")
    (data,) = tmp_path.glob("*.data")
    data.unlink()
    assert_same_outputs(model, result)


def test_large_equal_weights_are_stored_once() -> None:
    model = parse("(float[N,80] x) => (float[N,80] y)", "a = MatMul(x, w) b = MatMul(a, u) y = MatMul(b, v)")
    weight = np.random.default_rng(0).standard_normal((80, 80), np.float32)
    other = weight.copy()
    other[20, 0] += 1  # Outside the bytes that are sampled.
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (weight, weight, other), "wuv"))
    assert [tensor.name for tensor in onnxhone.slim(model).graph.initializer] == ["w", "v"]


@pytest.mark.parametrize("shapes", [["x:2,2,5,4"], "x:2x2x5x4", {"x": (2, 2, 5, 4)}])
def test_input_shapes_fix_the_interface(shapes: Any) -> None:
    graph = onnxhone.slim(network(), input_shapes=shapes).graph
    assert interface([*graph.input[:2], *graph.output]) == ["x[FLOAT, 2x2x5x4]", "gain[FLOAT, 2x1]", "y[FLOAT, 2x60]"]
    assert [2, 60] in [onnx.numpy_helper.to_array(tensor).tolist() for tensor in graph.initializer]


def test_a_name_may_hold_colons() -> None:
    assert parse_shapes(["input:0:1,3", "scalar:"]) == {"input:0": (1, 3), "scalar": ()}


def test_a_cut_converts_and_drops_orphaned_inputs() -> None:
    result = onnxhone.slim(network(), inputs=["b:fp16"], outputs=["r:int32"])
    assert interface([*result.graph.input, *result.graph.output]) == ["b[FLOAT16, Nx3xHx4]", "r[INT32, Nx3xHx4]"]
    (output,) = session(result).run(None, {"b": np.full((1, 3, 1, 4), 2.5, np.float16)})
    assert output.dtype == np.int32 and (output == 2).all()


def test_dtype_converts_the_interface_both_ways() -> None:
    half = onnxhone.slim(network(), dtype="fp16")
    assert interface(half.graph.output) == ["y[FLOAT16, Nx?]"]
    assert interface(onnxhone.slim(half, dtype="fp32").graph.input) == interface(network().graph.input)


def test_a_later_opset_unlocks_fused_operators() -> None:
    nodes = "h = HardSigmoid<alpha=0.16666667>(x) y = Mul(x, h)"
    model = parse("(float[N] x) => (float[N] y)", nodes, opset=13)
    assert list(operators(onnxhone.slim(model).graph)) == ["HardSigmoid", "Mul"]
    assert list(operators(onnxhone.slim(model, opset=14).graph)) == ["HardSwish"]


def test_options_leave_work_undone() -> None:
    assert "BatchNormalization" in operators(onnxhone.slim(network(), skip_fusion_patterns=["FusionConvBN"]).graph)
    assert "Identity" in operators(onnxhone.slim(network(), skip_optimizations=["dead_node_elimination"]).graph)
    assert not onnxhone.slim(network(), no_shape_infer=True).graph.value_info
    model = parse("(float[8] x) => (float[8] y)", "n = Neg(k) y = Mul(x, n)", "float[8] k")
    assert [len(onnxhone.slim(model, size_threshold=size).graph.node) for size in (31, 32)] == [2, 1]


def test_inspect_shows_models_side_by_side(path: str, capsys: pytest.CaptureFixture[str]) -> None:
    assert onnxhone.slim([path, onnxhone.slim(path)]) is None
    assert ["Identity", "1", "0"] in [line.split() for line in capsys.readouterr().out.splitlines()]
    assert main(["slim", "--inspect", path, "--dump-to-disk"]) == 0
    assert 'Relu,float,"[N,3,H,4]"' in Path("in.onnx_model_info.csv").read_text()


def test_the_check_takes_shapes_and_arrays(path: str) -> None:
    np.save("gain.npy", np.ones((3, 1), np.float32))
    assert main(["slim", path, "--model-check-inputs", "x:3,2,7,4", "gain:gain.npy"]) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_shape": "x:1"}, "did you mean 'input_shapes'"),
        ({"skip_fusion_patterns": ["FusionConvBn"]}, "did you mean 'FusionConvBN'"),
        ({"input_shapes": "gian:1,1"}, "did you mean 'gain'"),
        ({"input_shapes": "x:1,2"}, "has 4 axes"),
        ({"input_shapes": "x:a,b"}, "not a shape"),
        ({"outputs": ["nowhere"]}, "unknown tensor"),
        ({"outputs": ["r:fp61"]}, "unknown type"),
        ({"dtype": "int8"}, "unknown dtype"),
        ({"size_threshold": -1}, "not a number of bytes"),
        ({"model_check_inputs": "x:1,9,1,1"}, "do not fit"),
        ({"model_check_inputs": "x:missing.npy"}, "cannot read"),
    ],
)
def test_bad_options_are_explained(options: dict[str, Any], message: str) -> None:
    with pytest.raises(OnnxhoneError, match=message):
        onnxhone.slim(network(), **options)


def test_weights_that_differ_in_one_number_get_data_files_of_different_names(tmp_path: Path) -> None:
    names = set()
    for last in (1, 2):
        weight = np.ones((600, 600), np.float32)
        weight[300, 0] = last
        model = parse("(float[N,600] x) => (float[N,600] y)", "y = MatMul(x, w)")
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
        onnxhone.slim(model, tmp_path / "out.onnx", model_check=False, save_as_external_data=True)
        assert_same_outputs(model, onnx.load(tmp_path / "out.onnx"))
        names |= {file.name for file in tmp_path.glob("*.data")}
    assert len(names) == 2
