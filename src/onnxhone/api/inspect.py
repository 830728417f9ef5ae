"""What is in a model's file."""

import onnx

from onnxhone.arguments import Texts
from onnxhone.model.io.load import Source, load
from onnxhone.model.shape_specs import ShapeSpecs, parse_shapes
from onnxhone.report.inspection import Inspection
from onnxhone.targets.table import find_targets


def inspect(*models: Source, sample_shapes: ShapeSpecs | None = None, target: Texts = ()) -> list[Inspection]:
    """One result for each model, which is not run. `sample_shapes` sizes dynamic inputs for the multiply-adds.

    For each `target`, the result lists what that runtime would reject, get wrong or run slowly.
    """
    shapes, targets = parse_shapes(sample_shapes), find_targets(target)
    return [
        Inspection.of(
            f"model {number}" if isinstance(source, onnx.ModelProto) else str(source), load(source), shapes, targets
        )
        for number, source in enumerate(models, 1)
    ]
