"""Runtimes that are missing, crash or hang."""

import sys
from dataclasses import replace

import networks
import numpy as np
import pytest
from networks import noise

import onnxhone
from onnxhone import OnnxhoneError
from onnxhone.model.io.load import load
from onnxhone.targets import child
from onnxhone.targets.known.web import NODE
from onnxhone.targets.ort import RuntimeFailure
from onnxhone.targets.runtimes import Runtime
from onnxhone.targets.table import TARGETS

RUNNER = """
import os, time, onnxruntime
from onnxhone.targets.runners.pipe import serve

def load(path, threads, outputs):
    session = onnxruntime.InferenceSession(path)
    def infer(feed):
        print("chatter", flush=True)
        if {condition}:
            {mishap}
        return session.run(None, feed)
    return infer

serve("1.0", load)
"""


def flaky(condition, mishap="os._exit(3)"):
    return Runtime("Flaky", (sys.executable, "-c", RUNNER.format(condition=condition, mishap=mishap)))


def build_on(runtime, monkeypatch, folder, variants):
    monkeypatch.setitem(TARGETS, "flaky", replace(TARGETS["portable"], name="flaky", child=runtime))
    model = networks.residual_cnn()
    return onnxhone.build(model, folder, variants, noise(model, size=1), target="flaky").variants


def test_a_crash_fails_that_variant_alone(monkeypatch, tmp_path):
    half, slim = build_on(flaky("'fp16' in path"), monkeypatch, tmp_path, "fp16,slim")
    assert (half.verdict, half.path.parent.name, slim.verdict) == ("fail", "rejected", "pass")
    assert half.reason == "Flaky cannot run the model: it crashed (exit status 3)"


@pytest.mark.parametrize(("condition", "verdict"), [("True", "pass"), ("'slim' in path", "fail")])
def test_a_batch_counts_only_where_the_original_takes_it(condition, verdict, monkeypatch, tmp_path):
    (slim,) = build_on(flaky(f"len(feed['x']) > 1 and {condition}"), monkeypatch, tmp_path, "slim")
    assert slim.verdict == verdict
    assert "in a batch" in (slim.reason or slim.notes[-1])


def test_a_hang_is_ended(monkeypatch):
    with flaky("True", "time.sleep(1000)").load(load(networks.residual_cnn())) as run:
        monkeypatch.setattr(child, "PATIENCE_SECONDS", 0.1)
        with pytest.raises(RuntimeFailure, match="no answer"):
            run({"x": np.zeros((1, 32, 16, 16), np.float32)})


@pytest.mark.parametrize("command", [("no-such-node",), (sys.executable, "-c", "import no_such_runtime")])
def test_a_missing_runtime_stops_the_job_with_its_install_command(command, monkeypatch, tmp_path):
    with pytest.raises(OnnxhoneError, match=r"no.such") as raised:
        build_on(replace(NODE, command=command), monkeypatch, tmp_path, "slim")
    assert "npm install onnxruntime-web" in raised.value.hint and not any(tmp_path.iterdir())


def test_providers_are_those_installed(tmp_path):
    model = networks.residual_cnn()
    result = onnxhone.convert(model, tmp_path / "m.onnx", "slim", providers="CPUExecutionProvider")
    assert result.measurements[0].runtime.endswith("(CPU)")
    with pytest.raises(OnnxhoneError, match="no provider 'abacus'"):
        onnxhone.convert(model, tmp_path / "m.onnx", "slim", providers="abacus")


def test_a_missing_operator_library_stops_the_job(tmp_path):
    with pytest.raises(OnnxhoneError, match=r"ops\.so"):
        onnxhone.convert(networks.residual_cnn(), tmp_path / "m.onnx", "slim", custom_op_library=tmp_path / "ops.so")
