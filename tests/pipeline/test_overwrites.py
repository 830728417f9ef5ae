"""No command destroys what the user cannot make again."""

import json
import shutil
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest
from zoo.support import write_linear

import onnxhone
from onnxhone import OnnxhoneError
from onnxhone.cli import main
from onnxhone.pipeline.job import Job

DATA = "--data samples.npz --no-search"
VARIANT, PLAN = Path("out/model.fp16.onnx"), Path("out/model.fp16.plan.json")


@pytest.fixture(autouse=True)
def desk(tmp_path, monkeypatch, brief_timing):
    monkeypatch.chdir(tmp_path)
    write_linear(Path("model.onnx"))
    np.savez("samples.npz", x=np.random.default_rng(0).normal(size=(24, 96)).astype(np.float32))


def run(command, status=0):
    assert main(command.split()) == status


def build(more=DATA, model="model.onnx", status=0):
    run(f"build {model} --variants fp16 {more}", status)


def shelved():
    return {file.name: file.read_bytes() for file in Path().glob("**/replaced/**/*") if file.is_file()}


def weights(path):
    return [tensor.raw_data for tensor in onnx.load(path).graph.initializer]


def edit_plan():
    PLAN.write_text(PLAN.read_text().replace('"form": "fp16"', '"form": "fp16-weights"'))
    return PLAN.read_bytes()


@pytest.mark.parametrize(
    "command",
    [
        "convert model.onnx model.onnx --to int4-weights",
        f"convert model.onnx model.onnx --to fp16 {DATA}",
        "convert link.onnx here/model.onnx --to fp16 --no-check",
        "slim model.onnx model.onnx --dtype fp16",
        "slim model.onnx model.onnx --input-shapes x:2,96",
        "slim model.onnx model.onnx --no-model-check",
    ],
)
def test_the_original_is_kept_unless_its_successor_is_shown_to_equal_it(command):
    Path("link.onnx").symlink_to("model.onnx")
    Path("here").symlink_to(".")
    before = Path("model.onnx").read_bytes()
    run(command)
    assert shelved() == {"model.onnx": before}


def test_a_checked_slim_in_place_keeps_no_copy():
    run("slim model.onnx model.onnx")
    run("convert model.onnx model.onnx --to slim")
    assert not shelved()


def test_a_model_in_memory_is_known_by_its_graph():
    before = Path("model.onnx").read_bytes()
    onnxhone.convert(onnx.load("model.onnx"), "model.onnx", "fp16", check=False)
    assert shelved() == {"model.onnx": before}


def test_a_kept_original_has_its_data_file():
    before = weights("model.onnx")
    run("slim model.onnx model.onnx --save-as-external-data")
    run("convert model.onnx model.onnx --to fp16")
    assert weights("replaced/1/model.onnx") == before


def test_a_rejected_variant_does_not_destroy_an_original_in_its_way():
    before = write_linear(Path("rejected/a.onnx")).read_bytes()
    run(f"convert rejected/a.onnx a.onnx --to int4-weights --min-agreement 0.9999 {DATA}", 1)
    assert shelved() == {"a.onnx": before}


@pytest.mark.parametrize("keep", [Path.rename, shutil.copy])
def test_a_data_file_stays_while_any_model_reads_it(keep):
    run("slim model.onnx a.onnx --save-as-external-data")
    keep(Path("a.onnx"), "a.onnx.bak")
    for _ in range(2):
        run("convert model.onnx a.onnx --to fp16 --no-check")
    assert weights("a.onnx.bak") == weights("model.onnx")
    Path("a.onnx.bak").unlink()
    run("convert model.onnx a.onnx --to fp16 --no-check")
    assert not list(Path().glob("*.data"))


@pytest.mark.parametrize("command", ["slim apart.onnx {}", "convert apart.onnx {} --to fp16 --data samples.npz"])
@pytest.mark.parametrize("output", ["samples.npz", "weights.onnx", "here/weights.onnx", "helper.py"])
def test_a_model_replaces_only_a_model(command, output):
    onnx.save(onnx.load("model.onnx"), "apart.onnx", save_as_external_data=True, location="weights.onnx")
    Path("here").symlink_to(".")
    Path("helper.py").write_text("SCALE = 2")
    before = Path(output).read_bytes()
    run(command.format(output), 2)
    assert Path(output).read_bytes() == before


def test_a_model_that_the_data_script_runs_is_kept():
    before = write_linear(Path("encoder.onnx"), seed=1).read_bytes()
    answers = "onnxruntime.InferenceSession('encoder.onnx').run(None, {'x': numpy.ones((1, 96), 'f')})"
    Path("feeds.py").write_text(f"import numpy, onnxruntime\ndef feeds(): return {answers}")
    run("convert model.onnx encoder.onnx --to slim --data feeds.py:feeds")
    assert shelved() == {"encoder.onnx": before}


def test_one_folder_takes_one_model_of_a_name(monkeypatch, capsys):
    write_linear(Path("other/model.onnx"), seed=1)
    build("")
    before = VARIANT.read_bytes()
    build("", "other/model.onnx", status=2)
    monkeypatch.chdir("other")
    build("-o ../out", status=2)
    assert (Path("..") / VARIANT).read_bytes() == before
    assert capsys.readouterr().err.count("another model") == 2


def test_two_models_of_a_name_are_not_built_into_one_folder_at_once(monkeypatch):
    write_linear(Path("other/model.onnx"), seed=1)
    started, refused, make = threading.Event(), threading.Event(), Job.make

    def slowly(*arguments):
        if not started.is_set():
            started.set()
            refused.wait(30)
        return make(*arguments)

    monkeypatch.setattr(Job, "make", slowly)
    first = threading.Thread(target=onnxhone.build, args=("model.onnx", "out", "slim"))
    first.start()
    try:
        started.wait(30)
        with pytest.raises(OnnxhoneError, match="are being built from another model"):
            onnxhone.build("other/model.onnx", "out", "slim")
    finally:
        refused.set()
        first.join()
    assert weights("out/model.slim.onnx") == weights("model.onnx")


def test_a_retrained_model_is_rebuilt_under_any_spelling_and_after_a_move(tmp_path, monkeypatch):
    build()
    before = VARIANT.read_bytes()
    write_linear(Path("model.onnx"), seed=1)
    Path("here").symlink_to(".")
    build(model="here/model.onnx")
    build(model=tmp_path / "model.onnx")
    monkeypatch.chdir(shutil.copytree(tmp_path, tmp_path / "copy", ignore=shutil.ignore_patterns("copy", "here")))
    build()
    assert VARIANT.read_bytes() != before and not shelved()


def test_the_variants_of_a_model_that_is_gone_are_moved_aside():
    onnxhone.build(onnx.load("model.onnx"), variants="slim,fp16")
    onnxhone.build(onnx.load("model.onnx"), variants="slim")
    assert not shelved()
    onnxhone.build(onnx.load(write_linear(Path("other.onnx"), seed=1)), variants="slim")
    assert weights("out/replaced/1/model.slim.onnx") == weights("model.onnx")
    assert VARIANT.name in shelved() and not VARIANT.exists()


def test_a_build_without_data_keeps_the_verified_variant_with_its_plan_and_reports():
    build()
    before = {file.name: file.read_bytes() for file in Path("out").iterdir()}
    for _ in range(2):
        build("")
    assert shelved() == before and len(list(Path("out/replaced").iterdir())) == 1


@pytest.mark.parametrize("second", ["convert model.onnx a.onnx --no-check", f"convert b.onnx a.onnx --to fp16 {DATA}"])
def test_convert_keeps_a_verified_variant_too(second):
    write_linear(Path("b.onnx"), seed=1)
    run(f"convert model.onnx a.onnx --to fp16 {DATA}")
    before = {name: Path(name).read_bytes() for name in ("a.onnx", "a.plan.json")}
    run(second)
    assert shelved() == before


def test_an_edited_plan_outlasts_its_replay_and_the_next_search():
    build()
    edit_plan()
    build(f"{DATA} --plan {PLAN}")
    assert not shelved()
    edited = PLAN.read_bytes()
    build()
    assert b"fp16-weights" in edited and shelved() == {PLAN.name: edited}


def test_files_without_a_receipt_are_taken_for_verified():
    """As version 0.1.0 wrote them."""
    build()
    for file, key in ((PLAN, "receipt"), (Path("out/model.report.json"), "source")):
        file.write_text(json.dumps({k: v for k, v in json.loads(file.read_text()).items() if k != key}))
    write_linear(Path("other/model.onnx"), seed=1)
    build("", "other/model.onnx", status=2)
    before = VARIANT.read_bytes()
    build("")
    assert shelved()[VARIANT.name] == before
