import json
import os
import pickle
import shutil
import sys

import pytest
from whole import models

import onnxhone
from onnxhone import OnnxhoneError
from onnxhone.cli import main
from onnxhone.whole.files.folder import Folder

pytestmark = pytest.mark.usefixtures("brief_timing")

MODULES = json.dumps([{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}])


def files_in(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def touch(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(MODULES if name == "modules.json" else "{}")
    return folder


@pytest.fixture
def source(tmp_path):
    return models.write_folder(tmp_path / "encoder-1.5", {"onnx/model": models.tower("text", "sentence_embedding")})


@pytest.fixture
def texts(tmp_path):
    return models.write_samples(tmp_path / "texts.txt")


@pytest.mark.parametrize(
    ("names", "graphs"),
    [
        ("model.onnx model_quantized.onnx model_O2.onnx onnx/other.onnx", "model.onnx"),
        ("onnx/best.onnx onnx/best_fp16.onnx", "onnx/best.onnx"),
        ("text_classifier.onnx", "text_classifier.onnx"),
        ("encoder.onnx", "encoder.onnx"),
        ("model.onnx text_model.onnx vision_model.onnx", "model.onnx"),
        ("text_model.onnx vision_model.onnx vision_model_q4.onnx", "vision_model.onnx text_model.onnx"),
        (
            "encoder_model_quantized.onnx decoder_model_quantized.onnx decoder_with_past_model_quantized.onnx",
            "encoder_model_quantized.onnx decoder_model_quantized.onnx decoder_with_past_model_quantized.onnx",
        ),
        ("decoder_model_merged.onnx decoder_model_merged_q4.onnx ._model.onnx", "decoder_model_merged.onnx"),
        ("det.onnx rec.onnx", None),
        ("model_q4.onnx model_fp16.onnx", None),
        ("encoder_model.onnx decoder_model_merged.onnx embed_tokens.onnx", None),
        ("encoder_model.onnx decoder_with_past_model.onnx", None),
    ],
)
def test_the_graphs_of_a_folder(tmp_path, names, graphs):
    if graphs is None:
        with pytest.raises(OnnxhoneError, match="cannot tell how the graphs"):
            Folder.at(touch(tmp_path, names))
    else:
        assert list(Folder.at(touch(tmp_path, names)).graphs.values()) == graphs.split()


def test_the_output_has_what_loaders_read_and_none_of_the_users_data(source, texts, tmp_path):
    shipped = "modules.json 1_Pooling/config.json 2_Dense/model.safetensors README.md LICENSE"
    touch(source, f"{shipped} model.safetensors .env hf_token.txt predictions.json train.py 2024_data/a.csv")
    touch(source, "onnx/model_O2.onnx private/notes.txt")
    data = shutil.copy(texts, source / "dict.txt")
    result = onnxhone.build(source, tmp_path / "out", "slim,int8", data, min_agreement=0.9)
    expected = {*shipped.split(), "config.json", "tokenizer.json", "tokenizer_config.json", "onnx/model.onnx"}
    assert [variant.path for variant in result.variants] == [tmp_path / "out/slim", tmp_path / "out/int8"]
    assert files_in(tmp_path / "out/int8").keys() == expected | {"onnxhone.json", "onnxhone.plan.json"}
    assert (tmp_path / "out/encoder-1.5.report.html").is_file() and result.variants[1].size < 0.6
    assert str(tmp_path).encode() not in b"".join(files_in(tmp_path / "out/int8").values())
    assert onnxhone.compare(source, tmp_path / "out/int8", data=texts, min_agreement=0.9).ok


def test_a_link_does_not_bring_a_file_from_elsewhere(source, texts, tmp_path):
    (source / "vocab.txt").symlink_to(texts)
    with pytest.raises(OnnxhoneError, match="leads out of the model's folder"):
        onnxhone.convert(source, tmp_path / "out", "slim")


def test_the_layout_of_transformers_js(tmp_path):
    source, out = models.translator(tmp_path / "tiny"), tmp_path / "out"
    stale = {"kv_cache_dtype": "float16", "device_config": {"webgpu": {"dtype": "q4", "other": 1}}}
    (source / "config.json").write_text(json.dumps({"transformers.js_config": stale}))
    onnxhone.convert(source, out, "int8", layout="transformers.js", save_as_external_data=True, check=False)
    stems = ("encoder_model", "decoder_model", "decoder_with_past_model", "decoder_model_merged")
    assert {f"{stem}_quantized.onnx" for stem in stems} < files_in(out / "onnx").keys()
    assert json.loads((out / "config.json").read_text())["transformers.js_config"] == {
        "device_config": {"webgpu": {"other": 1}},
        "dtype": "q8",
        "use_external_data_format": {
            name.removesuffix("_data"): 1 for name in files_in(out / "onnx") if name.endswith(".onnx_data")
        },
    }
    with pytest.raises(OnnxhoneError, match="only a merged decoder"):
        split = models.translator(tmp_path / "split", files=["decoder_model"])
        onnxhone.convert(split, out, layout="transformers.js")
    with pytest.raises(OnnxhoneError, match="names the files of a folder"):
        onnxhone.convert(source / "encoder_model.onnx", tmp_path / "a.onnx", layout="transformers.js")


def test_no_folder_is_written_over_but_an_untouched_one_of_our_own(source, texts, tmp_path):
    out, shelf = tmp_path / "variant", tmp_path / "replaced"
    for taken, cause in (
        (source, "the model itself"),
        (tmp_path, "the model itself"),
        (source / "onnx", "not a folder that"),
        (texts, "not a folder that"),
    ):
        with pytest.raises(OnnxhoneError, match=cause):
            onnxhone.convert(source, taken, "fp16")
    for _ in range(2):
        onnxhone.convert(source, out, "fp16", texts)
    assert not shelf.exists()
    verified = files_in(out)
    onnxhone.convert(source, out, "fp16", check=False)
    assert files_in(shelf / "1/variant") == verified
    (out / "config.json").write_text('{"edited": true}')
    edited = files_in(out)
    onnxhone.convert(source, out, "fp16", texts)
    assert files_in(shelf / "2/variant") == edited and files_in(out) == verified


def test_the_working_folder_and_another_models_variant_survive(source, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    with pytest.raises(OnnxhoneError, match="the working folder"):
        onnxhone.convert(source, ".", "slim")
    for model in (source, shutil.copytree(source, tmp_path / "other")):
        onnxhone.convert(model, "variant", "fp16", check=False)
    assert (tmp_path / "here/replaced/1/variant").is_dir()


def test_a_write_that_breaks_off_leaves_the_earlier_folder(source, tmp_path, monkeypatch):
    out = tmp_path / "out/variant"
    onnxhone.convert(source, out, "fp16", check=False)
    before = files_in(out.parent)

    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("onnxhone.whole.files.outlet.describe_files", full)
    with pytest.raises(OnnxhoneError, match="No space"):
        onnxhone.convert(source, out, "int8", check=False)
    assert files_in(out.parent) == before


def test_a_failed_folder_is_rejected(source, texts, tmp_path):
    result = onnxhone.convert(source, tmp_path / "out", "int4-weights", texts, search=False, min_agreement=0.9999)
    assert result.path == tmp_path / "rejected/out" and result.plan_path.is_file() and not (tmp_path / "out").exists()


def test_two_models_do_not_share_a_builds_folder(source, tmp_path):
    other = shutil.copytree(source, tmp_path / "other")
    onnxhone.build(source, tmp_path / "out", "slim")
    with pytest.raises(OnnxhoneError, match="a variant of another model"):
        onnxhone.build(other, tmp_path / "out", "slim")


def test_a_recipe_builds_folders_and_knows_when_they_are_current(source, texts, tmp_path):
    recipe = tmp_path / "zoo.toml"
    recipe.write_text(
        f'[[models]]\nmodel = "{source.name}"\npreset = "transformers.js"\nvariants = ["q8"]\n'
        'data = "texts.txt"\nmin_agreement = 0.9\n'
    )

    def statuses():
        return [row.status for row in onnxhone.build(recipe).variants]

    assert statuses() == ["built"] and (tmp_path / "out/encoder-1.5/q8/onnx/model_quantized.onnx").is_file()
    assert statuses() == ["up to date"]
    touch(source, "special_tokens_map.json")
    assert [row.status for row in onnxhone.build(recipe, dry_run=True).variants] == ["to build"]


def test_inspect_shows_each_graph(tmp_path, capsys):
    assert main(["inspect", str(models.towers(tmp_path / "clip"))]) == 0
    shown = capsys.readouterr().out
    assert "vision_model.onnx" in shown and "text_embeds" in shown


def test_a_repository_gives_only_the_files_that_are_needed(source, tmp_path, monkeypatch):
    from huggingface_hub.errors import EntryNotFoundError

    touch(source, "model.safetensors onnx/model_quantized.onnx")
    fetched = set()

    def download(repository, name, revision):
        assert (repository, revision) == ("owner/name", "refs/pr/2")
        if not (source / name).is_file():
            raise EntryNotFoundError(name)
        fetched.add(name)
        return source / name

    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda *_, **__: list(files_in(source)))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    onnxhone.build("hf://owner/name@refs/pr/2", tmp_path / "out", "slim")
    assert fetched == {"onnx/model.onnx", "config.json", "tokenizer.json", "tokenizer_config.json"}
    assert fetched < files_in(tmp_path / "out/slim").keys() and (tmp_path / "out/name.report.json").is_file()


@pytest.fixture
def tools(tmp_path, monkeypatch):
    """Installs a stand-in for an exporter, which notes its arguments. No real one is found."""
    (home := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(home))
    monkeypatch.setattr("onnxhone.whole.files.export.find_spec", lambda name: None)

    def install(name, body):
        note = f"open({str(tmp_path / 'arguments')!r}, 'w').write(' '.join(sys.argv[1:]))"
        (home / name).write_text(f"#!{sys.executable}\nimport shutil, sys\n{note}\n{body}\n")
        (home / name).chmod(0o755)

    return install


def test_a_checkpoint_is_exported_by_optimum(source, tmp_path, tools):
    graph = (source / "onnx/model.onnx").rename(tmp_path / "graph")
    touch(source, "model.safetensors modules.json 1_Pooling/config.json")
    with pytest.raises(OnnxhoneError, match=f"optimum-cli export onnx --model {source} --task feature-extraction"):
        onnxhone.convert(source, tmp_path / "out", "slim")
    tools("optimum-cli", "sys.exit('ValueError: pass trust_remote_code=True')")
    with pytest.raises(OnnxhoneError, match="which onnxhone never runs"):
        onnxhone.convert(source, tmp_path / "out", "slim")
    tools("optimum-cli", f"shutil.copy({str(graph)!r}, sys.argv[-1] + '/model.onnx')")
    assert onnxhone.convert(source, tmp_path / "out", "slim").verdict == "pass"
    assert {"onnx/model.onnx", "1_Pooling/config.json", "tokenizer.json"} < files_in(tmp_path / "out").keys()
    assert "trust" not in (tmp_path / "arguments").read_text()


class _Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_pt_file_is_exported_by_ultralytics_and_never_unpickled_here(source, tmp_path, tools):
    checkpoint, beside = tmp_path / "best.pt", tmp_path / "best.onnx"
    checkpoint.write_bytes(pickle.dumps(_Trap(tmp_path / "unpickled")))
    beside.write_text("the user's own export")
    with pytest.raises(OnnxhoneError, match=f"yolo export model={checkpoint} format=onnx"):
        onnxhone.build(checkpoint, tmp_path / "out", "slim")
    tools("yolo", f"shutil.copy({str(source / 'onnx/model.onnx')!r}, sys.argv[2][6:-2] + 'onnx')")
    for _ in range(2):
        assert onnxhone.build(checkpoint, tmp_path / "out", "slim").variants[0].path == tmp_path / "out/best.slim.onnx"
    assert beside.read_text() == "the user's own export"
    assert not (tmp_path / "unpickled").exists() and not (tmp_path / "out/replaced").exists()


def test_a_folder_without_a_model_says_so(tmp_path):
    with pytest.raises(OnnxhoneError, match=r"holds no \.onnx file"):
        onnxhone.build(touch(tmp_path / "photos", "notes.txt"), tmp_path / "out")


def test_towers_are_judged_by_the_matches_between_them(tmp_path, texts):
    source = models.towers(tmp_path / "clip")
    data = [models.write_samples(tmp_path / "photos", "image"), texts]
    result = onnxhone.convert(source, tmp_path / "out", "int8-dynamic", data, min_agreement=0.9)
    assert result.ok and result.size < 0.6 and result.measurements[0].outputs[0].task == "rank"
    assert {key.partition(":")[0] for key in result.plan.layers} == {"text", "vision"}
    other = shutil.copytree(source, tmp_path / "other")
    models.scale_weight(other / "text_model.onnx", "w_text", -1)
    (found,) = onnxhone.compare(source, other, data=data).comparisons
    assert found.verdict == "fail" and found.measurements[0].outputs[0].agreement.value < 0.2
