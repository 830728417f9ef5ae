"""The original's answers, and how they are read: what every variant is held against."""

from dataclasses import replace
from functools import cached_property, partial
from itertools import compress

from onnxhone import progress
from onnxhone.errors import OnnxhoneError
from onnxhone.measure import variations
from onnxhone.measure.differences import relative_error
from onnxhone.measure.load import Load
from onnxhone.measure.metrics.scoring import Labels
from onnxhone.measure.reference import Reference, as_arrays
from onnxhone.measure.roles import Role
from onnxhone.measure.stand_in import StandIn, try_stand_in
from onnxhone.measure.tasks.reading import Unjudged
from onnxhone.model.shape_specs import parse_shapes
from onnxhone.pipeline.results import Timed
from onnxhone.pipeline.subject import EXAMPLES, Subject
from onnxhone.samples.draw import A_QUERY, TEST_LIMIT
from onnxhone.samples.feeds import Feed, Sample
from onnxhone.samples.generated import generate
from onnxhone.targets.ort import RuntimeFailure

_VARIATIONS, _ROWS = 4, (1, 7, 0, 1)  # Samples for each other shape, and their rows in the batches.
_GENERATED_SIZES = (32, 64, 224, 256, 512, 640, 1)
_RANDOM_ERROR, _ROW_ERROR = 1e-3, 1e-5
_VERDICT_WORK = 1e13  # Multiply-adds spent on settling a verdict: on two cores, a few minutes.
_GROWTH = 4  # Of the held-out samples at each look. Few looks leave few chances to pass by luck.
_MORE = ", and then "


class Judge:
    def __init__(self, subject: Subject) -> None:
        self.subject, self.options = subject, subject.options
        self.dataset = subject.dataset  # Its held-out samples grow with each further look.
        self._further: list[Reference] = []
        self.labels = self._labels() if self.options.labels is not None and self.options.check else None

    def _labels(self) -> Labels | None:
        """At once, so that labels which do not fit stop the job before the long work."""
        if self.dataset.state:
            raise OnnxhoneError("--labels cannot score a model with --state", "leave out --labels")
        if self.held_out is None:
            raise OnnxhoneError("there are no held-out samples for --labels", "give --data or --test-data")
        return Labels(self.subject.answer, self.held_out, self.dataset, self.roles, self.options, self.most_held_out)

    @cached_property
    def held_out(self) -> Reference | None:
        return self._held_out_alone and self.load.applied(self._held_out_alone)

    @cached_property
    def _held_out_alone(self) -> Reference | None:
        return self.subject.record(self.dataset.held_out, self.dataset.state) if self.dataset.held_out else None

    @cached_property
    def load(self) -> Load:
        subject, load = self.subject, Load(self.options.threads, self.options.batch_size, self.subject.model)
        if load.batch == 1 or subject.run.failure:
            return replace(load, batch=1)
        if self.dataset.state or self._examples is None:
            raise OnnxhoneError(
                "--batch-size needs samples that stand alone", "give --data without --state, or leave it out"
            )
        try:
            subject.run(load.feed(self._examples.samples))
        except RuntimeFailure as failure:
            raise OnnxhoneError(
                f"the original takes no batch of {load.batch}. {failure.cause}", "leave out --batch-size"
            ) from None
        scores = load.applied(self._examples).score(subject.run, self.roles).by_role
        if mixed := [each.role for each in scores if each.plain_error > _ROW_ERROR]:
            labels = ", ".join(dict.fromkeys(role.label for role in mixed))
            progress.say(f"a batch holds no row for each sample in {labels}, so there the samples are judged alone")
        return replace(load, pooled=frozenset(index for role in mixed for index in role.outputs))

    @cached_property
    def timing_feed(self) -> Feed | None:
        return None if self.reference is None else self.load.feed(self.reference.samples)

    @property
    def timed(self) -> Timed | None:
        feed = None if self.subject.run.failure else self.timing_feed
        shapes = {name: array.shape for name, array in (feed or {}).items() if array.size}
        return Timed(self.load.batch, self.load.threads, shapes) if shapes else None

    @cached_property
    def most_held_out(self) -> int:
        """How far a verdict goes on drawing."""
        typical = self.dataset.held_out[0]
        most = max(TEST_LIMIT, self.options.calib_limit) * (1 if typical.query is None else A_QUERY)
        return min(self.subject.affordable(typical, _VERDICT_WORK), most)

    def further(self, look: int) -> Reference | None:
        """The samples that a verdict's next look adds, counting from 0. None if there are no more."""
        if look == len(self._further):
            assert self.held_out is not None
            dataset, taken = self.dataset, sum(len(each.samples) for each in self._further)
            wanted = min(_GROWTH * len(dataset.held_out), self.most_held_out) - len(self.held_out.samples)
            if wanted <= taken or not (samples := dataset.reserve.first(wanted)[taken:]):
                return None
            more = (
                self.subject.record(samples, dataset.state)
                if dataset.state
                else Reference(samples, (), original=self.subject.answer)
            )
            self._further.append(self.load.applied(more))
            description = dataset.description.partition(_MORE)[0] + f"{_MORE}{taken + len(samples)} more"
            self.dataset = replace(dataset, held_out=[*dataset.held_out, *samples], description=description)
        return self._further[look]

    @cached_property
    def generated(self) -> Reference | None:
        """For a sanity check where there is no real data. None if the original takes nothing that we can make up."""
        shapes = parse_shapes(self.options.sample_shapes)
        for size in _GENERATED_SIZES:
            try:
                feeds = [generate(self.subject.model, size, seed, shapes) for seed in range(2)]
                if size == _GENERATED_SIZES[0]:
                    self.subject.run.settle_on(feeds[0])
                return Reference.record(
                    self.subject.run, [Sample("generated", partial(dict, feed)) for feed in feeds], {}
                )
            except OnnxhoneError:
                continue
        return None

    @property
    def reference(self) -> Reference | None:
        return self.held_out or self.generated

    @cached_property
    def _examples(self) -> Reference | None:
        samples, state = self.dataset.calibration or self.dataset.held_out, self.dataset.state
        if not samples:
            return self.generated
        return self.subject.record(samples[:EXAMPLES], state) if state else self.subject.telling(samples)

    @cached_property
    def all_roles(self) -> list[Role]:
        return [] if self._examples is None else self.subject.find_roles(self._examples)

    @cached_property
    def _is_steady(self) -> list[bool]:
        """Whether the original agrees with itself in each role, as it does not where it draws random numbers."""
        if self._examples is None:
            return []
        expected, again = self._examples.expected(0), as_arrays(self.subject.run(self._examples.samples[0].read()))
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
        reference = self.reference
        assert reference is not None
        return try_stand_in(reference, self.judging_roles, 1 - self.options.min_agreement)

    @cached_property
    def variations(self) -> dict[str, Reference]:
        """Held-out samples in the other shapes that the model takes."""
        reference = self.reference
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
            "at a second size": variations.smaller(self.subject.model, self.subject.run, samples[:_VARIATIONS]),
            "at a larger size": variations.larger(self.subject.model, self.subject.run, by_size[: _VARIATIONS // 2]),
            "in a batch": variations.batched(self.subject.model, self.subject.run, batches),
            "with a cached past": variations.cached(self.subject.model, self.subject.run, samples[:_VARIATIONS]),
        }
        return {where: reference for where, reference in found.items() if reference is not None}

    @cached_property
    def padded_calibration(self) -> Reference | None:
        samples = self.subject.calibration[: 6 * _VARIATIONS]
        batches = [([sample, samples[(at + 1) % len(samples)]], 0) for at, sample in enumerate(samples)]
        return variations.batched(self.subject.model, self.subject.run, batches, only_padded=True)
