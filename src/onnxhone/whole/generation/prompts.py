"""The user's texts, photos or audio as prompts, and tokens as text again."""

from dataclasses import replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxhone import progress
from onnxhone.model.io import hub
from onnxhone.model.tensors import Array
from onnxhone.options import Options
from onnxhone.samples.dataset import read_dataset
from onnxhone.samples.feeds import Dataset, Feed
from onnxhone.samples.inputs import inputs_of
from onnxhone.samples.processors import Processor
from onnxhone.samples.sources import find
from onnxhone.samples.text.tokenizer import LONGEST, tokenizer_files
from onnxhone.whole.generation.rules import Rules

_TEXT = "text"
_HINT = "give --tokenizer the model's tokenizer.json, or its folder"
_REMEMBERED = 4096


class Prompt(NamedTuple):
    encoded: Feed  # For the encoder, if there is one,
    tokens: Array | None  # and else for the decoder.


def _taking_text() -> ir.Model:
    text = ir.Value(name=_TEXT, type=ir.TensorType(ir.DataType.STRING), shape=ir.Shape([1]))
    return ir.Model(ir.Graph([text], [], nodes=[]), ir_version=8)


def _taking_tokens(decoder: ir.Model) -> ir.Model:
    """The loop makes its other inputs. A mask may be given."""
    wanted = {name: spec.role for name, spec in inputs_of(decoder).items() if spec.role in ("ids", "mask")}
    optional = {"ids": None, "mask": ir.tensor(np.ones((1, 1), np.int64))}
    kind, shape = ir.TensorType(ir.DataType.INT64), ["batch", "tokens"]
    inputs = [
        ir.Value(name=name, type=kind, shape=ir.Shape(shape), const_value=optional[role])
        for name, role in wanted.items()
        if role
    ]
    return ir.Model(ir.Graph(inputs, [], nodes=[]), ir_version=8)


class Prompter:
    def __init__(
        self, front: ir.Model, has_encoder: bool, location: hub.Location | None, options: Options, rules: Rules
    ) -> None:
        """`front` is the graph that runs first."""
        self.front, self.has_encoder, self._location, self._options = front, has_encoder, location, options
        self.longest = min(LONGEST, (rules.room or LONGEST + rules.most) - rules.most * (not has_encoder))
        self._inputs = inputs_of(front)
        self._text_of = lru_cache(_REMEMBERED)(self._decoded)

    @cached_property
    def _tokenizer(self) -> Processor | None:
        files = tokenizer_files(self._options.tokenizer, self._location)
        return Processor("text", files, _HINT) if files else None

    @cached_property
    def _chat(self) -> Processor | None:
        tokenizer = None if self.has_encoder else self._tokenizer
        return tokenizer if tokenizer and tokenizer.facts.get("chat_template") else None

    def read(self, calibrating: bool) -> Dataset:
        """Samples whose feeds `prompt` takes."""
        options = self._options
        sources = [find(options.data), find(options.test_data)]
        if not self.has_encoder and any(each.of_kind("array") for each in sources):
            return read_dataset(_taking_tokens(self.front), self._location, options, calibrating)
        if not any(each.of_kind("text") for each in sources) or self._chat is None:
            return read_dataset(self.front, self._location, options, calibrating)
        progress.say("giving each text to the model's chat template, as a user's message")
        found = read_dataset(_taking_text(), self._location, options, calibrating)
        return replace(found, description=f"{found.description}; in the chat template")

    def prompt(self, feed: Feed, label: str) -> Prompt:
        """Of a batch, the first row."""
        if self.has_encoder:
            return Prompt({name: array[:1] for name, array in feed.items()}, None)
        if _TEXT in feed and self._chat is not None:
            tokens = np.array(self._chat.ask("chat", f"put {label} in the chat template", feed[_TEXT][0]))
        else:
            by_role = {self._inputs[name].role: array for name, array in feed.items()}
            tokens = by_role["ids"][0]
            tokens = tokens[by_role["mask"][0, -len(tokens) :] != 0] if "mask" in by_role else tokens
        return Prompt({}, tokens[None, -self.longest :].astype(np.int64))

    def _decoded(self, tokens: tuple[int, ...]) -> str:
        if self._tokenizer is None:
            return " ".join(map(str, tokens))
        return str(self._tokenizer.ask("decode", "turn tokens into text", list(tokens)))

    def decode(self, tokens: Array) -> str:
        return self._text_of(tuple(tokens.ravel().tolist()))
