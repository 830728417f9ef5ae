"""Each layer's effect on the model's outputs, measured by changing it and rerunning only what follows."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import accumulate

import onnx_ir as ir

from onnxhone import progress
from onnxhone.measure.parallel import in_parallel
from onnxhone.measure.reference import Reference, as_arrays
from onnxhone.measure.roles import Role
from onnxhone.measure.score import Score
from onnxhone.measure.tally import Tally
from onnxhone.model.graph import name_of
from onnxhone.precision.calibrate.smoothquant import share_of_weights
from onnxhone.precision.calibrate.statistics import Statistics
from onnxhone.precision.graph.layers import Layer, key_of
from onnxhone.precision.graph.stages import Tensors, split
from onnxhone.precision.plan import INT8_WEIGHTS, Form, Forms
from onnxhone.precision.search.candidates import Unit
from onnxhone.precision.search.choice import Choice, forms_of
from onnxhone.precision.search.effort import Effort
from onnxhone.targets.ort import OnnxRuntime, RuntimeFailure, Session

Apply = Callable[[ir.Model, Forms], ir.Model]

_BRANCHING = (
    6  # The parts of a harmful group. More cost trials where one layer is at fault, and save them where all are.
)
_STORED_OVER_KERNEL = 0.25  # The squared error of weights within 127, over that of weights within 64.
_UNMEASURED = 1e-12  # Optimism: a form is measured only once it is chosen.


class Sensitivity:
    def __init__(
        self,
        model: ir.Model,
        layers: dict[str, Layer],
        apply: Apply,
        reference: Reference,
        roles: Sequence[Role],
        statistics: Statistics,
        effort: Effort,
        ort: OnnxRuntime,
    ) -> None:
        self._apply, self._reference, self._roles, self._effort = apply, reference, roles, effort
        self._share_of_weights = cache(partial(share_of_weights, statistics=statistics))
        self._outputs = [name_of(value) for value in model.graph.outputs]
        self._stages, self._ort = split(model, layers), ort
        self._sessions = [Session(stage.model, ort, threads=1) for stage in self._stages]
        own = [sum(effort.layer_seconds.get(key, 0) for key in stage.keys) for stage in self._stages]
        self._seconds_from = list(accumulate(reversed(own)))[::-1]
        self.measured: dict[Unit, dict[Form, float]] = {}

    def error(self, unit: Unit, form: Form) -> float:
        """As measured, or else scaled from the unit's nearest measured form."""
        known = self.measured.get(unit)
        if not known or not form.noise:
            return form.noise * _UNMEASURED
        nearest = min(known, key=lambda other: (other != form, abs(math.log(other.noise / form.noise))))
        plain = unit.candidates[0]
        if nearest.is_integer and not form.is_integer and plain in known:
            share = self._share_of_weights(unit.layers[0])
            if share is not None:
                return known[plain] * share * _STORED_OVER_KERNEL * form.noise / INT8_WEIGHTS.noise
        return known[nearest] * form.noise / nearest.noise

    def measure(self, choice: Choice, negligible: float) -> bool:
        """Measure the chosen forms that are not known yet and may matter. Says whether there were any."""
        open_ = {
            unit: form
            for unit, form in choice.items()
            if form.noise
            and form not in self.measured.get(unit, ())
            and (unit not in self.measured or self.error(unit, form) > negligible / 8)
        }
        if not open_ or (self.measured and self._effort.is_spent):
            return False
        self._left = dict(open_)
        tensors = [sample.read() for sample in self._reference.samples]
        for index in progress.track(range(len(self._stages)), "Measuring each layer's effect"):
            group = [unit for unit in self._left if unit.key in self._stages[index].keys]
            if self._effort.is_late:
                return False
            if group:
                self._probe(index, tensors, group, negligible)
            if not self._left:
                break
            tensors = list(in_parallel(lambda carried: self._step(index, self._sessions[index], carried), tensors))  # noqa: B023
        for unit, form in self._left.items():  # No output depends on them.
            self.measured.setdefault(unit, {})[form] = 0
        return True

    def _probe(self, index: int, tensors: list[Tensors], group: list[Unit], negligible: float) -> None:
        """A group that does little harm as a whole needs no closer look."""
        error = self._trial(index, tensors, {unit: self._left[unit] for unit in group})
        if len(group) > 1 and error > negligible and not self._effort.is_spent:
            size = -(-len(group) // _BRANCHING)
            for start in range(0, len(group), size):
                self._probe(index, tensors, group[start : start + size], negligible)
            return
        priors = {unit: self.error(unit, self._left[unit]) + 1e-30 for unit in group}
        for unit, prior in priors.items():
            self.measured.setdefault(unit, {})[self._left.pop(unit)] = error * prior / sum(priors.values())

    def _step(self, index: int, session: Session, tensors: Tensors) -> Tensors:
        stage = self._stages[index]
        return stage.carry(tensors, stage.named(session.run(stage.feed(tensors))))

    def _trial(self, index: int, tensors: list[Tensors], choice: Choice) -> float:
        forms = forms_of(choice)
        # Tied layers may lie in earlier stages, which then have to be run again too.
        touched = [
            at
            for at, stage in enumerate(self._stages)
            if any(key_of(node) in stage.keys for unit in choice for node in unit.nodes)
        ]
        first = index if touched[0] == index else 0
        self._effort.spend(self._seconds_from[first] * len(tensors), loads=len(touched) / len(self._stages))

        def tally(sample: int) -> list[Tally]:
            carried = tensors[sample] if first == index else self._reference.samples[sample].read()
            for at in range(first, len(self._stages)):
                carried = self._step(at, changed.get(at) or self._sessions[at], carried)
            return self._reference.tally(self._roles, sample, as_arrays([carried[name] for name in self._outputs]))

        try:
            changed = {at: Session(self._apply(self._stages[at].model, forms), self._ort, threads=1) for at in touched}
            return Score(self._roles, list(in_parallel(tally, range(len(tensors))))).error
        except RuntimeFailure:  # A form that the runtime cannot run is as bad as one that ruins every answer.
            return 1.0
