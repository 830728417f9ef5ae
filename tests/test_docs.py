"""Every command and program in the manual, run on small files of the names that it uses."""

import json
import os
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import soundfile
from networks import Net
from whole import models
from zoo.support import write_pictures

import onnxhone
from onnxhone.cli import main, make_parser
from onnxhone.simplify.registry import RULES

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path.read_text(encoding="utf-8") for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def arguments(line):
    return shlex.split(line.partition(" > ")[0], comments=True)[1:]


COMMANDS = sorted(
    {
        line
        for text in PAGES.values()
        for block in blocks(text, "sh")
        for line in block.splitlines()
        if line.startswith("onnxhone ")
    }
)


def classifier():
    net = Net()
    x = net.op("Relu", net.conv(net.input("input", ["batch", 3, 32, 32]), 3, 16))
    x = net.op("Flatten", net.op("GlobalAveragePool", x))
    net.op("Gemm", x, net.random(16, 16), name="features")
    return net.model(features=["batch", 16])


def voice_detector():
    net = Net()
    state, _ = net.input("state", [1, 16]), net.input("sr", [], np.int64)
    net.op("Tanh", net.op("Add", net.linear(net.input("input", [1, 512]), 512, 16), state), name="stateN")
    return net.model(stateN=[1, 16])


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    home, rng = tmp_path_factory.mktemp("manual"), np.random.default_rng(0)
    write_pictures(home / "photos")
    for folder in ("models", "samples", "out"):
        (home / folder).mkdir()
    for name in ("model", "resnet", "other", "models/classifier", "models/face"):
        onnx.save(classifier(), home / f"{name}.onnx")
    onnx.save(voice_detector(), home / "vad.onnx")
    (home / "preprocessor_config.json").write_text(json.dumps({"size": 32, "image_mean": 0.5, "image_std": 0.5}))
    for path in ("samples.npz", "samples/all.npz"):
        np.savez(home / path, input=rng.standard_normal((12, 3, 32, 32), np.float32))
    np.save(home / "speech.npy", rng.standard_normal(512 * 12, np.float32))
    soundfile.write(home / "speech.wav", rng.uniform(-1, 1, 512 * 12), 16000)
    (home / "audio.py").write_text(blocks(PAGES["data.md"], "python")[0])
    (home / "zoo.toml").write_text(blocks(PAGES["recipes.md"], "toml")[0])
    sentences = (ROOT / "examples/sentences.txt").read_text(encoding="utf-8").splitlines()
    (home / "sentences.txt").write_text("\n".join(sentences[:8]))
    for path in ("quantized.onnx", "out/model.int8.onnx"):
        onnxhone.convert(home / "model.onnx", home / path, "int8-weights", check=False)
    models.translator(home / "translator")
    onnxhone.convert(home / "translator", home / "out/int8", "slim", check=False)
    return home


@pytest.fixture
def project(template, tmp_path, monkeypatch, brief_timing):
    monkeypatch.chdir(shutil.copytree(template, tmp_path / "project"))


@pytest.mark.parametrize("line", COMMANDS)
def test_a_command(line, project, request):
    if "HOST" in line:  # The recipes' tests start a cluster.
        assert make_parser().parse_args(arguments(line)).scheduler
        return
    if "hf://" in line and not os.environ.get("CI"):
        pytest.skip("it downloads a model")
    if "translator" in line:
        models.write_samples(Path("sentences.txt"), count=8)
    if "--target web" in line:
        request.getfixturevalue("web")
    assert main(arguments(line)) == 0


@pytest.mark.parametrize("page", [name for name, text in PAGES.items() if blocks(text, "python")])
def test_the_programs_of_a_page(page, project):
    rules, scope = dict(RULES), {"onnxhone": onnxhone, "__name__": "manual"}
    try:
        for block in blocks(PAGES[page], "python"):
            exec(compile(block, page, "exec"), scope)
    finally:
        RULES.clear()
        RULES.update(rules)
    assert scope.keys() - {"onnxhone", "__name__", "__builtins__"}


def test_every_link_leads_somewhere():
    for name, text in PAGES.items():
        for target, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", text):
            path = (ROOT if name == "README.md" else ROOT / "docs") / (target or name)
            assert path.exists(), f"{name}: {target}"
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], (
                name,
                anchor,
            )
