import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from networks import Net, decoder, encoder, noise, relative_error, residual_cnn, sentences

import onnxhone
from onnxhone.cli import main
from onnxhone.measure.tally import Agreement
from onnxhone.model.contract import Contract
from onnxhone.model.io.load import load
from onnxhone.pipeline.results import BuildResult, Measurement, VariantResult
from onnxhone.report.terminal import print_build


@pytest.fixture
def job(tmp_path, monkeypatch):
    """A model and its samples in the working directory."""
    monkeypatch.chdir(tmp_path)
    onnx.save(residual_cnn(), "net.onnx")
    (tmp_path / "samples").mkdir()
    for index, feed in enumerate(noise(residual_cnn(), size=1)):
        np.savez(f"samples/{index}.npz", **feed)
    return tmp_path


def test_build_writes_verified_variants_and_says_which_to_ship(job, capsys):
    before = (job / "net.onnx").read_bytes()
    assert main(["build", "net.onnx", "--data", "samples", "-o", "built"]) == 0
    table = capsys.readouterr().out
    assert sorted(path.name for path in (job / "built").iterdir()) == [
        *("net.fp16.onnx", "net.fp16.plan.json", "net.int8.onnx", "net.int8.plan.json"),
        *("net.report.html", "net.report.json", "net.slim.onnx"),
    ]
    report = json.loads((job / "built/net.report.json").read_text())
    assert (report["calibration_samples"], report["held_out_samples"]) == (18, 6)
    assert f"Ship {Path('built', 'net')}.{report['recommended']}.onnx" in table
    for variant in report["variants"]:
        path = job / variant["path"]
        assert (variant["verdict"], variant["size_bytes"]) == ("pass", path.stat().st_size)
        assert Contract.of(load("net.onnx")).breaks(load(path)) == []
        assert 1 - relative_error(residual_cnn(), path, noise(residual_cnn(), seed=3)) ** 2 > 0.99
        assert any(line.startswith(variant["variant"]) and line.endswith("pass") for line in table.splitlines())
    assert (job / "net.onnx").read_bytes() == before


def test_a_failing_variant_is_rejected_with_the_command_that_accepts_it(job, capsys):
    command = ["convert", "net.onnx", "out.onnx", "--data", "samples", "--to", "int4-weights", "--no-search"]
    assert main([*command, "--min-agreement", "0.9999"]) == 1
    assert (job / "rejected/out.onnx").exists()
    assert not (job / "out.onnx").exists()
    accepting = capsys.readouterr().out.split("to accept it as it is: onnxhone ")[1].splitlines()[0]
    assert main(accepting.split()) == 0
    assert (job / "out.onnx").read_bytes() == (job / "rejected/out.onnx").read_bytes()


def test_the_accepting_command_of_a_build_makes_that_variant_alone(job, capsys):
    flags = ["--variants", "slim,int4-weights", "--no-search", "--min-agreement", "0.9999"]
    assert main(["build", "net.onnx", "--data", "samples", *flags]) == 1
    assert main(capsys.readouterr().out.split("to accept it as it is: onnxhone ")[1].splitlines()[0].split()) == 0
    assert (job / "out/net.int4-weights.onnx").exists()


def spoil_model(job):
    os.truncate(job / "net.onnx", 5000)


def spoil_shape(job):
    np.savez(job / "samples/7.npz", x=np.zeros((1, 3, 16, 16), np.float32))


@pytest.mark.parametrize(
    ("spoil", "flags", "message"),
    [
        (lambda job: (job / "net.onnx").unlink(), [], "cannot read net.onnx"),
        (spoil_model, [], "truncated"),
        (lambda job: (job / "net.onnx").write_text("a,b\n1,2\n"), [], "not an ONNX model"),
        (spoil_shape, [], "'x'"),
        (None, ["--variants", "slim,int9"], "did you mean 'int8'"),
        (None, ["--exclude", "*nothing*"], "matches no node"),
        (None, ["--task", "z=embed"], "unknown output 'z'"),
        (None, ["--target", "orc"], "did you mean 'ort'"),
        (None, ["--providers", "abacus"], "no provider 'abacus'"),
        (None, ["--min-agreement", "99"], "such as 0.99"),
        (None, ["--block-size", "33"], "16, 32"),
        (None, ["--variants", "slim,int8-static", "--opset", "12"], "from opset 13"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(job, capsys, spoil, flags, message):
    if spoil:
        spoil(job)
    before = set(job.iterdir())
    assert main(["build", "net.onnx", "--data", "samples", *flags]) == 2
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("error:")) == ("", 1)
    assert message in printed.err
    assert set(job.iterdir()) == before


def test_samples_that_the_model_itself_rejects(tmp_path):
    with pytest.raises(onnxhone.OnnxhoneError, match="the original does not take the samples"):
        onnxhone.build(encoder(), tmp_path / "out", data=sentences(vocabulary=9000))
    assert not list(tmp_path.iterdir())


def test_without_data_only_slim_is_verified(tmp_path):
    model = encoder()
    before = model.SerializeToString()
    result = onnxhone.build(model, tmp_path)
    assert [(variant.verdict, variant.agreement) for variant in result.variants] == [
        ("pass", None),
        *[("unverified", None)] * 2,
    ]
    assert [variant.variant for variant in result.proven] == ["slim"]
    assert model.SerializeToString() == before


def test_json_is_alone_on_stdout(job):
    command = [
        sys.executable,
        "-m",
        "onnxhone",
        "convert",
        "net.onnx",
        "x.onnx",
        "--to",
        "fp16",
        "--no-check",
        "--json",
    ]
    (variant,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["variants"]
    assert (variant["verdict"], variant["reason"]) == ("unverified", "the check was skipped")


def test_the_output_may_be_the_input(job):
    assert main(["convert", "net.onnx", "net.onnx", "--to", "int8-static", "--data", "samples"]) == 0
    assert relative_error(residual_cnn(), job / "net.onnx", noise(residual_cnn())) < 0.06
    assert main(["convert", "net.onnx", "again.onnx", "--to", "int8"]) == 2


def test_the_held_out_samples_alone_decide(tmp_path):
    model = residual_cnn()
    louder = [{"x": feed["x"] * 20} for feed in noise(model, seed=5)]
    assert (
        onnxhone.convert(model, tmp_path / "out.onnx", "int8-static", noise(model), test_data=louder).verdict == "fail"
    )


def test_a_variant_that_breaks_in_a_batch_is_rejected(tmp_path):
    """Alone, each sample has its own dynamic scale."""
    net = Net()
    x = net.op("Exp", net.op("Mul", net.op("ReduceMean", net.input("x", ["n", 64]), axes=[1]), np.float32(1)))
    net.op("LayerNormalization", net.op("MatMul", net.op("Mul", "x", x), net.random(64, 32)), net.random(32), name="y")
    model = net.model(y=["n", 32])
    data = [{"x": feed["x"] + np.float32(index % 2 * 9)} for index, feed in enumerate(noise(model, 8, size=1))]
    result = onnxhone.convert(model, tmp_path / "out.onnx", "int8-dynamic", data, test_data=data[:], task="tensor")
    assert (result.verdict, result.reason) == ("fail", "its answers differ in a batch")


def test_input_shapes_fix_the_interface(tmp_path):
    result = onnxhone.convert(residual_cnn(), tmp_path / "out.onnx", "fp16", input_shapes="x:1,32,16,16")
    assert Contract.of(load(result.path)).outputs == ("y: FLOAT[1,32,8,8]",)


def test_a_random_output_is_not_called_verified(tmp_path):
    net = Net()
    x = net.linear(net.input("x", [4, 64]), 64, 64)
    net.op("Add", x, net.op("RandomNormalLike", x), name="y")
    model = net.model(y=[4, 64])
    result = onnxhone.convert(model, tmp_path / "out.onnx", "int8-weights", noise(model))
    assert (result.verdict, result.reason) == ("unverified", "the original gives another y on every run")


def test_a_model_that_cannot_run_here_is_still_converted(tmp_path):
    net = Net()
    net.op("Mystery", net.linear(net.input("x", [4, 64]), 64, 64), domain="example", name="y")
    model = net.model(y=[4, 64])
    model.opset_import.add(domain="example", version=1)
    result = onnxhone.build(model, tmp_path, data=noise(model))
    assert [variant.verdict for variant in result.variants] == ["unverified"] * 3
    assert result.variants[2].size < 0.4
    assert result.recommended is None


def test_a_stateful_model_is_judged_over_its_own_steps(tmp_path):
    """Each step's error is small, but the state adds them up."""
    net = Net()
    step = net.op("MatMul", net.input("x", [1, 64]), net.random(64, 64))
    exact = net.op("Einsum", "x", "w0", equation="ij,jk->ik")
    net.op("Add", net.input("state", [1, 64]), net.op("Abs", net.op("Sub", step, exact)), name="next")
    net.op("Add", net.op("Mul", step, np.float32(0.15)), "next", name="y")
    net.constant(net.random(64, 64))  # Ballast, since a variant that keeps a weight twice must still be the smaller.
    model = net.model(y=[1, 64], next=[1, 64])
    data = [{"x": feed["x"]} for feed in noise(model, 160)]
    options = {
        "search": False,
        "exclude": "Einsum",
        "task": lambda expected, got: 1 - np.square(expected[0] - got[0]).sum() / np.square(expected[0]).sum(),
    }
    alone = onnxhone.convert(model, tmp_path / "a.onnx", "int8-weights", data, input_values={"state": 0}, **options)
    carried = onnxhone.convert(model, tmp_path / "b.onnx", "int8-weights", data, state="next=state", **options)
    assert (alone.verdict, carried.verdict) == ("pass", "fail")


def test_a_misspelt_keyword_is_refused(tmp_path):
    with pytest.raises(onnxhone.OnnxhoneError, match="did you mean 'min_agreement'"):
        onnxhone.convert(residual_cnn(), tmp_path / "out.onnx", min_agrement=0.9)


def measured(name, verdict="pass", size=1, kept=1, speedup=1, noise=0):
    found = Measurement("ort", "", verdict, agreement=Agreement(kept, 0.9, 1, 20), speedup=speedup, timing_noise=noise)
    return VariantResult(name, Path(name), verdict, "", 1, size, [found])


def built(*variants):
    return BuildResult("m", 1, 0.99, "", 60, 20, variants)


@pytest.mark.parametrize(("agreement", "shipped"), [(0.992, "int8"), (0.986, "fp16")])
def test_a_provisional_variant_is_recommended_only_if_it_held_so_far(agreement, shipped):
    result = built(measured("fp16", size=0.5), measured("int8", "provisional", 0.25, agreement))
    assert result.recommended.variant == shipped


@pytest.mark.parametrize(
    ("figures", "advice"),
    [
        ({"size": 0.99, "speedup": 1.04}, "keep the original"),
        ({"speedup": 1.3}, "Ship slim"),
        ({"speedup": 1.3, "noise": 0.4}, "too noisy to rank the speeds"),
        ({"speedup": 1.3, "noise": 0.4}, "keep the original"),
    ],
)
def test_only_a_gain_is_recommended(capsys, figures, advice):
    print_build(built(measured("slim", **figures)), "")
    printed = capsys.readouterr().out
    assert advice in printed
    assert ("noisy" in printed) == ("noise" in figures)


def test_a_decoder_is_also_judged_with_tokens_in_its_cache(tmp_path):
    data = [feed | {"past_key_values.0.key": np.zeros((1, 0, 64), np.float32)} for feed in sentences()]
    assert onnxhone.convert(decoder(), tmp_path / "m.onnx", "int8", data).verdict == "pass"
    (found,) = onnxhone.compare(decoder(), decoder(forgetful=True), data=data).comparisons
    assert (found.verdict, found.reason) == ("fail", "its answers differ with a cached past")
    assert onnxhone.convert(decoder(), tmp_path / "m.onnx", "slim").verdict == "pass"
