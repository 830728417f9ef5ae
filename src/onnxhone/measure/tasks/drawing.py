"""The original's and the variant's answers as pictures, side by side."""

import io
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from onnxhone.model.tensors import Array
from onnxhone.samples.feeds import Feed

if TYPE_CHECKING:
    from PIL.Image import Image

SIDE = 256
_GAP = 4
_CHANNELS = (1, 3, 4)
# Okabe and Ito's colours, which people with any colour vision can tell apart.
PALETTE = np.array(
    [(230, 159, 0), (86, 180, 233), (0, 158, 115), (240, 228, 66), (0, 114, 178), (213, 94, 0), (204, 121, 167)],
    np.uint8,
)


def colour(number: int) -> tuple[int, ...]:
    return tuple(PALETTE[number % len(PALETTE)].tolist())


def pixels_of(array: Array) -> Array | None:
    """The first picture in a tensor as [height, width, 1 or 3], if it holds one."""
    if array.dtype.kind not in "fiu" or array.ndim not in (3, 4) or not array.size:
        return None
    picture = array[0] if array.ndim == 4 else array
    if picture.shape[0] in _CHANNELS:
        picture = np.moveaxis(picture, 0, -1)
    return picture[..., :3] if picture.shape[-1] in _CHANNELS and min(picture.shape[:2]) >= 16 else None


def image_of(pixels: Array, like: Array | None = None) -> "Image":
    """Stretched so that the values of `like`, or its own, fill the range."""
    from PIL import Image

    levels = np.nan_to_num(pixels if like is None else like).astype(np.float64)
    low, width = levels.min(), np.ptp(levels) or 1
    bytes_ = ((np.nan_to_num(pixels.astype(np.float64)) - low) / width * 255).clip(0, 255).astype(np.uint8)
    return resized(Image.fromarray(np.broadcast_to(bytes_, (*pixels.shape[:2], 3)).copy()))


def resized(image: "Image") -> "Image":
    from PIL import Image, ImageOps

    return ImageOps.contain(
        image, (SIDE, SIDE), Image.Resampling.NEAREST if max(image.size) < SIDE else Image.Resampling.BICUBIC
    )


class Scene:
    """What the model was shown, to draw its answers on."""

    def __init__(self, feed: Feed, jpeg: bytes | None) -> None:
        from PIL import Image

        pixels = next((found for array in feed.values() if (found := pixels_of(array)) is not None), None)
        self.size = None if pixels is None else (pixels.shape[1], pixels.shape[0])  # In the model's own pixels.
        if jpeg is not None:
            self._image = resized(Image.open(io.BytesIO(jpeg)).convert("RGB"))
        else:
            self._image = Image.new("RGB", (SIDE, SIDE)) if pixels is None else image_of(pixels)

    def canvas(self) -> "Image":
        return self._image.copy()


def side_by_side(images: Sequence["Image"]) -> bytes:
    from PIL import Image

    width, height = (max(sides) for sides in zip(*(image.size for image in images), strict=True))
    sheet, buffer = Image.new("RGB", ((width + _GAP) * len(images) - _GAP, height), "white"), io.BytesIO()
    for place, image in enumerate(images):
        sheet.paste(image, (place * (width + _GAP), 0))
    sheet.save(buffer, "JPEG", quality=85)
    return buffer.getvalue()
