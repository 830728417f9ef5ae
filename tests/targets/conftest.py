import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from onnxhone import OnnxhoneError
from onnxhone.targets.runtimes import greeting_of
from onnxhone.targets.table import TARGETS


@pytest.fixture(params=["web", "opencv", "openvino"])
def target(request):
    """Each target that runs in a child process."""
    if request.param == "web":
        request.getfixturevalue("web")
    return request.param


@pytest.fixture(autouse=True)
def untimed(brief_timing):
    """No test here reads the times."""


@pytest.fixture
def run_elsewhere(tmp_path):
    """With another Python's ONNX Runtime. Gives the first output and the machine, or None if the model is refused.

    The optimized graph is left in result.onnx.
    """

    def run(python, model, feed):
        np.savez(tmp_path / "feed.npz", **feed)
        script, files = Path(__file__).with_name("elsewhere.py"), [tmp_path / "feed.npz", tmp_path / "result.npz"]
        done = subprocess.run([*python, script, model, *files], capture_output=True, text=True)
        assert done.returncode == 0 or "ONNXRuntimeError" in done.stderr, done.stderr
        return None if done.returncode else dict(np.load(files[1]))

    return run


def needs(name):
    """The target's runtime, which CI must have."""
    try:
        return greeting_of(TARGETS[name].device)
    except OnnxhoneError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(error.cause)


@pytest.fixture
def qnn():
    return needs("qnn")


@pytest.fixture
def webgpu():
    return needs("webgpu")
