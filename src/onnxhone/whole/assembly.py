"""A subject of several graphs. Its `model` is their parts joined, and its `run` goes through the files themselves."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import NamedTuple

import onnx_ir as ir

from onnxhone.errors import OnnxhoneError
from onnxhone.measure.latency import paired_latency
from onnxhone.model.builder import Builder
from onnxhone.model.graph import name_of
from onnxhone.model.opsets import opset_of, with_opset
from onnxhone.options import Options
from onnxhone.pipeline.judging.held_out import HeldOutCheck
from onnxhone.pipeline.judging.judge import Judge
from onnxhone.pipeline.results import Measurement
from onnxhone.pipeline.running import Runner
from onnxhone.pipeline.subject import Subject
from onnxhone.samples.arrays.stored import keep_feed
from onnxhone.samples.feeds import Dataset, Feed, Outputs, Run, Sample
from onnxhone.samples.inputs import Input, inputs_of
from onnxhone.targets.ort import OnnxRuntime
from onnxhone.whole import graphs
from onnxhone.whole.files.folder import DECODER, MERGED, STEPS, Folder

_FOR_ONE_GRAPH = ("input_shapes", "state", "io_types", "batch_size")
_PART_SAMPLES = 16  # For fp16, which has only overflows to find.


class Graph(NamedTuple):
    """One that is loaded."""

    run: Run
    inputs: Mapping[str, Input]
    outputs: Sequence[str]

    @classmethod
    def of(cls, run: Run, model: ir.Model) -> "Graph":
        return cls(run, inputs_of(model), [name_of(value) for value in model.graph.outputs])

    def __call__(self, feed: Feed) -> Feed:
        """Takes what it needs of the feed."""
        return dict(
            zip(self.outputs, self.run({name: feed[name] for name in self.inputs if name in feed}), strict=True)
        )


Graphs = Mapping[str, Graph]  # By role.


def in_use(by_role: Mapping[str, object]) -> list[str]:
    """Loaders take a merged decoder where there is one."""
    return [role for role in by_role if MERGED not in by_role or role not in (DECODER, STEPS)]


class _Together(Runner):
    def __init__(self, assembly: "Assembly") -> None:
        super().__init__(assembly.model, assembly.ort)
        self._runners = [assembly.files[role].run for role in in_use(assembly.files)]
        self._run = assembly.as_original

    @property
    def failure(self) -> str | None:
        return next(filter(None, (runner.failure for runner in self._runners)), None)

    def settle_on(self, feed: Feed) -> None:
        pass

    def __call__(self, feed: Feed) -> Outputs:
        return self._run(feed)


class Assembly(Subject):
    """A part is a graph without branches: a file, or half of a merged decoder."""

    loops = False

    def __init__(self, folder: Folder, options: Options, ort: OnnxRuntime, calibrating: bool = True) -> None:
        for name in _FOR_ONE_GRAPH:
            if getattr(options, name) not in (getattr(Options, name), None, [], {}):
                flag = f"--{name.replace('_', '-')}"
                raise OnnxhoneError(f"{flag} is for one graph at a time", "leave it out, or pass an .onnx file")
        self.folder, self.options = folder, options
        self._bare = replace(options, data=None, test_data=None, labels=None, task=None, sample_shapes=None)
        self.files = {role: Subject(folder.graph(role), self._bare, ort) for role in folder.graphs}
        self.parts = {role: self.files[role] for role in in_use(self.files) if role != MERGED} | self._branches(ort)
        self.refuse_unknown(self.originals, folder.graphs)
        self.leading = [name for name in self.parts if name != STEPS]
        whole = self.join({name: part.model for name, part in self.parts.items()})
        super().__init__(whole, options, ort, calibrating, location=folder.graph(next(iter(folder.graphs))))
        self.size_bytes = sum(self.files[role].size_bytes for role in in_use(self.files))
        for name, part in self.parts.items():
            samples = [self._for_part(name, sample) for sample in self.dataset.calibration[:_PART_SAMPLES]]
            part.dataset = Dataset(samples)

    def _branches(self, ort: OnnxRuntime) -> dict[str, Subject]:
        if MERGED not in self.files:
            return {}
        whole, name = self.files[MERGED].model, self.folder.graphs[MERGED]
        if (steps := graphs.branches(whole)) is None:
            return {DECODER: self.files[MERGED]}
        for role in {DECODER, STEPS} & self.files.keys():
            if not graphs.large_weights(self.files[role].model) <= graphs.large_weights(whole):
                raise OnnxhoneError(
                    f"{self.folder.graphs[role]} has other weights than {name}", "remove the one that is out of date"
                )
        return {role: Subject(step, self._bare, ort) for role, step in zip((DECODER, STEPS), steps, strict=True)}

    def _for_part(self, name: str, sample: Sample) -> Sample:
        kept = cache(lambda: keep_feed(self.feed_of(name, sample.read())))
        return Sample(sample.label, lambda: kept()())

    def _runner(self) -> Runner:
        return _Together(self)

    @cached_property
    def originals(self) -> Graphs:
        return {role: Graph.of(self.files[role].run, self.files[role].model) for role in in_use(self.files)}

    def join(self, parts: Mapping[str, ir.Model]) -> ir.Model:
        opset = max(opset_of(parts[name]) for name in self.leading)
        return graphs.joined({name: with_opset(parts[name], opset) for name in self.leading}, self.source_of, self.head)

    def file_of(self, role: str, parts: Mapping[str, ir.Model]) -> ir.Model:
        """From the parts as they are now."""
        like = self.files[role].model
        if own := [name for name, part in self.parts.items() if part is self.files[role]]:
            return parts[own[0]]
        if role == MERGED:
            return graphs.merged([parts[DECODER], parts[STEPS]], like)
        return graphs.restricted(parts[role], like)

    @property
    def steps(self) -> float:
        """How often a sample runs its last graph."""
        return 1

    def as_original(self, feed: Feed) -> Outputs:
        return self.wired(self.originals)(feed)

    def refuse_unknown(self, loaded: Graphs, names: Mapping[str, str]) -> None:
        """Graphs that cannot be wired."""

    def source_of(self, part: str, name: str) -> str:
        """See `graphs.joined`."""
        return name

    def head(self, build: Builder, values: Mapping[str, ir.Value]) -> Mapping[str, ir.Value]:
        raise NotImplementedError

    def wired(self, loaded: Graphs) -> Run:
        """Does with these graphs what the joined model does."""
        raise NotImplementedError

    def feed_of(self, part: str, feed: Feed) -> Feed:
        """What the part gets, when the whole gets this."""
        raise NotImplementedError


class AssemblyJudge(Judge):
    subject: Assembly

    def held_out_check(self, loaded: Graphs, blank: Measurement, exact: bool, is_half: bool) -> Measurement:
        return HeldOutCheck(self.subject.wired(loaded), self, exact).measurement(blank, is_half)

    def with_times(self, found: Measurement, loaded: Sequence[Graphs], feed: Feed) -> Measurement:
        """The variant comes last, after the original if that runs there."""
        latency = paired_latency(list(map(self.subject.wired, loaded)), feed)[-1]
        return replace(found, speedup=latency.speedup, milliseconds=latency.milliseconds, timing_noise=latency.noise)
