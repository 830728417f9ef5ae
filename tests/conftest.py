import os
from dataclasses import replace

import pytest

from onnxhone import OnnxhoneError
from onnxhone.targets.known.web import NODE
from onnxhone.targets.runtimes import version_of
from onnxhone.targets.table import TARGETS

# Some tests import ONNX Runtime themselves, and it reads this then.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture
def web(monkeypatch):
    try:
        version_of(NODE)
    except OnnxhoneError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(error.cause)
    # No test reads the times, so Node.js need not spend seconds on optimizing at each start.
    quick = replace(NODE, command=tuple(word for word in NODE.command if word != "--no-liftoff"))
    monkeypatch.setitem(TARGETS, "web", replace(TARGETS["web"], child=quick))


@pytest.fixture
def brief_timing(monkeypatch):
    monkeypatch.setattr("onnxhone.measure.latency._MOST_ROUNDS", 3)
