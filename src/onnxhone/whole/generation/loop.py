"""The decoding loop, over any runtime: an encoder if there is one, a first step, and later ones on a cache."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from onnxhone.errors import OnnxhoneError
from onnxhone.model.tensors import Array
from onnxhone.pipeline.outputs.outlet import ONLY_GRAPH
from onnxhone.samples.decoding import cache_slot
from onnxhone.samples.feeds import Feed
from onnxhone.samples.inputs import Input
from onnxhone.targets.ort import RuntimeFailure
from onnxhone.whole.assembly import Graph, Graphs
from onnxhone.whole.files.folder import DECODER, ENCODER, MERGED, STEPS
from onnxhone.whole.generation.readings import likeliest
from onnxhone.whole.generation.rules import Rules

LOGITS = "logits"
# The decoder's inputs that come from the encoder's side, each with the encoder's input or output.
FROM_ENCODER = {"encoder_hidden_states": "last_hidden_state", "encoder_attention_mask": "attention_mask"}
_MADE_HERE = ("ids", "mask", "types", "positions", "cache_positions", "past", "cache_switch")


def first_of(by_role: Mapping[str, object]) -> str:
    return next(role for role in (DECODER, MERGED, ONLY_GRAPH) if role in by_role)


def refuse_unknown(name: str, decoder: Graph, encoder: Graph | None) -> None:
    offered = {*encoder.inputs, *encoder.outputs} if encoder else set()
    hint = "if it is not a model that writes text, pass one .onnx file, with samples of its inputs"
    for spec in decoder.inputs.values():
        is_known = FROM_ENCODER[spec.name] in offered if spec.name in FROM_ENCODER else spec.role in _MADE_HERE
        if spec.required and (not is_known or (spec.role == "past" and spec.cache_axis is None)):
            raise OnnxhoneError(f"nothing in a decoding loop gives {name} its input {spec.name!r} ({spec})", hint)
    if LOGITS not in decoder.outputs or not any(spec.role == "ids" for spec in decoder.inputs.values()):
        raise OnnxhoneError(f"{name} does not turn input_ids into {LOGITS}", hint)


def _no_past(spec: Input, rows: int) -> Array:
    sizes = [0 if axis == spec.cache_axis else spec.size(axis) or rows for axis in range(spec.rank or 0)]
    return np.zeros(sizes, spec.dtype)


def step_feed(inputs: Mapping[str, Input], tokens: Array, mask: Array, cache: Feed) -> Feed:
    """All that a decoder takes, but for what comes from the encoder. The mask covers the cache too."""
    count, length = tokens.shape[1], mask.shape[1]
    by_role = {
        "ids": tokens,
        "mask": mask,
        "types": np.zeros_like(tokens),
        "positions": (mask.cumsum(1) - 1).clip(0)[:, -count:],
        "cache_positions": np.arange(length - count, length),
        "cache_switch": np.array([bool(cache)]),
    }
    feed = {}
    for name, spec in inputs.items():
        if spec.role == "past":
            feed[name] = cache[cache_slot(name) or ""] if cache else _no_past(spec, len(tokens))
        elif spec.role in by_role and name not in FROM_ENCODER:
            feed[name] = np.ascontiguousarray(by_role[spec.role], spec.dtype)
    return feed


class State(NamedTuple):
    """It is never changed, so that a loop can go on from it in two ways."""

    context: Feed  # From the encoder.
    tokens: Array  # [rows, length], padded on the left.
    mask: Array
    cache: Feed
    logits: Array  # For each row's next token.


class Text(NamedTuple):
    tokens: list[int]
    steps: list[tuple[Array, Array]]  # The likeliest tokens, where each was picked.


class Loop:
    def __init__(self, loaded: Graphs, rules: Rules) -> None:
        """Of a decoder that is there both merged and split, it runs the split one."""
        self._encoder, self._first, self._rules = loaded.get(ENCODER), loaded[first_of(loaded)], rules
        self._later = loaded.get(STEPS) or loaded.get(MERGED) or self._first
        self._slots = {cache_slot(name) or "" for name, spec in self._later.inputs.items() if spec.role == "past"}

    def encode(self, prompt: Feed) -> Feed:
        known = prompt | self._encoder(prompt) if self._encoder else {}
        return {name: known[source] for name, source in FROM_ENCODER.items() if source in known}

    def _step(self, graph: Graph, context: Feed, tokens: Array, mask: Array, cache: Feed) -> State:
        outputs = graph(context | step_feed(graph.inputs, tokens[:, -1:] if cache else tokens, mask, cache))
        present = {slot: array for name, array in outputs.items() if (slot := cache_slot(name)) in self._slots}
        # What is cached of the encoder never changes, and a merged decoder gives placeholders for it.
        kept = {slot: array for slot, array in cache.items() if ENCODER in slot or slot not in present}
        if missing := self._slots - present.keys() - kept.keys():
            raise RuntimeFailure(f"the decoder takes a past{min(missing)}, but gives no present one")
        return State(context, tokens, mask, present | kept, outputs[LOGITS][:, -1].copy())

    def begin(self, context: Feed, tokens: Array, mask: Array | None = None) -> State:
        return self._step(self._first, context, tokens, np.ones_like(tokens) if mask is None else mask, {})

    def advance(self, state: State, new: Array) -> State:
        """`new` has a token for each row."""
        tokens, mask = np.column_stack([state.tokens, new]), np.column_stack([state.mask, np.ones_like(new)])
        return self._step(self._later if state.cache else self._first, state.context, tokens, mask, state.cache)

    def opening(self, context: Feed) -> Array:
        tokens: list[int] = []
        for allowed in self._rules.opening:
            scores = self.begin(context, np.array([tokens])).logits[0, allowed] if len(allowed) > 1 else np.zeros(1)
            tokens.append(allowed[int(scores.argmax())])
        return np.array([tokens])

    def likeliest(self, state: State, written: int, row: int) -> tuple[Array, Array]:
        """Under the rules. The first is the pick."""
        return likeliest(
            self._rules.scores(state.logits[row], state.tokens[row][state.mask[row] != 0].tolist(), written)
        )

    def write(self, state: State, written: Sequence[int] = ()) -> list[Text]:
        """For each row, going on from what has been `written` so far."""
        texts = [Text(list(written), []) for _ in state.tokens]
        going = dict(enumerate(texts))
        while True:
            for row, text in going.items():
                text.steps.append(self.likeliest(state, len(text.tokens), row))
                text.tokens.append(int(text.steps[-1][0][0]))
            if not (going := {row: text for row, text in going.items() if not self._rules.is_over(text.tokens)}):
                return texts
            state = self.advance(state, np.array([text.tokens[-1] for text in texts]))

    def follow(self, state: State, path: Array) -> Iterator[State]:
        """The state before each token of a path that it is made to take."""
        yield state
        for tokens in path.T[:-1]:
            yield (state := self.advance(state, tokens))
