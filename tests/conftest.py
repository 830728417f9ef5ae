import os
from dataclasses import replace

import pytest

from onnxhone import OnnxhoneError
from onnxhone.targets.runtimes import WEB, version_of
from onnxhone.targets.table import TARGETS

# Some tests import ONNX Runtime themselves, and it reads this then.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture
def web(monkeypatch):
    try:
        version_of(WEB)
    except OnnxhoneError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(error.cause)
    # No test reads the times, so Node.js need not spend seconds on optimizing at each start.
    quick = replace(WEB, command=tuple(word for word in WEB.command if word != "--no-liftoff"))
    monkeypatch.setitem(TARGETS, "web", replace(TARGETS["web"], runtime=quick))


@pytest.fixture
def brief_timing(monkeypatch):
    monkeypatch.setattr("onnxhone.measure.latency._MOST_ROUNDS", 3)
