"""A model that writes text, as a job's subject. A sample is a prompt with the path that the original takes from it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from statistics import mean

import numpy as np
import onnx_ir as ir

from onnxhone.measure.parallel import in_parallel
from onnxhone.measure.reference import Reference
from onnxhone.measure.roles import Role
from onnxhone.model.builder import Builder
from onnxhone.model.graph import weight_bytes
from onnxhone.model.tensors import Array
from onnxhone.samples.audio import expects_audio
from onnxhone.samples.feeder import Feeder
from onnxhone.samples.feeds import Dataset, Feed, Outputs, Reserve, Run, Sample
from onnxhone.samples.inputs import Input, inputs_of
from onnxhone.samples.processors import MODEL_CONFIG
from onnxhone.whole.assembly import Assembly, Graphs
from onnxhone.whole.files.folder import ENCODER, STEPS
from onnxhone.whole.generation.loop import FROM_ENCODER, LOGITS, Loop, first_of, refuse_unknown, step_feed
from onnxhone.whole.generation.paths import AT_ONCE, Paths
from onnxhone.whole.generation.prompts import Prompter
from onnxhone.whole.generation.readings import (
    IDS,
    SCORES,
    WRITTEN,
    Tokens,
    Words,
    likeliest_in_graph,
    run_outputs,
)
from onnxhone.whole.generation.rules import GENERATION_CONFIG, Rules
from onnxhone.whole.graphs import inner_name

PATH, _OF_DECODER = "path", "decoder_"  # Inputs of the joined model, beside the encoder's.

_MEASURED_PATHS = 8
_WORK_A_WEIGHT_BYTE = 2  # At each step.
_RUNS_A_SAMPLE = 2  # The original's, and the variant's.


def all_in(reserve: Reserve) -> Iterator[Sample]:
    taken = 0
    while fresh := reserve.first(taken + 1)[taken:]:
        taken += len(fresh)
        yield from fresh


class Generation(Assembly):
    loops = True

    @cached_property
    def rules(self) -> Rules:
        model, generation = map(self.folder.settings, (MODEL_CONFIG, GENERATION_CONFIG))
        return Rules.of(model, generation, has_encoder=ENCODER in self.parts)

    @cached_property
    def prompter(self) -> Prompter:
        front = self.parts.get(ENCODER) or self.parts[first_of(self.parts)]
        return Prompter(front.model, ENCODER in self.parts, self.location, self.options, self.rules)

    @cached_property
    def _inputs(self) -> dict[str, Input]:
        """Of the decoder's first step."""
        return inputs_of(self.parts[first_of(self.parts)].model)

    @property
    def takes_padding(self) -> bool:
        return any(spec.role == "mask" and name not in FROM_ENCODER for name, spec in self._inputs.items())

    @cached_property
    def is_speech(self) -> bool:
        return expects_audio(Feeder(self.prompter.front, {}, {}, {}), self.options.preprocess)

    def refuse_unknown(self, loaded: Graphs, names: Mapping[str, str]) -> None:
        for role in (role for role in loaded if role != ENCODER):
            refuse_unknown(names[role], loaded[role], loaded.get(ENCODER))

    def source_of(self, part: str, name: str) -> str:
        if part == ENCODER or name not in FROM_ENCODER:
            return name if part == ENCODER else _OF_DECODER + name
        source = FROM_ENCODER[name]
        return source if source in self.originals[ENCODER].inputs else inner_name(ENCODER, source)

    def head(self, build: Builder, values: Mapping[str, ir.Value]) -> Mapping[str, ir.Value]:
        path = ir.Value(name=PATH, type=ir.TensorType(ir.DataType.INT64), shape=ir.Shape([None, "steps"]))
        build.graph.inputs.append(path)
        return likeliest_in_graph(build, values[inner_name(first_of(self.parts), LOGITS)], path)

    def feed(self, encoded: Feed, start: Array, path: Array, mask: Array | None = None) -> Feed:
        """With all of the path at once, as the joined model takes it. `mask` is that of the start."""
        tokens = np.column_stack([start, path[:, :-1]])
        whole = np.ones_like(tokens)
        whole[:, : start.shape[1]] = 1 if mask is None else mask
        own = step_feed(self._inputs, tokens, whole, {})
        return encoded | {_OF_DECODER + name: array for name, array in own.items()} | {PATH: path}

    def taken_apart(self, feed: Feed) -> tuple[Feed, Array, Array, Array]:
        """The inverse of `feed`."""
        own = {spec.role: feed[_OF_DECODER + name] for name, spec in self._inputs.items() if _OF_DECODER + name in feed}
        length = own["ids"].shape[1] - feed[PATH].shape[1] + 1
        start = own["ids"][:, :length].astype(np.int64)
        encoded = {name: array for name, array in feed.items() if name != PATH and not name.startswith(_OF_DECODER)}
        return encoded, start, feed[PATH], own["mask"][:, :length] if "mask" in own else np.ones_like(start)

    def _followed(self, loop: Loop, runs_free: bool, feed: Feed) -> Outputs:
        """A batch's rows come one after another. Running free costs nothing until the model leaves the path."""
        encoded, start, path, mask = self.taken_apart(feed)
        context, written = loop.encode(encoded), path[-1].tolist()
        rows: list[list[tuple[Array, Array]]] = [[] for _ in path]
        on_path = runs_free and len(path) == 1
        if on_path and self.rules.opening and not np.array_equal(own := loop.opening(context), start):
            on_path, written = False, loop.write(loop.begin(context, own))[0].tokens
        for at, state in enumerate(loop.follow(loop.begin(context, start, mask), path)):
            for row, steps in enumerate(rows):
                steps.append(loop.likeliest(state, at, row))
            if on_path and rows[0][at][0][0] != written[at]:
                on_path, written = False, loop.write(state, written[:at])[0].tokens
        return run_outputs([step for steps in rows for step in steps], written)

    def wired(self, loaded: Graphs, runs_free: bool = False) -> Run:
        return partial(self._followed, Loop(loaded, self.rules), runs_free or self.is_speech)

    def feed_of(self, part: str, feed: Feed) -> Feed:
        encoded, start, path, _ = self.taken_apart(feed)
        if part == ENCODER:
            return encoded
        loop, inputs = Loop(self.originals, self.rules), inputs_of(self.parts[part].model)
        context, tokens = loop.encode(encoded), np.column_stack([start, path[:, :-1]])
        if part == STEPS:
            longer = np.ones((1, tokens.size + 1), np.int64)
            own = step_feed(inputs, path[:, -1:], longer, loop.begin(context, tokens).cache)
        else:
            own = step_feed(inputs, tokens, np.ones_like(tokens), {})
        return own | {name: array for name, array in context.items() if name in inputs}

    @cached_property
    def _paths(self) -> Paths:
        in_batches = self.takes_padding and ENCODER not in self.parts
        return Paths(Loop(self.originals, self.rules), self.prompter, self.feed, in_batches)

    def continued(self, samples: Sequence[Sample]) -> list[Sample]:
        """From the samples of prompts."""
        return [replace(sample, read=read) for sample, read in zip(samples, self._paths.readers(samples), strict=True)]

    def as_original(self, feed: Feed) -> Outputs:
        return self._paths.answers(feed) or super().as_original(feed)

    def _dataset(self, calibrating: bool) -> Dataset:
        self.prompts = prompts = self.prompter.read(calibrating)
        rest = all_in(prompts.reserve)
        batches = iter(lambda: list(islice(rest, AT_ONCE)), [])
        reserve = Reserve([sample] for batch in batches for sample in self.continued(batch))
        calibration, held_out = self.continued(prompts.calibration), self.continued(prompts.held_out)
        return Dataset(calibration, held_out, description=prompts.description, reserve=reserve)

    @cached_property
    def steps(self) -> float:
        samples = (self.dataset.calibration or self.dataset.held_out)[:_MEASURED_PATHS]
        return mean(in_parallel(lambda sample: int(sample.read()[PATH].size), samples))

    def _work_of(self, typical: Sample) -> float:
        stepping = _WORK_A_WEIGHT_BYTE * weight_bytes(self.parts[first_of(self.parts)].model.graph) * self.steps
        return _RUNS_A_SAMPLE * (super()._work_of(typical) + stepping)

    def find_roles(self, reference: Reference) -> list[Role]:
        tokens = Tokens(self.rules.ends)
        words = Role("the words", (WRITTEN,), Words(tokens, self.prompter.decode))
        return [Role("the next tokens", (IDS, SCORES), tokens), *[words] * self.is_speech]
