"""A chain of steps fitted to a model's image input: from a picture to pixels, and from pixels to numbers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from onnxhone.errors import OnnxhoneError
from onnxhone.model.tensors import Array
from onnxhone.samples.arrays.stored import StoredArray, keep
from onnxhone.samples.feeds import Feed, Frame
from onnxhone.samples.images.geometry import shaped, sized
from onnxhone.samples.images.steps import Size, Step, parse
from onnxhone.samples.inputs import Input
from onnxhone.samples.pool import filled

if TYPE_CHECKING:
    from PIL.Image import Image

_CHOICES = {
    "imagenet": "torchvision and timm classifiers",
    "clip": "CLIP's image encoders",
    "yolo": "letterboxed RGB from 0 to 1",
    "unit-rgb": "RGB from 0 to 1",
    "raw-bgr": "BGR from 0 to 255, as OpenCV reads it",
    '"rgb scale=1/255 mean=0.5 std=0.5"': "RGB from -1 to 1; or any other chain of steps",
}


def unknown_normalization(cause: str) -> OnnxhoneError:
    choices = "".join(f"\n  --preprocess {choice:<36}{meaning}" for choice, meaning in _CHOICES.items())
    return OnnxhoneError(cause, f"add the one that matches how the model was trained:{choices}")


@dataclass(frozen=True)
class Layout:
    """How an input holds images."""

    spec: Input
    channels_last: bool
    channels: int
    height: int | None
    width: int | None
    batch: int

    @classmethod
    def of(cls, spec: Input) -> "Layout | None":
        if spec.rank not in (3, 4) or spec.role is not None or spec.dtype.kind not in "fiu":
            return None
        batch = (spec.size(0) or 1) if spec.rank == 4 else 1
        # Optimum leaves the channel axis dynamic, but names it.
        dims = [3 if spec.rank == 4 and "channel" in str(dim).lower() else dim for dim in spec.dims or ()]
        for channels in (3, 1):
            if dims[-3] == channels:
                return cls(spec, False, channels, spec.size(-2), spec.size(-1), batch)
            if dims[-1] == channels:
                return cls(spec, True, channels, spec.size(-3), spec.size(-2), batch)
        return None


class Prepared(NamedTuple):
    """A batch of images, waiting on disk."""

    read: Callable[[], Feed]
    picture: Callable[[], Array]  # The first, as a viewer expects it.
    frames: Sequence[Frame | None]  # Of each image, where it is known.


def _geometry(steps: Sequence[Step], layout: Layout, usual: Size | None) -> list[Step]:
    height, width = (layout.height, layout.width) if layout.height or layout.width or not usual else usual
    chosen = [step for step in steps if step.group == "size"]
    if not chosen and (height or width):
        chosen, _ = parse("resize" if width else "resize-height")
    geometry = []
    for step in chosen:
        if (complete := sized(step, height, width or (usual[1] if usual else None))) is None:
            raise OnnxhoneError(
                f"{step.name} needs a size, which input {layout.spec.name!r} ({layout.spec}) leaves open",
                f"give one, as in {step.name}=640, or use --sample-shapes",
            )
        geometry.append(complete)
    return geometry


def _arithmetic(steps: Sequence[Step], channels: int) -> tuple[Array, Array]:
    """The chain's arithmetic as one gain and one offset for each of the input's channels."""
    gain, offset = np.ones(channels), np.zeros(channels)
    for step in steps:
        if step.name == "bgr":
            gain, offset = gain[::-1], offset[::-1]
        elif step.group in ("scale", "mean", "std"):
            if len(step.numbers) > channels and len(set(step.numbers)) > 1:
                raise OnnxhoneError(
                    f"{step.text} is for three channels, but the model takes one", f"give one number: {step.name}=N"
                )
            numbers = np.array(step.numbers[:channels])
            if step.name == "mean":
                offset = offset - numbers
            else:
                factor = numbers if step.name == "scale" else 1 / numbers
                gain, offset = gain * factor, offset * factor
    return gain, offset


class Preprocessor:
    def __init__(self, chain: str | Sequence[str], layout: Layout, usual: Size | None, masks: Sequence[Input]) -> None:
        """`usual` is the size that the model's makers use, should the input leave it open. `masks` get ones."""
        self._masks = masks
        steps, preset_size = parse(chain)
        self.layout, spec = layout, layout.spec
        self._geometry = _geometry(steps, layout, usual or preset_size)
        self._colour = next((step.name for step in steps if step.group == "colour"), "rgb")
        if layout.channels == 1:
            self._colour = "grey"
        gain, offset = _arithmetic(steps, layout.channels)
        arithmetic = [step for step in steps if step.group not in ("size", "colour")]
        if spec.dtype.kind == "f" and not arithmetic:
            raise unknown_normalization("--preprocess does not say how to normalize (scale=1 keeps 0 to 255)")
        ends = np.stack([offset, offset + 255 * gain])
        if spec.dtype.kind != "f" and not (
            (gain == 1).all() and (ends.astype(np.int64).astype(spec.dtype) == ends).all()
        ):
            raise OnnxhoneError(
                f"input {spec.name!r} takes {spec}, which cannot hold these pixels",
                "leave out scale, mean and std for uint8; int8 needs mean=128",
            )
        shape = (-1,) if layout.channels_last else (-1, 1, 1)
        self._gain, self._offset = (array.astype(np.float32).reshape(shape) for array in (gain, offset))
        ordered = [
            step.text for step in steps if step.group != "size" and (step.group != "colour" or layout.channels > 1)
        ]
        named = [] if self._colour in ordered or "gray" in ordered else [self._colour]
        self.description = " ".join([*map(_spelt_out, self._geometry), *named, *ordered])

    def _pixels(self, image: "Image", label: str) -> tuple[Array, Frame]:
        """The image's bytes, in the input's size, channel order and layout."""
        image, frame = shaped(image.convert("L") if self._colour == "grey" else image, self._geometry)
        layout = self.layout
        if layout.height not in (None, image.height) or layout.width not in (None, image.width):
            raise OnnxhoneError(
                f"{label} is {image.height}x{image.width} after preprocessing, "
                f"but input {layout.spec.name!r} takes {layout.spec}",
                "end the resizing with crop, letterbox or resize, which take the model's size",
            )
        array = np.atleast_3d(np.asarray(image.convert("RGB" if layout.channels == 3 else "L")))
        array = array[..., ::-1] if self._colour == "bgr" else array
        return array if layout.channels_last else array.transpose(2, 0, 1), frame

    def _picture(self, pixels: Array) -> Array:
        """One image's pixels as a viewer expects them."""
        array = pixels if self.layout.channels_last else pixels.transpose(1, 2, 0)
        return array[..., 0] if self.layout.channels == 1 else array[..., :: -1 if self._colour == "bgr" else 1]

    def _normalized(self, pixels: Array) -> Array:
        values = pixels.astype(np.float32)
        # Whole rows at a time: NumPy is slow over a last axis of three.
        repeats = pixels.shape[-2] if self.layout.channels_last else 1
        rows = values.reshape(-1, repeats * self.layout.channels) if self.layout.channels_last else values
        rows *= np.tile(self._gain, repeats)
        rows += np.tile(self._offset, repeats)
        return values.astype(self.layout.spec.dtype, copy=False)

    def _feed(self, pixels: StoredArray) -> Feed:
        layout, values = self.layout, self._normalized(pixels.read())
        feed = {layout.spec.name: values if layout.spec.rank == 4 else values[0]}
        sides = values.shape[1:3] if layout.channels_last else values.shape[2:]
        for spec in self._masks:
            shape = [spec.size(axis) or side for axis, side in enumerate((len(values), *sides))]
            feed[spec.name] = np.ones(shape, spec.dtype)
        return feed

    def prepare(self, images: "Mapping[str, Image]") -> Prepared:
        arrays, frames = zip(*(self._pixels(image, label) for label, image in images.items()), strict=True)
        if len({array.shape for array in arrays}) > 1:
            raise OnnxhoneError(
                f"the model takes batches of {self.layout.batch}, but the images differ in size",
                "add a step such as resize=640 to --preprocess",
            )
        pixels = keep(np.stack(filled(arrays, self.layout.batch)))  # A quarter of the floats' size.
        return Prepared(partial(self._feed, pixels), lambda: self._picture(pixels.rows(slice(1))[0]), frames)


def _spelt_out(step: Step) -> str:
    size = "x".join(dict.fromkeys(f"{number:g}" for number in step.numbers))
    settings = [f"{key}:{value:g}" for key, value in step.settings.items()]
    return f"{step.name}={','.join([size, *settings, *step.words])}"
