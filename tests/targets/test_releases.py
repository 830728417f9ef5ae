"""The oldest ONNX Runtime that loads a file. OLD_RUNTIMES names a folder with old releases, each under its number."""

import os
import sys
from pathlib import Path

import networks
import onnx
import pytest
from graphs import parse
from networks import operators

import onnxhone
from onnxhone import OnnxhoneError
from onnxhone.model.io.load import load
from onnxhone.targets.releases import oldest_release


def convert(path, variant, source=17, **options):
    return onnxhone.convert(networks.encoder(source), path, variant, check=False, **options)


@pytest.mark.parametrize(
    ("kind", "body", "opset", "oldest"),
    [
        ("float", "y = HardSwish(x)", 14, "1.16"),
        ("float16", "y = Add(x, x)", 14, "1.16"),
        ("int8", "y = Add(x, x)", 14, "1.21"),
        ("float", "y = Gelu(x)", 20, "1.18"),
        ("float", "y = Relu(x)", 22, "1.21"),
        ("float", "t = com.microsoft.QuickGelu(x) y = Add(t, t)", 17, "1.16"),
        ("float", "y = example.Mystery(x)", 17, None),
        ("float", "y = DFT<inverse=1, onesided=1>(x)", 17, None),
        ("uint16", "y = Neg(x)", 17, None),
    ],
)
def test_opsets_operators_and_types_all_count(kind, body, opset, oldest):
    model = parse(f"({kind}[2] x) => ({kind}[2] y)", body, opset=opset)
    model.ir_version = 8
    del model.opset_import[1:]
    model.opset_import.extend(onnx.helper.make_opsetid(name, 1) for name in ("com.microsoft", "example"))
    assert oldest_release(load(model)) == oldest


@pytest.mark.parametrize("release", ["1.18", "1.21"])
@pytest.mark.parametrize(("variant", "opset"), [("int8-weights", 17), ("int4-weights", 17), ("int8-dynamic", 23)])
def test_an_old_release_loads_what_is_said_and_what_is_made_for_it(release, variant, opset, run_elsewhere, tmp_path):
    if "OLD_RUNTIMES" not in os.environ:
        pytest.skip("OLD_RUNTIMES is not set")
    python = ["env", f"PYTHONPATH={Path(os.environ['OLD_RUNTIMES'], release)}", sys.executable]
    (feed,) = networks.sentences(1)
    expected = networks.session(networks.encoder()).run(None, feed)[0]
    free = convert(tmp_path / "free.onnx", variant, opset, target="cuda" if variant == "int8-weights" else "ort")
    assert (run_elsewhere(python, free.path, feed) is not None) == (free.oldest_runtime <= release)
    held = convert(tmp_path / "held.onnx", variant, opset, target=free.plan.target, runtime_version=release)
    assert held.ok and held.oldest_runtime <= release, held.reason
    assert abs(run_elsewhere(python, held.path, feed)["output"] - expected).mean() < 0.2 * abs(expected).mean()


@pytest.mark.parametrize(
    ("variant", "release", "packed", "oldest"),
    [("int8-weights", None, 3, "1.22"), ("int8-weights", "1.21.0", 0, "1.16"), ("int4-weights", "1.16", 0, "1.16")],
)
def test_packed_weights_are_written_only_for_a_release_that_takes_them(variant, release, packed, oldest, tmp_path):
    result = convert(tmp_path / "m.onnx", variant, target="cuda", runtime_version=release)
    assert (operators(result.path)["MatMulNBits"], result.oldest_runtime) == (packed, oldest)


@pytest.mark.parametrize("check", [True, False])
def test_a_file_that_the_release_cannot_load_fails_even_if_its_original_cannot_either(check, tmp_path):
    model = parse("(int8[2] x) => (int8[2] y)", "y = Add(x, x)")
    result = onnxhone.convert(model, tmp_path / "m.onnx", "slim", runtime_version="1.20", check=check)
    assert result.verdict == "fail" and "Add on int8 needs 1.21" in result.reason


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"runtime_version": "latest"}, "cannot be 'latest'"),
        ({"runtime_version": 1.20}, "as text"),
        ({"runtime_version": "1.9"}, "from 1.16 on"),
        ({"runtime_version": "1.18", "opset": 22}, "no opset above 21"),
        ({"runtime_version": "10.1", "target": "tensorrt"}, "older versions of tensorrt"),
    ],
)
def test_a_version_that_cannot_be_kept_to_is_refused(options, complaint, tmp_path):
    with pytest.raises(OnnxhoneError, match=complaint):
        convert(tmp_path / "m.onnx", "slim", **options)


@pytest.mark.parametrize(("version", "kernels"), [("5", 3), ("4.14", 0)])
def test_for_opencv_it_names_the_table(version, kernels, tmp_path):
    options = {"target": "opencv", "search": False, "runtime_version": version, "data": networks.sentences()}
    assert operators(convert(tmp_path / "m.onnx", "int8", **options).path)["MatMulInteger"] == kernels
