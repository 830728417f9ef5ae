import os
import subprocess
import sys

import onnx
import pytest
from zoo.support import statuses, write_arrays, write_linear, write_recipe

import onnxhone
from onnxhone.pipeline import job
from onnxhone.zoo import index

pytestmark = pytest.mark.usefixtures("in_process")

RECIPE = """
defaults = { variants = ["original", "fp16"], data = "data" }
models = [{ model = "a.onnx" }, { model = "b.onnx" }]
"""


def rebuilt(recipe, **keywords):
    found = statuses(onnxhone.build(recipe, **keywords))
    assert set(found.values()) <= {"built", "up to date"}
    return [title for title, status in found.items() if status == "built"]


@pytest.fixture
def built(home, monkeypatch):
    monkeypatch.setattr(index, "_COARSEST_CLOCK_NS", -(10**12))  # Trust even new files' timestamps.
    recipe = write_recipe(home, RECIPE)
    assert len(rebuilt(recipe)) == 4
    return recipe


def test_a_rerun_hashes_nothing_and_keeps_the_figures(built, monkeypatch):
    monkeypatch.setattr(index, "file_digest", None)
    original, half, *_ = onnxhone.build(built).variants
    assert (original.status, half.status) == ("up to date", "up to date")
    assert half.figures.size_bytes == (built.parent / "out/a.fp16.onnx").stat().st_size
    assert half.figures.agreement > 0.99


def test_a_rerun_imports_neither_onnx_nor_numpy(built):
    script = (
        "import sys; from onnxhone.cli import main; print(main(sys.argv[1:]), {'onnx', 'numpy'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", script, "build", built], capture_output=True, text=True, check=True)
    assert done.stdout.count("up to date") == 4
    assert done.stdout.endswith("0 set()\n")


def test_timestamps_places_and_the_index_do_not_count(built, home):
    os.utime(home / "a.onnx", (1, 1))
    (home / "data/notes.md").write_text("not a sample")
    assert rebuilt(built) == []
    moved = home.rename(home.with_name("moved"))
    assert rebuilt(moved / "zoo.toml") == []
    (moved / "out/.onnxhone/index.json").write_text('{"0.')
    assert rebuilt(moved / "zoo.toml") == []


def test_a_changed_model_is_built_again(built, home):
    write_linear(home / "a.onnx", seed=5)
    assert rebuilt(built) == ["a:original", "a:fp16"]


@pytest.mark.parametrize("file", ["0.npz", "1.npz", "deep/er/0.npz"])
def test_changed_or_added_data(built, home, file):
    write_arrays(home / "data" / file, seed=5)
    assert rebuilt(built) == ["a:fp16", "b:fp16"]


def test_a_changed_option_or_version(built, monkeypatch):
    assert rebuilt(built, seed=1, only="a") == ["a:fp16"]
    monkeypatch.setattr(index, "__version__", "99")
    assert rebuilt(built, only="b") == ["b:original", "b:fp16"]


def test_an_output_that_is_cut_short_missing_or_unrecorded_is_not_done(built, home):
    out = home / "out"
    (out / "a.fp16.onnx").write_bytes((out / "a.fp16.onnx").read_bytes()[:100])
    (out / "b.original.onnx").unlink()
    (out / ".onnxhone/b.fp16.onnx.json").write_text("{")
    assert rebuilt(built) == ["a:fp16", "b:original", "b:fp16"]


def test_data_files_count_on_both_sides(home):
    def save_apart(seed):
        (home / "weights").unlink(missing_ok=True)
        model = onnx.load(write_linear(home / "a.onnx", seed))
        onnx.save(model, home / "a.onnx", save_as_external_data=True, location="weights")

    def weights(path):
        return onnx.load(path).graph.initializer[0].raw_data

    recipe = write_recipe(home, 'models = [{ model = "a.onnx", variants = "original" }]')
    for seed in (0, 1):
        save_apart(seed)
        assert rebuilt(recipe) == ["a:original"]
        assert weights(home / "out/a.original.onnx") == weights(home / "a.onnx")
    next((home / "out").glob("*.data")).unlink()
    assert rebuilt(recipe) == ["a:original"]


def test_depends_on_adds_what_a_script_reads(home):
    recipe = write_recipe(home, 'models = [{ model = "a.onnx", variants = "slim", depends_on = "data" }]')
    assert rebuilt(recipe) == ["a:slim"]
    assert rebuilt(recipe) == []
    (home / "data/speech.wav").write_bytes(b"RIFF")
    assert rebuilt(recipe) == ["a:slim"]


def test_an_original_in_its_place_is_left_alone(home):
    text = 'output = "."\n[[models]]\nmodel = "a.onnx"\npath = "{stem}{suffix}.onnx"\nvariants = "original,fp16"'
    before = (home / "a.onnx").stat()
    assert rebuilt(write_recipe(home, text)) == ["a:original", "a:fp16"]
    assert (home / "a.onnx").stat().st_ctime_ns == before.st_ctime_ns
    assert (home / "a_fp16.onnx").exists()


def test_variants_share_the_original_and_come_out_as_they_would_alone(home, monkeypatch):
    loads, subject = [], job.Subject
    monkeypatch.setattr(job, "Subject", lambda *given: loads.append(given) or subject(*given))
    text = """
    variants.signed = { base = "int8-dynamic" }
    variants.unsigned = { base = "int8-dynamic", weight_type = "uint8" }
    variants.reseeded = { base = "int8-dynamic", seed = 1 }
    models = [{ model = "a.onnx", data = "data", variants = "signed,unsigned,reseeded" }]
    """
    rebuilt(write_recipe(home, text))
    assert len(loads) == 2
    alone = onnxhone.convert(home / "a.onnx", home / "alone.onnx", "int8-dynamic", home / "data", weight_type="uint8")
    assert (home / "out/a.unsigned.onnx").read_bytes() == alone.path.read_bytes()
    assert (home / "out/a.signed.onnx").read_bytes() != alone.path.read_bytes()
