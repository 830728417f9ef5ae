"""Qualcomm's NPU, or its emulator on a machine that has none. The arguments are libraries of operators."""

import sys
from typing import Any

import onnxruntime
import onnxruntime_qnn as qnn

from onnxhone.targets.runners.pipe import Facts, Infer, Refusal, serve_device
from onnxhone.targets.runners.providers import served, session_options, started

_SNAPDRAGON_X_ELITE = "60"  # Unless it is told of a chip, the emulator computes floats in fp32, as none does.


def _npus_first() -> list[Any]:
    """The emulator is listed as a CPU."""
    devices = [each for each in onnxruntime.get_ep_devices() if each.ep_name == qnn.EP_NAME]
    return sorted(devices, key=_is_emulated)


def _is_emulated(device: Any) -> bool:
    return bool(device.device.type != onnxruntime.OrtHardwareDeviceType.NPU)


def greet() -> Facts:
    onnxruntime.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
    if not _npus_first():
        raise Refusal("it finds no NPU, and has no emulator for this machine")
    return {"version": qnn.__version__, "emulated": _is_emulated(_npus_first()[0])}


def _session(path: str, threads: int, falls_back: bool) -> Any:
    device, options = _npus_first()[0], session_options(threads, sys.argv[1:])
    options.add_session_config_entry("session.disable_cpu_ep_fallback", str(int(not falls_back)))
    settings = {"backend_path": qnn.get_qnn_htp_path(), "offload_graph_io_quantization": "0"}
    chip = {"soc_model": _SNAPDRAGON_X_ELITE} if _is_emulated(device) else {}
    options.add_provider_for_devices([device], settings | chip)
    return started(path, options, qnn.EP_NAME)


def load(path: str, threads: int, outputs: list[str]) -> tuple[Infer, Facts]:
    try:
        return served(_session(path, threads, falls_back=False), qnn.EP_NAME)
    except Exception as error:  # The runtime's errors share no narrower base.
        if "fallback" not in str(error):
            raise
    _, placement = served(_session(path, threads, falls_back=True), qnn.EP_NAME)  # Only to learn which nodes.
    refused = placement["on_cpu"].keys() - {"QuantizeLinear", "DequantizeLinear"} or placement["on_cpu"]
    raise Refusal(f"the NPU does not take its {', '.join(sorted(refused))}")


if __name__ == "__main__":
    serve_device(greet, load)
