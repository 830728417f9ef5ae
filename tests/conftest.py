import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # The tests import ONNX Runtime before onnxhone does.
