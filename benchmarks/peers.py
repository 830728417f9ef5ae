"""One job of another tool, with its documented settings: peers.py PEER MODEL OUTPUT [SAMPLES]"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def feeds(folder: str) -> Iterator[dict[str, Any]]:
    import numpy as np

    return (dict(np.load(path)) for path in sorted(Path(folder).glob("*.npz")))


def onnxscript(model: str, output: str) -> None:
    import onnx_ir as ir
    from onnxscript import optimizer

    loaded = ir.load(model)
    optimizer.optimize(loaded)
    large = sum(value.const_value.nbytes for value in loaded.graph.initializers.values()) > 2**31
    ir.save(loaded, output, external_data=f"{Path(output).name}.data" if large else None)


def half(model: str, output: str) -> None:
    import onnx
    from onnxconverter_common import float16

    onnx.save(float16.convert_float_to_float16(onnx.load(model), keep_io_types=True), output)


def static(model: str, output: str, folder: str) -> None:
    import onnx
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        remaining = feeds(folder)

        def get_next(self) -> dict[str, Any] | None:
            return next(self.remaining, None)

    quantization.quant_pre_process(model, output, skip_symbolic_shape=True)
    prepared = onnx.load(output)
    if next(entry.version for entry in prepared.opset_import if not entry.domain) < 13:  # For a scale per channel.
        onnx.save(onnx.version_converter.convert_version(prepared, 13), output)
    del prepared
    # Without reduce_range, the result is wrong on x86 without VNNI.
    options = {"per_channel": True, "reduce_range": True, "activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(output, output, Reader(), **options)


def dynamic(model: str, output: str) -> None:
    from onnxruntime import quantization

    quantization.quantize_dynamic(model, output, ["MatMul", "Gather", "LSTM"], per_channel=True, reduce_range=True)


def four_bits(model: str, output: str) -> None:
    import onnx
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(model), block_size=64, is_symmetric=True, accuracy_level=4)
    quantizer.process()
    quantizer.model.save_model_to_file(output)


def nncf(model: str, output: str, folder: str) -> None:
    import nncf
    import onnx

    samples, loaded = list(feeds(folder)), onnx.load(model)
    options: dict[str, Any] = {"preset": nncf.QuantizationPreset.MIXED, "subset_size": len(samples)}
    if "input_ids" in samples[0]:
        options["model_type"] = nncf.ModelType.TRANSFORMER
    if next(entry.version for entry in loaded.opset_import if not entry.domain) < 13:
        loaded = onnx.version_converter.convert_version(loaded, 13)
    onnx.save(nncf.quantize(loaded, nncf.Dataset(samples), **options), output)


def script(model: str, output: str, folder: str) -> None:
    """The usual chain that `build` replaces, which checks nothing."""
    import onnxslim

    onnxslim.slim(model, f"{output}.slim")
    half(f"{output}.slim", f"{output}.fp16")
    if "input_ids" in next(feeds(folder)):
        dynamic(f"{output}.slim", output)
    else:
        static(f"{output}.slim", output, folder)


def loop(model: str, other: str, folder: str) -> None:
    """What `compare` replaces: both models on every sample, and the largest difference."""
    import numpy as np
    import onnxruntime

    sessions = [onnxruntime.InferenceSession(path) for path in (model, other)]
    for feed in feeds(folder):
        print(max(np.abs(a - b).max() for a, b in zip(*(each.run(None, feed) for each in sessions), strict=True)))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
