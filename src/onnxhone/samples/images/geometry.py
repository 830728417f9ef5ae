"""The preprocessing steps that change an image's size."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from onnxhone.samples.feeds import Frame
from onnxhone.samples.images.steps import INTERPOLATIONS, Step

if TYPE_CHECKING:
    from PIL.Image import Image

Point = tuple[int, int]


def _box(step: Step) -> tuple[int, int]:
    """The step's size, in Pillow's order: width, then height."""
    return int(step.numbers[-1]), int(step.numbers[0])


def _to(image: "Image", step: Step, width: float, height: float) -> "Image":
    from PIL.Image import Resampling, Transform

    size = max(round(width), 1), max(round(height), 1)
    name = next((word for word in step.words if word in INTERPOLATIONS), "bilinear")
    if name == "linear":
        return image.transform(size, Transform.EXTENT, (0, 0, *image.size), Resampling.BILINEAR)
    return image.resize(size, INTERPOLATIONS.index(name))


def _by(image: "Image", step: Step, factor: float) -> "Image":
    return _to(image, step, image.width * factor, image.height * factor)


def _resize(image: "Image", step: Step) -> "Image":
    return _to(image, step, *_box(step))


def _resize_shortest(image: "Image", step: Step) -> "Image":
    fraction = step.settings.get("crop", 1)
    width, height = (int(side / fraction + 0.01) for side in _box(step))  # The fraction may have been rounded up.
    factor = max(width / image.width, height / image.height)
    return _by(image, step, min(factor, step.settings.get("max", float("inf")) / max(image.size)))


def _resize_longest(image: "Image", step: Step) -> "Image":
    width, height = _box(step)
    return _by(image, step, min(width / image.width, height / image.height))


def _resize_height(image: "Image", step: Step) -> "Image":
    return _by(image, step, step.numbers[0] / image.height)


def _multiple(image: "Image", step: Step) -> "Image":
    unit = step.numbers[0]
    return _to(image, step, *(max(round(side / unit), 1) * unit for side in image.size))


def _crop(image: "Image", step: Step) -> tuple["Image", Point]:
    width, height = _box(step)
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height)), (-left, -top)


def _pad(image: "Image", step: Step) -> tuple["Image", Point]:
    from PIL.Image import new

    width, height = _box(step)
    if stride := int(step.settings.get("stride", 0)):
        width, height = image.width + (width - image.width) % stride, image.height + (height - image.height) % stride
    canvas = new(image.mode, (width, height), (int(step.settings.get("pad", 114)),) * len(image.getbands()))
    centred = ((canvas.width - image.width) // 2, (canvas.height - image.height) // 2)
    corner = (0, 0) if "top-left" in step.words else centred
    canvas.paste(image, corner)
    return canvas, corner


_SCALING: dict[str, Callable[["Image", Step], "Image"]] = {
    "resize": _resize,
    "resize-shortest": _resize_shortest,
    "resize-longest": _resize_longest,
    "resize-height": _resize_height,
    "multiple": _multiple,
    "letterbox": _resize_longest,
}
_MOVING = {"crop": _crop, "letterbox": _pad}


def shaped(image: "Image", steps: Sequence[Step]) -> tuple["Image", Frame]:
    own, scale, offset = image.size, np.ones(2), np.zeros(2)
    for step in steps:
        if step.name in _SCALING:
            before, image = image.size, _SCALING[step.name](image, step)
            scale, offset = (each * np.divide(image.size, before) for each in (scale, offset))
        if step.name in _MOVING:
            image, corner = _MOVING[step.name](image, step)
            offset += corner
    return image, Frame(own, image.size, (float(scale[0]), float(scale[1])), (float(offset[0]), float(offset[1])))


def sized(step: Step, height: int | None, width: int | None) -> Step | None:
    """The step with the model's size, unless it has its own. None if the model does not tell either."""
    if step.numbers:
        return step
    sides = [side for side in ([height] if step.name == "resize-height" else [height, width]) if side is not None]
    if len(sides) < (1 if step.name == "resize-height" else 2):
        return None
    return replace(step, numbers=tuple(sides))
