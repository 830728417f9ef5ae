"""A variant is up to date only while all that its job read is what it was."""

import compileall
import json
import sys
import threading

import numpy as np
import pytest
from distributed import LocalCluster
from PIL import Image
from zoo.support import statuses, write_arrays, write_recipe

import onnxhone
from onnxhone import progress
from onnxhone.zoo.executors import cluster

pytestmark = pytest.mark.usefixtures("brief_timing")

SCRIPTED = 'models = [{ model = "a.onnx", variants = "slim", data = "feeds.py:feeds" }]'
HEAD = "import glob, numpy as np\n"


def is_stale(recipe):
    (status,) = statuses(onnxhone.build(recipe, dry_run=True)).values()
    assert status in ("to build", "up to date")
    return status == "to build"


def built(home, text):
    recipe = write_recipe(home, text)
    assert set(statuses(onnxhone.build(recipe)).values()) == {"built"}
    assert not is_stale(recipe)
    return recipe


def test_what_a_script_imports_opens_and_lists(home):
    (home / "helper.py").write_text("SCALE = 1\n")
    feeds = "[{'x': x[None] * helper.SCALE} for file in glob.glob('data/*.npz') for x in np.load(file)['x']]"
    (home / "feeds.py").write_text(f"{HEAD}import helper\ndef feeds(): return {feeds}")
    compileall.compile_file(home / "helper.py", quiet=1)  # Then Python does not open the source.
    recipe = built(home, SCRIPTED)
    (home / "notes.txt").write_text("not read")
    home = home.rename(home.with_name("moved"))
    recipe = home / recipe.name
    for name in ("helper.py", "data/0.npz", "data/1.npz"):
        assert not is_stale(recipe)
        before = (home / name).read_bytes() if (home / name).exists() else None
        (home / name).write_bytes(b"changed")
        assert is_stale(recipe)
        (home / name).unlink() if before is None else (home / name).write_bytes(before)


@pytest.mark.parametrize(
    "paths", ["glob.glob('pho' + 'tos/*')", "[f'photos/{n}.png' for n in range(1)]", "open('list.txt').read().split()"]
)
def test_what_a_library_reads_behind_pythons_back(paths, home, in_process, monkeypatch):
    def paint(seed):
        pixels = np.random.default_rng(seed).integers(0, 256, (4, 96), np.uint8)
        Image.fromarray(pixels).save(home / "photos/0.png")

    monkeypatch.chdir(home)
    (home / "photos").mkdir()
    (home / "list.txt").write_text("photos/0.png\n")
    paint(0)
    feeds = f"np.concatenate([cv2.imread(path, 0) for path in {paths}]).astype('f')"
    (home / "feeds.py").write_text(f"{HEAD}import cv2\ndef feeds(): return {feeds}")
    recipe = built(home, SCRIPTED)
    paint(1)
    assert is_stale(recipe)


@pytest.mark.parametrize("added", ["elsewhere/deep/1.npz", "config.json"])
def test_files_that_appear_later(added, home, in_process):
    write_arrays(home / "elsewhere/0.npz", seed=1)
    (home / "elsewhere/deep").mkdir()
    (home / "elsewhere/up").symlink_to(home / "data")
    (home / "data/linked").symlink_to(home / "elsewhere")
    recipe = built(home, 'models = [{ model = "a.onnx", variants = "slim", data = "data" }]')
    write_arrays(home / added, seed=2) if added.endswith("npz") else (home / added).write_text("{}")
    assert is_stale(recipe)


@pytest.mark.parametrize("package", ["onnxruntime", "transformers"])
def test_a_librarys_version(package, home, in_process, monkeypatch):
    recipe = built(home, 'models = [{ model = "a.onnx", variants = "slim" }]')
    (home / f"site/{package}-99.dist-info").mkdir(parents=True)
    (home / f"site/{package}-99.dist-info/METADATA").write_text(f"Name: {package}\nVersion: 99\n")
    monkeypatch.setattr(sys, "path", [str(home / "site"), *sys.path])
    assert is_stale(recipe)


def test_a_targets_version(home, in_process, monkeypatch):
    recipe = built(home, 'models = [{ model = "a.onnx", variants = "slim", target = "opencv" }]')
    (home / "site").mkdir()
    (home / "site/cv2.py").write_text("__version__ = '99.0'")
    monkeypatch.setenv("PYTHONPATH", str(home / "site"))
    assert is_stale(recipe)


def test_a_record_of_0_1_0_opens_and_does_not_count(home, in_process, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr("onnxhone.zoo.index._STANDARD", 1)
        recipe = built(home, 'models = [{ model = "a.onnx", variants = "slim" }]')
    record = home / "out/.onnxhone/a.slim.onnx.json"
    record.write_text(
        json.dumps({key: value for key, value in json.loads(record.read_text()).items() if key != "used"})
    )
    assert is_stale(recipe)


def test_a_recipe_keeps_a_verified_variant_that_loses_its_data(home, in_process):
    text = 'models = [{ model = "a.onnx", variants = "fp16", data = "data" }]'
    built(home, text)
    built(home, text.replace(', data = "data"', ""))
    kept = {file.name.removeprefix("a.fp16.") for file in (home / "out/replaced/1").rglob("*.*")}
    assert kept == {"onnx", "plan.json", "report.json", "report.html"}


def test_the_client_gives_up_aloud_when_its_last_worker_is_gone(home, monkeypatch):
    said = []
    listener = progress.Listener()
    listener.say = said.append
    monkeypatch.setattr(cluster, "PATIENCE_SECONDS", 0.2)
    (home / "feeds.py").write_text("import time\ndef feeds(): time.sleep(60)")
    with LocalCluster(n_workers=1, threads_per_worker=1, dashboard_address=None, host="127.0.0.1") as local:
        has_workers = cluster._has_workers

        def then_lose_it(client):
            if (found := has_workers(client)) and local.workers:
                threading.Thread(target=local.scale, args=(0,)).start()
            return found

        monkeypatch.setattr(cluster, "_has_workers", then_lose_it)
        with progress.listening(listener):
            (row,) = onnxhone.build(write_recipe(home, SCRIPTED), scheduler=local.scheduler_address).variants
    assert "no workers left" in row.error.cause
    assert any("the last worker has left" in line for line in said)
