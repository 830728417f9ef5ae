"""What the original writes from each prompt, worked out when it is first needed and then kept."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from onnxhone.errors import OnnxhoneError
from onnxhone.model.tensors import Array
from onnxhone.precision.weights.once import Once
from onnxhone.samples.arrays.stored import keep_feed
from onnxhone.samples.feeds import Feed, Outputs, Sample
from onnxhone.targets.ort import RuntimeFailure
from onnxhone.whole.generation.loop import Loop, Text
from onnxhone.whole.generation.prompts import Prompt, Prompter
from onnxhone.whole.generation.readings import run_outputs

_LANES, _ROWS = 4, 8  # Neighbouring samples go to different batches, which can then run side by side.
AT_ONCE = _LANES * _ROWS
_MOST_TOKENS = 768  # In a batch's prompts, each of which gets logits for the whole vocabulary.
_ROUNDING = 2e-3  # In logits.

MakeFeed = Callable[[Feed, Array, Array], Feed]


def key_of(feed: Feed) -> bytes:
    digest = hashlib.sha256()
    for name in sorted(feed):
        digest.update(f"{name}{feed[name].shape}".encode() + feed[name].tobytes())
    return digest.digest()


class _Path(NamedTuple):
    start: Array
    tokens: Array


class Paths:
    def __init__(self, loop: Loop, prompter: Prompter, make_feed: MakeFeed, in_batches: bool) -> None:
        """A step takes hardly longer for several prompts than for one, so a decoder alone writes them `in_batches`."""
        self._loop, self._prompter, self._make_feed, self._in_batches = loop, prompter, make_feed, in_batches
        self._once = Once()
        self._answers: dict[bytes, Callable[[], Feed]] = {}
        self._reads: dict[Callable[[], Feed], Callable[[], Feed]] = {}

    def readers(self, samples: Sequence[Sample]) -> list[Callable[[], Feed]]:
        """For each sample of a prompt, what gives its feed with the path."""
        new = [sample for sample in samples if sample.read not in self._reads]
        lanes = (
            new[start : start + AT_ONCE][lane::_LANES]
            for start in range(0, len(new), AT_ONCE)
            for lane in range(_LANES)
        )
        for group in lanes if self._in_batches else ([sample] for sample in new):
            self._reads |= {sample.read: partial(self._read, group, row) for row, sample in enumerate(group)}
        return [self._reads[sample.read] for sample in samples]

    def answers(self, feed: Feed) -> Outputs | None:
        """Those that the original gave while it wrote this feed's path."""
        known = self._answers.get(key_of(feed))
        return None if known is None else list(known().values())

    def _prompt(self, sample: Sample) -> Prompt:
        return self._prompter.prompt(sample.read(), sample.label)

    def _read(self, group: Sequence[Sample], row: int) -> Feed:
        path = self._once(group[0].read, lambda: self._write(list(map(self._prompt, group))))[row]
        return self._make_feed(self._prompt(group[row]).encoded if self._prompter.has_encoder else {}, *path)

    def _alone(self, prompt: Prompt) -> tuple[Array, Text]:
        try:
            context = self._loop.encode(prompt.encoded)
            start = self._loop.opening(context) if prompt.tokens is None else prompt.tokens
            return start, self._loop.write(self._loop.begin(context, start))[0]
        except RuntimeFailure as failure:
            cause = f"the original does not take the samples. {failure.cause}"
            raise OnnxhoneError(cause, "check that it is a model that writes text, with dynamic lengths") from None

    def _together(self, starts: Sequence[Array]) -> list[tuple[Array, Text]] | None:
        """None unless the most padded row ends with the logits that it has alone."""
        longest, shortest = max(start.size for start in starts), int(np.argmin([start.size for start in starts]))
        tokens, mask = (
            np.vstack([np.pad(row, ((0, 0), (longest - row.size, 0))) for row in rows])
            for rows in (starts, map(np.ones_like, starts))
        )
        if len(starts) > 1 and tokens.size <= _MOST_TOKENS:
            with suppress(RuntimeFailure):
                texts = self._loop.write(self._loop.begin({}, tokens, mask))
                whole = np.array([[*starts[shortest][0], *texts[shortest].tokens[:-1]]])
                alone = self._loop.likeliest(self._loop.begin({}, whole), len(texts[shortest].tokens) - 1, 0)[1]
                if np.allclose(alone, texts[shortest].steps[-1][1], rtol=_ROUNDING / 100, atol=_ROUNDING):
                    return list(zip(starts, texts, strict=True))
            self._in_batches = False
        return None

    def _write(self, prompts: Sequence[Prompt]) -> list[_Path]:
        starts = [prompt.tokens for prompt in prompts if prompt.tokens is not None]
        written, paths = (self._in_batches and self._together(starts)) or map(self._alone, prompts), []
        for prompt, (start, text) in zip(prompts, written, strict=True):
            paths.append(_Path(start, np.array([text.tokens])))
            answers = {str(place): array for place, array in enumerate(run_outputs(text.steps, text.tokens))}
            self._answers[key_of(self._make_feed(prompt.encoded, *paths[-1]))] = keep_feed(answers)
        return paths
