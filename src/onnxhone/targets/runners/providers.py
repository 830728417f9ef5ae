"""What the runners of ONNX Runtime's providers share."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import onnxruntime

from onnxhone.targets.runners.pipe import Facts, Infer

CPU = "CPUExecutionProvider"
_ERRORS_ONLY = 3


def session_options(threads: int, libraries: Sequence[str]) -> Any:
    if not hasattr(onnxruntime.InferenceSession, "get_provider_graph_assignment_info"):
        raise RuntimeError(f"ONNX Runtime {onnxruntime.__version__} does not say where nodes run, as 1.24 does")
    onnxruntime.set_default_logger_severity(_ERRORS_ONLY)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    for library in libraries:
        options.register_custom_ops_library(library)
    return options


def started(model: str | bytes, options: Any, provider: str, providers: Sequence[Any] | None = None) -> Any:
    """Where a provider cannot start, the runtime only logs why, and goes on without it."""
    session = onnxruntime.InferenceSession(model, options, providers=providers, enable_fallback=0)
    if provider not in session.get_providers():
        raise RuntimeError(f"{provider} did not start")
    return session


def served(session: Any, provider: str) -> tuple[Infer, Facts]:
    """A node on a second provider is not on the CPU, and not on the device that was asked for either."""
    places = [
        (part.ep_name, node) for part in session.get_provider_graph_assignment_info() for node in part.get_nodes()
    ]
    on_cpu = Counter(node.op_type for place, node in places if place == CPU)
    on_device = sum(place == provider != CPU for place, _ in places)
    return (lambda feed: session.run(None, feed)), {"on_device": on_device, "on_cpu": on_cpu}
