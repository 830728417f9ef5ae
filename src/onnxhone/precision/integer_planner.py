"""Planning the variants with 8-bit and 4-bit weights, on integer kernels or not."""

from dataclasses import replace
from itertools import accumulate
from statistics import median

import onnx_ir as ir

from onnxhone.model.graph import name_of
from onnxhone.precision.calibrate.equalization import equalized
from onnxhone.precision.calibrate.gathering import Watchlist, gather
from onnxhone.precision.calibrate.ranges import Grids
from onnxhone.precision.calibrate.statistics import Statistics
from onnxhone.precision.graph import half_safety
from onnxhone.precision.graph.layers import Layer, find_layers
from onnxhone.precision.graph.learned import fake_quantizers
from onnxhone.precision.graph.preparing import prepared
from onnxhone.precision.graph.regions import MOVING, UNIT_RANGE, exits, links
from onnxhone.precision.plan import (
    DYNAMIC,
    FP16_WEIGHTS,
    INT8_WEIGHTS,
    STATIC,
    Form,
)
from onnxhone.precision.planning import MARGIN, Planner
from onnxhone.precision.search.candidates import Unit, kernel_form
from onnxhone.precision.search.choice import Choice, Chooser, make_chooser
from onnxhone.precision.search.trials import Evidence, Search

_CLEARLY_BETTER = 0.85  # Of the error without clipping. Less of a gain is not worth the risk to unseen extremes.
_SLIGHT_SHARE = 0.03  # Of all weights: the size that is given up for accuracy where there are no samples.
_LEARNED_SAMPLES = 48


class IntegerPlanner(Planner):
    def prepare(self, model: ir.Model) -> ir.Model:
        """An integer kernel rounds its bias. That tips a few learned codes, and those tip more in each later layer."""
        request, fused = self.request, super().prepare(model)
        if not (request.roles and request.plan is None and request.variant.kernels and fake_quantizers(model)):
            return fused
        careful, ort = replace(self.settings, fuse_learned=False), self.target.ort
        exact = self.model = prepared(model, request.variant, self.target, careful, self.is_fixed)
        _, answers = gather(exact, ort, Watchlist({}), request.samples[:_LEARNED_SAMPLES], keep_answers=True)
        evidence, effort = Evidence(answers, request.roles, Statistics(), ort), self.effort({}, Statistics())
        if Search(exact, {}, lambda *_: fused, evidence, effort, self._allowed).confirm({}).loss <= self._allowed:
            return fused
        self.settings = careful
        return exact

    def watchlist(self) -> Watchlist:
        graph, request = self.model.graph, self.request
        outer = [each for each in self.layers.values() if each.node.graph is graph and each.kind in ("conv", "product")]
        static = [layer for layer in outer if kernel_form(request.variant, layer.kind, self.target) == STATIC]
        convs = [layer for layer in outer if layer.kind == "conv"]
        between = links(graph, convs, self.target.integer_ops) if any(layer in static for layer in convs) else []
        ending = [
            *(layer.node for layer in convs),
            *(node for node in between if node.op_type not in MOVING | UNIT_RANGE),
        ]
        ranges: dict[str, int | None] = {name_of(value): 1 for node in ending for value in exits(node)}
        if self.settings.format == "qoperator":
            ranges |= {name_of(layer.result): -1 for layer in static if layer.kind == "product"}
        ranges |= {name_of(layer.data): layer.channel_axis for layer in outer}
        clips = self.settings.calibration != "minmax" or (request.may_clip and bool(request.roles))
        return Watchlist(ranges, outer, self.settings.compensation_span, histograms=clips and bool(static))

    def calibrate(self) -> None:
        super().calibrate()
        request = self.request
        if not self.settings.balance:
            return
        if request.plan is not None:
            fixed = {key for key, layer in request.plan.layers.items() if layer.pinned}
        else:
            fixed = {key for key, layer in self.layers.items() if request.selection.objection(layer.node)}
        self.model, self.statistics = equalized(self.model, self.statistics, fixed, bool(request.variant.kernels))
        self.layers = find_layers(self.model)

    def _choosers(self) -> list[Chooser]:
        """The first leads the search; the others each put up a finalist."""
        variant, tables, units = self.request.variant, self.target.costs, self.candidates.units(self.layers)
        eager = bool(variant.insists_on)
        # Packing can be slower than float, so it must win a timing first.
        tables = tables[:1] if eager else tables if variant.kernels else tables[::-1]
        choosers = [make_chooser(self.model.graph, units, self.target, each, self.statistics, eager) for each in tables]
        doubtful = (lambda form: form.name == STATIC.name) if variant.kernels else (lambda f: f.packed and f.bits == 8)
        return choosers if eager else [*choosers, choosers[0].without(doubtful)]

    def choose(self) -> tuple[Choice, Chooser, Search | None]:
        request, (leader, *rivals) = self.request, self._choosers()
        if request.samples and request.roles:
            search = self._search_with_best_ranges(fastest := leader.fastest())
            settled = search.settle(leader, fastest)
            return search.fastest_of(settled, rivals if self.target.is_timed else [], self.target), leader, search
        choice = {unit: _cautious(unit, form) for unit, form in leader.fastest().items()}
        return choice | ({} if request.samples else dict.fromkeys(_slightest(choice), FP16_WEIGHTS)), leader, None

    def _search_with_best_ranges(self, fastest: Choice) -> Search:
        """Clipping rare extremes helps some models and harms others, so it is tried where the first plan fails."""
        search = self.search(self.grids, self._allowed)
        may_clip = self.request.may_clip and any(form.name == STATIC.name for form in fastest.values())
        if may_clip and search.confirm(fastest).loss > search.allowed_loss and not search.effort.is_late:
            clipped = Grids(self.model, self.statistics, "mse")
            rival = self.search(clipped, self._allowed)
            if rival.confirm(fastest).error < _CLEARLY_BETTER * search.confirm(fastest).error:
                search, self.grids, self.settings = rival, clipped, replace(self.settings, calibration="mse")
        return search

    @property
    def _allowed(self) -> float:
        """GPTQ that was fitted to most of the samples' rows looks better on those than it is."""
        shares = [moments.share * moments.gram.shape[2] / moments.rows for moments in self.statistics.moments.values()]
        return MARGIN * (1 - self.request.min_agreement) / (1 + min(median(shares or [0]), 1))


def _cautious(unit: Unit, form: Form) -> Form:
    """With no search to tell which layers need a scale per token, all that have tokens get one."""
    layer: Layer | None = unit.layers[0] if unit.layers else None
    has_tokens = (
        layer is not None and layer.kind == "product" and (layer.data.shape is None or len(layer.data.shape) > 2)
    )
    safer = [other for other in unit.candidates if other.name == DYNAMIC.name and other.per_token == has_tokens]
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
        if choice[unit] == INT8_WEIGHTS and FP16_WEIGHTS in unit.candidates and half_safety.weights_fit(unit.nodes[0])
    ]
