"""Samples from image files."""

import io
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from onnxhone.errors import OnnxhoneError
from onnxhone.model.io import hub
from onnxhone.progress import say
from onnxhone.samples.feeder import Feeder
from onnxhone.samples.feeds import Origin, Sample
from onnxhone.samples.images.preprocess import Layout, Prepared, Preprocessor, unknown_normalization
from onnxhone.samples.images.processor import ImageProcessor
from onnxhone.samples.images.ultralytics import exported_size, recorded_chain
from onnxhone.samples.pool import Pool, batches, count
from onnxhone.samples.processors import PROCESSOR_CONFIGS, processor_files

if TYPE_CHECKING:
    from PIL.Image import Image

_PICTURE_SIDE = 256

Preparer = Preprocessor | ImageProcessor


def image_layout(feeder: Feeder) -> Layout | None:
    """The layout of the first input that can hold images."""
    return next(filter(None, (Layout.of(feeder.sized(spec)) for spec in feeder.wanted)), None)


def choose_preprocessor(
    feeder: Feeder, chain: str | Sequence[str] | None, metadata: Mapping[str, str], location: hub.Location | None
) -> Preparer:
    """The user's preprocessing, or else the one recorded with the model. Never a guess."""
    layout = image_layout(feeder)
    if layout is None:
        raise OnnxhoneError(
            f"the data is images, but the model takes {feeder.listing()}",
            "if an input holds images, show its 1 or 3 channels with --sample-shapes; else give arrays",
        )
    origin = "--preprocess" if chain else "the model's Ultralytics metadata"
    chain = chain or recorded_chain(metadata, layout)
    if not chain and (files := processor_files(location)):
        processor = ImageProcessor(files, layout, feeder)
        say(f"preprocessing images with transformers' {processor.description}, from {next(iter(files))}")
        return processor
    masks = [spec for spec in feeder.wanted if spec.role == "pixel_mask"]
    for spec in feeder.wanted:
        if spec.name != layout.spec.name and spec not in masks:
            raise feeder.lacking(spec, "an image")
    if not chain and layout.spec.dtype == np.uint8:
        chain, origin = "rgb", "the input's type, uint8"
    if not chain:
        raise unknown_normalization(
            f"nothing says how to normalize images for input {layout.spec.name!r}: "
            f"neither the model's metadata nor a {PROCESSOR_CONFIGS[0]}"
        )
    preprocessor = Preprocessor(chain, layout, exported_size(metadata), masks)
    say(f'preprocessing images with "{preprocessor.description}", from {origin}')
    return preprocessor


def _decode(file: Path) -> "Image":
    """The image upright and in 8-bit RGB. Transparency is dropped, as OpenCV and torchvision do."""
    from PIL import Image, ImageOps

    with warnings.catch_warnings(action="ignore"), Image.open(file) as opened:
        image = ImageOps.exif_transpose(opened)
        if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255.
            values = np.asarray(image, np.float32)
            white = 65535 if image.mode.startswith("I;16") else next((w for w in (1, 255) if values.max() <= w), 65535)
            image = Image.fromarray(np.rint(values.clip(0, white) * (255 / white)).astype(np.uint8))
        return image.convert("RGB")


def _readable(file: Path) -> "Image | None":
    from PIL import UnidentifiedImageError

    try:
        return _decode(file)
    except Exception as error:  # Pillow's decoders raise nearly every kind.
        say(f"skipped {file}: {'not an image' if isinstance(error, UnidentifiedImageError) else error}")
        return None


def _picture(prepared: Prepared) -> bytes:
    from PIL import Image

    image, buffer = Image.fromarray(prepared.picture()), io.BytesIO()
    image.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
    image.save(buffer, "JPEG", quality=80)
    return buffer.getvalue()


def image_sample(files: Sequence[Path], preparer: Preparer) -> Sample | None:
    if not (images := {str(file): image for file in files if (image := _readable(file))}):
        return None
    prepared = preparer.prepare(images)
    label = next(iter(images)) + (f" and {len(images) - 1} more" if len(images) > 1 else "")
    origins = [Origin(Path(name), frame=frame) for name, frame in zip(images, prepared.frames, strict=True)]
    return Sample(label, prepared.read, partial(_picture, prepared), origins=origins)


def read_images(files: Sequence[Path], preparer: Preparer) -> Pool:
    return Pool(
        [partial(image_sample, batch, preparer) for batch in batches(files, preparer.layout.batch)],
        f"{count(len(files), 'image')} ({preparer.description})",
    )
