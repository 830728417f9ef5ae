from dataclasses import fields
from pathlib import Path

import pytest
from zoo.support import write_recipe

import onnxhone
from onnxhone.errors import OnnxhoneError
from onnxhone.options import Options
from onnxhone.precision.variants import DEFAULT_VARIANTS
from onnxhone.zoo.entries import selected
from onnxhone.zoo.keys import OPTIONS
from onnxhone.zoo.recipe import read_recipe

A = '[[models]]\nmodel = "a.onnx"\n'
MATRIX = """
[[models]]
model = "{name}/{tower}.onnx"
variants = ["slim", "fp16"]
matrix = { name = ["s", 32], tower = { visual = { data = "{name}/photos" }, textual = {} } }
"""


def entries(folder, text, **overrides):
    return read_recipe(write_recipe(folder, text), overrides=overrides).entries


def paths(found):
    return [str(entry.path) for entry in found]


def test_a_recipe_takes_every_option():
    assert OPTIONS.keys() == {member.name for member in fields(Options)} - {"check"}


def test_a_model_alone_gets_what_build_would_write(tmp_path):
    assert [entry.output for entry in entries(tmp_path, A)] == [
        tmp_path / f"out/a.{variant}.onnx" for variant in DEFAULT_VARIANTS
    ]


def test_the_most_specific_value_wins(tmp_path):
    text = """
    defaults = { seed = 1, threads = 1, opset = 1, calib_limit = 1, block_size = 1 }
    variants.small = { base = "int8", calib_limit = 4, block_size = 4 }
    [[models]]
    model = "a.onnx"
    variants = "small"
    threads = 2
    opset = 2
    matrix.size.s = { opset = 3, calib_limit = 3 }
    """
    [entry] = entries(tmp_path, text, block_size=5)
    assert (entry.label, entry.base) == ("small", "int8")
    assert entry.options == {"seed": 1, "threads": 2, "opset": 3, "calib_limit": 4, "block_size": 5}


def test_a_matrix_fills_templates_and_brings_its_own_options(tmp_path):
    found = entries(tmp_path, MATRIX)
    assert paths(found) == [
        f"{name}-{tower}.{variant}.onnx"
        for name in ("s", "32")
        for tower in ("visual", "textual")
        for variant in ("slim", "fp16")
    ]
    assert (found[4].model, found[4].options) == (tmp_path / "32/visual.onnx", {"data": tmp_path / "32/photos"})
    assert found[6].options == {}


def test_file_names_for_transformers_js(tmp_path):
    listed = 'variants = ["original", "fp16", "q8", "int8", "uint8", "q4", { label = "w8", base = "int8-weights" }]'
    found = entries(tmp_path, f'[[models]]\nname = "m"\nmodel = "model.onnx"\npreset = "transformers.js"\n{listed}')
    suffixes = ("", "_fp16", "_quantized", "_int8", "_uint8", "_q4", "_w8")
    assert paths(found) == [f"m/onnx/model{suffix}.onnx" for suffix in suffixes]
    assert (found[4].base, found[4].options) == ("int8-dynamic", {"weight_type": "uint8"})


def test_paths_count_from_the_recipe_and_those_of_overrides_from_the_working_folder(home, monkeypatch):
    monkeypatch.chdir(home.parent)
    text = A + "data = ['x\\y', 'feed.py:all']\ntokenizer = 'hf://o/r'\ninput_values = ['v=v.npy', 'sr=8']"
    assert entries(home, text, test_data=Path("test"))[0].options == {
        "data": [home / "x/y", home / "feed.py:all"],
        "tokenizer": "hf://o/r",
        "input_values": {"v": home / "v.npy", "sr": "8"},
        "test_data": home.parent / "test",
    }


def test_duplicates_count_once(tmp_path):
    assert paths(entries(tmp_path, A + 'variants = ["slim", "slim, fp16"]\n' + A + 'variants = "fp16"')) == [
        "a.slim.onnx",
        "a.fp16.onnx",
    ]


@pytest.mark.parametrize(
    ("patterns", "count"), [(["s-visual"], 2), (["visual"], 4), (["fp16"], 4), (["32-*:slim", "s-visual:fp16"], 3)]
)
def test_only_selects_by_name_label_or_matrix_value(tmp_path, patterns, count):
    assert len(selected(entries(tmp_path, MATRIX), patterns)) == count


def test_a_recipe_saved_on_windows_is_the_same(tmp_path):
    clean = entries(tmp_path, A + 'data = "fotos/café"\n')
    (tmp_path / "zoo.toml").write_bytes(("\ufeff" + A + "data = 'fotos\\café'\n").replace("\n", "\r\n").encode())
    assert read_recipe(tmp_path / "zoo.toml").entries == clean


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_another_encoding_is_named_as_the_cause(tmp_path, encoding):
    (tmp_path / "zoo.toml").write_bytes((A + 'data = "café"').encode(encoding))
    with pytest.raises(OnnxhoneError, match="UTF-8"):
        read_recipe(tmp_path / "zoo.toml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "lists no models"),
        ("format_version = 2\nnew_key = 1", "format is 2.*\n.*upgrade"),
        ("[[model]]", "did you mean 'models'"),
        ("[models]\nmodel = 'a.onnx'", r"its own \[\[models\]\]"),
        ("[[models]]\nmodle = 'a.onnx'", "did you mean 'model'"),
        ("[[models]]\nname = 'a'", "names no file"),
        (A + "calib-limit = 8", r"zoo.toml: \[\[models\]\] number 1: unknown key.*\n.*'calib_limit'"),
        (A + "output = 'x'", "move it to the top"),
        ("seed = 1\n" + A, r"move it under \[defaults\]"),
        (A + "search = 'false'", "search cannot be 'false'\n.*true or false"),
        (A + "calib_limit = true", "whole number"),
        (A + "min_agreement = 99", "a:slim: --min-agreement cannot be 99"),
        (A + "target = 'otr'", "did you mean 'ort'"),
        (A + "variants = []", "a list of labels"),
        (A + "variants = ['qint9']\n[variants.qint8]\nbase = 'int8'", "did you mean 'qint8'"),
        (A + "variants = ['mine']\n[variants.mine]\nseed = 1", "unknown variant 'mine'"),
        (A + "variants = [{ base = 'int8' }]", "no label"),
        (A + "[variants.unused]\nbsae = 'int8'", "did you mean 'base'"),
        (A + "preset = 'transformersjs'", "did you mean 'transformers.js'"),
        (A + "matrix.size = []", "a table of lists"),
        (A + "matrix.variant = ['slim']", "cannot have an axis 'variant'"),
        (A + "path = '{nmae}.onnx'", "did you mean '{name}'"),
        (A + "path = '../{variant}.onnx'", "leaves the output folder"),
        (A + "path = '{variant}'", "does not end in .onnx"),
        (A + 'data = "photos\\train"', "backslash starts an escape"),
        (A + 'data = "C:\\Users"', "line 3.*\n.*forward slashes"),
        (A + "data = ''", "a path is empty"),
        (A + "path = 'one.onnx'", "a:slim and a:fp16 would both write"),
        (A + A + "seed = 1", "would both write"),
        (A + "[[models]]\nmodel = 'b.onnx'\nname = 'A'", "would both write"),
        ("output = '.'\n" + A + "variants = 'slim'\npath = 'a.onnx'", "would write over .*a.onnx"),
        ("output = '.'\n" + A + "variants = 'original'\npath = 'b.onnx'\n[[models]]\nmodel = 'b.onnx'", "write over"),
        (A + "variants = 'int8'\nplan = 'out/a.int8.plan.json'", "would write over .*plan.json"),
    ],
)
def test_a_faulty_recipe_stops_before_any_work(home, text, message):
    with pytest.raises(OnnxhoneError, match=message):
        onnxhone.build(write_recipe(home, text))
    assert not (home / "out").exists()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"only": "slmi"}, "did you mean 'slim'"),
        ({"jobs": 0}, "1 or more"),
        ({"jobs": 2, "scheduler": "x"}, "does not apply to a cluster"),
        ({"data": [{"x": 1}]}, "a path or a list of paths"),
        ({"sed": 1}, "did you mean 'seed'"),
    ],
)
def test_faulty_keywords(home, keywords, message):
    with pytest.raises(OnnxhoneError, match=message):
        onnxhone.build(write_recipe(home, A), **keywords)
