"""Full disks, signals, and what Windows and macOS do differently."""

import gc
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest
from networks import Net, noise, relative_error, residual_cnn
from survival import forked

import onnxhone
from onnxhone.cli import main
from onnxhone.model.io.workspace import Workspace
from onnxhone.samples.sources import find


@pytest.fixture
def folder(tmp_path):
    """With a model, and an earlier output that keeps its weights in a data file."""
    onnx.save(residual_cnn(), tmp_path / "in.onnx")
    onnxhone.slim(residual_cnn(activation="Tanh"), tmp_path / "out.onnx", False, save_as_external_data=True)
    return tmp_path


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "command", ["slim in.onnx out.onnx", "convert in.onnx out.onnx --to fp16", "convert in.onnx in.onnx --to slim"]
)
def test_a_full_disk_leaves_every_file_as_it_was(command, folder):
    before = files(folder)
    outcome = forked.run(command, folder, forked.capped("FSIZE", 50_000))
    assert (outcome.status, outcome.stderr.count("error: cannot write")) == (2, 1)
    assert files(folder) == before


def test_a_folder_that_cannot_be_written_is_found_before_any_work(folder, capsys):
    assert main(["build", str(folder / "in.onnx"), "-o", str(folder / "out.onnx/below")]) == 2
    printed = capsys.readouterr().err
    assert "error: cannot write" in printed and "simplifying" not in printed


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_signal_at_any_moment_leaves_the_old_output_or_the_new(number, status, folder):
    command, before = "convert in.onnx out.onnx --to fp16 --no-check --save-as-external-data", files(folder)
    kinds = set()
    for moment in range(100):
        outcome = forked.run(command, folder, forked.signalled(number, moment))
        assert (folder / "in.onnx").read_bytes() == before[Path("in.onnx")]
        written = onnx.load(folder / "out.onnx")  # With its weights, or it raises.
        kinds.add("old" if any(node.op_type == "Tanh" for node in written.graph.node) else "new")
        if outcome.status == 0:
            break
        assert outcome.status == status and "Traceback" not in outcome.stderr
    assert forked.run(command, folder).status == 0
    assert moment > 8 and kinds == {"old", "new"}
    assert sorted(path.suffix for path in files(folder) if len(path.parts) == 1) == [".data", ".json", ".onnx", ".onnx"]
    assert not any(content for path, content in files(folder).items() if ".onnxhone-work" in str(path))


def test_a_workspace_in_use_is_not_cleared_away(tmp_path):
    first = Workspace(tmp_path)
    Workspace(tmp_path).close()
    assert first.path.is_dir()
    first.close()
    assert not any(tmp_path.iterdir())


def test_a_data_file_for_each_weight_fits_in_256_descriptors(tmp_path):
    net = Net()
    x = net.input("x", [1, 64])
    for _ in range(300):
        x = net.op("MatMul", x, np.linalg.qr(net.random(64, 64))[0].astype(np.float32))
    model = net.model(**{x: [1, 64]})
    onnx.save(
        net.model(**{x: [1, 64]}), tmp_path / "in.onnx", save_as_external_data=True, all_tensors_to_one_file=False
    )
    assert len(list(tmp_path.iterdir())) > 300
    assert forked.run("convert in.onnx out.onnx --to fp16", tmp_path, forked.capped("NOFILE", 256)).status == 0
    assert relative_error(model, tmp_path / "out.onnx", noise(model, 2)) < 0.02


@pytest.mark.parametrize("output", ["in.onnx", "other.onnx"])
@pytest.mark.parametrize("external", [False, True])
def test_nothing_is_open_or_mapped_when_it_is_renamed(output, external, folder, monkeypatch):
    renamed, replace = [], Path.replace

    def as_on_windows(source, target):
        process = psutil.Process()
        held = {file.path for file in (*process.open_files(), *process.memory_maps())}
        assert held.isdisjoint(map(os.path.realpath, (source, target)))
        renamed.append(target.name)
        return replace(source, target)

    gc.collect()
    monkeypatch.setattr("onnxhone.model.tensors._RENAMES_OPEN_FILES", False)
    monkeypatch.setattr(Path, "replace", as_on_windows)
    data = noise(residual_cnn(), 8)
    assert onnxhone.convert(folder / "in.onnx", folder / output, "int8", data, save_as_external_data=external).ok
    assert renamed[-1] == output


def test_redirected_output_is_utf8_whatever_the_code_page(tmp_path):
    net = Net()
    net.op("Relu", net.input("图像", [1]), name="y")
    onnx.save(net.model(y=[1]), tmp_path / "m.onnx")
    command = [sys.executable, "-m", "onnxhone", "inspect", tmp_path / "m.onnx"]
    done = subprocess.run(command, capture_output=True, env={**os.environ, "PYTHONIOENCODING": "cp1252"}, check=True)
    assert "input 图像" in done.stdout.decode("utf-8")


def test_a_drive_letter_is_part_of_the_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("C:\\x.py").touch()
    assert [(str(script.path), script.function) for script in find("C:\\x.py:fn").scripts] == [("C:\\x.py", "fn")]
    np.save("C:\\a.npy", np.zeros((1, 32, 16, 16), np.float32))
    assert onnxhone.slim(residual_cnn(), model_check_inputs="x:C:\\a.npy").graph.node


def test_an_unforeseen_error_is_not_taken_for_a_failed_check(folder, monkeypatch, capsys):
    monkeypatch.setattr("onnxhone.api.inspect.load", lambda source: 1 / 0)
    assert main(["inspect", str(folder / "in.onnx")]) == 2
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_a_wrong_declared_output_shape_is_kept_and_does_no_harm(tmp_path):
    net = Net()
    net.linear(net.op("Relu", net.linear(net.input("x", ["n", 4, 64]), 64, 64)), 64, 16, name="y")
    model = net.model(y=[1, "length"])
    for variant in onnxhone.build(model, tmp_path, data=noise(model)).variants:
        assert variant.verdict == "pass", variant.reason
        assert list(onnx.load(variant.path).graph.output) == list(model.graph.output)


def test_a_quantized_model_is_not_quantized_again(folder):
    onnxhone.convert(folder / "in.onnx", folder / "q.onnx", "int8-static", noise(residual_cnn()), check=False)
    with pytest.raises(onnxhone.OnnxhoneError, match="quantized already"):
        onnxhone.convert(folder / "q.onnx", folder / "again.onnx")


def test_the_runtime_keeps_no_record_for_its_makers(folder):
    """With its telemetry on, it stores a device's identifier and the events to upload."""
    home = folder / "home"
    home.mkdir()
    command = [sys.executable, "-m", "onnxhone", "slim", folder / "in.onnx"]
    subprocess.run(command, env={"HOME": str(home), "TMPDIR": str(home)}, check=True, capture_output=True)
    assert not any(home.iterdir())
