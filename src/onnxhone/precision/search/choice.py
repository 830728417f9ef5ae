"""The cheapest forms whose estimated errors add up to no more than a given amount.

The price of a plan is its time plus three times its size, each as a share of the original's.
"""

import math
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxhone.precision.calibrate.statistics import Statistics
from onnxhone.precision.graph.regions import activations, data_readers, exits, links
from onnxhone.precision.plan import FP32, STATIC, Form
from onnxhone.precision.search import costs as cost
from onnxhone.precision.search.candidates import Unit
from onnxhone.precision.search.cut import SINK, SOURCE, UNCUTTABLE, Edge, source_side
from onnxhone.targets.costs import Costs
from onnxhone.targets.target import Target

Choice = dict[Unit, Form]
Errors = Callable[[Unit, Form], float]

_SIZE_WORTH = 3.0  # A hundredth of the original's size counts as much as this many hundredths of its time.
_BISECTIONS, _REFILLS = 12, 3  # Each is a minimum cut, and leaves less of the allowed error unused.


def forms_of(choice: Choice) -> dict[str, Form]:
    return {key: form for unit, chosen in choice.items() for key, form in unit.forms(chosen).items()}


@dataclass(frozen=True)
class Chooser:
    prices: Mapping[Unit, Mapping[Form, float]]  # As shares of the original's time.
    borders: Sequence[Edge] = ()  # What it costs to part two nodes, the source's side being integer.
    bordered: Container[Unit] = ()  # Those whose side the cut decides.

    def without(self, unwanted: Callable[[Form], bool]) -> "Chooser":
        prices = {
            unit: {form: price for form, price in forms.items() if not unwanted(form)}
            for unit, forms in self.prices.items()
        }
        return replace(self, prices=prices)

    def at_rate(self, errors: Errors, rate: float, pinned: Choice) -> Choice:
        """The least price plus `rate` times the error. A minimum cut decides which convolutions are static."""
        choice: Choice = {}
        edges, undecided = list(self.borders), []
        for unit, prices in self.prices.items():
            totals = {
                form: price + rate * errors(unit, form)
                for form, price in prices.items()
                if pinned.get(unit, form) == form
            }
            static = totals.pop(STATIC, UNCUTTABLE) if self.borders and unit in self.bordered else None
            choice[unit] = min(totals, key=totals.__getitem__, default=STATIC)
            if static is not None:
                gain = totals.get(choice[unit], UNCUTTABLE) - static
                edges.append((SOURCE, unit, gain) if gain > 0 else (unit, SINK, -gain))
                undecided.append(unit)
        if undecided:
            integer = source_side(edges)
            choice |= {unit: STATIC for unit in undecided if unit in integer}
        return choice

    def fastest(self) -> Choice:
        return self.at_rate(lambda unit, form: form.noise, 1e-12, {})

    def within(self, errors: Errors, allowed: float) -> Choice:
        """Bisect on the rate. A large layer that tips the balance leaves room, which smaller ones then take back."""

        def fits(choice: Choice) -> bool:
            return sum(errors(unit, form) for unit, form in choice.items()) <= allowed

        best = {unit: min(forms, key=lambda form: form.noise, default=FP32) for unit, forms in self.prices.items()}
        pinned: Choice = {}
        low, high = 1e-5 / max(allowed, 1e-30), 1e3 / max(allowed, 1e-30)
        for _ in range(_REFILLS if allowed > 0 else 0):
            cheap, rate = self.at_rate(errors, low, pinned), low
            if fits(cheap):
                return cheap
            for _ in range(_BISECTIONS):
                middle = math.sqrt(rate * high)
                choice = self.at_rate(errors, middle, pinned)
                if fits(choice):
                    best, high = choice, middle
                else:
                    cheap, rate = choice, middle
            pinned |= {unit: form for unit, form in best.items() if cheap[unit] != form}
        return best


def make_chooser(
    graph: ir.Graph, units: Sequence[Unit], target: Target, costs: Costs, statistics: Statistics, eager: bool
) -> Chooser:
    """With `eager`, integer forms are used wherever accuracy allows, whether or not they are faster."""
    layers = [layer for unit in units for layer in unit.layers]
    total_time = max(sum(cost.layer_time(layer, FP32, costs, statistics) for layer in layers), 1)
    total_bytes = max(sum(cost.stored_bytes(unit.layers[0], FP32) for unit in units if unit.layers), 1)
    time = cost.eager_time if eager else cost.layer_time

    def price(unit: Unit, form: Form) -> float:
        if not unit.layers:  # Each node in half precision is worth the same, apart from its weights.
            weights = sum(
                value.const_value.nbytes for node in unit.nodes for value in node.inputs if value and value.const_value
            )
            return (unit.candidates.index(form) + weights * form.bits / 32 / 1e5) / len(units)
        forms = unit.forms(form)
        spent = sum(time(layer, forms[layer.key], costs, statistics) for layer in unit.layers) / total_time
        return spent + _SIZE_WORTH * cost.stored_bytes(unit.layers[0], form) / total_bytes

    prices = {unit: {form: price(unit, form) for form in unit.candidates} for unit in units}
    borders = [] if eager else _borders(graph, units, target, costs, statistics)
    convs = {unit for unit in units if unit.layers and unit.layers[0].kind == "conv"}
    return Chooser(prices, [(tail, head, nanoseconds / total_time) for tail, head, nanoseconds in borders], convs)


def _borders(
    graph: ir.Graph, units: Sequence[Unit], target: Target, costs: Costs, statistics: Statistics
) -> list[Edge]:
    """A value is converted once if some of the nodes that touch it are integer and some are not."""
    convs = {
        layer: unit for unit in units if STATIC in unit.candidates for layer in unit.layers if layer.kind == "conv"
    }
    sides: dict[ir.Node, Hashable] = {layer.node: unit for layer, unit in convs.items()}
    edges: list[Edge] = []
    for node in links(graph, convs, target.integer_ops):
        sides[node] = node
        extra = target.integer_ops[node.op_type] * sum(cost.size_of(value, statistics) for value in exits(node))
        edges.append((node, SINK, extra) if extra >= 0 else (SOURCE, node, -extra))
    writers = {value: side for node, side in sides.items() for value in exits(node)}
    for value in dict.fromkeys([*writers, *(value for node in sides for value in activations(node))]):
        readers = [sides.get(node, SINK) for node in data_readers(value)] + [SINK] * value.is_graph_output()
        touching = list(dict.fromkeys([writers.get(value, SINK), *readers]))
        price = cost.size_of(value, statistics) * costs.border + 2 * costs.node
        if len(touching) == 2:
            edges += [(tail, head, price) for tail, head in (touching, touching[::-1]) if tail != SINK]
        elif len(touching) > 2:
            edges += [((value, "in"), (value, "out"), price)]
            edges += [(side, (value, "in"), UNCUTTABLE) for side in touching if side != SINK]
            edges += [((value, "out"), side, UNCUTTABLE) for side in touching]
    return edges
