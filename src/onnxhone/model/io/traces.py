"""Dropping the exporter's stack traces, which name the folders on its author's machine."""

import re
from collections.abc import Iterator
from typing import Any

import onnx

from onnxhone.model.io.skeleton import all_scopes

# A frame as Python prints it, and as TorchScript does: `net.py(12): forward`, `net.py:12:0`, `<stdin>(1): <module>`.
_FRAME = re.compile(r'File "[^"\n]*", line \d|\.(?:py|pyx|ipynb|cc|cpp)(?:\(\d+\)|:\d)|>\(\d+\): ')
_TRACE_KEYS = ("stack_trace", "callstack")


def _annotated(proto: onnx.ModelProto) -> Iterator[Any]:
    """Everything with a doc string and metadata, except the model itself."""
    for scope in all_scopes(proto):
        yield from (scope, *scope.node, *scope.value_info)
        if isinstance(scope, onnx.GraphProto):
            yield from (*scope.input, *scope.output, *scope.initializer)


def drop_traces(proto: onnx.ModelProto) -> None:
    """Other notes stay: an author may describe an input, and a runtime may read a node's metadata."""
    for item in _annotated(proto):
        if item.doc_string and _FRAME.search(str(item.doc_string)):
            item.ClearField("doc_string")
        entries = item.metadata_props
        for index in reversed(range(len(entries))):
            if str(entries[index].key).endswith(_TRACE_KEYS) or _FRAME.search(str(entries[index].value)):
                del entries[index]
