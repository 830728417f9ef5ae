"""One streaming pass over the samples, which holds only a part of the model's weights at a time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxhone import progress
from onnxhone.measure.parallel import in_parallel
from onnxhone.measure.reference import Reference, as_arrays, keep
from onnxhone.model.graph import name_of, weight_bytes
from onnxhone.model.tensors import Array, store
from onnxhone.precision.calibrate.statistics import Moments, Range, Statistics, draw_rows, moments_key, range_of
from onnxhone.precision.graph.layers import Layer, find_layers
from onnxhone.precision.graph.stages import Stage, Tensors, split
from onnxhone.samples.feeds import Sample
from onnxhone.targets.ort import OnnxRuntime, Session

_ROWS_A_WEIGHT = 5  # Rows to draw for each weight in a span.
_FEWEST_ROWS = 1024  # Fewer are quicker, and fit GPTQ to chance.
_PHASES, _SMALL_PHASE_BYTES = 8, 12 * 2**20  # More hold fewer weights at once, and park more on disk.


@dataclass(frozen=True)
class Watchlist:
    ranges: Mapping[str, int | None]  # Tensors, each with its channel axis.
    layers: Sequence[Layer] = ()  # Whose moments are wanted.
    longest_span: int = 0
    histograms: bool = False


class _Observation(NamedTuple):
    ranges: dict[str, Range]
    rows: dict[str, tuple[Array, float]]
    carried: Tensors  # For the next phase.


def _phases(stages: Sequence[Stage]) -> list[list[Stage]]:
    """Runs of stages that are loaded together. All the samples go through one before the next is loaded."""
    sizes = [weight_bytes(stage.model.graph) for stage in stages]
    phases: list[list[Stage]] = []
    room = 0
    for stage, size in zip(stages, sizes, strict=True):
        if size > room or not phases:
            phases.append([])
            room = max(sum(sizes) // _PHASES, _SMALL_PHASE_BYTES)
        phases[-1].append(stage)
        room -= size
    return phases


def _parked(tensors: Tensors) -> Tensors:
    """With the large ones on disk, so that memory does not grow with the samples."""
    numeric = {
        name: array for name, array in tensors.items() if isinstance(array, np.ndarray) and array.dtype.kind != "O"
    }
    return tensors | {name: store(np.array(array)) for name, array in numeric.items()}


def _fetched(tensors: Tensors) -> Tensors:
    return {name: item.numpy() if hasattr(item, "numpy") else item for name, item in tensors.items()}


def _answer(parked: Any) -> ir.TensorProtocol:
    return parked if hasattr(parked, "numpy") else keep(as_arrays([parked]))[0]


class _Pass:
    def __init__(self, watch: Watchlist, samples: Sequence[Sample], ort: OnnxRuntime) -> None:
        self.watch, self.samples, self.ort, self.statistics = watch, samples, ort, Statistics()
        self.layers = {moments_key(layer): layer for layer in watch.layers}
        for key, layer in self.layers.items():
            self.statistics.moments[key] = Moments.empty(layer.groups, layer.weight.depth, watch.longest_span)

    def _note(self, tensors: Tensors, found: _Observation, rng: np.random.Generator) -> Tensors:
        for name in tensors.keys() & self.watch.ranges.keys():
            found.ranges[name] = range_of(tensors[name], self.watch.ranges[name], self.watch.histograms)
        for key, layer in self.layers.items():
            if (tensor := tensors.get(name_of(layer.data))) is not None and tensor.size:
                wanted = max(_ROWS_A_WEIGHT * self.statistics.moments[key].gram.shape[2], _FEWEST_ROWS)
                found.rows[key] = draw_rows(layer, tensor, -(-wanted // len(self.samples)), rng)
        return tensors

    def _observe(self, loaded: Mapping[Stage, Session], before: list[Tensors], index: int) -> _Observation:
        found, rng = _Observation({}, {}, {}), np.random.default_rng(index)
        tensors = _fetched(before[index]) if before else self._note(self.samples[index].read(), found, rng)
        for stage, session in loaded.items():
            tensors = stage.carry(tensors, self._note(stage.named(session.run(stage.feed(tensors))), found, rng))
        return found._replace(carried=tensors)

    def through(self, phase: Sequence[Stage], before: list[Tensors]) -> Iterator[Tensors]:
        """What each sample carries on to the next phase."""
        loaded = {stage: Session(stage.model, self.ort, threads=1, frugal=True) for stage in phase}
        ranges, moments, count = self.statistics.ranges, self.statistics.moments, len(self.samples)
        filled: dict[str, Moments] = {}
        for seen, found in enumerate(in_parallel(partial(self._observe, loaded, before), range(count))):
            for name, extent in found.ranges.items():
                if ranges.setdefault(name, extent) is not extent:
                    ranges[name].merge(extent, seen)
            for key, (rows, share) in found.rows.items():
                filled[key] = moments[key]
                moments[key].add(rows, share / count)
            yield found.carried
        for _ in in_parallel(Moments.finish, filled.values()):
            pass


def gather(
    model: ir.Model, ort: OnnxRuntime, watch: Watchlist, samples: Sequence[Sample], keep_answers: bool
) -> tuple[Statistics, Reference]:
    """The statistics, and the model's answers on the same samples."""
    run = _Pass(watch, samples, ort)
    watched = {*watch.ranges, *(name_of(layer.data) for layer in watch.layers)}
    phases = _phases(split(model, find_layers(model), watched))
    carried: list[Tensors] = []
    for number, phase in enumerate(phases, 1):
        title = "Calibrating" + f", part {number} of {len(phases)}" * (len(phases) > 1)
        results = progress.track(run.through(phase, carried), title, len(samples))
        carried = [_parked(tensors) if keep_answers or phase is not phases[-1] else {} for tensors in results]
    outputs = [name_of(value) for value in model.graph.outputs] if keep_answers else []
    answers = [[_answer(tensors[name]) for name in outputs] for tensors in carried]
    run.statistics.moments = {key: moments for key, moments in run.statistics.moments.items() if moments.rows}
    return run.statistics, Reference(samples, answers)
