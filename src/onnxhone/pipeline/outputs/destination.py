"""What is at an output's path already, and how it relates to the job's model."""

import os
from contextlib import suppress
from pathlib import Path

import onnx
import onnx_ir as ir

from onnxhone.errors import OnnxhoneError
from onnxhone.model.graph import all_graphs, all_nodes
from onnxhone.model.io import hub
from onnxhone.model.io.load import Source, data_names, data_names_in, load
from onnxhone.model.io.save import writing

IN_MEMORY = "<memory>"

_ANOTHER = "give another output"


def is_same_file(one: hub.Location, other: hub.Location) -> bool:
    """Through links, and in whatever letter case the disk accepts."""
    with suppress(OSError):
        return Path(one).samefile(other)
    return False


def refuse_destination(output: Path, source: Source, model: ir.Model) -> None:
    """A model replaces only another model. That rules out samples, scripts and every other input but the weights."""
    with writing(output):
        if not output.exists() or output.is_dir():
            return
        location = "model.onnx" if isinstance(source, onnx.ModelProto) else source
        for weights in filter(None, (hub.sibling(location, name) for name in data_names(model))):
            if is_same_file(weights, output):
                raise OnnxhoneError(f"{output} holds the model's weights", _ANOTHER)
        if output.is_file() and (output.suffix.lower() == ".onnx" or not output.stat().st_size):
            return
        if not output.is_file() or data_names_in(output) is None:
            raise OnnxhoneError(f"{output} exists, and is not an ONNX model", f"{_ANOTHER}, or delete that file")


def _outline(model: ir.Model) -> list[object]:
    weights = (value for graph in all_graphs(model.graph) for value in graph.initializers.values())
    return [
        *((node.op_type, [value.name for value in node.outputs]) for node in all_nodes(model.graph)),
        *((value.name, value.dtype) for value in weights),
    ]


def holds_source(path: Path, source: Source) -> bool:
    """Whether the job's model is in that file. One in memory is taken to come from a file with the same graph."""
    if not path.is_file():
        return False
    if not isinstance(source, onnx.ModelProto):
        return is_same_file(path, hub.local_path(source))
    with suppress(OnnxhoneError):
        return _outline(load(path)) == _outline(load(source))
    return False


def source_name(source: Source, folder: Path) -> str:
    """The model as seen from an output folder, so that the two can be moved together."""
    if isinstance(source, onnx.ModelProto):
        return IN_MEMORY
    if hub.is_on_hub(source):
        return hub.without_revision(source)
    path = Path(source).resolve() if ".." in Path(source).parts else Path(source).absolute()
    with suppress(ValueError):  # No relative path leads to another drive.
        path = Path(os.path.relpath(path, folder.resolve()))
    return path.as_posix()
