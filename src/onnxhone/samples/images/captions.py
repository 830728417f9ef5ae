"""Samples for a model that takes pictures and texts at once, as CLIP does."""

import copy
import os
import random
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from onnxhone.errors import OnnxhoneError
from onnxhone.progress import say
from onnxhone.samples.feeder import Feeder
from onnxhone.samples.feeds import Feed, Origin, Sample
from onnxhone.samples.images.reading import Preparer, image_sample
from onnxhone.samples.inputs import TOKEN_ROLES, Input
from onnxhone.samples.labels.by_file import FILES, entries, keyed_rows, matched
from onnxhone.samples.pool import Pool, batches, count, some
from onnxhone.samples.text.columns import AnyOf, Choice
from onnxhone.samples.text.reading import Encoder, Row
from onnxhone.samples.text.tables import texts_in

VECTORS = "embed|feat|pool"  # In the names of outputs.
_CAPTIONS = AnyOf(("caption", "captions", "text", "sentence", "description", "prompt"))


class Captioned(NamedTuple):
    image: Path
    caption: Row
    is_own: bool = True


def _takes_tokens(spec: Input) -> bool:
    return spec.role in TOKEN_ROLES or (spec.dtype.kind == "i" and spec.rank == 2 and "text" in spec.name.lower())


def halves(feeder: Feeder) -> tuple[Feeder, Feeder]:
    """One that wants only the inputs for pictures, and one that wants only those for texts."""
    pictures, texts = copy.copy(feeder), copy.copy(feeder)
    pictures.wanted = [spec for spec in feeder.wanted if not _takes_tokens(spec)]
    texts.wanted = [spec for spec in feeder.wanted if _takes_tokens(spec)]
    return pictures, texts


def _beside(table: Path, names: Iterable[str]) -> list[Path]:
    files = (table.parent / name.strip().replace("\\", "/") for name in names)
    return [file for file in files if os.path.isfile(file)]  # noqa: PTH113  It never raises.


def listed_images(table: Path) -> list[Path]:
    """The files that a table names, if it does."""
    with suppress(OnnxhoneError):
        return _beside(table, (row.texts[0] for row in keyed_rows(table, FILES) or ()))
    return []


def _listed(table: Path, images: Sequence[Path], column: Choice) -> list[Captioned] | None:
    """From a table that names each caption's picture. Without `images`, those are sought from the table's folder."""
    if (rows := keyed_rows(table, FILES)) is None:
        return None
    listed = []
    for row, (name, value) in zip(rows, entries(table, rows, column or _CAPTIONS), strict=True):
        texts = [text.strip() for text in (value if isinstance(value, list) else [value]) if isinstance(text, str)]
        listed += [(name, (Origin(table, row.line), (text,))) for text in texts if text]
    near = images or _beside(table, (name for name, _ in listed))
    found = matched(listed, near, table.parent)
    if not found:
        raise OnnxhoneError(
            f"{table} has no caption for any picture: it names {some([repr(name) for name, _ in listed], 3) or 'none'}",
            "name each file from the table's folder, or add the pictures' folder with another --data",
        )
    return [Captioned(image, found[image][0]) for image in dict.fromkeys(near) if image in found]


def captioned(images: Sequence[Path], files: Sequence[Path], column: Choice) -> list[Captioned]:
    """Each picture with a text: the one that a table or a .txt of its name gives it, or else the next in order."""
    beside = {image.with_suffix(".txt"): image for image in images}
    found: list[Captioned] = []
    loose: list[Row] = []
    announced: set[str] = set()
    for file in files:
        if (listed := _listed(file, images, column)) is not None:
            found += listed
            continue
        for origin, texts in texts_in(file, column, announced):
            if file in beside:
                found.append(Captioned(beside[file], (origin, texts[:1])))
                break
            loose.append((origin, texts[:1]))
    known = {each.image for each in found}
    bare = [image for image in images if image not in known]
    if not found and not (bare and loose):
        raise OnnxhoneError(
            f"the model takes pictures and texts together, but the data has no {'texts' if images else 'pictures'}",
            "give both, as in --data photos/ --data captions.txt, or a table with the columns file_name and caption",
        )
    if bare and not loose:
        say(f"leaving out {count(len(bare), 'image')} without a caption: {some(list(map(str, bare)), 3)}")
    return found + [
        Captioned(image, loose[at % len(loose)], len(loose) == len(bare))
        for at, image in enumerate(bare if loose else ())
    ]


def _joined(*reads: Callable[[], Feed]) -> Feed:
    return {name: array for read in reads for name, array in read().items()}


def _sample(pairs: Sequence[Captioned], texts: Sequence[Row], preparer: Preparer, encoder: Encoder) -> Sample | None:
    pictures = image_sample([each.image for each in pairs], preparer)
    if pictures is None or (words := encoder.sample(texts)) is None:
        return None
    captions = {each.image: each.caption[0] for each in pairs if each.is_own}
    origins = [origin._replace(caption=captions.get(origin.file)) for origin in pictures.origins]
    return replace(pictures, read=partial(_joined, pictures.read, words.read), origins=origins)


def read_captioned(
    pairs: Sequence[Captioned], preparer: Preparer, encoder: Encoder, texts: int, rng: random.Random | None
) -> Pool:
    """A sample has its pictures' own texts, and then others, up to `texts` in all."""
    distinct = list({each.caption[1]: each.caption for each in pairs}.values())

    def candidate(batch: Sequence[Captioned]) -> Callable[[], Sample | None]:
        others = (rng or random.Random(0)).sample(distinct, min(texts, len(distinct))) if texts > 1 else []
        own = [each.caption for each in batch]
        rows = own + [row for row in others if all(row[1] != taken[1] for taken in own)]
        return partial(_sample, batch, rows[:texts], preparer, encoder)

    return Pool(
        list(map(candidate, batches(pairs, preparer.layout.batch))),
        f"{count(len(pairs), 'image')} ({preparer.description}) with {count(len(distinct), 'text')}",
    )
