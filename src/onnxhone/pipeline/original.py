"""The user's model with its samples and its answers: what every variant is made from and judged against."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from itertools import compress
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from onnxhone import progress
from onnxhone.arguments import listed
from onnxhone.errors import OnnxhoneError
from onnxhone.measure import variations
from onnxhone.measure.differences import relative_error
from onnxhone.measure.hints import Hints, read_hints
from onnxhone.measure.reference import Reference, as_arrays, keep
from onnxhone.measure.roles import Role, find_roles
from onnxhone.measure.stand_in import StandIn, try_stand_in
from onnxhone.measure.survey import traits_of, work_of
from onnxhone.measure.tasks.reading import Unjudged
from onnxhone.model.builder import Names
from onnxhone.model.contract import Contract, checker_complaint, freeze_weight_inputs
from onnxhone.model.graph import all_nodes
from onnxhone.model.io.load import Source, load
from onnxhone.model.io.save import stored_size
from onnxhone.model.limits import check_demands
from onnxhone.model.shape_specs import parse_shapes
from onnxhone.model.shapes import infer_shapes
from onnxhone.options import Options
from onnxhone.pipeline.running import Runner
from onnxhone.samples.dataset import TEST_LIMIT, read_dataset
from onnxhone.samples.feeds import Feed, Outputs, Sample, play
from onnxhone.samples.generated import generate
from onnxhone.samples.rare import Traits
from onnxhone.simplify.surgery import fix_input_shapes
from onnxhone.targets.ort import RuntimeFailure, Setup, configured
from onnxhone.targets.table import PAIRWISE_SAFE_LIMIT, Target, find_targets

_EXAMPLES, _MOST_SEARCHED = 8, 512
_VARIATIONS = 4
_GENERATED_SIZES = (32, 64, 224, 256, 512, 640, 1)
_ROWS = (1, 7, 0, 1)
_RANDOM_ERROR = 1e-3
_SURVEY_WORK, _VERDICT_WORK = 2e12, 1e13  # Multiply-adds: on two cores, about half a minute and a few minutes.
_GROWTH = 4  # Of the held-out samples at each look. Few looks leave few chances to pass by luck.
_MORE = ", and then "


def targets_of(options: Options) -> list[Target]:
    return find_targets(options.target) or find_targets("ort")


@contextmanager
def runtime_for(options: Options) -> Iterator[None]:
    """Set up ONNX Runtime as the options ask, for the length of a job."""
    libraries = options.custom_op_library
    setup = Setup(
        listed(options.providers),
        [Path(path) for path in (libraries if isinstance(libraries, list | tuple) else [libraries])],  # type: ignore[arg-type]
        avoid_saturation=min(target.weight_limit for target in targets_of(options)) > PAIRWISE_SAFE_LIMIT,
    )
    with configured(setup):
        for target in targets_of(options) if options.check else ():
            target.runtime.name  # noqa: B018  (A missing runtime or provider stops the job here.)
        yield


class Original:
    def __init__(self, source: Source, options: Options, calibrating: bool = True) -> None:
        self.options = options
        self.location = None if isinstance(source, onnx.ModelProto) else source
        self.as_loaded = load(source)
        self.size_bytes = stored_size(self.as_loaded)
        self.model = self._prepared()
        if options.check or options.data is not None:
            check_demands(self.model)
        self.contract = Contract.of(self.model)
        self.run = Runner(self.model if options.input_shapes else self.as_loaded)
        self.dataset = read_dataset(self.model, self.location, options.data_options(), calibrating, self)
        self._further: list[Reference] = []

    def _prepared(self) -> ir.Model:
        """With the interface that the variants are to have."""
        model = self.as_loaded.clone()
        if frozen := freeze_weight_inputs(model):
            progress.say(f"{frozen} weights were listed as inputs; the variants treat them as constants")
        if self.options.input_shapes:
            fix_input_shapes(model, parse_shapes(self.options.input_shapes, partial=True))
        names = Names(model.graph)
        for node in all_nodes(model.graph):
            node.name = node.name or names.fresh(node.op_type)
        return model

    @property
    def name(self) -> str:
        return "the model" if self.location is None else str(self.location)

    @property
    def stem(self) -> str:
        return "model" if self.location is None else Path(self.location).stem

    @cached_property
    def passes_checker(self) -> bool:
        return checker_complaint(self.model) is None

    @cached_property
    def why_not_runnable(self) -> str | None:
        return self.run.failure

    def unload(self) -> None:
        """The runtime maps the original's files, which Windows then refuses to replace."""
        self.run.unload()

    def _answer(self, feed: Feed) -> Outputs:
        try:
            return self.run(feed)
        except RuntimeFailure as failure:
            raise OnnxhoneError(
                f"the original does not take the samples. {failure.cause}", "check their shapes and values"
            ) from None

    def _record(self, samples: Sequence[Sample], state: Mapping[str, int]) -> Reference:
        self.run.settle_on(samples[0].read())
        return Reference.record(self._answer, samples, state)

    def _telling(self, samples: Sequence[Sample]) -> Reference:
        """A few samples that show what the outputs are. A list of detections shows nothing while it is empty."""
        for count in (_EXAMPLES, _MOST_SEARCHED):
            reference = self._record(samples[:count], {})
            filled = np.array(
                [[array.dtype.kind != "f" or array.any() for array in each.answer] for each in reference.examples]
            )
            if filled.sum(0).min() >= _EXAMPLES // 2:
                break
        return reference.only(np.argsort(-filled.sum(1), kind="stable")[:_EXAMPLES].tolist())

    def _find_roles(self, reference: Reference) -> list[Role]:
        shaped = self.model.clone()
        infer_shapes(shaped)
        return find_roles(shaped, list(reference.examples[:_EXAMPLES]), self.options.task, self._hints)

    @cached_property
    def _hints(self) -> Hints:
        return read_hints(self.model.metadata_props, self.location)

    def affordable(self, typical: Sample, work: float = _SURVEY_WORK) -> int:
        scale = max(self.options.calib_limit / Options.calib_limit, 1)
        return 0 if self.why_not_runnable else int(scale * work / work_of(self.model, typical.read()))

    def traits(self, samples: Sequence[Sample]) -> list[Traits]:
        return traits_of(self._answer, samples, self._find_roles(self._telling(samples)))

    @cached_property
    def held_out(self) -> Reference | None:
        return self._record(self.dataset.held_out, self.dataset.state) if self.dataset.held_out else None

    @cached_property
    def most_held_out(self) -> int:
        """How far a verdict goes on drawing."""
        return min(self.affordable(self.dataset.held_out[0], _VERDICT_WORK), max(TEST_LIMIT, self.options.calib_limit))

    def further(self, look: int) -> Reference | None:
        """The samples that a verdict's next look adds, counting from 0. None if there are no more."""
        if look == len(self._further):
            assert self.held_out is not None
            dataset, taken = self.dataset, sum(len(each.samples) for each in self._further)
            wanted = min(_GROWTH * len(dataset.held_out), self.most_held_out) - len(self.held_out.samples)
            if wanted <= taken or not (samples := dataset.reserve.first(wanted)[taken:]):
                return None
            more = self._record(samples, dataset.state) if dataset.state else Reference.live(self._answer, samples)
            self._further.append(more)
            description = dataset.description.partition(_MORE)[0] + f"{_MORE}{taken + len(samples)} more"
            self.dataset = replace(dataset, held_out=[*dataset.held_out, *samples], description=description)
        return self._further[look]

    @cached_property
    def generated(self) -> Reference | None:
        """For a sanity check where there is no real data. None if the original takes nothing that we can make up."""
        shapes = self.options.data_options().sample_shapes
        for size in _GENERATED_SIZES:
            try:
                feeds = [generate(self.model, size, seed, shapes) for seed in range(2)]
                if size == _GENERATED_SIZES[0]:
                    self.run.settle_on(feeds[0])
                return Reference.record(self.run, [Sample("generated", partial(dict, feed)) for feed in feeds], {})
            except OnnxhoneError:
                continue
        return None

    @cached_property
    def calibration(self) -> Sequence[Sample]:
        """Each stands alone: a stateful model's samples hold the state that the original had reached."""
        samples, state = self.dataset.calibration, self.dataset.state
        if not state:
            return samples
        steps = [dict(zip(feed, keep(list(feed.values())), strict=True)) for feed, _ in play(self.run, samples, state)]
        whole = [replace(sample, read=partial(_read, step)) for sample, step in zip(samples, steps, strict=True)]
        return sorted(whole, key=lambda sample: whole.index(sample) * 0.618 % 1)  # Any prefix spans the sequence.

    @cached_property
    def _examples(self) -> Reference | None:
        samples, state = self.dataset.calibration or self.dataset.held_out, self.dataset.state
        if not samples:
            return self.generated
        return self._record(samples[:_EXAMPLES], state) if state else self._telling(samples)

    @cached_property
    def all_roles(self) -> list[Role]:
        return [] if self._examples is None else self._find_roles(self._examples)

    @cached_property
    def _is_steady(self) -> list[bool]:
        """Whether the original agrees with itself in each role, as it does not where it draws random numbers."""
        if self._examples is None:
            return []
        expected, again = self._examples.expected(0), as_arrays(self.run(self._examples.samples[0].read()))
        is_random = [relative_error(*pair) > _RANDOM_ERROR for pair in zip(expected, again, strict=True)]
        return [not any(is_random[index] for index in role.outputs) for role in self.all_roles]

    @cached_property
    def roles(self) -> list[Role]:
        return list(compress(self.all_roles, self._is_steady))

    @property
    def random_roles(self) -> list[Role]:
        return [role for role, steady in zip(self.all_roles, self._is_steady, strict=True) if not steady]

    @cached_property
    def judging_roles(self) -> list[Role]:
        """For the verdict. A random output can still be held to giving numbers."""
        roles = self.roles
        if self.held_out is not None and self._examples is not None:
            roles = self.held_out.fitted(roles, *[self._examples] * bool(self.dataset.calibration))
        return [*roles, *(replace(role, reading=Unjudged(), where=None, is_second=True) for role in self.random_roles)]

    @cached_property
    def stand_in(self) -> StandIn:
        reference = self.held_out or self.generated
        assert reference is not None
        return try_stand_in(reference, self.judging_roles, 1 - self.options.min_agreement)

    @cached_property
    def variations(self) -> dict[str, Reference]:
        """Held-out samples in the other shapes that the model takes."""
        reference = self.held_out or self.generated
        if reference is None or self.dataset.state:
            return {}
        samples = reference.samples
        by_size = sorted(samples, key=lambda sample: -sum(extent.size for extent in sample.extents.values()))
        # Each row is tried, beside samples whose answers would not do for it.
        batches = [
            ([samples[own if place == row else other] for place in range(max(row + 1, 2))], row)
            for (own, other), row in zip(self.stand_in.telling, _ROWS, strict=False)
        ]
        found = {
            "at a second size": variations.smaller(self.model, self.run, samples[:_VARIATIONS]),
            "at a larger size": variations.larger(self.model, self.run, by_size[: _VARIATIONS // 2]),
            "in a batch": variations.batched(self.model, self.run, batches),
            "with a cached past": variations.cached(self.model, self.run, samples[:_VARIATIONS]),
        }
        return {where: reference for where, reference in found.items() if reference is not None}

    @cached_property
    def padded_calibration(self) -> Reference | None:
        samples = self.calibration[: 6 * _VARIATIONS]
        batches = [([sample, samples[(at + 1) % len(samples)]], 0) for at, sample in enumerate(samples)]
        return variations.batched(self.model, self.run, batches, only_padded=True)


def _read(stored: dict[str, ir.TensorProtocol]) -> Feed:
    return {name: tensor.numpy() for name, tensor in stored.items()}
