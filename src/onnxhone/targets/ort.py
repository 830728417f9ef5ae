"""Running a model on ONNX Runtime."""

import json
import os
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any

import onnx_ir as ir

from onnxhone.arguments import Texts, names_in
from onnxhone.errors import OnnxhoneError
from onnxhone.model.io.skeleton import serialize_for_runtime
from onnxhone.model.io.workspace import Workspace
from onnxhone.model.tensors import Array
from onnxhone.targets.ort_messages import readable

# ONNX Runtime would report the names and hashes of users' models to its makers. It reads this when it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

PATIENCE_SECONDS = 300.0  # For one run, on any runtime.
_FATAL_ONLY = 4
_jobs_on_machine = 1


class RuntimeFailure(OnnxhoneError):
    """The runtime refused to load or run a model."""


def _failure(action: str, error: Exception | str) -> RuntimeFailure:
    return RuntimeFailure(f"ONNX Runtime cannot {action} the model: {readable(error)}")


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(cores // _jobs_on_machine, 1)


def share_cores(jobs: int) -> None:
    """Leave this process its share of the cores, where that many run side by side."""
    global _jobs_on_machine
    _jobs_on_machine = jobs


def _check_library(library: Path) -> None:
    import onnxruntime

    try:
        onnxruntime.SessionOptions().register_custom_ops_library(str(library))
    except Exception as error:  # The runtime's errors share no narrower base.
        raise OnnxhoneError(
            f"ONNX Runtime cannot load the operators in {library}: {readable(error)}",
            "give the path of a shared library that exports RegisterCustomOps",
        ) from None


@contextmanager
def _overheard() -> Iterator[IO[bytes]]:
    """A file that gets what native code writes to standard error."""
    with tempfile.TemporaryFile() as log:
        usual = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            yield log
        finally:
            os.dup2(usual, 2)
            os.close(usual)


def _not_started(provider: str, cause: str) -> OnnxhoneError:
    return OnnxhoneError(
        f"ONNX Runtime cannot start {provider}: {cause or 'it gives no reason'}",
        "install what it lacks, or leave it out of --providers to measure on the CPU",
    )


@cache
def _check_provider(provider: str) -> None:
    """Where a provider's libraries or device are missing, the runtime only logs why, and goes on without it."""
    import onnxruntime
    from onnx.parser import parse_model

    model = parse_model('<ir_version: 8, opset_import: ["": 13]> g (float[1] x) => (float[1] y) {y = Relu(x)}')
    refusal = ""
    with _overheard() as log:
        try:
            session = onnxruntime.InferenceSession(model.SerializeToString(), providers=[provider], enable_fallback=0)
            if provider in session.get_providers():
                return
        except Exception as error:
            refusal = str(error)
        log.seek(0)
        lines = [*log.read().replace(b"\0", b"").decode(errors="replace").splitlines(), refusal]  # Wide on Windows.
    raise _not_started(provider, ". ".join(dict.fromkeys(text.rstrip(".") for text in map(readable, lines) if text)))


def _providers(names: Texts) -> list[str]:
    import onnxruntime

    installed = {name.lower().removesuffix("executionprovider"): name for name in onnxruntime.get_available_providers()}
    wanted = [name.lower().removesuffix("executionprovider") for name in names_in(names)]
    for name in wanted:
        if name not in installed:
            raise OnnxhoneError(
                f"this ONNX Runtime has no provider {name!r}, only {', '.join(installed)}",
                "install a build that has it, such as onnxruntime-gpu for CUDA",
            )
    return [installed[name] for name in dict.fromkeys([*wanted, "cpu"])]


@cache
def _share_one_arena() -> str:
    """Sessions that take turns need no memory pool each."""
    import onnxruntime

    kind, memory = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, onnxruntime.OrtMemType.DEFAULT
    with suppress(RuntimeError):  # The program that called us has one already.
        onnxruntime.create_and_register_allocator(onnxruntime.OrtMemoryInfo("Cpu", kind, 0, memory), None)
    return "1"


_runs: dict[int, tuple[Any, float]] = {}  # The options and the start of what each thread is running.


@cache
def _watch_runs() -> None:
    """One thread for all, since starting a timer for each run would show in the timings."""

    def watch() -> None:
        while True:
            time.sleep(1)
            for options, start in list(_runs.values()):
                if time.monotonic() - start > PATIENCE_SECONDS:
                    options.terminate = True

    threading.Thread(target=watch, name="onnxhone watchdog", daemon=True).start()


@dataclass(eq=False)
class OnnxRuntime:
    """In this process, set up as every session of a job needs it."""

    providers: Texts = ()  # Tried before the CPU.
    libraries: Sequence[Path] = ()  # Of custom operators.
    avoid_saturation: bool = False  # Trade speed for the results that full-range weights give on a CPU with VNNI.
    fuses_qdq: bool = True  # Without, it rounds just where the file says, as another processor would.
    optimize: bool = True  # Turned off for an original that runs only so.
    title = "ONNX Runtime"

    def __post_init__(self) -> None:
        for library in self.libraries:
            _check_library(library)
        for provider in _providers(self.providers) if self.providers else ():
            _check_provider(provider)

    @property
    def name(self) -> str:
        import onnxruntime

        provider = _providers(self.providers)[0].removesuffix("ExecutionProvider")
        return f"{self.title} {onnxruntime.__version__} ({provider})"

    def load(self, model: ir.Model | Path, threads: int = 1) -> AbstractContextManager[Callable[..., list[Any]]]:
        return nullcontext(Session(model, self, threads).run)


class Session:
    """A loaded model. One that is still in memory reads its weights from the files that hold them."""

    def __init__(
        self,
        model: ir.Model | Path,
        ort: OnnxRuntime,
        threads: int = 0,
        optimize: bool = True,
        profile_to: Path | None = None,
        frugal: bool = False,
        idle: bool = False,
    ) -> None:
        import onnxruntime

        if os.environ.get("ORT_DISABLE_TELEMETRY") == "1":  # The program that called us may have imported it first.
            onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads or usable_cores(), _FATAL_ONLY
        # Several sessions take turns, and one that spins would steal the cores of the next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if frugal:  # A little slower, but the weights are freed on closing, and a run takes only what it needs.
            options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
            options.enable_mem_pattern = False
        if idle:  # It will never run, so its weights are mapped and not read.
            options.add_session_config_entry("session.disable_prepacking", "1")
        if not (optimize and ort.optimize):
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if profile_to is not None:
            options.enable_profiling, options.profile_file_prefix = True, str(profile_to)
        providers = _providers(ort.providers)
        options.add_session_config_entry("session.x64quantprecision", str(int(ort.avoid_saturation)))
        options.add_session_config_entry("session.disable_quant_qdq", str(int(not ort.fuses_qdq)))
        options.add_session_config_entry("session.use_env_allocators", _share_one_arena())
        source: bytes | Path
        if isinstance(model, ir.Model):
            source, folder = serialize_for_runtime(model)
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        else:
            source = model
        self._quiet = onnxruntime.RunOptions()
        self._quiet.log_severity_level = _FATAL_ONLY
        try:
            for library in ort.libraries:
                options.register_custom_ops_library(str(library))
            # With its fallback, a provider that fails is replaced by the CPU, even in the middle of a job.
            self._session = onnxruntime.InferenceSession(source, options, providers=providers, enable_fallback=0)
        except Exception as error:  # The runtime's errors share no narrower base.
            raise _failure("load", error) from None
        for provider in providers:
            if provider not in self._session.get_providers():
                raise _not_started(provider, "it was dropped for this model")

    def run(self, feed: Mapping[str, Array], outputs: Sequence[str] | None = None) -> list[Any]:
        _watch_runs()
        _runs[threading.get_ident()] = self._quiet, time.monotonic()
        try:
            return list(self._session.run(outputs, feed, self._quiet))
        except Exception as error:
            raise _failure(
                "run", f"it gave no answer in {PATIENCE_SECONDS:g} s" if self._quiet.terminate else error
            ) from None
        finally:
            del _runs[threading.get_ident()]


def kernels_run(model: ir.Model | Path, ort: OnnxRuntime, feed: Mapping[str, Array]) -> Counter[str]:
    """How many nodes of each operator the runtime executes, after its own fusions."""
    with closing(Workspace()) as folder:
        session = Session(model, ort, profile_to=folder.path / "profile")
        session.run(feed)
        events = json.loads(Path(session._session.end_profiling()).read_bytes(), strict=False)
    nodes = {event["name"]: event["args"]["op_name"] for event in events if event.get("cat") == "Node"}
    return Counter(op for name, op in nodes.items() if name.endswith("_kernel_time"))
