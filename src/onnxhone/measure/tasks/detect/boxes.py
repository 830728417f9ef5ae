"""Boxes that come without scores, as a tracker's or a cropper's do."""

from dataclasses import dataclass

import numpy as np

from onnxhone.measure.tally import Tally
from onnxhone.measure.tasks.detect.detector import PLACE_COST
from onnxhone.measure.tasks.detect.geometry import box_format, iou
from onnxhone.measure.tasks.outputs import Output
from onnxhone.measure.tasks.reading import Example, Reading, closeness
from onnxhone.model.tensors import Array


@dataclass(frozen=True)
class Boxes(Reading[Array]):
    task = "detect"

    form: str

    def compare(self, expected: Example[Array], got: Array) -> Tally:
        overlap = np.nan_to_num(iou(expected.answer, got, self.form), nan=1)
        error = np.minimum(PLACE_COST * (1 - overlap) ** 2, 1)
        return Tally(float(closeness(overlap).sum()), overlap.size, float(error.sum()), overlap.size)


def are_boxes(output: Output) -> bool:
    return output.is_float and output.is_regular and output.shape[-1] == 4 and output.is_named("box|rect")


def plausible_boxes(output: Output) -> list[Reading[Array]]:
    form = box_format(np.concatenate([array.reshape(-1, 4) for array in output.arrays])) if are_boxes(output) else None
    return [Boxes(form)] if form else []
