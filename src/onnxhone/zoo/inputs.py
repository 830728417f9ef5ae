"""Which files an entry is made from, and whether its options make sense."""

from collections.abc import Sequence
from pathlib import Path

from onnxhone.errors import OnnxhoneError, unknown_name
from onnxhone.model.io import hub, load
from onnxhone.model.shape_specs import parse_shapes
from onnxhone.options import Options
from onnxhone.precision.variants import VARIANTS
from onnxhone.samples.processors import MODEL_CONFIG
from onnxhone.samples.reader import source_files
from onnxhone.targets.table import find_targets
from onnxhone.whole.files.export import checkpoint_weights, is_ultralytics
from onnxhone.whole.files.folder import Folder
from onnxhone.zoo.entries import Entry
from onnxhone.zoo.listings import walk
from onnxhone.zoo.presets import ORIGINAL


def check_options(entry: Entry, labels: Sequence[str]) -> None:
    """`labels` are those that the recipe defines, which a misspelt variant may have meant."""
    if entry.base not in (*VARIANTS, ORIGINAL):
        others = [label for label in labels if label != entry.label] if entry.base == entry.label else []
        raise unknown_name("variant", entry.base, {*VARIANTS, ORIGINAL, *others})
    if entry.base == ORIGINAL and hub.is_folder(entry.model):
        raise OnnxhoneError(f"{ORIGINAL} copies one file, and the model is a folder", "ask for slim instead")
    options = Options(**entry.options)
    find_targets(options.target)
    parse_shapes(options.sample_shapes)
    parse_shapes(options.input_shapes, partial=True)


def _with_weights(graph: hub.Location) -> list[Path]:
    path = hub.local_path(graph)
    names = () if is_ultralytics(graph) else load.data_names(load.load(graph))
    return [path, *filter(None, (hub.sibling(graph, name) for name in names))]


def model_files(model: hub.Location) -> list[Path]:
    """Of a checkpoint, those that its export is made from."""
    if not hub.is_folder(model):
        return _with_weights(model)
    folder = Folder.at(model)
    others = [*(() if folder.graphs else checkpoint_weights(folder)), *folder.companions]
    graphs = (file for role in folder.graphs for file in _with_weights(folder.graph(role)))
    return [*graphs, *(hub.local_path(folder.file(name)) for name in others)]


def find_inputs(entry: Entry) -> tuple[list[Path], set[Path]]:
    """The files, and the folders in which a new file could add to them."""
    files, near = model_files(entry.model), hub.anchor(entry.model)
    model = files[0]
    files += [
        *filter(None, [None if entry.base == ORIGINAL else hub.companion(near, MODEL_CONFIG)]),
        *source_files(Options(**entry.options), near),
        *entry.paths("plan", "custom_op_library"),
    ]
    for root in entry.depends_on:
        files += [file for _, found in walk(root) for file in found] if root.is_dir() else [root]
    roots = (*entry.paths("data", "test_data", "tokenizer"), *entry.depends_on)
    folders = {folder for root in roots for folder, _ in walk(root)} | {file.parent for file in (*files, model)}
    return files, folders | ({model.parent.parent} if model.parent.name == "onnx" else set())
