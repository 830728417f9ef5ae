"""A model's tokenizer: finding its files, and laying its tokens out as the model takes them."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onnxhone.errors import OnnxhoneError
from onnxhone.model.io import hub
from onnxhone.samples.feeds import Feed
from onnxhone.samples.processors import MODEL_CONFIG, Files, Processor, companions, settings_in

TOKENIZER, SETTINGS = "tokenizer.json", "tokenizer_config.json"
LONGEST = 512  # Tokens, where the input leaves the length open. Most encoders have no more positions.
_VOCABULARIES = ("vocab.txt", "vocab.json", "spiece.model", "sentencepiece.bpe.model", "tokenizer.model", "spm.model")
_VOCABULARY_PARTS = ("merges.txt", "bpe.codes", "source.spm", "target.spm", "added_tokens.json")
_PAD_TOKENS = ("[PAD]", "<pad>", "<|pad|>", "<|endoftext|>", "</s>")
_HINT = f"give --tokenizer a {TOKENIZER}, its folder, or hf://OWNER/REPO"
# The text encoders that transformers numbers with `create_position_ids_from_input_ids`.
_COUNT_FROM_PADDING = {
    *(
        "roberta",
        "roberta-prelayernorm",
        "xlm-roberta",
        "xlm-roberta-xl",
        "camembert",
        "xmod",
        "ibert",
        "data2vec-text",
    ),
    *("mpnet", "longformer", "luke", "esm", "lilt", "layoutlmv3", "markuplm", "bridgetower"),
    *("altclip", "altclip_text_model", "clap", "clap_text_model"),
}
# These take a text's vector from the last position, and were trained on texts padded to one length, without a mask.
_READ_PADDING = {"siglip", "siglip_text_model", "siglip2", "siglip2_text_model"}
_SIGLIP_LENGTH = 64


class Encoding(NamedTuple):
    ids: list[int]
    types: list[int]


def _files_near(location: hub.Location | None, whole: Files) -> Files:
    files = whole or companions(location, _VOCABULARIES)
    files |= companions(location, [SETTINGS])
    if not files:
        return {}
    return files | companions(
        location,
        ["special_tokens_map.json", "chat_template.jinja", MODEL_CONFIG, *(() if whole else _VOCABULARY_PARTS)],
    )


def tokenizer_files(given: hub.Location | None, model: hub.Location | None) -> Files:
    """The tokenizer's files, the chief one first. Empty if there is no tokenizer."""
    if given is None:
        return _files_near(model, companions(model, [TOKENIZER]))
    location = given if hub.is_on_hub(given) else Path(given).expanduser()
    if location.is_dir() if isinstance(location, Path) else not str(location).endswith(".json"):
        location = f"{str(location).rstrip('/')}/{TOKENIZER}"
        if not (files := _files_near(location, companions(location, [TOKENIZER]))):
            raise OnnxhoneError(f"{location} does not exist", _HINT)
        return files
    if not (path := hub.local_path(location)).is_file():
        raise OnnxhoneError(f"{given} does not exist", _HINT)
    return _files_near(location, {TOKENIZER: path})


class Tokenizer:
    def __init__(
        self, given: hub.Location | None, model: hub.Location | None, length: int | None, roles: Collection[str | None]
    ) -> None:
        """`length` is what the model fixes, and `roles` are those of its inputs."""
        if not (files := tokenizer_files(given, model)):
            raise OnnxhoneError(f"text needs a tokenizer, and there is no {TOKENIZER} beside the model", _HINT)
        stored = settings_in(files[TOKENIZER]) if TOKENIZER in files else {}
        self._processor = processor = Processor("text", files, _HINT)
        config = settings_in(found) if (found := (companions(model, [MODEL_CONFIG]) or files).get(MODEL_CONFIG)) else {}
        family = config.get("model_type")
        self._reads_padding = family in _READ_PADDING
        if self._reads_padding:
            length = length or (config.get("text_config") or config).get("max_position_embeddings", _SIGLIP_LENGTH)
        # transformers pads and cuts only when told to, so what tokenizer.json asks of every call is passed on.
        padding, truncation = stored.get("padding") or {}, stored.get("truncation") or {}
        fixed = padding["strategy"].get("Fixed") if isinstance(padding.get("strategy"), dict) else None
        limits = LONGEST, processor.facts["model_max_length"], truncation.get("max_length")
        self._longest = length or max(int(min(filter(None, limits))), 0 if truncation else fixed or 0)
        self._shortest = length or fixed or 0
        self._multiple = 1 if length else padding.get("pad_to_multiple_of") or 1
        self._pads_left = processor.facts["padding_side"] == "left"
        start, *pads = processor.ask("token_ids", "list the tokens", ["<s>", *_PAD_TOKENS])
        ids = processor.facts["pad_token_id"], padding.get("pad_id"), *pads, 0
        self._pad_id = next(found for found in ids if found is not None)
        self._first_position = 0
        if "positions" in roles:
            is_like_roberta = (start, self._pad_id) == (0, 1) and "past" not in roles  # Its vocabulary begins so.
            if family in _COUNT_FROM_PADDING if family else is_like_roberta:
                self._first_position = self._pad_id + 1
        self.description = f"{given or f'the {next(iter(files))} that comes with the model'}, {self._layout()}"

    def _layout(self) -> str:
        padded = "padded on the left" if self._pads_left else "padded"
        if self._shortest == self._longest:
            length = f"{padded} or cut to {self._longest} tokens"
        else:
            length = f"up to {self._longest} tokens" + (f", {padded} to {self._shortest}" if self._shortest else "")
        return length + (f", with positions from {self._first_position} as in RoBERTa" if self._first_position else "")

    def encode(self, texts: Sequence[str], label: str) -> Encoding:
        return Encoding(*self._processor.ask("tokenize", f"tokenize {label}", tuple(texts), self._longest))

    def offsets(self, texts: Sequence[str], label: str) -> list[tuple[int, int]]:
        """Each token's place in its text."""
        return list(self._processor.ask("offsets", f"find the tokens of {label}", tuple(texts), self._longest))

    def padded(self, encodings: Sequence[Encoding]) -> Feed:
        """One batch, with an array for each of the roles in TOKEN_ROLES."""
        length = max(self._shortest, *(len(encoding.ids) for encoding in encodings))
        shape = len(encodings), length + -length % self._multiple
        ids, types, mask = np.full(shape, self._pad_id), np.zeros(shape, int), np.zeros(shape, int)
        for row, encoding in enumerate(encodings):
            real = slice(-len(encoding.ids), None) if self._pads_left else slice(len(encoding.ids))
            ids[row, real], types[row, real], mask[row, real] = encoding.ids, encoding.types, 1
        mask |= self._reads_padding
        places = np.broadcast_to(np.arange(shape[1]), shape)
        if self._first_position:
            positions = mask.cumsum(1) * mask + self._pad_id
        else:
            positions = (places - mask.argmax(1, keepdims=True)).clip(0)  # From each row's first token.
        return {"ids": ids, "types": types, "mask": mask, "positions": positions, "cache_positions": places}
