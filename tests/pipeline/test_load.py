import json
from types import SimpleNamespace

import networks
import numpy as np
import onnx
import pytest
from graphs import parse

import onnxhone
from onnxhone import OnnxhoneError
from onnxhone.cli import display, main

pytestmark = pytest.mark.usefixtures("brief_timing")
ROWS = "(float[batch,8] x) => (float[batch,8] y)"
SAMPLES = [{"x": row[None]} for row in np.random.default_rng(0).standard_normal((40, 8), np.float32)]


def test_a_variant_is_judged_at_the_users_batch_size():
    """Only from the tenth row on are its answers wrong, which the small batches of every verdict cannot see."""
    late = """
        shape = Shape(x) rows = Gather(shape, zero) places = Range(zero, rows, one) is_early = Less(places, nine)
        factors = Cast<to=1>(is_early) column = Unsqueeze(factors, axes) y = Mul(x, column)"""
    constants = "int64 zero = {0}, int64 one = {1}, int64 nine = {9}, int64[1] axes = {1}"
    other = parse(ROWS, late, constants)
    original = parse(ROWS, "y = Identity(x)")
    assert onnxhone.compare(original, other, data=SAMPLES).ok
    assert onnxhone.compare(original, other, data=SAMPLES, batch_size=9).ok
    result = onnxhone.compare(original, other, data=SAMPLES, batch_size=16)
    assert not result.ok and result.load.shapes == {"x": (16, 8)}
    assert not onnxhone.compare(original, other, data=SAMPLES[:8], batch_size=32).ok
    both = ROWS.replace("y)", "y, float[1,8] mean)")
    mean = " mean = ReduceMean<axes=[0]>(x)"
    pooling = parse(both, "y = Identity(x)" + mean), parse(both, late + mean, constants)
    assert not onnxhone.compare(*pooling, data=SAMPLES, batch_size=16).ok


def test_the_table_names_the_load(tmp_path, capsys):
    onnx.save(networks.encoder(), tmp_path / "m.onnx")
    for number, feed in enumerate(networks.sentences()):
        np.savez(tmp_path / f"{number}.npz", **feed)
    flags = ["--data", str(tmp_path), "--batch-size", "6", "--threads", "2", "--min-agreement", "0.9"]
    assert main(["convert", str(tmp_path / "m.onnx"), str(tmp_path / "out/m.onnx"), *flags]) == 0
    shown = capsys.readouterr().out
    assert " ms " in shown and "Timed on a batch of 6 (" in shown and "with 2 threads" in shown


def test_a_model_without_a_batch_axis_is_refused(tmp_path):
    fixed = parse("(float[1,8] x) => (float[1,8] y)", "y = Relu(x)")
    with pytest.raises(OnnxhoneError, match="takes no batch of 4"):
        onnxhone.convert(fixed, tmp_path / "a.onnx", "slim", SAMPLES, batch_size=4)


def test_outputs_without_rows_are_judged_alone():
    model = parse("(float[batch,8] x) => (float[1,8] y)", "y = ReduceMean<axes=[0]>(x)")
    result = onnxhone.compare(model, model, data=SAMPLES, batch_size=4)
    assert result.ok and result.load.batch_size == 4


@pytest.mark.parametrize(
    ("share", "agreement", "built", "shipped"),
    [
        (1.1, 0.99, ["slim"], "slim"),
        (0.6, 0.99, ["fp16"], "fp16"),
        (0.4, 0.9, ["int8-weights"], "int8-weights"),
        (0.01, 0.5, ["int4-weights"], None),
    ],
)
def test_a_budget_gives_the_most_faithful_variant_within_it(tmp_path, share, agreement, built, shipped):
    model = networks.encoder()
    limit = f"{share * model.ByteSize() / 1000:.1f} kB"
    result = onnxhone.build(model, tmp_path, data=networks.sentences(), max_size=limit, min_agreement=agreement)
    assert [variant.variant for variant in result.variants] == built and result.ok == bool(shipped)
    report = json.loads((tmp_path / "model.report.json").read_text())
    assert report["recommended"] == shipped and report["budget"]["size_bytes"] == pytest.approx(
        share * model.ByteSize(), abs=100
    )


def test_a_named_variant_fails_over_its_budget(tmp_path):
    for limit, is_within in (("1GB", True), ("1kB", False)):
        result = onnxhone.convert(networks.encoder(), tmp_path / "a.onnx", "fp16", check=False, max_size=limit)
        assert result.ok == is_within == (result.path.parent.name != "rejected")


def test_it_is_said_when_nothing_is_quick_enough(tmp_path, capsys):
    onnx.save(parse(ROWS, "y = Relu(x)"), tmp_path / "m.onnx")
    command = ["build", str(tmp_path / "m.onnx"), "-o", str(tmp_path / "out"), "--variants", "slim", "--max-latency"]
    assert main([*command, "10s"]) == 0
    assert main([*command, "0.001us"]) == 1 and "No variant is within" in capsys.readouterr().out
    assert main([*command, "20"]) == 2 and "write it as 20ms" in capsys.readouterr().err


def test_a_log_shows_the_time_left(monkeypatch, capsys):
    monkeypatch.setattr(display, "time", SimpleNamespace(monotonic=iter(range(0, 100, 10)).__next__))
    assert list(display.Display().track(range(4), "Calibrating", 4)) == [0, 1, 2, 3]
    assert capsys.readouterr().err.splitlines() == ["Calibrating...", "  2 of 4, about 20 s left"]
