"""Both ends of the pipe: a line of JSON that lists the tensors, then the bytes of each."""

import json
import math
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

Facts = dict[str, Any]
Tensors = dict[str, NDArray[Any]]
Infer = Callable[[Tensors], Sequence[NDArray[Any]]]


class Refusal(Exception):
    """Its text is the whole cause, without what the runtime has logged."""


def send(stream: IO[bytes], header: Mapping[str, Any], tensors: Mapping[str, NDArray[Any]] | None = None) -> None:
    listed = [(name, array.dtype.name, array.shape) for name, array in (tensors or {}).items()]
    stream.write(json.dumps({**header, "tensors": listed}).encode() + b"\n")
    for array in (tensors or {}).values():
        stream.write(array.tobytes())
    stream.flush()


def receive(stream: IO[bytes]) -> tuple[dict[str, Any], Tensors]:
    """Raises EOFError if the other end is gone."""
    line = stream.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    header, tensors = json.loads(line), {}
    for name, dtype, shape in header.pop("tensors"):
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if len(content := bytearray(stream.read(size))) < size:
            raise EOFError
        tensors[name] = np.frombuffer(content, dtype).reshape(shape)
    return header, tensors


def serve(version: str, load: Callable[[str, int, list[str]], Infer]) -> None:
    """Say the version, load one model, and run it on each feed. `load` takes its path, the threads and its outputs."""
    serve_device(lambda: {"version": version}, lambda *order: (load(*order), {}))


def serve_device(greet: Callable[[], Facts], load: Callable[[str, int, list[str]], tuple[Infer, Facts]]) -> None:
    """`greet` gives the fields of a `Greeting`, and `load` also those of a `Placement`."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What the runtime prints must not land among the replies.
    try:
        send(replies, greet())
        order, _ = receive(sys.stdin.buffer)
        infer, placement = load(order["path"], order["threads"], order["outputs"])
        send(replies, placement)
        while True:
            _, feed = receive(sys.stdin.buffer)
            start = time.perf_counter()
            outputs = infer(feed)
            send(replies, {"seconds": time.perf_counter() - start}, dict(zip(order["outputs"], outputs, strict=True)))
    except EOFError:
        return
    except Exception as error:  # The runtimes' errors share no narrower base.
        send(replies, {"error": str(error) or repr(error), "is_whole": isinstance(error, Refusal)})
