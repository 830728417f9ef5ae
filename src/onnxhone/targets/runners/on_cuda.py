"""ONNX Runtime on an NVIDIA GPU. The arguments are its providers, between commas, and libraries of operators."""

import sys

import onnxruntime

from onnxhone.targets.runners.pipe import Facts, Infer, serve_device
from onnxhone.targets.runners.providers import served, session_options, started

_PROBE = '<ir_version: 8, opset_import: ["": 13]> g (float[1] x) => (float[1] y) {y = Relu(x)}'


def _precisions(path: str) -> dict[str, bool]:
    """TensorRT 10 uses a type that the file asks for only if it is also told that it may."""
    import onnx

    graph = onnx.load(path, load_external_data=False).graph
    return {
        "trt_int8_enable": any(node.op_type == "DequantizeLinear" for node in graph.node),
        "trt_fp16_enable": any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in graph.initializer),
    }


def main(names: str, *libraries: str) -> None:
    provider, *others = (f"{name}ExecutionProvider" for name in names.split(","))

    def greet() -> Facts:
        if provider not in onnxruntime.get_available_providers():
            raise RuntimeError("the installed ONNX Runtime does not have it")
        from onnx.parser import parse_model

        started(parse_model(_PROBE).SerializeToString(), session_options(1, libraries), provider, [provider, *others])
        return {"version": onnxruntime.__version__}

    def load(path: str, threads: int, outputs: list[str]) -> tuple[Infer, Facts]:
        first = provider, _precisions(path) if provider.startswith("Tensorrt") else {}
        return served(started(path, session_options(threads, libraries), provider, [first, *others]), provider)

    serve_device(greet, load)


if __name__ == "__main__":
    main(*sys.argv[1:])
