import tempfile

import pytest
from zoo.support import write_arrays, write_linear

from onnxhone.zoo.executors import local
from onnxhone.zoo.making import make_all


@pytest.fixture(autouse=True)
def own_gate(tmp_path_factory, monkeypatch):
    """The gate is in the temporary folder, and a test should not wait for the machine's other jobs."""
    folder = str(tmp_path_factory.mktemp("temp"))
    monkeypatch.setenv("TMPDIR", folder)
    monkeypatch.setattr(tempfile, "tempdir", folder)


@pytest.fixture
def in_process(monkeypatch):
    """Saves the second that a worker takes to start."""
    monkeypatch.setattr(local, "supervise", lambda task, *_: list(make_all(task)))


@pytest.fixture
def home(tmp_path):
    folder = tmp_path / "home"
    write_linear(folder / "a.onnx")
    write_linear(folder / "b.onnx", seed=1)
    write_arrays(folder / "data/0.npz")
    return folder
