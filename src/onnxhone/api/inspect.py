"""What is in a model's file."""

from collections.abc import Iterator

import onnx
import onnx_ir as ir

from onnxhone.arguments import Texts
from onnxhone.model.io.load import Source, load
from onnxhone.model.shape_specs import ShapeSpecs, parse_shapes
from onnxhone.report.inspection import Inspection
from onnxhone.targets.table import find_targets
from onnxhone.whole.files.export import folder_of


def _graphs(source: Source, number: int) -> Iterator[tuple[str, ir.Model]]:
    if isinstance(source, onnx.ModelProto):
        yield f"model {number}", load(source)
    elif (folder := folder_of(source)) is None:
        yield str(source), load(source)
    else:  # An export lasts as long as `folder` does.
        yield from ((f"{str(source).rstrip('/')}/{name}", load(folder.file(name))) for name in folder.graphs.values())


def inspect(*models: Source, sample_shapes: ShapeSpecs | None = None, target: Texts = ()) -> list[Inspection]:
    """One result for each graph, which is not run. `sample_shapes` sizes dynamic inputs for the multiply-adds.

    For each `target`, the result lists what that runtime would reject, get wrong or run slowly.
    """
    shapes, targets = parse_shapes(sample_shapes), find_targets(target)
    return [
        Inspection.of(name, graph, shapes, targets)
        for number, source in enumerate(models, 1)
        for name, graph in _graphs(source, number)
    ]
