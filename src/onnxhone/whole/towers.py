"""A graph for pictures and one for texts, whose vectors are matched with each other."""

from collections.abc import Mapping
from functools import cached_property

import onnx_ir as ir

from onnxhone.errors import OnnxhoneError
from onnxhone.measure.reference import Reference
from onnxhone.measure.roles import Role
from onnxhone.measure.tasks.rank.matches import Matches
from onnxhone.model.builder import Builder
from onnxhone.model.graph import name_of
from onnxhone.samples.feeds import Feed, Outputs, Run
from onnxhone.samples.inputs import inputs_of
from onnxhone.whole.assembly import Assembly, Graphs
from onnxhone.whole.files.folder import TEXT, VISION
from onnxhone.whole.graphs import inner_name

_VECTORS = ("embed", "pooler_output", "")  # In the name of the output that is matched. The first that is found holds.


class Towers(Assembly):
    @cached_property
    def _outputs(self) -> list[tuple[str, ir.Value]]:
        return [(tower, value) for tower in (VISION, TEXT) for value in self.parts[tower].model.graph.outputs]

    def _vectors(self, tower: str, reference: Reference) -> int:
        """The place of its output among all."""
        arrays = reference.expected(0)
        own = [at for at, (each, _) in enumerate(self._outputs) if each == tower and arrays[at].ndim == 2]
        found = next((at for word in _VECTORS for at in own if word in name_of(self._outputs[at][1])), None)
        if found is None:
            raise OnnxhoneError(f"{self.folder.graphs[tower]} gives no vector to match", "pass each .onnx file alone")
        return found

    def _answering(self) -> ir.Model:
        model = super()._answering()
        for _ in model.graph.outputs[len(self._outputs) :]:
            model.graph.outputs.pop()
        return model

    def find_roles(self, reference: Reference) -> list[Role]:
        pair = self._vectors(VISION, reference), self._vectors(TEXT, reference)
        if len({reference.expected(0)[at].shape[1] for at in pair}) > 1:
            raise OnnxhoneError("the towers' vectors differ in length", "export them with their projections")
        own = super().find_roles(reference)
        return [Role("matches", pair, Matches(*pair)), *(role for role in own if role.task != Matches.task)]

    def head(self, build: Builder, values: Mapping[str, ir.Value]) -> Mapping[str, ir.Value]:
        return {
            f"{tower}.{value.name}": build.op("Identity", values[inner_name(tower, name_of(value))])
            for tower, value in self._outputs
        }

    def wired(self, loaded: Graphs) -> Run:
        def run(feed: Feed) -> Outputs:
            return [array for tower in (VISION, TEXT) for array in loaded[tower](feed).values()]

        return run

    def feed_of(self, part: str, feed: Feed) -> Feed:
        return {name: feed[name] for name in inputs_of(self.parts[part].model) if name in feed}
