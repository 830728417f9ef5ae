"""A decoder's later step, made from a sample whose cache is empty. Most of its runs are such steps."""

import re

import numpy as np
import onnx_ir as ir

from onnxhone.model.graph import name_of
from onnxhone.samples.feeds import Feed, Run
from onnxhone.samples.inputs import TOKEN_ROLES, inputs_of

_PREFIX = re.compile(r"^(past|present)(_key_values?|_values?(?=\.))?", re.IGNORECASE)


def cache_slot(name: str) -> str | None:
    """What an input of the cache has in common with the output that fills it. None for any other name."""
    return _PREFIX.sub("", name) if _PREFIX.match(name) else None


def later_step(model: ir.Model, original: Run, feed: Feed) -> Feed | None:
    """The last token, with what the original caches of those before it. None if the model keeps no cache."""
    inputs = {name: spec for name, spec in inputs_of(model).items() if name in feed}
    names = (name_of(value) for value in model.graph.outputs)
    presents = {slot: index for index, name in enumerate(names) if (slot := cache_slot(name)) is not None}
    sources = {name: presents.get(cache_slot(name) or "") for name, spec in inputs.items() if spec.cache_axis}
    tokens = [name for name, spec in inputs.items() if spec.role in TOKEN_ROLES and feed[name].ndim]
    if not sources or None in sources.values() or any(feed[name].size for name in sources):
        return None
    if not tokens or min(feed[name].shape[-1] for name in tokens) < 2:
        return None
    cached = original(feed | {name: feed[name][..., :-1].copy() for name in tokens})
    step = {name: feed[name][..., -1:].copy() for name in tokens if inputs[name].role != "mask"}
    switches = {name: np.ones_like(feed[name]) for name, spec in inputs.items() if spec.role == "cache_switch"}
    return feed | step | switches | {name: cached[index] for name, index in sources.items() if index is not None}
