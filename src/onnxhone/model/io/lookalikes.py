"""What people pass by mistake for an ONNX model, and what to do with each."""

from pathlib import PurePath

from onnxhone.errors import OnnxhoneError

_EXPORT, _CONVERT = "export it to ONNX first", "convert it to ONNX first"
_ITS_SOURCE = "pass the .onnx file that it was made from"
_PICKLE = ("a pickle, such as a PyTorch or scikit-learn checkpoint", _EXPORT)
_PAGE = ("a web page", "download the raw file")

# By the bytes at an offset.
_BY_CONTENT = {
    (0, b"version https://git-lfs"): ("a Git LFS pointer", "run `git lfs pull` to fetch the model itself"),
    (4, b"\0\0\0\0{"): (
        "a safetensors file, which holds weights without a graph",
        "export the model to ONNX first, as `optimum-cli export onnx` does",
    ),
    (0, b"PK\x03\x04"): ("a zip archive, such as a PyTorch or Keras checkpoint", _EXPORT),
    **{(0, bytes([0x80, protocol])): _PICKLE for protocol in range(2, 6)},
    (0, b"\x89HDF"): ("an HDF5 file, such as a Keras checkpoint", _EXPORT),
    (0, b"\x93NUMPY"): ("a NumPy array", "give samples after --data"),
    (0, b"\x1f\x8b"): ("a gzip archive", "unpack it"),
    (4, b"ORTM"): ("in ONNX Runtime's .ort format", _ITS_SOURCE),
    (4, b"TFL3"): ("a TensorFlow Lite model", _CONVERT),
    (4, b"ET12"): ("an ExecuTorch program", "export the original to ONNX first"),
    (0, b"GGUF"): ("a GGUF model", "export the original to ONNX first"),
    (0, b"lmgg"): ("a GGML model", "export the original to ONNX first"),
    (0, b"<?xml"): ("an XML file, such as an OpenVINO model", _ITS_SOURCE),
    **{(0, start): _PAGE for start in (b"<!DOCTYPE", b"<!doctype", b"<html")},
}
# These have no mark of their own.
_BY_SUFFIX = {
    ".pb": ("a TensorFlow model", "convert it to ONNX first, as tf2onnx does"),
    ".mlmodel": ("a Core ML model", "export the original to ONNX first"),
    ".caffemodel": ("a Caffe model", _CONVERT),
    **dict.fromkeys((".pdmodel", ".pdiparams"), ("a PaddlePaddle model", "convert it with paddle2onnx first")),
    ".msgpack": ("a Flax checkpoint", _EXPORT),
    **dict.fromkeys((".engine", ".trt"), ("a TensorRT engine", _ITS_SOURCE)),
    **dict.fromkeys((".onnx_data", ".data"), ("a model's weights file", "pass the .onnx file beside it")),
    ".json": ("a JSON file", "pass the .onnx file"),
}


def refuse_by_content(start: bytes, label: str) -> None:
    for (offset, magic), (kind, remedy) in _BY_CONTENT.items():
        if start.startswith(magic, offset):
            raise OnnxhoneError(f"{label} is {kind}, not an ONNX model", remedy)


def refuse_by_suffix(label: str) -> None:
    """For a file that has turned out to be no ONNX model."""
    if found := _BY_SUFFIX.get(PurePath(label).suffix.lower()):
        raise OnnxhoneError(f"{label} is not an ONNX model; by its name, it is {found[0]}", found[1]) from None
