"""Any tool's output against its original."""

from typing import Any

import onnx

from onnxhone import progress
from onnxhone.errors import OnnxhoneError
from onnxhone.model.io.load import Source
from onnxhone.options import Data, Options
from onnxhone.pipeline.judging.comparison import CompareResult
from onnxhone.pipeline.outputs.outlet import Outlet
from onnxhone.targets.table import targets_of
from onnxhone.whole.opening import Opened


def compare(
    original: Source, *others: Source, data: Data | None = None, layers: bool = False, **options: Any
) -> CompareResult:
    """Judge each of the others as `build` judges a variant, on all the samples. Nothing is written.

    With `layers`, also find where the error arises. The keywords are the fields of `Options`.
    """
    if not others:
        raise OnnxhoneError("there is nothing to compare the original with", "give one or more models after it")
    chosen = Options.of({"data": data, **options})
    targets = targets_of(chosen)
    opened = Opened.of(original, chosen)
    candidates = [opened.other(source, number) for number, source in enumerate(others, 1)]
    judge, comparisons = opened.judge(chosen, targets[0].ort), []
    for number, (source, against) in enumerate(zip(others, candidates, strict=True), 1):
        progress.say(f"comparing {f'model {number}' if isinstance(source, onnx.ModelProto) else source}")
        comparisons.append(against(judge, targets, layers))
    description, samples = judge.dataset.description, len(judge.dataset.held_out)
    return CompareResult(
        Outlet(original).name,
        judge.subject.size_bytes,
        chosen.min_agreement,
        description,
        samples,
        comparisons,
        judge.timed,
    )
