"""OpenCV's dnn module, on the CPU."""

from collections.abc import Sequence
from typing import Any

import cv2

from onnxhone.targets.runners.pipe import Infer, Tensors, serve


def load(path: str, threads: int, outputs: list[str]) -> Infer:
    cv2.setNumThreads(threads)
    net = cv2.dnn.readNetFromONNX(path)
    if net.empty():  # Version 5 only logs what it does not support.
        raise ValueError("nothing was imported")

    def infer(feed: Tensors) -> Sequence[Any]:
        for name, array in feed.items():
            net.setInput(array, name)
        return list(net.forward(outputs))

    return infer


if __name__ == "__main__":
    serve(cv2.__version__, load)
