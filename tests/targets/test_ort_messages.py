import os

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

from onnxhone import OnnxhoneError
from onnxhone.targets import ort
from onnxhone.targets.ort_messages import readable


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("[n] y = Reshape(x, s)", "run the model: in Reshape node 'n': The input tensor cannot be reshaped"),
        ("y = Add(x, w)", "run the model: in Add node: Attempting to broadcast"),
        ("y = LRN<size=2>(x)", "load the model: in LRN node: it requires size_ % 2 == 1"),
        ("y = Relu<a=1>(x)", "load the model: in Relu node: Unrecognized attribute: a"),
    ],
)
def test_real_errors_keep_the_sentence_that_helps(body, message):
    text = "g (float[A,B,C,D] x) => (float[E,F,G,H] y) <int64[4] s = {1,1,2,3}, float[2] w = {1,2}>"
    model = ir.from_proto(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text} {{{body}}}'))
    with pytest.raises(ort.RuntimeFailure) as caught:
        ort.Session(model, ort.OnnxRuntime()).run({"x": np.ones((1, 1, 1, 5), np.float32)})
    assert caught.value.cause.startswith(f"ONNX Runtime cannot {message}") and "::" not in caught.value.cause


@pytest.mark.parametrize(
    ("raw", "sentence"),
    [
        (r"D:\a\_work\1\s\core\model.cc:180 onnxruntime::Model::Model Unsupported IR", "Unsupported IR"),
        ("matmul_helper.h:59 Compute MatMul dimension mismatch", "MatMul dimension mismatch"),
        ("[ONNXRuntimeError] : 1 : FAIL : Input %s is wrong in /my/a.onnx", "Input ? is wrong in /my/a.onnx"),
        (
            "/src/cuda_call.cc:129 std::conditional_t<THRW, void, onnxruntime::common::Status> onnxruntime::CudaCall("
            "ERRTYPE, const char*) [with ERRTYPE = cudaError; bool THRW = true] CUDA failure 100: no device ; GPU=0 ;",
            "CUDA failure 100: no device",
        ),
    ],
)
def test_other_builds_errors(raw, sentence):
    assert readable(raw) == sentence


def test_a_provider_that_falls_back_to_the_cpu_stops_the_job(monkeypatch, capfd):
    real = onnxruntime.InferenceSession

    def falling_back(*arguments, providers, **options):
        os.write(2, b"\x1b[1;31m2026-01-01 10:00:00.1 [E:onnxruntime:Default, a.cc:2 Get] libcudnn.so is missing\n")
        return real(*arguments, providers=["CPUExecutionProvider"], **options)

    monkeypatch.setattr(
        onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"]
    )
    monkeypatch.setattr(onnxruntime, "InferenceSession", falling_back)
    with pytest.raises(OnnxhoneError, match=r"cannot start CUDAExecutionProvider: libcudnn\.so is missing\n"):
        ort.OnnxRuntime(["cuda"])
    assert capfd.readouterr().err == ""
