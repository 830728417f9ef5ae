import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from distributed import LocalCluster
from zoo.support import run, statuses, write_recipe

import onnxhone
from onnxhone.measure import parallel, turns
from onnxhone.measure.latency import paired_latency
from onnxhone.zoo.executors import local
from onnxhone.zoo.executors.gate import Gate

SCRIPT = """
import os, pathlib, time
import numpy as np

def feeds():
    print("chatter")
    return np.load("data/0.npz")["x"]

def crash():
    if os.path.exists("trouble"):
        os._exit(9)
    return feeds()

def hang():
    pathlib.Path("pid.part").write_text(str(os.getpid()))
    os.replace("pid.part", "pid")
    while os.path.exists("trouble"):
        time.sleep(0.02)
    return feeds()

def meet():
    pathlib.Path(f"arrived-{os.getppid()}-{os.getpid()}").touch()
    for _ in range(3000):
        if len(list(pathlib.Path().glob("arrived-*"))) == 2:
            return feeds()
        time.sleep(0.02)
"""
MEETING = (
    'defaults = { variants = "fp16", data = "feed.py:meet" }\nmodels = [{ model = "a.onnx" }, { model = "b.onnx" }]'
)


@pytest.fixture(autouse=True)
def script(home):
    (home / "feed.py").write_text(SCRIPT)
    (home / "trouble").touch()


def troubled(home, function):
    middle = f'{{ label = "fp16", data = "feed.py:{function}" }}'
    return write_recipe(home, f'models = [{{ model = "a.onnx", variants = ["original", {middle}, "slim"] }}]')


def wait_until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.02)
    pytest.fail("it never happened")


def test_a_dead_worker_costs_one_variant_and_a_rerun_makes_it(home, capfd):
    recipe = troubled(home, "crash")
    assert run(recipe) == 2
    assert "error: a:fp16: its process ended with status 9" in capfd.readouterr().err
    assert not list(Path(tempfile.gettempdir()).rglob("weights"))
    (home / "trouble").unlink()
    dying = "import os, pathlib, onnxhone.model.io.workspace as w; held = w.Workspace(pathlib.Path()); os._exit(0)"
    subprocess.run([sys.executable, "-c", dying], cwd=home / "out", check=True)
    (abandoned,) = home.glob("out/.onnxhone-work-*")
    assert list(statuses(onnxhone.build(recipe)).values()) == ["up to date", "built", "up to date"]
    assert not abandoned.exists()
    assert "chatter" not in capfd.readouterr().out


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot send Ctrl-C to one process")
@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGKILL", -9)])
def test_workers_end_with_the_command_and_finished_work_is_kept(home, name, status):
    recipe = troubled(home, "hang")
    with subprocess.Popen(
        [sys.executable, "-m", "onnxhone", "build", recipe],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job inherits SIG_IGN.
    ) as command:
        try:
            wait_until((home / "pid").exists)
            command.send_signal(getattr(signal, name))
            errors = command.communicate(timeout=60)[1]  # The worker holds this pipe too.
        finally:
            (home / "trouble").unlink()
    assert (command.returncode, b"Traceback" in errors) == (status, False)
    assert list(statuses(onnxhone.build(recipe, dry_run=True)).values()) == ["up to date", "to build", "to build"]


def test_jobs_run_side_by_side(home):
    assert statuses(onnxhone.build(write_recipe(home, MEETING), jobs=2)) == {"a:fp16": "built", "b:fp16": "built"}


def test_a_cluster_of_two_workers_builds_the_same_files(home, capsys):
    recipe = write_recipe(home, MEETING)
    with LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",  # Its health pages would take a fixed port.
        scheduler_kwargs={"dashboard": False},
    ) as cluster:
        assert run(recipe, "--scheduler", cluster.scheduler_address) == 0
        workers = {str(nanny.pid) for nanny in cluster.workers.values()}
    assert {file.name.split("-")[1] for file in home.glob("arrived-*")} == workers or os.name == "nt"
    assert "a:fp16: making fp16" in capsys.readouterr().err
    assert set(statuses(onnxhone.build(recipe)).values()) == {"up to date"}
    alone = onnxhone.convert(home / "b.onnx", home / "alone.onnx", "fp16", home / "data")
    assert (home / "out/b.fp16.onnx").read_bytes() == alone.path.read_bytes()


def test_without_dask_the_extra_is_named(home, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert run(write_recipe(home, MEETING), "--scheduler", "unused") == 2
    assert "pip install distributed" in capsys.readouterr().err


def test_jobs_start_only_while_memory_holds_them(monkeypatch):
    running, company = [], []

    def supervise(task, *_):
        running.append(task)
        company.append([other.memory for other in running])
        time.sleep(0.05)
        running.remove(task)
        return [task.memory]

    monkeypatch.setattr(local, "supervise", supervise)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10))
    needs = [3, 20, 6, 7, 4, 1]
    assert local.run_locally([SimpleNamespace(memory=need) for need in needs], 4) == [[need] for need in needs]
    assert all(sum(group) <= 10 or group == [20] for group in company)


@pytest.mark.parametrize("cores", [1, 2])
def test_no_job_computes_while_another_times(tmp_path, monkeypatch, cores):
    monkeypatch.setattr(parallel, "usable_cores", lambda: cores)
    busy, seen, timed, started = [], [], threading.Event(), threading.Barrier(3)

    def work(name):
        busy.append(name)
        time.sleep(0.002)
        company = list(busy)
        busy.remove(name)
        return company

    def job(times):
        gate = Gate(tmp_path)
        started.wait()
        with turns.taking(gate):
            if times:
                paired_latency([lambda _: seen.append(work("timing"))], {}, seconds=0.05)
                timed.set()
            # This ends only after a timing, so it has to give way to one.
            for _ in parallel.in_parallel(work, iter(lambda: "stop" if timed.is_set() else "computing", "stop")):
                pass
        gate.leave()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(job, [False, True, True]))
    assert {tuple(company) for company in seen} == {("timing",)}
