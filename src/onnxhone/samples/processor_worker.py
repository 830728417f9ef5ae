"""The program that runs `transformers` for processors.py. It imports nothing of onnxhone, to start sooner."""

import inspect
import os
import pickle
import sys
import threading
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

IDLE_SECONDS = 60  # Then it gives back its memory. No request depends on an earlier one, so the next starts another.


def _tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    if not (folder / "tokenizer.json").exists():
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if not (folder / "tokenizer_config.json").exists():  # A class's defaults would overrule what the file says.
        return PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception:  # Its class is unnamed, the repository's own, or newer than the library. The file needs none.
        return PreTrainedTokenizerFast.from_pretrained(folder)


@lru_cache(8)
def _load(kind: str, folder: Path, changes: bytes) -> Any:
    if kind == "text":
        return _tokenizer(folder)
    from transformers import AutoFeatureExtractor, ViTConfig

    # Under its short name, some versions of the library withhold it for want of torchvision, which it can do without.
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    auto: Any = AutoFeatureExtractor if kind == "audio" else AutoImageProcessor
    family = {"config": ViTConfig()} if kind == "plain image" else {}
    return auto.from_pretrained(folder, trust_remote_code=False, **family, **pickle.loads(changes))


def _describe(processor: Any) -> dict[str, Any]:
    facts: dict[str, Any] = {"class": type(processor).__name__.removesuffix("Pil").removesuffix("Fast")}
    for name in ("size", "crop_size", "pad_size"):
        if size := getattr(processor, name, None):
            facts[name] = size if isinstance(size, int | list | tuple) else dict(size)
    for name in (
        *("model_input_names", "sampling_rate", "n_samples", "do_center_crop", "do_pad", "chat_template"),
        *("model_max_length", "padding_side", "pad_token_id", "pad_to_multiple_of"),
    ):
        facts[name] = getattr(processor, name, None)
    return facts


def _token_ids(tokenizer: Any, tokens: list[str]) -> list[int | None]:
    vocabulary = tokenizer.get_vocab()
    return [vocabulary.get(token) for token in tokens]


def _tokenize(tokenizer: Any, texts: tuple[str, ...], longest: int) -> tuple[list[int], list[int]]:
    encoding = tokenizer(*texts, truncation=True, max_length=longest, return_token_type_ids=True)
    return encoding["input_ids"], encoding["token_type_ids"]


def _offsets(tokenizer: Any, texts: tuple[str, ...], longest: int) -> list[tuple[int, int]]:
    return list(tokenizer(*texts, truncation=True, max_length=longest, return_offsets_mapping=True)["offset_mapping"])


def _chat(tokenizer: Any, text: str) -> list[int]:
    turn = [{"role": "user", "content": text}]
    return list(tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=True)["input_ids"])


def _arrays(features: Any) -> dict[str, Any]:
    import numpy as np

    arrays = {}
    for name, value in features.items():
        try:
            arrays[name] = np.asarray(value)
        except ValueError:  # Of several sizes.
            continue
    return arrays


def _process(processor: Any, images: list[Any]) -> dict[str, Any]:
    return _arrays(processor(images))


def _extract(extractor: Any, waves: list[Any], length: int | None, masked: bool) -> dict[str, Any]:
    options: dict[str, Any] = {"return_attention_mask": True} if masked else {}
    padding = inspect.signature(extractor.__call__).parameters.get("padding")
    if padding is not None and not padding.default:  # The others pad to a length of their own.
        options |= {"padding": "max_length", "max_length": length, "truncation": True} if length else {"padding": True}
    return _arrays(extractor(waves, sampling_rate=extractor.sampling_rate, **options))


_ACTIONS: dict[str, Callable[..., Any]] = {
    "describe": _describe,
    "token_ids": _token_ids,
    "tokenize": _tokenize,
    "offsets": _offsets,
    "chat": _chat,
    "decode": lambda tokenizer, ids: tokenizer.decode(ids, skip_special_tokens=True),
    "process": _process,
    "extract": _extract,
}


def main() -> None:
    for name in sys.argv[1:]:  # To the import system, None means that it is not installed.
        sys.modules[name] = None  # type: ignore[assignment]
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints stays out of the replies.
    while True:
        (idle := threading.Timer(IDLE_SECONDS, os._exit, [0])).start()
        try:
            source, action, arguments = pickle.load(sys.stdin.buffer)
        except EOFError:
            os._exit(0)
        finally:
            idle.cancel()
        try:
            reply: tuple[str | None, Any] = None, _ACTIONS[action](_load(*source), *arguments)
        except Exception as error:
            reply = str(error).strip() or type(error).__name__, None
        pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()


if __name__ == "__main__":
    main()
