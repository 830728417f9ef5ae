"""The user's model with its samples and its answers: what every variant is made from and judged against."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import onnx
import onnx_ir as ir

from onnxhone import progress
from onnxhone.arguments import listed
from onnxhone.errors import OnnxhoneError
from onnxhone.measure import variations
from onnxhone.measure.reference import Reference, keep
from onnxhone.measure.roles import Role, find_roles
from onnxhone.model.builder import Names
from onnxhone.model.contract import Contract, checker_complaint, freeze_weight_inputs
from onnxhone.model.graph import all_nodes
from onnxhone.model.limits import check_demands
from onnxhone.model.load import Source, load
from onnxhone.model.save import stored_size
from onnxhone.model.shape_specs import parse_shapes
from onnxhone.model.shapes import infer_shapes
from onnxhone.pipeline.options import Options
from onnxhone.samples.dataset import read_dataset
from onnxhone.samples.feeds import Feed, Outputs, Sample, play
from onnxhone.samples.generated import generate
from onnxhone.simplify.surgery import fix_input_shapes
from onnxhone.targets.ort import RuntimeFailure, Session, Setup, configured
from onnxhone.targets.table import PAIRWISE_SAFE_LIMIT, Target, find_targets

_EXAMPLES = 8
_VARIATIONS = 4
_GENERATED_SIZES = (32, 64, 224, 256, 512, 640, 1)
_RANDOM_ERROR = 1e-6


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
        self.dataset = read_dataset(self.model, self.location, options.data_options(), calibrating)

    def _prepared(self) -> ir.Model:
        """With the interface that the variants are to have."""
        model = self.as_loaded.clone()
        if frozen := freeze_weight_inputs(model):
            progress.say(f"{frozen} weights were listed as inputs; the variants treat them as constants")
        if self.options.input_shapes:
            fix_input_shapes(model, parse_shapes(self.options.input_shapes))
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
    def _loaded(self) -> Session | RuntimeFailure:
        try:
            return Session(self.as_loaded, threads=1)
        except RuntimeFailure as failure:
            return failure

    @cached_property
    def why_not_runnable(self) -> str | None:
        return self._loaded.cause if isinstance(self._loaded, RuntimeFailure) else None

    def unload(self) -> None:
        """The runtime maps the original's files, which Windows then refuses to replace."""
        vars(self).pop("_loaded", None)

    def run(self, feed: Feed) -> Outputs:
        if isinstance(self._loaded, RuntimeFailure):
            raise self._loaded
        return self._loaded.run(feed)

    def _record(self, samples: Sequence[Sample]) -> Reference:
        try:
            return Reference.record(self.run, samples, self.dataset.state)
        except RuntimeFailure as failure:
            raise OnnxhoneError(
                f"the original does not take the samples. {failure.cause}", "check their shapes and values"
            ) from None

    @cached_property
    def held_out(self) -> Reference | None:
        return self._record(self.dataset.held_out) if self.dataset.held_out else None

    @cached_property
    def generated(self) -> Reference | None:
        """For a sanity check where there is no real data. None if the original takes nothing that we can make up."""
        shapes = self.options.data_options().sample_shapes
        for size in _GENERATED_SIZES:
            try:
                feeds = [generate(self.model, size, seed, shapes) for seed in range(2)]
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
        samples = self.dataset.calibration[:_EXAMPLES]
        return self._record(samples) if samples else self.held_out or self.generated

    @cached_property
    def all_roles(self) -> list[Role]:
        if self._examples is None:
            return []
        shaped = self.model.clone()
        infer_shapes(shaped)
        return find_roles(shaped, self._examples.examples(_EXAMPLES), self.options.task)

    @cached_property
    def roles(self) -> list[Role]:
        """Without those on which the original disagrees with itself, as it does where it draws random numbers."""
        if self._examples is None:
            return []
        again = self._examples.only([0]).score(self.run, self.all_roles)
        steady = (tallies[0].error <= _RANDOM_ERROR * tallies[0].weight for tallies in again.tallies)
        return [role for role, is_steady in zip(self.all_roles, steady, strict=True) if is_steady]

    @property
    def random_roles(self) -> list[Role]:
        return [role for role in self.all_roles if role not in self.roles]

    @cached_property
    def variations(self) -> dict[str, Reference]:
        """Held-out samples in the other shapes that the model takes."""
        reference = self.held_out or self.generated
        samples = reference.samples[:_VARIATIONS] if reference and not self.dataset.state else []
        found = {
            "at a second size": variations.resized(self.model, self.run, samples),
            "in a batch": variations.batched(self.model, self.run, samples),
            "with a cached past": variations.cached(self.model, self.run, samples),
        }
        return {where: reference for where, reference in found.items() if reference is not None}

    @cached_property
    def padded_calibration(self) -> Reference | None:
        return variations.batched(self.model, self.run, self.calibration[: 6 * _VARIATIONS], only_padded=True)


def _read(stored: dict[str, ir.TensorProtocol]) -> Feed:
    return {name: tensor.numpy() for name, tensor in stored.items()}
