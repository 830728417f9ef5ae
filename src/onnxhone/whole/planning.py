"""One search for several graphs, which thus share a budget and round each shared weight once.

It runs on the parts joined into one graph. A part that repeats another's layers, as a decoder's later steps do, stays
out of that, and takes over the forms and the rounded weights of its twins.
"""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property

import onnx_ir as ir

from onnxhone.measure.reference import Reference
from onnxhone.model.graph import name_of
from onnxhone.model.tensors import Array
from onnxhone.precision.calibrate.ranges import Grids
from onnxhone.precision.calibrate.statistics import Statistics, moments_key
from onnxhone.precision.emit.apply import apply_forms
from onnxhone.precision.graph.layers import Layer
from onnxhone.precision.integer_planner import IntegerPlanner
from onnxhone.precision.plan import FP32, INT8_WEIGHTS, Form, Forms, Plan
from onnxhone.precision.planning import Request
from onnxhone.precision.replay import hashes_of
from onnxhone.precision.search.candidates import Candidates
from onnxhone.precision.search.trials import Evidence
from onnxhone.precision.weights.store import Rounded, WeightStore
from onnxhone.samples.feeds import Run
from onnxhone.simplify.constants import fingerprint
from onnxhone.targets.ort import OnnxRuntime
from onnxhone.targets.runtimes import Runtime
from onnxhone.whole.assembly import Assembly, Graph
from onnxhone.whole.graphs import part_of

_MOST_SAMPLES = 128  # Each gives many answers.


def _identity(layer: Layer) -> Hashable:
    return layer.kind, layer.is_view, *((fingerprint(each.tensor), each.channel_axes) for each in layer.weights)


def _twins(layers: Mapping[str, Layer], others: Mapping[str, Layer]) -> dict[str, Layer]:
    """For each layer, the last of the others that reads the same weights in the same way."""
    by_identity = {_identity(other): other for other in others.values()}
    return {key: twin for key, layer in layers.items() if (twin := by_identity.get(_identity(layer)))}


class _Borrowed(WeightStore):
    def __init__(self, own: IntegerPlanner, leader: IntegerPlanner, twins: Mapping[str, Layer], forms: Forms) -> None:
        """`forms` are the leader's."""
        super().__init__(own.model, own.statistics, leader.settings, own.target)
        self._leader, self._twins, self._forms = leader.weights, twins, forms

    def divisors(self, key: str, form: Form) -> Array | None:
        return self._leader.divisors(self._twins[key].key, form)

    def rounded(self, key: str, forms: Forms, index: int = 0) -> Rounded:
        return self._leader.rounded(self._twins[key].key, self._forms, index)


class _Follower(IntegerPlanner):
    """With its twins' statistics it is rescaled as they were, so that their weights are still the same."""

    def __init__(self, model: ir.Model, leader: "WholePlanner") -> None:
        request = replace(leader.request, plan=None, roles=(), original=None, settings=leader.settings)
        super().__init__(model, request)
        self._leader, self._before = leader, _twins(self.layers, leader.layers_as_given)
        if (plan := leader.request.plan) is not None:
            pins = {key: plan.layers[twin.key] for key, twin in self._before.items() if twin.key in plan.layers}
            self.request = replace(
                request, plan=Plan(plan.variant, plan.target, hashes_of(model, model), plan.settings, pins)
            )
        if request.samples:
            self.calibrate()
        self._twins = _twins(self.layers, leader.layers)

    def gathered(self) -> tuple[Statistics, Reference]:
        own, known = Statistics(), self._leader.statistics_as_given
        for key, twin in self._before.items():
            layer = self.layers[key]
            for value, other in ((layer.data, twin.data), (layer.result, twin.result)):
                if name_of(other) in known.ranges:
                    own.ranges[name_of(value)] = known.ranges[name_of(other)]
            if twin.kind in ("conv", "product") and moments_key(twin) in known.moments:
                own.moments[moments_key(layer)] = known.moments[moments_key(twin)]
        return own, Reference([], [])

    def following(self, forms: Forms) -> ir.Model:
        """A layer without a twin stays as it is."""
        own = {key: forms.get(twin.key, FP32) for key, twin in self._twins.items()}
        return apply_forms(self.model, own, _Borrowed(self, self._leader, self._twins, forms), self.grids)


class _Packing(Candidates):
    """A step is bound by memory, so a layer that is too fragile for the integer kernel is nearly as fast packed."""

    def _stored(self, layer: Layer) -> list[Form]:
        packed = Form(INT8_WEIGHTS.name, self._block(layer, 8), packed=True)
        return [*self._able(layer, [packed] * (layer.weight.depth >= packed.block)), *super()._stored(layer)]


class WholePlanner(IntegerPlanner):
    most_samples = _MOST_SAMPLES

    def __init__(self, assembly: Assembly, parts: Mapping[str, ir.Model], request: Request, may_pack: bool) -> None:
        self._assembly, self._parts = assembly, parts
        steps = assembly.steps if request.samples else 1
        self._packs = may_pack and steps > 1 and bool(request.variant.kernels) and not request.variant.insists_on
        # The few static layers of such a model are not worth a trial of other ranges.
        request = replace(request, steps=steps, may_clip=request.may_clip and steps == 1)
        super().__init__(assembly.join(parts), request)
        self.layers_as_given, self.statistics_as_given = self.layers, self.statistics

    @cached_property
    def candidates(self) -> Candidates:
        usual = super().candidates
        return _Packing(**vars(usual)) if self._packs else usual

    def gathered(self) -> tuple[Statistics, Reference]:
        self.statistics_as_given, reference = super().gathered()
        return self.statistics_as_given, reference

    @cached_property
    def evidence(self) -> Evidence:
        """The joined graph knows nothing of the rules by which a loop picks its tokens."""
        usual = super().evidence
        if not self._assembly.loops:
            return usual
        return replace(usual, reference=self._assembly.record(usual.reference.samples, {}), probed=usual.reference)

    @cached_property
    def _followers(self) -> dict[str, _Follower]:
        return {
            name: _Follower(model, self) for name, model in self._parts.items() if name not in self._assembly.leading
        }

    def parts_of(self, written: ir.Model, forms: Forms) -> dict[str, ir.Model]:
        parts = {name: part_of(written, name, self._parts[name]) for name in self._assembly.leading}
        return parts | {name: follower.following(forms) for name, follower in self._followers.items()}

    @contextmanager
    def loaded(self, grids: Grids, runtime: Runtime | OnnxRuntime, forms: Forms, threads: int) -> Iterator[Run]:
        """A plan is confirmed and timed as it will be run."""
        parts = self.parts_of(self.for_trial(grids, self.model, forms), forms)
        with ExitStack() as open_:
            yield self._assembly.wired(
                {
                    name: Graph.of(open_.enter_context(runtime.load(model, threads)), model)
                    for name, model in parts.items()
                }
            )
