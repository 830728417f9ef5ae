import json
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from zoo.support import run, write_recipe

from onnxhone.zoo.records import Figures, Row, ZooResult
from onnxhone.zoo.report import print_zoo, zoo_markdown

pytestmark = pytest.mark.usefixtures("in_process")

PAIR = 'defaults.variants = "original,fp16"\nmodels = [{ model = "a.onnx" }, { model = "b.onnx" }]'


def cells(markdown):
    return [line.strip("|").split("|") for line in markdown.replace(" ", "").splitlines()[2:]]


def test_a_dry_run_lists_and_writes_nothing(home, capsys):
    assert run(write_recipe(home, PAIR), "--dry-run") == 0
    assert capsys.readouterr().out.count("to build") == 4
    assert not (home / "out").exists()


def test_markdown_without_building_says_what_is_available(home, capsys):
    recipe = write_recipe(home, PAIR)
    run(recipe, "--only", "a")
    capsys.readouterr()
    assert run(recipe, "--dry-run", "--markdown") == 0
    table = cells(capsys.readouterr().out)
    assert [row[3] for row in table] == ["yes", "yes", "no", "no"]
    assert table[1][:3] + table[1][6:] == ["a.fp16.onnx", "a", "fp16", "unverified"]


def test_flags_override_the_recipe(home, tmp_path, capsys):
    flags = ("-o", tmp_path / "elsewhere", "--variants", "fp16", "--data", home / "data", "--json")
    assert run(write_recipe(home, PAIR), *flags) == 0
    rows = json.loads(capsys.readouterr().out)["variants"]
    assert [(row["path"], row["agreement"] > 0.99) for row in rows] == [("a.fp16.onnx", True), ("b.fp16.onnx", True)]
    assert (tmp_path / "elsewhere/b.fp16.onnx").exists()


def test_a_model_that_cannot_run_does_not_stop_the_others(home, capsys):
    (home / "broken.onnx").write_text("version https://git-lfs")
    text = """
    defaults.variants = "int8-static,slim"
    models = [{ model = "gone.onnx" }, { model = "broken.onnx" }, { model = "a.onnx" }]
    """
    assert run(write_recipe(home, text)) == 2
    errors = capsys.readouterr().err
    assert "gone:int8-static, gone:slim: there is no file" in errors
    assert errors.count("Git LFS pointer") == 1
    assert "a:int8-static: int8-static needs samples" in errors
    assert [file.name for file in (home / "out").glob("*.onnx")] == ["a.slim.onnx"]


def test_a_rejected_variant_is_finished_but_not_available(home, capsys):
    text = '[[models]]\nmodel = "a.onnx"\ndata = "data"\nvariants = "int4-weights"\nsearch = false\nmin_agreement = 1'
    for status in ("built", "up to date"):
        assert run(write_recipe(home, text), "--json") == 1
        out, errors = capsys.readouterr()
        [row] = json.loads(out)["variants"]
        assert (row["status"], row["verdict"], row["available"]) == (status, "fail", False)
        assert "rejected: a:int4-weights: it keeps" in errors
    assert (home / "out/rejected/a.int4-weights.onnx").exists()


def test_recipe_flags_are_refused_for_a_model(home, capsys):
    assert run(home / "a.onnx", "--dry-run") == 2
    assert "--dry-run is for recipes" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["a|b", "<b>x</b> &amp;", "[red]x[/red](y)", "*a* _b_ `c` ~~d~~ e_f \\", "\x1b[2J\n"])
def test_names_stay_text(name, capsys):
    result = ZooResult(Path("out"), [Row(name, "v", "p.onnx", "built", Figures("pass", 1))])
    shown = name.replace("\x1b", "\\x1b").replace("\n", "\\n")
    tokens = MarkdownIt("js-default", {"html": True}).parse(zoo_markdown(result))
    model = [token for token in tokens if token.type == "inline"][8]
    assert [(child.type, child.content) for child in model.children] == [("text", shown)]
    print_zoo(result)
    assert shown in capsys.readouterr().out
