"""Which of a model's classes a label means."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from onnxhone.errors import OnnxhoneError
from onnxhone.samples.pool import some


def _key(name: str) -> str:
    return " ".join(name.replace("_", " ").replace("-", " ").casefold().split())


def by_name(labels: Iterable[str], names: Mapping[int, str]) -> dict[str, set[int]]:
    """Of those that match. A class may list synonyms between commas, and two may share a name."""
    whole, synonyms = defaultdict(set), defaultdict(set)
    for index, name in names.items():
        whole[_key(name)].add(index)
        for synonym in name.split(","):
            synonyms[_key(synonym)].add(index)
    return {label: found for label in labels if (found := whole.get(_key(label)) or synonyms.get(_key(label)))}


def no_class(labels: Iterable[str], names: Mapping[int, str], count: int, hint: str) -> OnnxhoneError:
    known = f"are {some(list(map(repr, names.values())))}" if names else f"have no names, only 0 to {count - 1}"
    return OnnxhoneError(
        f"these labels match no class of the model: {some(sorted(map(repr, labels)))}. Its classes {known}", hint
    )
