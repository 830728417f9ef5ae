"""Samples from texts and pairs of texts: token ids, and the inputs that go with them."""

import random
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path

import numpy as np

from onnxhone.errors import OnnxhoneError
from onnxhone.model.io import hub
from onnxhone.progress import say
from onnxhone.samples.arrays.stored import keep_feed
from onnxhone.samples.feeder import Feeder
from onnxhone.samples.feeds import Feed, Origin, Sample
from onnxhone.samples.inputs import TOKEN_ROLES, Input
from onnxhone.samples.pool import Pool, batches, count, filled, reservoir
from onnxhone.samples.text.columns import QUERIES, Choice, find_columns
from onnxhone.samples.text.queries import draw_queries
from onnxhone.samples.text.tables import Texts, rows_in, texts_in
from onnxhone.samples.text.tokenizer import Tokenizer

_ZEROS = ("past", "cache_switch")

Row = tuple[Origin, Texts]


def text_input(feeder: Feeder) -> Input | None:
    """The input that takes token ids or strings: known by its name, or as the only one that could."""
    named = [spec for spec in feeder.wanted if spec.role == "ids"]
    able = [
        spec
        for spec in feeder.wanted
        if spec.role is None and (spec.dtype.kind == "O" or (spec.dtype.kind == "i" and spec.rank in (1, 2)))
    ]
    return feeder.sized((named or able)[0]) if named or len(able) == 1 else None


class Encoder:
    """Turns a batch of texts into a feed."""

    def __init__(self, feeder: Feeder, tokenizer: hub.Location | None, model: hub.Location | None) -> None:
        spec = text_input(feeder)
        if spec is None:
            raise OnnxhoneError(
                f"the data is text, but the model takes {feeder.listing()}", "give images, or arrays in .npz files"
            )
        self._feeder, self._spec, self._tokenizer = feeder, spec, None
        takes_strings = spec.dtype.kind == "O"
        for other in feeder.wanted:
            if other.name != spec.name and (takes_strings or other.role not in TOKEN_ROLES + _ZEROS):
                raise feeder.lacking(other, "a text")
        self.batch = (spec.size(0) or 1) if takes_strings or spec.rank == 2 else 1
        if not takes_strings:
            self._tokenizer = Tokenizer(tokenizer, model, spec.size(-1), {other.role for other in feeder.wanted})
            say(f"tokenizing with {self._tokenizer.description}")

    def _feed(self, by_role: Feed) -> Feed:
        feed = {}
        for spec in self._feeder.wanted:
            if spec.role not in _ZEROS:
                array = by_role[spec.role or "ids"].astype(spec.dtype)
                feed[spec.name] = array[0] if spec.rank == 1 else array
        return feed | {spec.name: self._feeder.zeros(spec, feed) for spec in self._feeder.wanted if spec.role in _ZEROS}

    def _strings(self, rows: Sequence[Row]) -> Feed:
        for label, texts in rows:
            if len(texts) > 1:
                raise OnnxhoneError(
                    f"{label} is a pair of texts, but input {self._spec.name!r} takes one string",
                    "name one column with --text-column",
                )
        strings = np.array(filled([texts[0] for _, texts in rows], self.batch), object)
        shape = (self.batch, *[1] * (self._spec.rank or 1))[: self._spec.rank if self._spec.dims is not None else 1]
        return {self._spec.name: strings.reshape(shape)}

    def _quote(self, texts: Texts, label: str, first: int, last: int) -> str:
        assert self._tokenizer is not None
        offsets = self._tokenizer.offsets(texts, label)
        return texts[1][offsets[first][0] : offsets[last][1]]

    def sample(self, rows: Sequence[Row], is_query: bool = False) -> Sample | None:
        label, batch = str(rows[0][0]), max(self.batch, len(rows))
        if self._tokenizer is None:
            return Sample(label, keep_feed(self._strings(rows)), origins=[origin for origin, _ in rows])
        encoded = [(origin, texts, self._tokenizer.encode(texts, str(origin))) for origin, texts in rows]
        if not (encodings := [encoding for *_, encoding in encoded if encoding.ids]):
            say(f"skipped {label}: it has no tokens")
            return None
        origins = [
            origin._replace(quote=partial(self._quote, texts, label) if len(texts) == 2 else None)
            for origin, texts, encoding in encoded
            if encoding.ids
        ]
        read = keep_feed(self._feed(self._tokenizer.padded(filled(encodings, batch))))
        return Sample(label, read, origins=origins, query=rows[0][1][0] if is_query else None)


def _names_a_query(file: Path, columns: Choice) -> bool:
    names = next(rows_in(file, columns)).names
    return any(names[place].strip().casefold() in QUERIES for place in (find_columns(names, columns) or ())[:1])


def read_texts(
    files: Sequence[Path], columns: Choice, encoder: Encoder, limit: int, rng: random.Random | None, ranks: bool | None
) -> Pool:
    """`ranks` says whether pairs are a query and a candidate. If it is None, they may be, and the data decides."""
    announced: set[str] = set()
    rows: Iterator[Row] = (row for file in files for row in texts_in(file, columns, announced))
    top = list(islice(rows, 1))
    rows, batch = chain(top, rows), encoder.batch
    is_query = False
    if ranks is not False and rng and top and len(top[0][1]) == 2:
        groups, total = draw_queries(rows, limit * batch, rng)
        shared = sum(len(group) for group in groups if len(group) > 1)
        is_query = ranks or 2 * shared >= sum(map(len, groups)) or _names_a_query(top[0][0].file, columns)
    else:
        drawn, total = reservoir(rows, limit * batch, rng, lambda _, row: row)
        groups = [drawn]
    origin = files[0].name if len(files) == 1 else count(len(files), "file")
    noun = "text pair" if top and all(len(texts) == 2 for group in groups for _, texts in group) else "text"
    split = [batches(group, batch) for group in groups]
    return Pool(
        [partial(encoder.sample, rows, is_query) for group in split for rows in group],
        f"{count(total, noun)} in {origin}",
        list(map(len, split)) if is_query and len(groups) > 1 else (),
    )
