"""Planning fp16: every node is a choice, and the safe ones compute in half precision."""

import onnx_ir as ir

from onnxhone.model.graph import all_nodes, name_of
from onnxhone.model.opsets import opset_of
from onnxhone.precision import retype
from onnxhone.precision.calibrate.gathering import Watchlist
from onnxhone.precision.calibrate.ranges import Grids
from onnxhone.precision.emit.half import half_slots
from onnxhone.precision.graph import half_safety
from onnxhone.precision.graph.layers import key_of
from onnxhone.precision.plan import (
    FP16,
    FP16_WEIGHTS,
    FP32,
    Forms,
)
from onnxhone.precision.planning import MARGIN, Planner
from onnxhone.precision.search.candidates import Unit
from onnxhone.precision.search.choice import Choice, Chooser, forms_of, make_chooser
from onnxhone.precision.search.trials import Search
from onnxhone.targets.target import Feature

_MARGIN, _ERROR = 0.3, 0.03  # Of the allowed loss. Users expect all but exact answers, and a fallback costs little.


class HalfPlanner(Planner):
    most_samples = 48  # Enough to see what overflows. There are no ranges to fit.

    def watchlist(self) -> Watchlist:
        values = (*self.model.graph.inputs, *(value for node in self.model.graph for value in node.outputs))
        return Watchlist({name_of(value): None for value in values if value.type == ir.TensorType(ir.DataType.FLOAT)})

    def for_trial(self, grids: Grids, model: ir.Model, forms: Forms) -> ir.Model:
        return retype.widened(super().for_trial(grids, model, forms), keep_rounding=True)

    def _units(self) -> list[Unit]:
        graph, layers = self.model.graph, self.layers
        masks = half_safety.find_masks(graph)
        wide = half_safety.assess(graph, self.statistics.ranges, masks)
        able = dict.fromkeys(node for node in all_nodes(graph) if half_slots(node, opset_of(self.model)))

        def unit(*nodes: ir.Node) -> Unit:
            objection = next(filter(None, map(self.request.selection.objection, nodes)), None)
            reason = objection or next((wide[node] for node in nodes if node in wide), "")
            narrow = key_of(nodes[0]) in layers and not objection
            narrow = narrow and ((nodes[0] in able and not reason) or half_safety.weights_fit(nodes[0]))
            reason = reason or self.candidates.obstacle(FP16, nodes[0], None) or ""
            return Unit(nodes, (*([] if reason else [FP16]), *([FP16_WEIGHTS] if narrow else []), FP32), reason)

        if not self.target.has(Feature.HALF_ARITHMETIC):
            return [unit(layer.node) for layer in layers.values()]
        # A mask is half all the way or not at all: its fp32 value would become an infinity at the Cast.
        masking = dict.fromkeys(node for node in masks if node in able)
        alone = (node for node in able | dict.fromkeys(layer.node for layer in layers.values()) if node not in masking)
        return [*map(unit, alone), *([unit(*masking)] if masking else [])]

    def choose(self) -> tuple[Choice, Chooser, Search | None]:
        graph, allowed = self.model.graph, 1 - self.request.min_agreement
        chooser = make_chooser(graph, self._units(), self.target, self.target.costs[0], self.statistics, eager=False)
        choice, search = chooser.fastest(), None
        if self.request.samples and self.request.roles:
            search = self.search(self.grids, _MARGIN * allowed, _ERROR * allowed)
            choice = self._with_half_weights(search.settle(chooser, choice))
        forms = forms_of(choice)
        islands = set(
            half_safety.needless({node for node in all_nodes(graph) if forms.get(key_of(node)) == FP16}, graph)
        )
        return choice | {unit: FP32 for unit in choice if islands.issuperset(unit.nodes)}, chooser, search

    def _with_half_weights(self, choice: Choice) -> Choice:
        """A pole near the output, as in the Atan of a quotient, turns any rounding into a few large errors.

        That rules out all but exact answers, and is no reason to give up the size while the agreement holds.
        """
        smaller = {
            unit: FP16_WEIGHTS for unit, form in choice.items() if form == FP32 and FP16_WEIGHTS in unit.candidates
        }
        lenient = self.search(self.grids, MARGIN * (1 - self.request.min_agreement))
        holds = smaller and lenient.confirm(choice | smaller).loss <= lenient.allowed_loss
        return choice | smaller if holds else choice
