"""Running tasks on a Dask cluster whose workers see the same files as this machine."""

import time
import uuid
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from onnxhone import __version__, progress
from onnxhone.errors import OnnxhoneError
from onnxhone.zoo.executors.supervisor import Outcome, supervise
from onnxhone.zoo.executors.task import ModelTask

_SHARED_STORAGE = "every worker needs this version of onnxhone, and the same files under the same paths"
_POLL_SECONDS, _FETCH_SECONDS = 0.2, 5
PATIENCE_SECONDS = 60  # For a worker to come back, as one does that its nanny restarts.


def _dask() -> Any:
    try:
        import distributed
    except ImportError:
        raise OnnxhoneError("--scheduler needs Dask", "install it with: pip install distributed") from None
    return distributed


def _run_on_worker(task: ModelTask, run: str, threads: dict[str, int], version: str) -> list[Outcome]:
    """`threads` holds how many tasks each worker runs at once."""
    worker = _dask().get_worker()
    if version != __version__:
        raise OnnxhoneError(f"{worker.address} has onnxhone {__version__}, not {version}")
    if not task.home.is_dir():
        raise OnnxhoneError(f"{worker.address} cannot see {task.home}")
    by_host: Counter[str | None] = Counter()
    for address, count in {**threads, worker.address: worker.state.nthreads}.items():
        by_host[urlsplit(address).hostname] += count
    stop = _dask().Event(run, client=_dask().get_client())
    return supervise(task, by_host[urlsplit(worker.address).hostname], partial(worker.log_event, run), stop)


def _outcomes(task: ModelTask, future: Any) -> list[Outcome]:
    try:
        return list(future.result(timeout=_FETCH_SECONDS))
    except Exception as error:  # A worker's error may be of any class.
        if isinstance(error, TimeoutError) and future.status != "error":  # Its worker died just now.
            raise
        cause = error.cause if isinstance(error, OnnxhoneError) else f"{type(error).__name__}: {error}"
        return [OnnxhoneError(f"the cluster could not run it: {cause}", _SHARED_STORAGE)] * len(task.entries)


def _collected(
    client: Any, tasks: Sequence[ModelTask], futures: Sequence[Any], address: str, had_workers: bool
) -> list[list[Outcome]]:
    """Each result is fetched at once, since it dies with its worker. Dask itself would wait for a new one forever."""
    found: dict[int, list[Outcome]] = {}
    last_seen, is_deserted = time.monotonic() if had_workers else None, False
    while True:
        for number, future in enumerate(futures):
            if number not in found and future.done():
                with suppress(TimeoutError):
                    found[number] = _outcomes(tasks[number], future)
        if len(found) == len(tasks):
            break
        if _has_workers(client):
            last_seen, is_deserted = time.monotonic(), False
        elif not is_deserted:
            is_deserted = True
            left = f"the last worker has left {address}; waiting {PATIENCE_SECONDS} s for another"
            progress.say(f"waiting for a worker to join {address}" if last_seen is None else left)
        elif last_seen is not None and time.monotonic() - last_seen > PATIENCE_SECONDS:
            break
        time.sleep(_POLL_SECONDS)
    lost = OnnxhoneError("the cluster has no workers left", "start some, and run the command again to resume")
    return [found.get(number, [lost] * len(task.entries)) for number, task in enumerate(tasks)]


def _has_workers(client: Any) -> bool:
    with suppress(OSError):  # The scheduler may be gone too.
        return client.status == "running" and bool(client.nthreads())
    return False


def run_on_cluster(tasks: Sequence[ModelTask], address: str) -> list[list[Outcome]]:
    """The outcomes of each task."""
    try:
        client = _dask().Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise OnnxhoneError(
            f"cannot reach the scheduler at {address}: {error}", "give its address, such as tcp://HOST:8786"
        ) from None
    run, context = f"onnxhone-{uuid.uuid4().hex}", copy_context()
    with client:
        client.subscribe_topic(run, lambda event: context.run(progress.say, event[1]))
        threads = client.nthreads()
        work = partial(_run_on_worker, run=run, threads=threads, version=__version__)
        futures = [
            client.submit(partial(work, task), key=f"{run}-{number}", priority=task.model_bytes)
            for number, task in enumerate(tasks)
        ]
        try:
            return _collected(client, tasks, futures, address, bool(threads))
        except KeyboardInterrupt:
            _dask().Event(run, client=client).set()  # Dask itself lets a task that has started run on.
            raise
