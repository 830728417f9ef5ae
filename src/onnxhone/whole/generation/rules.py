"""How the next token is picked: greedily, within what the model's generation_config.json allows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxhone.errors import OnnxhoneError
from onnxhone.model.tensors import Array

GENERATION_CONFIG = "generation_config.json"

_MOST_CONTINUING, _MOST_ANSWERING = 32, 128  # New tokens: after a prompt, and from an encoder. More only take time.
_BARRED = -1e30  # Finite, so that two of them can be compared.
_CIRCLE = 6  # Tokens.
_POSITIONS = ("max_target_positions", "max_position_embeddings", "n_positions", "max_seq_len")


def _tokens(value: Any) -> list[int]:
    return [] if value is None else list(map(int, value)) if isinstance(value, list) else [int(value)]


def repeats(tokens: Sequence[int], length: int) -> list[bool]:
    """For each token, whether it ends a run of this length that came before."""
    runs = [tuple(tokens[max(end - length, 0) : end]) for end in range(1, len(tokens) + 1)]
    return [run in runs[:at] for at, run in enumerate(runs)]


def _whisper_opening(config: Mapping[str, Any]) -> list[list[int]]:
    """The language, which the model may have to detect, then the task, and that there are no timestamps."""
    languages, forced = config.get("lang_to_id") or {}, dict(config.get("forced_decoder_ids") or [])
    last = _tokens(config.get("no_timestamps_token_id")) * (not config.get("return_timestamps"))
    if languages and config.get("is_multilingual", True):
        given = languages.get(f"<|{str(config.get('language')).strip('<|>')}|>") or forced.get(1)
        task = config.get("task_to_id", {}).get(config.get("task") or (None if 2 in forced else "transcribe"))
        forced |= {1: given or list(languages.values()), 2: task or forced.get(2)}
    opening = [tokens for _, value in sorted(forced.items()) if (tokens := _tokens(value))]
    return opening + [last] * (bool(last) and last not in opening)


@dataclass(frozen=True)
class Rules:
    opening: Sequence[Sequence[int]]  # What an encoder's decoder starts with: for each place, the tokens it may hold.
    ends: frozenset[int]
    most: int  # New tokens.
    room: int | None  # Positions that the decoder has.
    fewest: int = 0
    least_length: int = 0
    barred: Sequence[int] = ()
    barred_first: Sequence[int] = ()
    bad_phrases: Sequence[Sequence[int]] = ()
    penalty: float = 1.0  # For a token that came before.
    unrepeatable: int = 0  # The length of runs that may come only once.
    samples: bool = False  # Whether the model is meant to draw its tokens by chance.

    @classmethod
    def of(cls, model: Mapping[str, Any], generation: Mapping[str, Any], has_encoder: bool) -> "Rules":
        """From the two configs. Older models keep these settings in the first."""
        inner = next((each for key in ("decoder", "text_config") if isinstance(each := model.get(key), dict)), {})
        config = {
            key: value for layer in (inner, model, generation) for key, value in layer.items() if value is not None
        }
        try:
            return cls._read(config, generation, has_encoder)
        except (TypeError, ValueError, AttributeError) as error:
            raise OnnxhoneError(f"cannot follow the model's {GENERATION_CONFIG}: {error}", "repair it") from None

    @classmethod
    def _read(cls, config: Mapping[str, Any], generation: Mapping[str, Any], has_encoder: bool) -> "Rules":
        opening = []
        if has_encoder:
            if not (start := _tokens(config.get("decoder_start_token_id", config.get("bos_token_id")))):
                raise ValueError("it has no decoder_start_token_id")
            opening = [
                start[:1],
                *(_whisper_opening(config) or filter(None, [_tokens(config.get("forced_bos_token_id"))])),
            ]
        room = next((int(config[key]) for key in _POSITIONS if key in config), None)
        # A decoder's max_length counts its prompt, so it says nothing of how much follows.
        lengths = (generation.get("max_length"), room) if has_encoder else ()
        limits = [config.get("max_new_tokens"), *(length - len(opening) for length in lengths if length)]
        limits += [_MOST_ANSWERING] if has_encoder else [_MOST_CONTINUING, room and room // 2]
        return cls(
            opening,
            frozenset(_tokens(config.get("eos_token_id"))),
            max(int(min(filter(None, limits))), 1),
            room,
            int(config.get("min_new_tokens", 0)),
            int(config.get("min_length", 0)),
            _tokens(config.get("suppress_tokens")),
            _tokens(config.get("begin_suppress_tokens")),
            [_tokens(phrase) for phrase in config.get("bad_words_ids", [])],
            float(config.get("repetition_penalty", 1)),
            int(config.get("no_repeat_ngram_size", 0)),
            bool(config.get("do_sample")),
        )

    def is_over(self, written: Sequence[int]) -> bool:
        """Left to itself, a greedy decoder often goes in circles, which show nothing more."""
        is_circling = not self.opening and repeats(written, _CIRCLE)[-1]
        return written[-1] in self.ends or len(written) >= self.most or is_circling

    def _barred(self, tokens: Sequence[int], written: int) -> list[int]:
        size = self.unrepeatable
        runs = [tokens[start : start + size] for start in range(len(tokens) - size + 1)] if size else []
        phrases = (
            each for each in (*self.bad_phrases, *runs) if list(each[:-1]) == tokens[len(tokens) - len(each) + 1 :]
        )
        is_early = written < self.fewest or len(tokens) < self.least_length
        return [
            *self.barred,
            *(() if written else self.barred_first),
            *(self.ends if is_early else ()),
            *(phrase[-1] for phrase in phrases),
        ]

    def scores(self, logits: Array, tokens: Sequence[int], written: int) -> Array:
        """For the pick after these tokens, of which the model has `written` the last."""
        scores = logits.astype(np.float32)
        if self.penalty != 1:
            seen = np.unique(tokens)
            scores[seen] = np.where(scores[seen] < 0, scores[seen] * self.penalty, scores[seen] / self.penalty)
        scores[[token for token in self._barred(tokens, written) if 0 <= token < len(scores)]] = _BARRED
        return scores
