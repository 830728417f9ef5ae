"""Whether a search by embeddings would find the same samples."""

from collections.abc import Sequence

import numpy as np

from onnxhone.measure.reference import Reference
from onnxhone.measure.roles import Role
from onnxhone.model.tensors import Array

NEAREST = 5
_FEWEST_SAMPLES = 4 * NEAREST


def _pooled(embeddings: Array) -> Array:
    """One vector for a sample: the mean over its tokens."""
    return np.asarray(embeddings.reshape(-1, embeddings.shape[-1]).mean(0, dtype=np.float32))


def _nearest(vectors: Array) -> Array:
    units = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)
    likeness = units @ units.T
    np.fill_diagonal(likeness, -np.inf)
    return np.argsort(-likeness, axis=1, kind="stable")[:, :NEAREST]


class Neighbours:
    """Collects the vectors of the first output that is an embedding."""

    def __init__(self, reference: Reference, roles: Sequence[Role]) -> None:
        self._reference = reference
        self._output = next((role.outputs[0] for role in roles if role.task == "embed"), None)
        self._pairs: dict[int, tuple[Array, Array]] = {}

    def watch(self, index: int, got: list[Array]) -> None:
        if self._output is not None and got[self._output].size and got[self._output].ndim:
            expected = self._reference.answers[index][self._output].numpy()
            self._pairs[index] = _pooled(expected), _pooled(got[self._output])

    def kept(self) -> float | None:
        """Of each sample's nearest ones by the original's vectors, the share that the variant's find too."""
        pairs = [pair for _, pair in sorted(self._pairs.items())]
        if len(pairs) < _FEWEST_SAMPLES or len({vector.shape for pair in pairs for vector in pair}) > 1:
            return None
        ours, theirs = (_nearest(np.stack(side)) for side in zip(*pairs, strict=True))
        return float((ours[:, :, None] == theirs[:, None]).any(2).mean())
