"""Images prepared by the model's own Hugging Face processor."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxhone.errors import OnnxhoneError
from onnxhone.model.tensors import Array
from onnxhone.samples.arrays.stored import keep_feed, keep_pixels
from onnxhone.samples.feeder import Feeder
from onnxhone.samples.feeds import Feed, Frame
from onnxhone.samples.images.preprocess import Layout, Prepared
from onnxhone.samples.pool import filled
from onnxhone.samples.processors import Files, Processor, settings_in

if TYPE_CHECKING:
    from PIL.Image import Image

_PIXELS = "pixel_values"
_HINT = "give --preprocess the steps that your application takes"
_ROUNDED_SIDES = 0.05  # By how much a resized picture's proportions may change, with sides in whole patches.
_SQUARE, _WIDE, _TALL = (64, 64), (96, 64), (64, 96)
_PLAIN = {"size", "resample", "rescale_factor", "image_mean", "image_std", "do_resize", "do_rescale", "do_normalize"}


def _kind(files: Files) -> str:
    """A hand-written file needs no class if it gives its numbers, and asks only to stretch and normalize."""
    settings = settings_in(next(iter(files.values())))
    is_complete = {"image_mean", "image_std"} <= settings.keys() or settings.get("do_normalize") is False
    is_sized = "size" in settings or settings.get("do_resize") is False
    return "plain image" if len(files) == 1 and is_complete and is_sized and settings.keys() <= _PLAIN else "image"


def _resizings(facts: Mapping[str, Any], found: tuple[int, ...], height: int, width: int) -> Iterator[dict[str, Any]]:
    """Settings for a model that was exported at another size: the same steps to scale, or else a stretch."""
    box = {"height": height, "width": width}
    ends = {name: box for name in ("crop_size", "pad_size") if name in facts}
    if isinstance(size := facts.get("size"), dict):
        factor = max(height / found[0], width / found[1])
        yield ends | {"size": {name: round(side * factor) for name, side in size.items() if side}}
    yield ends | {"size": box, "do_resize": True, "keep_aspect_ratio": False}


def _stretched(mask: Array, height: int, width: int) -> Array:
    """DETR's exports fix the mask at 64x64, whatever the image's size. The model samples it in the same way."""
    rows, columns = (np.arange(new) * old // new for new, old in zip((height, width), mask.shape[-2:], strict=True))
    return mask[..., rows[:, None], columns]


class ImageProcessor:
    def __init__(self, files: Files, layout: Layout, feeder: Feeder) -> None:
        self.layout, self._feeder = layout, feeder
        self._load = partial(Processor, _kind(files), files, _HINT)
        self._processor = self._load()
        self.description: str = self._processor.facts["class"]
        square = self._probe(_SQUARE)
        if _PIXELS not in square or square[_PIXELS].ndim != 4:
            raise self._misfit("does not make one array of pixels of an image")
        for spec in feeder.wanted:
            if spec.name not in (layout.spec.name, *square) and spec.role != "pixel_mask":
                raise feeder.lacking(spec, self.description)
        if layout.height and layout.width and not self._fits():
            self._resize(square[_PIXELS].shape[2:], layout.height, layout.width)
        self._learn_colours()

    def _misfit(self, fault: str) -> OnnxhoneError:
        spec = self.layout.spec
        return OnnxhoneError(f"input {spec.name!r} takes {spec}, but the model's {self.description} {fault}", _HINT)

    def _run(self, images: "list[Image]", label: str) -> Feed:
        images = [image.convert("L") for image in images] if self.layout.channels == 1 else images
        arrays: Feed = self._processor.ask("process", f"prepare {label}", images)
        return arrays

    def _probe(self, size: tuple[int, int], colour: str = "white") -> Feed:
        from PIL.Image import new

        return self._run([new("RGB", size, colour)], "an image")

    def _fits(self) -> bool:
        wanted = self.layout.height, self.layout.width
        return all(self._probe(size)[_PIXELS].shape[2:] == wanted for size in (_WIDE, _TALL))

    def _resize(self, found: tuple[int, ...], height: int, width: int) -> None:
        for changes in _resizings(self._processor.facts, found, height, width):
            try:
                self._processor = self._load(changes)
                if self._fits():
                    self.description += f" at the model's size, {height}x{width}"
                    return
            except OnnxhoneError:  # Not every processor takes every form of size.
                continue
        raise self._misfit(f"makes {found[0]}x{found[1]} of a square image, and cannot be set to that size")

    def _learn_colours(self) -> None:
        """What it makes of plain colours shows how to turn its values back into a picture."""
        colours = ("white",) if self.layout.channels == 1 else ("#f00", "#0f0", "#00f")
        black, *others = (self._probe(_SQUARE, colour)[_PIXELS][0].astype(np.float32) for colour in ("black", *colours))
        steps = np.stack([(other - black).reshape(len(black), -1) for other in others])
        inside = np.abs(steps).sum((0, 1)).argmax()  # Padding is the same for every colour.
        self._black = black.reshape(len(black), -1)[:, inside]
        self._to_colours = 255 * np.linalg.pinv(steps[..., inside])

    def _picture(self, pixels: Array) -> Array:
        colours = (pixels.transpose(1, 2, 0) - self._black) @ self._to_colours
        picture: Array = np.rint(colours).clip(0, 255).astype(np.uint8)
        return picture[..., 0] if picture.shape[-1] == 1 else picture

    def _side_inputs(self, arrays: Feed) -> Feed:
        feed, (batch, _, height, width) = {}, arrays[_PIXELS].shape
        for spec in self._feeder.wanted:
            if spec.role == "pixel_mask":
                mask = arrays.get("pixel_mask", np.ones((batch, 1, 1)))
                mask = _stretched(mask, spec.size(-2) or height, spec.size(-1) or width)
                feed[spec.name] = mask.astype(bool)  # In an eighth of the space.
            elif spec.name != self.layout.spec.name:
                feed[spec.name] = arrays[spec.name]
        return feed

    def _feed(self, pixels: Callable[[], Array], others: Callable[[], Feed]) -> Feed:
        layout = self.layout
        values = pixels().transpose(0, 2, 3, 1) if layout.channels_last else pixels()
        return others() | {layout.spec.name: values if layout.spec.rank == 4 else values[0]}

    def prepare(self, images: "Mapping[str, Image]") -> Prepared:
        arrays = self._run(filled(list(images.values()), self.layout.batch), ", ".join(images))
        if _PIXELS not in arrays:
            raise self._misfit("leaves the images of a batch in different sizes")
        pixels = keep_pixels(arrays[_PIXELS])
        read = partial(self._feed, pixels, keep_feed(self._side_inputs(arrays)))
        return Prepared(
            read,
            lambda: self._picture(pixels()[0]),
            [self._frame(arrays, *each) for each in enumerate(images.values())],
        )

    def _frame(self, arrays: Feed, row: int, image: "Image") -> Frame | None:
        """Boxes are relative to the picture without its padding, which lies to the right and below."""
        facts, is_masked = self._processor.facts, "pixel_mask" in arrays
        real = arrays["pixel_mask"][row] if is_masked else np.ones(arrays[_PIXELS].shape[2:])
        width, height = int(real[0].sum()), int(real[:, 0].sum())
        scale = width / image.width, height / image.height
        may_be_padded = facts["do_pad"] and not is_masked and not math.isclose(*scale, rel_tol=_ROUNDED_SIDES)
        return None if facts["do_center_crop"] or may_be_padded else Frame(image.size, (width, height), scale)
