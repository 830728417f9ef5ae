"""The load that a user runs a model under, which is the one that is timed and judged."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import onnx_ir as ir

from onnxhone.errors import OnnxhoneError
from onnxhone.measure.reference import Reference, as_arrays
from onnxhone.measure.variations import own_part
from onnxhone.model.tensors import Array
from onnxhone.samples.feeds import Feed, Outputs, Run, Sample
from onnxhone.samples.pool import filled
from onnxhone.samples.resized import padded_batch

_TYPICAL_AMONG = 9


def _size(feed: Feed) -> int:
    return sum(array.size for array in feed.values())


class _Batch:
    """Runs once for all of its rows, and holds the outputs only until each has been read."""

    def __init__(self, load: "Load", reference: Reference, places: Sequence[int]) -> None:
        self._load, self._reference, self._places = load, reference, places
        self._lock, self._held = threading.Lock(), dict[Run, tuple[Outputs | None, set[int]]]()

    def _outputs(self, run: Run, row: int) -> Outputs | None:
        with self._lock:
            if run not in self._held:
                feed = self._load.stacked([self._reference.samples[place] for place in self._places])
                self._held = {run: (None if feed is None else run(feed), set(range(len(self._places))))}
            outputs, unread = self._held[run]
            unread.discard(row)
            self._held = self._held if unread else {}
        return outputs

    def row(self, row: int, run: Run) -> list[Array]:
        load, place, outputs = self._load, self._places[row], self._outputs(run, row)
        sample, shapes = self._reference.samples[place], [array.shape for array in self._reference.expected(place)]
        # Where samples repeat to fill the batch, every other one is read at its last row.
        at = row + row % 2 * (load.batch - 1 - row) // len(self._places) * len(self._places)
        if outputs is None and not row and (copies := load.stacked([sample])) is not None:
            outputs, at = run(copies), load.batch - 1  # They differ in size, so one stands for all of its own size.
        alone = as_arrays(run(sample.read())) if outputs is None or load.pooled else []
        if outputs is None:
            return alone
        own = own_part({}, at, load.batch, shapes, lambda _: outputs)
        return [alone[index] if index in load.pooled else array for index, array in enumerate(own)]


@dataclass(frozen=True)
class Load:
    threads: int = 1
    batch: int = 1  # Samples at a time.
    model: ir.Model | None = None  # Whose inputs say how they are stacked.
    pooled: frozenset[int] = frozenset()  # The outputs in which a batch's samples cannot be told apart.

    def stacked(self, samples: Sequence[Sample]) -> Feed | None:
        assert self.model is not None
        return padded_batch(self.model, filled([sample.read() for sample in samples], self.batch))

    def feed(self, samples: Sequence[Sample]) -> Feed:
        """To time on: a batch of the first samples, or else of the one of median size."""
        if self.batch > 1 and (batch := self.stacked(samples[: self.batch])) is not None:
            return batch
        by_size = sorted(samples[:_TYPICAL_AMONG], key=lambda sample: _size(sample.read()))
        typical = by_size[len(by_size) // 2]
        if (feed := self.stacked([typical]) if self.batch > 1 else typical.read()) is None:
            raise OnnxhoneError(
                f"the model takes no batch of {self.batch}: no input has a dynamic batch axis",
                "leave out --batch-size, or make that axis dynamic with -1 in --input-shapes",
            )
        return feed

    def applied(self, reference: Reference) -> Reference:
        """The same answers, which a variant now has to give in batches. There its rows share their scales."""
        if self.batch == 1:
            return reference
        places = range(len(reference.samples))
        groups = (places[start : start + self.batch] for start in places[:: self.batch])
        batches = ((_Batch(self, reference, group), group) for group in groups)
        return replace(reference, detours=[partial(each.row, row) for each, own in batches for row in range(len(own))])
