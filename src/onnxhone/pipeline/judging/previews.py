"""A few pictures as the model sees them, since wrong preprocessing misleads the original too, and so passes."""

from collections.abc import Sequence

import numpy as np

from onnxhone.measure.roles import Role
from onnxhone.model.tensors import Array
from onnxhone.pipeline.judging.judge import Judge
from onnxhone.pipeline.results import Preview

_PREVIEWS = 6


def confidence(roles: Sequence[Role], outputs: Sequence[Array]) -> str:
    """Of the first output that shows any, or else nothing."""
    with np.errstate(all="ignore"):
        shown = (role for role in roles if not role.is_second and (role.where is None or role.answer(outputs).size))
        return next(filter(None, (role.reading.confidence(role.answer(outputs), role.names) for role in shown)), "")


def previews(judge: Judge) -> list[Preview]:
    held_out = judge.dataset.held_out
    reference = judge.held_out if any(sample.picture for sample in held_out) and not judge.subject.run.failure else None
    held_out = reference.samples if reference else held_out
    pictures = [(index, sample.picture) for index, sample in enumerate(held_out) if sample.picture][:_PREVIEWS]
    return [
        Preview(
            held_out[index].label,
            confidence(judge.all_roles, reference.expected(index)) if reference else "",
            picture(),
        )
        for index, picture in pictures
    ]
