"""Which files an entry is made from, and whether its options make sense."""

from collections.abc import Sequence
from pathlib import Path

from onnxhone.errors import unknown_name
from onnxhone.model.io import hub, load
from onnxhone.model.shape_specs import parse_shapes
from onnxhone.options import Options
from onnxhone.precision.variants import VARIANTS
from onnxhone.samples.processors import MODEL_CONFIG
from onnxhone.samples.reader import source_files
from onnxhone.targets.table import find_targets
from onnxhone.zoo.entries import Entry
from onnxhone.zoo.listings import walk
from onnxhone.zoo.presets import ORIGINAL


def check_options(entry: Entry, labels: Sequence[str]) -> None:
    """`labels` are those that the recipe defines, which a misspelt variant may have meant."""
    if entry.base not in (*VARIANTS, ORIGINAL):
        others = [label for label in labels if label != entry.label] if entry.base == entry.label else []
        raise unknown_name("variant", entry.base, {*VARIANTS, ORIGINAL, *others})
    options = Options(**entry.options)
    find_targets(options.target)
    parse_shapes(options.sample_shapes)
    parse_shapes(options.input_shapes, partial=True)


def find_inputs(entry: Entry) -> tuple[list[Path], set[Path]]:
    """The files, and the folders in which a new file could add to them."""
    model = hub.local_path(entry.model)
    weights = [hub.sibling(entry.model, name) for name in load.data_names(load.load(entry.model))]
    files = [
        model,
        *filter(None, [*weights, None if entry.base == ORIGINAL else hub.companion(entry.model, MODEL_CONFIG)]),
        *source_files(Options(**entry.options), entry.model),
        *entry.paths("plan", "custom_op_library"),
    ]
    for root in entry.depends_on:
        files += [file for _, found in walk(root) for file in found] if root.is_dir() else [root]
    roots = (*entry.paths("data", "test_data", "tokenizer"), *entry.depends_on)
    folders = {folder for root in roots for folder, _ in walk(root)} | {file.parent for file in (*files, model)}
    return files, folders | ({model.parent.parent} if model.parent.name == "onnx" else set())
