"""COCO's mAP of a detector's boxes."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from onnxhone.errors import OnnxhoneError
from onnxhone.measure.metrics.classes import by_name, no_class
from onnxhone.measure.metrics.metric import Metric
from onnxhone.measure.metrics.paired import Labelled
from onnxhone.measure.tally import reach
from onnxhone.measure.tasks.detect.detector import Detector
from onnxhone.measure.tasks.detect.geometry import corners, in_pixels, suppressed
from onnxhone.model.tensors import Array
from onnxhone.samples.feeds import Origin, Sample
from onnxhone.samples.labels.coco import Objects

# As Ultralytics validates: the least score, and the overlap that suppresses. COCO reads 100 boxes of an image.
_LEAST_SCORE, _OVERLAP, _MOST_BOXES = 0.001, 0.7, 100
_FOLDS = 10  # Each is left out in turn, to see how far the difference depends on the images.
_NO_MATCH = 0.005


class Boxes(Metric):
    @cached_property
    def _detector(self) -> Detector:
        if not isinstance(self.role.reading, Detector) or not self.role.reading.decodes:
            raise self.unfit("only the model's own decoder can make boxes of it")
        return self.role.reading

    def settle(self) -> None:
        count = len(self._detector.classes)
        self._truths: list[Objects] = self.labels()
        if not all(isinstance(truth, Objects) for truth in self._truths):
            raise self.unfit("a detector's labels are boxes", "give --labels a .json file in COCO's format")
        if not all(origin.frame for origin in self.origins):
            raise self.unfit("the image processor crops or pads in a way of its own", "spell it out with --preprocess")
        categories, names = self._truths[0].categories, self.role.names
        used = {box["category_id"] for truth in self._truths for box in truth.boxes}
        if not used or used - categories.keys():
            fault = f"boxes of category {min(used - categories.keys())}, which it does not list" if used else "no boxes"
            raise OnnxhoneError(f"{self.options.labels} gives the samples {fault}", "give these images' annotations")
        if names:
            named = by_name(categories.values(), names)
            self._categories = {index: key for key, name in categories.items() for index in named.get(name, ())}
        elif count == len(categories):
            self._categories = dict(enumerate(sorted(categories)))
        else:
            self._categories = {key: key for key in categories if not count or key < count}
        if unknown := used - set(self._categories.values()):
            raise no_class((categories[key] for key in unknown), names, count, "name the categories as its classes")

    def _boxes(self, origin: Origin, outputs: Sequence[Array]) -> Array:
        """Rows of left, top, width and height in the image as it is stored, the score and the class."""
        frame, found = origin.frame, self._detector.decoded(outputs)
        assert frame is not None
        order = np.argsort(-found.scores, kind="stable")[: np.count_nonzero(found.scores > _LEAST_SCORE)]
        order = suppressed(
            found.boxes, found.labels, found.form, order, _OVERLAP if self._detector.overlaps else 2, _MOST_BOXES
        )
        unit = 1 if in_pixels(found.boxes[order]) else frame.size
        low, high = (
            ((corner * unit - frame.offset) / frame.scale).clip(0, frame.image)
            for corner in corners(found.boxes[order], found.form)
        )
        return np.column_stack([low, high - low, found.scores[order], found.labels[order]]).astype(np.float32)

    def read(self, sample: Sample, outputs: Sequence[Array]) -> Sequence[Any]:
        batch = next((len(array) for array in sample.read().values() if array.ndim == 4), 1)
        if batch == 1:
            return [self._boxes(sample.origins[0], outputs)]
        if any(outputs[index].shape[:1] != (batch,) for index in self.role.outputs):
            raise self.unfit("it lists the detections of a whole batch together", "export it with a batch of 1")
        return [
            self._boxes(origin, [array[row : row + 1] if array.ndim else array for array in outputs])
            for row, origin in enumerate(sample.origins)
        ]

    def _precisions(self, answers: Sequence[Any]) -> Array:
        """The mAP on all the images, and then without each fold."""
        from faster_coco_eval import COCO, COCOeval_faster

        true = [{**box, "image_id": at} for at, truth in enumerate(self._truths) for box in truth.boxes]
        found = [
            {"image_id": at, "category_id": category, "bbox": row[:4], "area": row[2] * row[3], "score": row[4]}
            for at, rows in enumerate(answers)
            for row in ([] if rows is None else rows.tolist())
            if (category := self._categories.get(int(row[5]))) is not None
        ]
        images, folds = range(len(answers)), min(_FOLDS, len(answers))
        shared = {
            "images": [{"id": at} for at in images],
            "categories": [{"id": key} for key in self._truths[0].categories],
        }
        sides = [
            COCO(shared | {"annotations": [box | {"id": at} for at, box in enumerate(boxes, 1)]})
            for boxes in (true, found)
        ]
        values = []
        for fold in (None, *range(folds if folds > 1 else 0)):
            run = COCOeval_faster(*sides, iouType="bbox", ranges={})
            run.params.imgIds, run.params.maxDets = [at for at in images if at % folds != fold], [_MOST_BOXES]
            run.evaluate()
            run.accumulate()
            precision = np.asarray(run.eval["precision"])[..., 0, -1]
            values.append(precision[precision > -1].mean() if (precision > -1).any() else 0)
        return np.array(values)

    def check(self, original: Sequence[Any]) -> None:
        self._original = self._precisions(original)
        if self._original[0] < _NO_MATCH:
            raise OnnxhoneError(
                f"the boxes of {self.options.labels} match next to none of the original's",
                "check that they are [left, top, width, height] in pixels, the categories, and --preprocess",
            )

    def compare(self, original: Sequence[Any], variant: Sequence[Any]) -> Labelled:
        ours, theirs = self._original, self._precisions(variant)
        change, *others = (theirs - ours).tolist()
        doubt = reach(math.sqrt(len(others) - 1) * float(np.std(others)), len(others)) if others else 1
        return Labelled("mAP", float(ours[0]), float(theirs[0]), change - doubt, change + doubt, len(variant))
