"""The user's model with its samples: what every variant is made from."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import onnx
import onnx_ir as ir

from onnxhone import progress
from onnxhone.errors import OnnxhoneError
from onnxhone.measure.hints import Hints, read_hints
from onnxhone.measure.reference import Reference, keep
from onnxhone.measure.roles import Role, find_roles
from onnxhone.measure.survey import traits_of, work_of
from onnxhone.model.builder import Names
from onnxhone.model.contract import Contract, checker_complaint, freeze_weight_inputs
from onnxhone.model.graph import all_nodes
from onnxhone.model.io import hub
from onnxhone.model.io.load import Source, load
from onnxhone.model.io.save import stored_size
from onnxhone.model.limits import check_demands
from onnxhone.model.shape_specs import parse_shapes
from onnxhone.model.shapes import infer_shapes
from onnxhone.options import Options
from onnxhone.pipeline.running import Runner
from onnxhone.samples.dataset import read_dataset
from onnxhone.samples.feeds import Dataset, Feed, Outputs, Sample, play
from onnxhone.samples.rare import Traits
from onnxhone.simplify.constants import lift_constants
from onnxhone.simplify.surgery import fix_input_shapes
from onnxhone.targets.ort import OnnxRuntime, RuntimeFailure

EXAMPLES, _MOST_SEARCHED = 8, 512  # Samples that show what the outputs are, and how many may be run to find them.
_SURVEY_WORK = 2e12  # Multiply-adds spent on finding rare samples: on two cores, about half a minute.


class Subject:
    def __init__(
        self,
        source: Source | ir.Model,
        options: Options,
        ort: OnnxRuntime,
        calibrating: bool = True,
        location: hub.Location | None = None,
    ) -> None:
        """A model in memory finds its configs and its tokenizer beside `location`."""
        self.options, self.ort = options, ort
        self.location = location if isinstance(source, onnx.ModelProto | ir.Model) else source
        self.as_loaded = source if isinstance(source, ir.Model) else load(source)
        self.size_bytes = stored_size(self.as_loaded)
        self.model = self._prepared()
        if options.check or options.data is not None:
            check_demands(self.model)
        self.contract = Contract.of(self.model)
        self.run = self._runner()
        self.dataset = self._dataset(calibrating)

    def _runner(self) -> Runner:
        return Runner(self.model if self.options.input_shapes else self.as_loaded, self.ort)

    def _dataset(self, calibrating: bool) -> Dataset:
        return read_dataset(self.model, self.location, self.options, calibrating, self)

    def _prepared(self) -> ir.Model:
        """With the interface that the variants are to have."""
        model = self.as_loaded.clone()
        if frozen := freeze_weight_inputs(model):
            progress.say(f"{frozen} weights were listed as inputs; the variants treat them as constants")
        if self.options.input_shapes:
            fix_input_shapes(model, parse_shapes(self.options.input_shapes, partial=True), self.ort)
        names = Names(model.graph)
        for node in all_nodes(model.graph):
            node.name = node.name or names.fresh(node.op_type)
        return model

    @cached_property
    def passes_checker(self) -> bool:
        return checker_complaint(self.model) is None

    def answer(self, feed: Feed) -> Outputs:
        try:
            return self.run(feed)
        except RuntimeFailure as failure:
            raise OnnxhoneError(
                f"the original does not take the samples. {failure.cause}", "check their shapes and values"
            ) from None

    def record(self, samples: Sequence[Sample], state: Mapping[str, int]) -> Reference:
        self.run.settle_on(samples[0].read())
        return Reference.record(self.answer, samples, state)

    def telling(self, samples: Sequence[Sample]) -> Reference:
        """A few samples that show what the outputs are. A list of detections shows nothing while it is empty."""
        for count in (EXAMPLES, _MOST_SEARCHED):
            reference = self.record(samples[:count], {})
            answers = map(reference.expected, range(len(reference.samples)))
            filled = np.array([[array.dtype.kind != "f" or array.any() for array in each] for each in answers])
            if filled.sum(0).min() >= EXAMPLES // 2:
                break
        return reference.only(np.argsort(-filled.sum(1), kind="stable")[:EXAMPLES].tolist())

    def _answering(self) -> ir.Model:
        """A copy of the model, with the outputs that `run` gives."""
        return self.model.clone()

    def find_roles(self, reference: Reference) -> list[Role]:
        shaped = self._answering()
        infer_shapes(shaped)
        examples = list(map(reference.example, range(len(reference.samples))))
        return find_roles(shaped, examples, self.options.task, self._hints)

    @cached_property
    def _hints(self) -> Hints:
        return read_hints(self.model.metadata_props, self.location)

    def affordable(self, typical: Sample, work: float = _SURVEY_WORK) -> int:
        scale = max(self.options.calib_limit / Options.calib_limit, 1)
        return 0 if self.run.failure else int(scale * work / self._work_of(typical))

    def _work_of(self, typical: Sample) -> float:
        model = self.model.clone()
        lift_constants(model.graph, Names(model.graph))  # Or sizes that are computed from them stay unknown.
        return work_of(model, typical.read())

    def traits(self, samples: Sequence[Sample]) -> list[Traits]:
        return traits_of(self.answer, samples, self.find_roles(self.telling(samples)))

    @cached_property
    def calibration(self) -> Sequence[Sample]:
        """Each stands alone: a stateful model's samples hold the state that the original had reached."""
        samples, state = self.dataset.calibration, self.dataset.state
        if not state:
            return samples
        steps = [dict(zip(feed, keep(list(feed.values())), strict=True)) for feed, _ in play(self.run, samples, state)]
        whole = [replace(sample, read=partial(_read, step)) for sample, step in zip(samples, steps, strict=True)]
        return sorted(whole, key=lambda sample: whole.index(sample) * 0.618 % 1)  # Any prefix spans the sequence.


def _read(stored: dict[str, ir.TensorProtocol]) -> Feed:
    return {name: tensor.numpy() for name, tensor in stored.items()}
