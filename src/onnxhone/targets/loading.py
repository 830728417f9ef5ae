"""Whether a model that is not going to be run would at least load."""

from collections.abc import Callable

import onnx_ir as ir

from onnxhone.model.contract import checker_complaint
from onnxhone.targets.ort import OnnxRuntime, RuntimeFailure, Session


def _refusal(model: ir.Model, ort: OnnxRuntime) -> str | None:
    """Without the runtime's optimizer, which would read every weight and fold constants of any size."""
    try:
        Session(model, ort, threads=1, optimize=False, idle=True)
    except RuntimeFailure as failure:
        return failure.cause
    return None


def load_fault(model: ir.Model, original: Callable[[], ir.Model], ort: OnnxRuntime) -> str | None:
    """Why it does not load, if the original does. If neither does, only ONNX's checker can tell them apart."""
    refusal = _refusal(model, ort)
    if refusal is None or _refusal(before := original(), ort) is None:
        return refusal
    complaint = checker_complaint(model)
    return f"the ONNX checker rejects it: {complaint}" if complaint and not checker_complaint(before) else None
