"""From the user's sources to pools of samples, each kind prepared as the model takes it."""

import random
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from onnxhone.arguments import listed
from onnxhone.model.graph import name_of
from onnxhone.model.io import hub
from onnxhone.model.shape_specs import parse_shapes
from onnxhone.options import Data, Options
from onnxhone.progress import say
from onnxhone.samples.arrays.reading import read_arrays
from onnxhone.samples.arrays.streams import read_object, read_script
from onnxhone.samples.audio import AudioEncoder, expects_audio, read_audio
from onnxhone.samples.feeder import Feeder, assignments, value_file
from onnxhone.samples.images.captions import VECTORS, captioned, halves, listed_images, read_captioned
from onnxhone.samples.images.reading import Preparer, choose_preprocessor, image_layout, read_images
from onnxhone.samples.labels.reading import label_files
from onnxhone.samples.pool import Pool
from onnxhone.samples.processors import MODEL_CONFIG, VOCABULARY, companions, processor_files
from onnxhone.samples.sources import Sources, find
from onnxhone.samples.text.reading import Encoder, read_texts, text_input
from onnxhone.samples.text.tokenizer import tokenizer_files

_TEXTS_A_PICTURE = 8


class Reader:
    """Reads the calibration and the test data alike, settling the preprocessing and the tokenizer once."""

    def __init__(self, model: ir.Model, location: hub.Location | None, options: Options) -> None:
        self._metadata, self._location, self._options = model.metadata_props, location, options
        self.feeder = feeder = Feeder(model, options.input_values, options.state, parse_shapes(options.sample_shapes))
        suits = {"array": True, "image": image_layout(feeder), "text": text_input(feeder)}
        suits["audio"] = expects_audio(feeder, options.preprocess)
        self.usable = {kind for kind, found in suits.items() if found}
        pictures, texts = halves(feeder)
        self.takes_both = bool(image_layout(pictures) and text_input(texts))
        self._for_images, self._for_texts = (pictures, texts) if self.takes_both else (feeder, feeder)
        self._outputs = list(model.graph.outputs)
        self._idle_preprocess = bool(options.preprocess)  # Until it is used, or said to be ignored.

    @cached_property
    def _preprocessor(self) -> Preparer:
        return choose_preprocessor(self._for_images, self._options.preprocess, self._metadata, self._location)

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self._for_texts, self._options.tokenizer, self._location)

    @cached_property
    def _audio_encoder(self) -> AudioEncoder:
        return AudioEncoder(self.feeder, self._options.preprocess, self._location)

    @property
    def _ranks(self) -> bool | None:
        """None if it may: an output has one score for a text, or two, for no and yes."""
        task = self._options.task
        if not callable(task) and "rank" in [
            each.rpartition("=")[2] for each in (task.values() if isinstance(task, Mapping) else listed(task))
        ]:
            return True
        shapes = [value.shape for value in self._outputs]
        return None if any(not shape or len(shape) == 1 or shape[1:] in ((1,), (2,)) for shape in shapes) else False

    def _captioned(self, sources: Sources, rng: random.Random | None) -> Pool:
        pairs = captioned(sources.of_kind("image"), sources.of_kind("text"), self._options.text_column)
        # Vectors can be matched across samples. Scores alone need a few texts in each, to choose among.
        gives_vectors = sum(bool(re.search(VECTORS, name_of(value), re.IGNORECASE)) for value in self._outputs) >= 2
        spec = text_input(self._for_texts)
        texts = (spec and spec.size(0)) or (self._preprocessor.layout.batch if gives_vectors else _TEXTS_A_PICTURE)
        return read_captioned(pairs, self._preprocessor, self._encoder, texts, rng)

    def find(self, data: Data | None) -> Sources:
        return find(data, self.usable, ("image", "text") if self.takes_both else ())

    def pools(self, sources: Sources, name: str, limit: int, rng: random.Random | None) -> Iterator[Pool]:
        if self._idle_preprocess and (sources.files or sources.scripts or sources.objects):
            self._idle_preprocess = False
            if not (sources.of_kind("image") or sources.of_kind("audio") or self.takes_both):
                say(f"ignoring --preprocess for --{name.replace('_', '-')}, which holds no images or audio")
        if files := sources.of_kind("array"):
            yield read_arrays(files, self.feeder)
        if self.takes_both and (sources.of_kind("image") or sources.of_kind("text")):
            yield self._captioned(sources, rng)
        elif files := sources.of_kind("image"):
            yield read_images(files, self._preprocessor)
        if files := sources.of_kind("audio"):
            yield read_audio(files, self._audio_encoder, limit, rng)
        if (files := sources.of_kind("text")) and not self.takes_both:
            yield read_texts(files, self._options.text_column, self._encoder, limit, rng, self._ranks)
        yield from (read_script(script, self.feeder, limit, rng) for script in sources.scripts)
        yield from (read_object(source, name, self.feeder, limit, rng) for source in sources.objects)


def source_files(options: Options, location: hub.Location | None) -> list[Path]:
    """Every file that the dataset depends on. Python objects, and what a script opens, are beyond its sight."""
    files: list[Path | None] = []
    for sources in (find(options.data), find(options.test_data)):
        files += [*sources.files.values(), *(script.path for script in sources.scripts)]
        named = [image for table in sources.of_kind("text") for image in listed_images(table)]
        files += named
        if sources.of_kind("audio"):
            files += companions(location, [VOCABULARY]).values()
        if sources.of_kind("audio") or ((named or sources.of_kind("image")) and not options.preprocess):
            files += processor_files(location).values()
        if sources.of_kind("text"):
            files += (
                *tokenizer_files(options.tokenizer, location).values(),
                *companions(location, [MODEL_CONFIG]).values(),
            )
    files += label_files(options)
    files += map(value_file, assignments(options.input_values, "--input-values", "NAME=VALUE").values())
    return list(dict.fromkeys(file for file in files if file is not None))
