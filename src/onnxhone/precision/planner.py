"""From a simplified model and a request to a variant and its plan."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate
from statistics import median

import onnx_ir as ir
from threadpoolctl import threadpool_limits

from onnxhone.measure.reference import Reference
from onnxhone.measure.roles import Role
from onnxhone.model.graph import all_nodes, name_of, weight_bytes
from onnxhone.model.opsets import opset_of
from onnxhone.model.shapes import infer_shapes
from onnxhone.precision import retype
from onnxhone.precision.calibrate.equalization import balanced
from onnxhone.precision.calibrate.gathering import Watchlist, gather
from onnxhone.precision.calibrate.ranges import Grids
from onnxhone.precision.calibrate.statistics import Statistics
from onnxhone.precision.emit.apply import apply_forms
from onnxhone.precision.explain import check_forms, describe
from onnxhone.precision.graph import half_safety
from onnxhone.precision.graph.layers import Layer, find_layers, key_of
from onnxhone.precision.graph.learned import fake_quantizers
from onnxhone.precision.graph.preparing import lowered, unfused
from onnxhone.precision.graph.regions import MOVING, UNIT_RANGE, exits, links
from onnxhone.precision.graph.unfusing import UNFUSINGS
from onnxhone.precision.leftovers import Leftover, leftovers
from onnxhone.precision.plan import (
    DYNAMIC,
    FP16,
    FP16_WEIGHTS,
    FP32,
    INT8_WEIGHTS,
    STATIC,
    Form,
    Forms,
    Plan,
    Settings,
)
from onnxhone.precision.replay import fitted, hashes_of
from onnxhone.precision.search.candidates import (
    FIRST_OPSETS,
    INTEGER_FORMS,
    Ladders,
    Unit,
    half_units,
    kernel_form,
    layer_units,
)
from onnxhone.precision.search.choice import Choice, Chooser, forms_of, make_chooser
from onnxhone.precision.search.costs import layer_time
from onnxhone.precision.search.effort import Budget
from onnxhone.precision.search.selection import Selection
from onnxhone.precision.search.trials import Evidence, Search
from onnxhone.precision.weights.store import WeightStore
from onnxhone.samples.feeds import Sample
from onnxhone.targets.table import TARGETS, Target

_MARGIN = 0.85  # Of the loss that the user allows, since other samples will differ from ours.
_HALF_MARGIN, _HALF_ERROR = 0.3, 0.03  # Of fp16, users expect all but exact answers, and a fallback costs little.
_HALF_SAMPLES = 48
_CLEARLY_BETTER = 0.85
_SLIGHT_SHARE = 0.03  # Of all weights.


@dataclass(frozen=True)
class Request:
    variant: str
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
    original: ir.Model | None = None  # Before it was simplified. A plan is tied to that.


@dataclass(frozen=True)
class Quantized:
    model: ir.Model
    plan: Plan
    calibrated_on: int
    cut_short: bool = False
    leftovers: Sequence[Leftover] = ()


def has_wide_weights(model: ir.Model) -> bool:
    """Whether any layer has float weights left to narrow."""
    return bool(find_layers(model) or fake_quantizers(model))


def opset_needed(model: ir.Model, variant: str, has_data: bool, target: Target = TARGETS["ort"]) -> tuple[int, str]:
    """The lowest opset for the variant's forms, and the operator that asks for it."""
    layers = find_layers(unfused(model, variant))
    forms = {kernel_form(variant, layer.kind, target) for layer in layers.values()}
    needs = [need for form, need in FIRST_OPSETS.items() if form in forms and (has_data or form != STATIC)]
    needs += [FIRST_OPSETS[STATIC]] * (target.dequantizes_weights and variant in INTEGER_FORMS)
    needs += [FIRST_OPSETS[STATIC]] * bool(INTEGER_FORMS.get(variant) and fake_quantizers(model))
    return max(needs, default=(7, "Mul with broadcasting"))


def quantize(model: ir.Model, request: Request) -> Quantized:
    """The model is left as it is."""
    with threadpool_limits(1, "blas"):  # The cores are shared out by layer and by sample instead.
        return _Planner(model, request).run()


class _Planner:
    def __init__(self, model: ir.Model, request: Request) -> None:
        original = request.original or model
        if request.plan is not None:
            request = replace(request, plan=fitted(request.plan, original, model))
        self.request, self.model, self.hash = request, model, hashes_of(original, model)
        self.deadline = None if request.time_limit is None else time.monotonic() + request.time_limit
        self.is_half = request.variant == "fp16"
        self.settings = request.settings if request.plan is None else request.plan.settings
        self.statistics, self.reference = Statistics(), Reference([], [])
        self.model = lowered(model, request.variant, request.target, self.settings, self._is_fixed)
        if request.roles and request.plan is None and INTEGER_FORMS.get(request.variant) and fake_quantizers(model):
            self._unfuse_if_harmful(model)
        self.layers = find_layers(self.model)

    def _unfuse_if_harmful(self, model: ir.Model) -> None:
        """An integer kernel rounds its bias. That tips a few codes, which tip more in each layer that follows."""
        request, fused, careful = self.request, self.model, replace(self.settings, fuse_learned=False)
        exact = lowered(model, request.variant, request.target, careful, self._is_fixed)
        _, answers = gather(exact, {}, Watchlist({}), request.samples[:_HALF_SAMPLES], keep_answers=True)
        evidence, budget = Evidence(answers, request.roles, Statistics(), None), self._budget({}, Statistics())
        trial = Search(exact, {}, lambda *_: fused, evidence, budget, *self._allowance())
        if trial.confirm({}).loss > trial.allowed_loss:
            self.model, self.settings = exact, careful

    def _is_fixed(self, node: ir.Node) -> bool:
        """A plan lists a node under its own type only if that was not taken apart."""
        if self.request.plan is None:
            return self.request.selection.objection(node) is not None
        entry = self.request.plan.layers.get(key_of(node))
        is_whole = entry is not None and entry.op == node.op_type and (node.domain, node.op_type) in UNFUSINGS
        return is_whole or (entry is not None and entry.pinned)

    def run(self) -> Quantized:
        request = self.request
        if request.samples:
            self._calibrate()
        if request.plan is not None:
            check_forms(request.plan, self.model, self.layers, self.statistics, request.target)
            return self._result(request.plan)
        choice, search = self._choose()
        plan = Plan(request.variant, request.target.name, self.hash, self.settings)
        plan = describe(
            plan, self.model, choice, self.choosers[0].fastest(), search.measured if search else {}, request.selection
        )
        return self._result(plan, bool(search and search.cut_short))

    def _result(self, plan: Plan, cut_short: bool = False) -> Quantized:
        wide = leftovers(self.model, self.layers, plan)
        return Quantized(self._write(plan.forms), plan, len(self.reference.samples), cut_short, wide)

    def _budget(self, layers: dict[str, Layer], statistics: Statistics) -> Budget:
        costs = self.request.target.costs[0]
        times = {key: layer_time(layer, FP32, costs, statistics) for key, layer in layers.items()}
        return Budget(times, weight_bytes(self.model.graph), self.deadline)

    def _watchlist(self) -> Watchlist:
        graph = self.model.graph
        if self.is_half:
            values = (*graph.inputs, *(value for node in graph for value in node.outputs))
            return Watchlist(
                {
                    name_of(value): None
                    for value in values
                    if isinstance(value.type, ir.TensorType) and value.dtype == ir.DataType.FLOAT
                }
            )
        outer = [
            layer for layer in self.layers.values() if layer.node.graph is graph and layer.kind in ("conv", "product")
        ]
        static = [
            layer for layer in outer if kernel_form(self.request.variant, layer.kind, self.request.target) == STATIC
        ]
        convs = [layer for layer in outer if layer.kind == "conv"]
        between = (
            links(graph, convs, self.request.target.integer_ops) if any(layer in static for layer in convs) else []
        )
        ending = [
            *(layer.node for layer in convs),
            *(node for node in between if node.op_type not in MOVING | UNIT_RANGE),
        ]
        ranges: dict[str, int | None] = {name_of(value): 1 for node in ending for value in exits(node)}
        if self.settings.format == "qoperator":
            ranges |= {name_of(layer.result): -1 for layer in static if layer.kind == "product"}
        ranges |= {name_of(layer.data): layer.channel_axis for layer in outer}
        clips = self.settings.calibration != "minmax" or (self.request.may_clip and bool(self.request.roles))
        return Watchlist(ranges, outer, self.settings.compensation_span, histograms=clips and bool(static))

    def _calibrate(self) -> None:
        request, searching = self.request, bool(self.request.roles) and self.request.plan is None

        sized, feed = self.model.clone(), request.samples[0].read()
        for value in (value for value in sized.graph.inputs if name_of(value) in feed):
            value.shape = ir.Shape(feed[name_of(value)].shape)
        infer_shapes(sized)
        available = min(len(request.samples), _HALF_SAMPLES) if self.is_half else len(request.samples)
        samples = request.samples[: self._budget(find_layers(sized), Statistics()).calibrating_samples(available)]
        self.statistics, self.reference = gather(self.model, self.layers, self._watchlist(), samples, searching)
        if self.settings.balance and not self.is_half:
            if request.plan is not None:
                untouchable = {key for key, layer in request.plan.layers.items() if layer.pinned}
            else:
                untouchable = {key for key, layer in self.layers.items() if request.selection.objection(layer.node)}
            self.model, self.statistics = balanced(
                self.model, self.statistics, untouchable, bool(INTEGER_FORMS[request.variant])
            )
            self.layers = find_layers(self.model)

    @cached_property
    def weights(self) -> WeightStore:
        return WeightStore(self.model, self.statistics, self.settings, self.request.target)

    @cached_property
    def grids(self) -> Grids:
        return Grids(self.model, self.statistics, self.settings.calibration)

    @cached_property
    def barred(self) -> dict[str, Form]:
        """Excluded nodes without weights, which integer regions must go around."""
        excluded = (node for node in self.model.graph if self.request.selection.exclusion(node))
        return {name_of(node.outputs[0]): FP32 for node in excluded}

    def _write(self, forms: Forms) -> ir.Model:
        return apply_forms(self.model, forms, self.weights, self.grids)

    def _for_trial(self, grids: Grids, model: ir.Model, forms: Forms) -> ir.Model:
        written = apply_forms(model, {**self.barred, **forms}, self.weights, grids)
        return retype.widened(written, keep_rounding=True) if self.is_half else written

    @cached_property
    def units(self) -> list[Unit]:
        request = self.request
        if self.is_half:
            return half_units(self.model, self.layers, self.statistics, request.selection, request.target)
        nested = {key for key, layer in self.layers.items() if layer.node.graph is not self.model.graph}
        per_channel = self.settings.per_channel and request.target.rescales
        ladders = Ladders(
            request.variant,
            request.target,
            self.statistics,
            opset_of(self.model),
            request.block_size,
            per_channel,
            request.judgeable,
            nested,
        )
        return layer_units(self.layers, ladders, request.selection)

    @cached_property
    def choosers(self) -> list[Chooser]:
        """The first leads the search; the others each put up a finalist."""
        target, eager = self.request.target, self.request.variant in ("int8-static", "int8-dynamic")
        tables = target.costs[:1] if eager or self.is_half else target.costs
        if self.request.variant.endswith("-weights"):
            tables = tables[::-1]  # Packing can be slower than float, so it must win a timing first.
        choosers = [
            make_chooser(self.model.graph, self.units, target, costs, self.statistics, eager) for costs in tables
        ]
        if self.request.variant == "int8":
            choosers.append(choosers[0].without(lambda form: form.name == STATIC.name))
        if self.request.variant.endswith("-weights"):
            choosers.append(choosers[0].without(lambda form: form.packed and form.bits == 8))
        return choosers

    def _choose(self) -> tuple[Choice, Search | None]:
        request, search = self.request, None
        if request.samples and request.roles:
            search = self._search_with_best_ranges()
            choice = search.fastest_of(
                search.settle(self.choosers[0], self.choosers[0].fastest()),
                self.choosers[1:] if request.target.is_timed else [],
                request.target.runtime,
            )
        else:
            choice = {unit: _cautious(unit, form) for unit, form in self.choosers[0].fastest().items()}
            choice |= {} if request.samples else dict.fromkeys(_slightest(choice), FP16_WEIGHTS)
        if self.is_half and search is not None:
            choice = self._with_half_weights(choice)
        if self.is_half:
            forms = forms_of(choice)
            half = {node for node in all_nodes(self.model.graph) if forms.get(key_of(node)) == FP16}
            islands = set(half_safety.needless(half, self.model.graph))
            choice |= {unit: FP32 for unit in choice if islands.issuperset(unit.nodes)}
        return choice, search

    def _with_half_weights(self, choice: Choice) -> Choice:
        """A pole near the output, as in the Atan of a quotient, turns any rounding into a few large errors.

        That rules out all but exact answers, and is no reason to give up the size while the agreement holds.
        """
        smaller = {unit: FP16_WEIGHTS for unit, form in choice.items() if form == FP32 and FP16_WEIGHTS in unit.ladder}
        lenient = self._search(self.grids, _MARGIN * (1 - self.request.min_agreement))
        return (
            choice | smaller if smaller and lenient.confirm(choice | smaller).loss <= lenient.allowed_loss else choice
        )

    @cached_property
    def _evidence(self) -> Evidence:
        return Evidence(self.reference, self.request.roles, self.statistics, self.request.padded())

    def _search(self, grids: Grids, *allowance: float) -> Search:
        budget = self._budget(self.layers, self.statistics)
        return Search(self.model, self.layers, partial(self._for_trial, grids), self._evidence, budget, *allowance)

    def _search_with_best_ranges(self) -> Search:
        """Clipping rare extremes helps some models and harms others, so it is tried where the first plan fails."""
        request, fastest = self.request, self.choosers[0].fastest()
        search = self._search(self.grids, *self._allowance())
        has_ranges = any(form.name == STATIC.name for form in fastest.values())
        if (
            request.may_clip
            and has_ranges
            and search.confirm(fastest).loss > search.allowed_loss
            and not search.budget.is_late
        ):
            clipped = Grids(self.model, self.statistics, "mse")
            rival = self._search(clipped, *self._allowance())
            if rival.confirm(fastest).error < _CLEARLY_BETTER * search.confirm(fastest).error:
                search, self.grids, self.settings = rival, clipped, replace(self.settings, calibration="mse")
        return search

    def _allowance(self) -> tuple[float, ...]:
        allowed = 1 - self.request.min_agreement
        if self.is_half:
            return _HALF_MARGIN * allowed, _HALF_ERROR * allowed
        # Rounding that was fitted to most of the samples' rows looks better on those than it is.
        shares = [moments.share * moments.gram.shape[2] / moments.rows for moments in self.statistics.moments.values()]
        return (_MARGIN * allowed / (1 + min(median(shares or [0]), 1)),)


def _cautious(unit: Unit, form: Form) -> Form:
    """With no search to tell which layers need a scale per token, all that have tokens get one."""
    layer: Layer | None = unit.layers[0] if unit.layers else None
    has_tokens = (
        layer is not None and layer.kind == "product" and (layer.data.shape is None or len(layer.data.shape) > 2)
    )
    safer = [other for other in unit.ladder if other.name == DYNAMIC.name and other.per_token == has_tokens]
    return safer[-1] if form == DYNAMIC and safer else form


def _slightest(choice: Choice) -> list[Unit]:
    """The smallest convolutions. Rounded blindly, they cause most of a network's error, and save next to nothing."""
    sizes = {unit: unit.layers[0].weight.tensor.size for unit in choice if unit.layers}
    convs = sorted((unit for unit in sizes if unit.layers[0].kind == "conv"), key=sizes.__getitem__)
    room = _SLIGHT_SHARE * sum(sizes.values())
    slight = (unit for unit, held in zip(convs, accumulate(map(sizes.__getitem__, convs)), strict=True) if held <= room)
    return [
        unit
        for unit in slight
        if choice[unit] == INT8_WEIGHTS and FP16_WEIGHTS in unit.ladder and half_safety.weights_fit(unit.nodes[0])
    ]
