"""A model that writes text, as a job's subject. A sample is a prompt with the path that the original takes from it."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from statistics import mean

import numpy as np
import onnx_ir as ir

from onnxhone.errors import OnnxhoneError
from onnxhone.measure.parallel import in_parallel
from onnxhone.measure.reference import Reference, keep
from onnxhone.measure.roles import Role
from onnxhone.model.builder import Builder
from onnxhone.model.graph import weight_bytes
from onnxhone.model.tensors import Array
from onnxhone.options import Options
from onnxhone.precision.weights.once import Once
from onnxhone.samples.audio import expects_audio
from onnxhone.samples.feeder import Feeder
from onnxhone.samples.feeds import Dataset, Feed, Outputs, Reserve, Run, Sample
from onnxhone.samples.inputs import Input, inputs_of
from onnxhone.samples.processors import MODEL_CONFIG
from onnxhone.targets.ort import OnnxRuntime, RuntimeFailure
from onnxhone.whole.assembly import Assembly, Graphs
from onnxhone.whole.files.folder import ENCODER, STEPS, Folder
from onnxhone.whole.generation.loop import FROM_ENCODER, LOGITS, Loop, first_of, refuse_unknown, step_feed
from onnxhone.whole.generation.prompts import Prompt, Prompter
from onnxhone.whole.generation.readings import IDS, SCORES, WRITTEN, Tokens, Words, likeliest, likeliest_in_graph
from onnxhone.whole.generation.rules import GENERATION_CONFIG, Rules
from onnxhone.whole.graphs import inner_name

PATH, _OF_DECODER = "path", "decoder_"  # Inputs of the joined model, beside the encoder's.

_MEASURED_PATHS = 8
_WORK_A_WEIGHT_BYTE = 2  # At each step.
_RUNS_A_SAMPLE = 2  # The original's, and the variant's.


def key_of(feed: Feed) -> bytes:
    digest = hashlib.sha256()
    for name in sorted(feed):
        digest.update(f"{name}{feed[name].shape}".encode() + feed[name].tobytes())
    return digest.digest()


def all_in(reserve: Reserve) -> Iterator[Sample]:
    taken = 0
    while fresh := reserve.first(taken + 1)[taken:]:
        taken += len(fresh)
        yield from fresh


def _outputs(steps: Sequence[tuple[Array, Array]], written: Sequence[int]) -> list[Array]:
    return [*(np.stack(column)[None] for column in zip(*steps, strict=True)), np.array([written])]


class Generation(Assembly):
    def __init__(self, folder: Folder, options: Options, ort: OnnxRuntime, calibrating: bool = True) -> None:
        self._paths = Once()
        self._answers: dict[bytes, list[ir.TensorProtocol]] = {}  # The original's, from when it wrote each path.
        super().__init__(folder, options, ort, calibrating)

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

    def join(self, parts: Mapping[str, ir.Model]) -> ir.Model:
        for role in self.originals.keys() - {ENCODER}:
            refuse_unknown(self.folder.graphs[role], self.originals[role], self.originals.get(ENCODER))
        return super().join(parts)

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
        """For the last row. Running free costs nothing until the model leaves the path."""
        encoded, start, path, mask = self.taken_apart(feed)
        context, steps, written = loop.encode(encoded), [], path[-1].tolist()
        on_path = runs_free and len(path) == 1
        if on_path and self.rules.opening and not np.array_equal(own := loop.opening(context), start):
            on_path, written = False, [token for _, token in loop.write(loop.begin(context, own))]
        for at, state in enumerate(loop.follow(loop.begin(context, start, mask), path)):
            steps.append(likeliest(state.logits))
            if on_path and loop.pick(state, at) != written[at]:
                on_path, written = False, [*written[:at], *(token for _, token in loop.write(state, at))]
        return _outputs(steps, written)

    def wired(self, loaded: Graphs, runs_free: bool = False) -> Run:
        return partial(self._followed, Loop(loaded, self.rules), runs_free or self.is_speech)

    def feed_of(self, part: str, feed: Feed) -> Feed:
        encoded, start, path, _ = self.taken_apart(feed)
        if part == ENCODER:
            return encoded
        loop, inputs = Loop(self.originals, self.rules), inputs_of(self.parts[part].model)
        context, tokens = loop.encode(encoded), np.column_stack([start, path[:, :-1]])
        if part != STEPS:
            return {
                name: array
                for name, array in (context | step_feed(inputs, tokens, np.ones_like(tokens), {})).items()
                if name in inputs
            }
        state = loop.begin(context, tokens)
        step = step_feed(inputs, path[:, -1:], np.ones((1, tokens.shape[1] + 1), np.int64), state.cache)
        return {name: array for name, array in (context | step).items() if name in inputs}

    def _write(self, prompt: Prompt) -> tuple[Array, Array]:
        loop = Loop(self.originals, self.rules)
        try:
            context = loop.encode(prompt.encoded)
            start = loop.opening(context) if prompt.tokens is None else prompt.tokens
            steps, path = zip(
                *((likeliest(state.logits), token) for state, token in loop.write(loop.begin(context, start))),
                strict=True,
            )
        except RuntimeFailure as failure:
            cause = f"the original does not take the samples. {failure.cause}"
            raise OnnxhoneError(cause, "check that it is a model that writes text, with dynamic lengths") from None
        self._answers[key_of(self.feed(prompt.encoded, start, np.array([path])))] = keep(_outputs(steps, path))
        return start, np.array([path])

    def continued(self, sample: Sample) -> Sample:
        """From a prompt's sample. The original writes its path when that is first needed."""

        def read() -> Feed:
            prompt = self.prompter.prompt(sample.read(), sample.label)
            return self.feed(prompt.encoded, *self._paths(sample.read, lambda: self._write(prompt)))

        return replace(sample, read=read)

    def as_original(self, feed: Feed) -> Outputs:
        known = self._answers.get(key_of(feed))
        return super().as_original(feed) if known is None else [tensor.numpy() for tensor in known]

    def _dataset(self, calibrating: bool) -> Dataset:
        self.prompts = prompts = self.prompter.read(calibrating)
        calibration, held_out = (list(map(self.continued, each)) for each in (prompts.calibration, prompts.held_out))
        reserve = Reserve([self.continued(sample)] for sample in all_in(prompts.reserve))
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
