"""A device that is ONNX Runtime's CPU. Its argument is JSON: a greeting, a placement, and how it spoils its outputs."""

import json
import sys

import numpy as np
import onnxruntime

from onnxhone.targets.runners.pipe import serve_device

told = json.loads(sys.argv[1])
rng = np.random.default_rng(0)


def load(path, threads, outputs):
    session = onnxruntime.InferenceSession(path)

    def infer(feed):
        return [y + np.float32(told["noise"] * y.std() * rng.standard_normal(y.shape)) for y in session.run(None, feed)]

    return infer, {"on_device": told["on_device"], "on_cpu": told["on_cpu"]}


serve_device(lambda: {"version": "9", "emulated": told["emulated"], "has_half": told["has_half"]}, load)
