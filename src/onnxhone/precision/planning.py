"""What making any variant involves: calibrating, then following a plan or searching for one."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import onnx_ir as ir

from onnxhone.measure.load import Load
from onnxhone.measure.reference import Reference
from onnxhone.measure.roles import Role
from onnxhone.model.graph import name_of
from onnxhone.model.shapes import infer_shapes
from onnxhone.precision.calibrate.gathering import Watchlist, gather
from onnxhone.precision.calibrate.ranges import Grids
from onnxhone.precision.calibrate.statistics import Statistics
from onnxhone.precision.emit.apply import apply_forms
from onnxhone.precision.explain import describe
from onnxhone.precision.graph.layers import Layer, find_layers, key_of
from onnxhone.precision.graph.preparing import prepared
from onnxhone.precision.graph.unfusing import UNFUSINGS
from onnxhone.precision.leftovers import Leftover, leftovers
from onnxhone.precision.plan import (
    FP32,
    Form,
    Forms,
    Plan,
    Settings,
)
from onnxhone.precision.replay import fitted, hashes_of
from onnxhone.precision.search.candidates import Candidates
from onnxhone.precision.search.choice import Choice, Chooser
from onnxhone.precision.search.effort import Effort
from onnxhone.precision.search.selection import Selection
from onnxhone.precision.search.trials import Evidence, Search
from onnxhone.precision.variants import Variant
from onnxhone.precision.weights.store import WeightStore
from onnxhone.samples.feeds import Run, Sample, with_input_shapes
from onnxhone.targets.ort import OnnxRuntime
from onnxhone.targets.runtimes import Runtime
from onnxhone.targets.table import TARGETS
from onnxhone.targets.target import Target

MARGIN = 0.85  # Of the loss that the user allows. Higher is faster, and fails more often on other samples.


@dataclass(frozen=True)
class Request:
    variant: Variant
    target: Target = TARGETS["ort"]
    settings: Settings = field(default_factory=Settings)
    selection: Selection = field(default_factory=Selection)
    block_size: int | None = None
    samples: Sequence[Sample] = ()
    plan: Plan | None = None  # To replay instead of choosing.
    judgeable: bool = True  # Whether every output repeats from run to run.
    # The rest is for the search, which runs only if it has roles to judge by.
    roles: Sequence[Role] = ()
    padded: Callable[[], Reference | None] = lambda: None
    min_agreement: float = 0.99
    time_limit: float | None = None
    may_clip: bool = False  # Whether the search may choose the calibration method.
    load: Load = field(default_factory=Load)
    steps: float = 1  # How often a sample runs the model in use, where the search runs it once.
    original: ir.Model | None = None  # Before it was simplified. A plan is tied to that.


@dataclass(frozen=True)
class Quantized:
    model: ir.Model
    plan: Plan
    cut_short: bool = False
    leftovers: Sequence[Leftover] = ()


def _at_runs(target: Target, runs: float) -> Target:
    """Each run pays for reading the weights and starting the nodes, and a sample may take many runs, or part of one."""
    tables = (replace(each, weight_byte=each.weight_byte * runs, node=each.node * runs) for each in target.costs)
    return replace(target, costs=tuple(tables))


class Planner:
    most_samples: int | None = None

    def __init__(self, model: ir.Model, request: Request) -> None:
        original = request.original or model
        if request.plan is not None:
            request = replace(request, plan=fitted(request.plan, original, model))
        self.request, self.hash = request, hashes_of(original, model)
        self.target = _at_runs(request.target, request.steps / request.load.batch)
        self.deadline = None if request.time_limit is None else time.monotonic() + request.time_limit
        self.settings = request.settings if request.plan is None else request.plan.settings
        self.statistics, self.reference = Statistics(), Reference([], [])
        self.model = self.prepare(model)
        self.layers = find_layers(self.model)

    def prepare(self, model: ir.Model) -> ir.Model:
        return prepared(model, self.request.variant, self.target, self.settings, self.is_fixed)

    def watchlist(self) -> Watchlist:
        raise NotImplementedError

    def choose(self) -> tuple[Choice, Chooser, Search | None]:
        """With the chooser that led, and the search if there was one."""
        raise NotImplementedError

    def is_fixed(self, node: ir.Node) -> bool:
        """A plan lists a node under its own type only if that was not taken apart."""
        if self.request.plan is None:
            return self.request.selection.objection(node) is not None
        entry = self.request.plan.layers.get(key_of(node))
        is_whole = entry is not None and entry.op == node.op_type and (node.domain, node.op_type) in UNFUSINGS
        return is_whole or (entry is not None and entry.pinned)

    def run(self) -> Quantized:
        request, plan, search = self.request, self.request.plan, None
        if request.samples:
            self.calibrate()
        if plan is not None:
            self.candidates.check(plan, self.layers)
        else:
            choice, chooser, search = self.choose()
            blank = Plan(request.variant.name, self.target.name, self.hash, self.settings)
            measured = search.measured if search else {}
            plan = describe(blank, self.model, choice, chooser.fastest(), measured, request.selection)
        wide = leftovers(self.model, self.layers, plan)
        written = apply_forms(self.model, plan.forms, self.weights, self.grids)
        return Quantized(written, plan, bool(search and search.cut_short), wide)

    def effort(self, layers: dict[str, Layer], statistics: Statistics) -> Effort:
        return Effort.of(self.model, layers, statistics, self.request.target.costs[0], self.deadline)

    def calibrate(self) -> None:
        self.statistics, self.reference = self.gathered()

    def gathered(self) -> tuple[Statistics, Reference]:
        request, samples = self.request, self.request.samples[: self.most_samples]
        sized = with_input_shapes(self.model, samples[0].read())
        infer_shapes(sized, unpadded=True)
        samples = samples[: self.effort(find_layers(sized), Statistics()).calibrating_samples(len(samples))]
        searching = bool(request.roles) and request.plan is None
        return gather(self.model, self.target.ort, self.watchlist(), samples, searching)

    @cached_property
    def weights(self) -> WeightStore:
        return WeightStore(self.model, self.statistics, self.settings, self.target)

    @cached_property
    def grids(self) -> Grids:
        return Grids(self.model, self.statistics, self.settings.calibration)

    @cached_property
    def candidates(self) -> Candidates:
        request = self.request
        wishes = request.block_size, self.settings.per_channel, request.judgeable
        return Candidates(self.model, request.variant, self.target, self.statistics, request.selection, *wishes)

    @cached_property
    def barred(self) -> dict[str, Form]:
        """Excluded nodes without weights, which integer regions must go around."""
        excluded = (node for node in self.model.graph if self.request.selection.exclusion(node))
        return {name_of(node.outputs[0]): FP32 for node in excluded}

    def for_trial(self, grids: Grids, model: ir.Model, forms: Forms) -> ir.Model:
        return apply_forms(model, {**self.barred, **forms}, self.weights, grids)

    def loaded(
        self, grids: Grids, runtime: Runtime | OnnxRuntime, forms: Forms, threads: int
    ) -> AbstractContextManager[Run]:
        return runtime.load(self.for_trial(grids, self.model, forms), threads)

    @cached_property
    def evidence(self) -> Evidence:
        request, load = self.request, self.request.load
        padded = None if load.batch > 1 else request.padded()
        return Evidence(load.applied(self.reference), request.roles, self.statistics, self.target.ort, padded, load)

    def search(self, grids: Grids, *allowance: float) -> Search:
        effort = self.effort(self.layers, self.statistics)
        apply, start = partial(self.for_trial, grids), partial(self.loaded, grids)
        return Search(self.model, self.layers, apply, self.evidence, effort, *allowance, start=start)
