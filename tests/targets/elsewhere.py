"""Runs a model on the ONNX Runtime of whichever Python runs this file: MODEL FEEDS.npz RESULT.npz."""

import platform
import sys
from pathlib import Path

import numpy as np
import onnxruntime

model, feeds, result = sys.argv[1:]
options = onnxruntime.SessionOptions()
options.log_severity_level, options.intra_op_num_threads = 4, 1
options.optimized_model_filepath = str(Path(result).with_suffix(".onnx"))
session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
np.savez(result, output=session.run(None, dict(np.load(feeds)))[0], machine=platform.machine())
