"""Planning for an NPU: every node computes on integers, and the fragile ones get 16-bit activations."""

from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from onnxhone.model.graph import is_op, name_of
from onnxhone.model.operators import HEAVY
from onnxhone.model.shapes import infer_shapes
from onnxhone.precision.calibrate.gathering import Watchlist, gather
from onnxhone.precision.calibrate.masks import tame_masks
from onnxhone.precision.graph.layers import find_layers, key_of
from onnxhone.precision.graph.npu import activations_of, is_float, is_quantizable
from onnxhone.precision.graph.regions import data_readers
from onnxhone.precision.integer_planner import IntegerPlanner
from onnxhone.precision.plan import FP32, STATIC, WIDE_STATIC, Form
from onnxhone.precision.search.candidates import Unit
from onnxhone.precision.search.choice import Choice, Chooser
from onnxhone.precision.search.costs import layer_time, size_of
from onnxhone.precision.search.cut import Edge
from onnxhone.precision.search.trials import Search

_SLOWDOWNS = {STATIC: 1, WIDE_STATIC: 2, FP32: 16}  # Float is the last resort, since many NPUs have none.


class NpuPlanner(IntegerPlanner):
    def calibrate(self) -> None:
        """Equalization changes the tensors between the layers, so those are measured after it."""
        super().calibrate()
        self.model, ranges = self.model.clone(), self.statistics.ranges
        infer_shapes(self.model)
        self.layers = find_layers(self.model)
        values = (*self.model.graph.inputs, *(value for node in self.model.graph for value in node.outputs))
        unseen = [name_of(value) for value in values if is_float(value) and name_of(value) not in ranges]
        watch = Watchlist(dict.fromkeys(unseen), histograms=self.watchlist().histograms)
        ranges |= gather(self.model, self.target.ort, watch, self.reference.samples, keep_answers=False)[0].ranges
        tame_masks(self.model, ranges)

    def _forms_of(self, node: ir.Node) -> tuple[tuple[Form, ...], str]:
        """With the reason, if it must stay in float."""
        layer = self.layers.get(key_of(node))
        if reason := self.request.selection.objection(node) or self.candidates.obstacle(STATIC, node, layer):
            return (FP32,), reason
        return tuple(form for form in _SLOWDOWNS if not self.candidates.obstacle(form, node, layer)), ""

    def _units(self) -> list[Unit]:
        """A node goes with the one before it, as an activation does, unless it is heavy or joins two branches.

        Layers that the NPU cannot take on integers, such as an LSTM, keep the forms that they have elsewhere.
        """
        forms = {node: self._forms_of(node) for node in self.model.graph if is_quantizable(node)}
        leaders: dict[ir.Node | None, ir.Node] = {}
        groups: dict[ir.Node, list[ir.Node]] = {}
        for node in forms:
            before, *others = {leaders.get(value.producer()) for value in activations_of(node)} or {None}
            is_alone = others or key_of(node) in self.layers or is_op(node, *HEAVY)
            leaders[node] = node if before is None or is_alone or forms[before] != forms[node] else before
            groups.setdefault(leaders[node], []).append(node)
        layers = {layer.node: (layer,) for layer in self.layers.values()}
        units = [Unit(tuple(group), *forms[node], layers.get(node, ())) for node, group in groups.items()]
        rest = {key: layer for key, layer in self.layers.items() if layer.node not in forms and not layer.is_view}
        return [*units, *self.candidates.units(rest)]

    def _time(self, unit: Unit, form: Form) -> float:
        costs = self.target.costs[0]
        values = sum(size_of(node.outputs[0], self.statistics) for node in unit.nodes[len(unit.layers) :])
        layers = sum(layer_time(layer, STATIC, costs, self.statistics) for layer in unit.layers)
        slowdown = _SLOWDOWNS.get(form, form.bits / 2)  # The other forms compute in float, and differ only in size.
        return (layers + values * costs.elementwise + costs.node) * slowdown

    def _borders(self, units: list[Unit]) -> Iterator[Edge]:
        owners, costs = {node: unit for unit in units for node in unit.nodes}, self.target.costs[0]
        for node, unit in owners.items():
            for value in filter(is_float, node.outputs):
                price = size_of(value, self.statistics) * costs.border + costs.node
                for other in dict.fromkeys(owners.get(reader, unit) for reader in data_readers(value)):
                    if other is not unit and STATIC in unit.candidates and STATIC in other.candidates:
                        yield from ((unit, other, price), (other, unit, price))

    def choose(self) -> tuple[Choice, Chooser, Search | None]:
        units = self._units()
        total = sum(self._time(unit, STATIC) for unit in units) or 1
        prices = {unit: {form: self._time(unit, form) / total for form in unit.candidates} for unit in units}
        borders = [(tail, head, price / total) for tail, head, price in self._borders(units)]
        chooser = Chooser(prices, borders, frozenset(unit for unit in units if STATIC in unit.candidates))
        fastest = chooser.fastest()
        if not self.request.roles:
            return fastest, chooser, None
        search = self._search_with_best_ranges(fastest)
        widest = fastest | {unit: WIDE_STATIC for unit in units if WIDE_STATIC in unit.candidates}
        if search.confirm(fastest).loss > search.allowed_loss >= search.confirm(widest).loss:
            prices = {
                unit: {form: price for form, price in forms.items() if form.noise >= widest[unit].noise}
                for unit, forms in prices.items()
            }
            chooser = replace(chooser, prices=prices)
        return search.settle(chooser, fastest), chooser, search
