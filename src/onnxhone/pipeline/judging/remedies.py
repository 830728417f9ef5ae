"""What would cure a variant that fails because a sample goes where calibration never went."""

import shlex

import numpy as np

from onnxhone.measure.survey import reaches
from onnxhone.pipeline.subject import Subject
from onnxhone.samples.feeds import Sample
from onnxhone.targets.ort import RuntimeFailure

_LARGEST_HALF = float(np.finfo(np.float16).max)
_CLEARLY_BEYOND = 1.5
_MASKING = 1e30  # Attention masks hold such numbers on purpose.
_MOST_PROBED = 64


def remedy(subject: Subject, worst: Sample, is_half: bool) -> str:
    """A sentence to follow the reason, or nothing."""
    calibration = subject.dataset.calibration[:_MOST_PROBED]
    if not (calibration or is_half):
        return ""
    try:
        found = [reach for reach in reaches(subject.model, subject.ort, worst, calibration) if reach.sample < _MASKING]
    except RuntimeFailure:
        return ""
    more = "put samples like it in --data"
    if is_half and (over := next((each for each in found if each.sample > _LARGEST_HALF >= each.usual), None)):
        exclude = f"keep that node in fp32 with --exclude {shlex.quote(over.node)}"
        cure = f"{more}, or {exclude}" if calibration else "keep that node in fp32"
        return f". On {worst.label}, {over.node} reaches {over.sample:.3g}, which overflows fp16: {cure}"
    beyond = max((each for each in found if each.usual), key=lambda each: each.sample / each.usual, default=None)
    if is_half or beyond is None or beyond.sample < _CLEARLY_BEYOND * beyond.usual:
        return ""
    ratio = f"{beyond.sample / beyond.usual:.2g} times its range in calibration"
    return f". On {worst.label}, {beyond.node} reaches {ratio}, which a static range clips: {more}"
