import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import onnxhone
from onnxhone import OnnxhoneError
from onnxhone.cli import COMMANDS, main
from onnxhone.model.tensors import DiskTensor


def network(inputs, body, functions="", **weights):
    """A weight is an array, or the shape of a float one."""
    head = '<ir_version: 10, opset_import: ["": 23, "com.microsoft": 1, "local": 1]>'
    model = onnx.parser.parse_model(f"{head} g ({inputs}) => (float[] y) {{ {body} }} {functions}")
    for name, weight in weights.items():
        array = np.ones(weight, np.float32) if isinstance(weight, tuple) else np.asarray(weight)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def text_model():
    body = "e = Gather(table, ids)  w = DequantizeLinear(q, scale)  h = MatMul(e, w)  y = Relu(h)"
    model = network("int64[batch,tokens] ids", body, table=(1000, 16), q=np.ones((16, 8), np.int8), scale=())
    onnx.helper.set_model_props(model, {"labels": "word " * 100})
    return model


def work(model, **options):
    return onnxhone.inspect(model, **options)[0].work


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(text_model(), "text.onnx")
    onnx.save(network("float[1,3,8,8] x", "y = Conv(x, w)", w=(4, 3, 3, 3)), "conv.onnx")


BRANCH = "g () => (float[] {0}) {{ {0} = MatMul(x, {1}) }}"
BYTES = {"z": np.uint8(0), "s": (), "w": np.ones((4, 3, 1, 1), np.uint8)}


@pytest.mark.parametrize(
    ("inputs", "body", "weights", "expected"),
    [
        ("float[1,6,8,8] x", "y = Conv<group=2, strides=[2,2]>(x, w)", {"w": (4, 3, 3, 3)}, 4 * 3 * 3 * 27),
        ("float[1,6,8,8] x", "y = ConvTranspose<strides=[2,2]>(x, w)", {"w": (6, 5, 2, 2)}, 6 * 64 * 20),
        ("uint8[1,3,8,8] x", "y = QLinearConv(x, s, z, w, s, z, s, z)", BYTES, 4 * 64 * 3),
        ("float[2,5,7] x, float[2,7,3] k", "y = MatMul(x, k)", {}, 2 * 5 * 7 * 3),
        ("float[7,5] x", "y = Gemm<transA=1, transB=1>(x, w)", {"w": (3, 7)}, 5 * 7 * 3),
        ("float[9,2,5] x", "y = LSTM<hidden_size=3>(x, w, r)", {"w": (1, 12, 5), "r": (1, 12, 3)}, 18 * 12 * 8),
        ("float[2,5,7] x", 'y = Einsum<equation="...ij,jk->...ik">(x, w)', {"w": (7, 3)}, 2 * 5 * 7 * 3),
        ("float[1,2,5,8] x, float[1,2,7,8] k", "y = Attention(x, k, k)", {}, 2 * 2 * 5 * 7 * 8),
        ("float[5,32] x", "y = com.microsoft.MatMulNBits<K=32, N=6, block_size=32>(x, w, s)", BYTES, 5 * 32 * 6),
        (
            "float[5,7] x, bool c",
            f"y = If<then_branch={BRANCH.format('a', 'v')}, else_branch={BRANCH.format('b', 'w')}>(c)",
            {"v": (7, 2), "w": (7, 3)},
            5 * 7 * 3,
        ),
        (
            "float[6,4] x",
            "to = Constant<value_ints=[2,12]>()  r = Reshape(x, to)  y = MatMul(r, w)",
            {"w": (12, 3)},
            72,
        ),
    ],
)
def test_multiply_adds(inputs, body, weights, expected):
    found = work(network(inputs, body, **weights))
    assert (found.multiply_adds, found.uncounted) == (expected, 0)


def test_shapes_are_followed_through_what_exporters_write_for_expand():
    body = """
        to = Constant<value_ints=[3,-1]>()  rank = Shape(to)  ones = ConstantOfShape<value=int64[1]{1}>(rank)
        minus = Constant<value=float{-1}>()  wide = CastLike(minus, to)  kept = Equal(to, wide)
        shape = Where(kept, ones, to)  rows = Expand(x, shape)  y = MatMul(rows, w)"""
    assert work(network("float[1,7] x", body, w=(7, 2))).multiply_adds == 3 * 7 * 2


def test_each_call_of_a_local_function_counts():
    function = '<domain: "local", opset_import: ["": 23]> Square(a) => (b) { b = MatMul(a, a) }'
    assert work(network("float[4,4] x", "s = local.Square(x)  y = local.Square(s)", function)).multiply_adds == 128


def test_dynamic_axes_are_sized_as_said():
    assert work(text_model()).input_shapes == {"ids": (1, 256)}
    assert work(text_model(), sample_shapes="ids:2x10").multiply_adds == 20 * 16 * 8


@pytest.mark.parametrize(("shapes", "cause"), [("idz:1,5", "did you mean 'ids'"), ("ids:5", "has 2 axes")])
def test_shapes_that_do_not_fit_are_refused(shapes, cause):
    with pytest.raises(OnnxhoneError, match=cause):
        work(text_model(), sample_shapes=shapes)


@pytest.mark.parametrize("inputs", ["float[] x", "float[5,7] x"])
def test_a_layer_of_unknown_size_is_not_guessed(inputs, tmp_path, capsys):
    onnx.save(network(inputs, "m = local.Mystery(x)  y = MatMul(m, w)", w=(7, 3)), tmp_path / "m.onnx")
    assert main(["inspect", str(tmp_path / "m.onnx")]) == 0
    assert re.search(r"multiply-adds +at least 0\n.*layers of unknown size +1\n", capsys.readouterr().out, re.DOTALL)


def test_weights_count_by_type_and_towards_the_layer_that_reads_them():
    model = text_model()
    (found,) = onnxhone.inspect(model)
    assert {kind: (each.parameters, each.size_bytes) for kind, each in found.weights.items()} == {
        "float": (16001, 64004),
        "int8": (128, 128),
    }
    assert [(layer.name, layer.weight_bytes) for layer in found.work.heaviest] == [("h", 132), ("e", 64000)]
    assert model == text_model()


def test_no_weight_is_read(files, monkeypatch):
    for method in ("numpy", "tobytes", "chunks"):
        monkeypatch.setattr(DiskTensor, method, lambda *_: pytest.fail("a weight was read"))
    assert onnxhone.inspect(Path("text.onnx"))[0].parameters == 16129


def test_models_stand_side_by_side(files, capsys):
    assert main(["inspect", "text.onnx", "conv.onnx"]) == 0
    out, err = capsys.readouterr()
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert lines[0] == "text.onnx conv.onnx"
    assert {"Conv 0 1", "multiply-adds 32.77 k 3.89 k", "counted with ids 1,256", "opset local 1 1"} <= set(lines)
    assert "y Conv 3.89 k 100.0% 432 B" in lines
    assert f"labels {'word ' * 12}..." in lines
    assert not err


def test_json_is_complete_and_documented(files, capsys):
    assert main(["inspect", "text.onnx", "--json", "--sample-shapes", "ids:1,4"]) == 0
    report = json.loads(capsys.readouterr().out)
    (found,) = report["models"]
    assert (report["format_version"], found["multiply_adds"], found["metadata"]) == (1, 512, {"labels": "word " * 100})
    assert found["inputs"] == [{"name": "ids", "type": "int64", "shape": ["batch", "tokens"]}]
    manual = (Path(__file__).parents[2] / "docs" / "inspect-and-compare.md").read_text("utf-8")
    assert set(found) <= set(re.findall(r"`(\w+)`", manual))


def test_names_stay_text(tmp_path, capsys):
    model, name = text_model(), "\x1b]0;x\x07\n[b]"
    model.graph.input[0].name = model.graph.node[0].input[1] = model.doc_string = name
    model.graph.node[2].output[0] = model.graph.node[3].input[0] = name + "2"
    onnx.save(model, tmp_path / "m.onnx")
    main(["inspect", str(tmp_path / "m.onnx")])
    out = capsys.readouterr().out
    assert out.count(r"\x1b]0;x\x07\n[b]") == 4
    assert "\x1b" not in out


def test_help_imports_no_library():
    code = "import sys, onnxhone.cli; onnxhone.cli.make_parser().format_help(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"numpy", "onnx", "onnx_ir", "onnxruntime", "rich", "shtab"} & set(loaded)


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish", "tcsh", "powershell"])
def test_each_shell_gets_every_command(shell, capsys):
    assert main(["completion", shell]) == 0
    script = capsys.readouterr().out
    assert all(word in script for word in (*COMMANDS, "min-agreement"))


@pytest.mark.skipif(not shutil.which("bash") or sys.platform != "linux", reason="needs a current bash")
@pytest.mark.parametrize(
    ("typed", "offered"),
    [("insp", "inspect"), ("compare --lay", "--layers"), ("inspect te", "text.onnx"), ("build --data co", "conv.onnx")],
)
def test_bash_completes(files, capsys, typed, offered):
    main(["completion", "bash"])
    ask = f'COMP_WORDS=(onnxhone {typed}); COMP_CWORD={len(typed.split())}; _shtab_onnxhone; echo "${{COMPREPLY[@]}}"'
    done = subprocess.run(["bash"], input=capsys.readouterr().out + ask, capture_output=True, text=True, check=True)
    assert done.stdout.split() == [offered]
