"""The verdict on a model that writes text: its tokens along the original's path, its own texts, and its speed."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain

import numpy as np

from onnxhone import progress
from onnxhone.errors import OnnxhoneError
from onnxhone.measure.latency import paired_latency
from onnxhone.measure.metrics.scoring import labelled_samples
from onnxhone.measure.metrics.words import Transcripts
from onnxhone.measure.parallel import in_parallel
from onnxhone.measure.reference import Reference
from onnxhone.model.tensors import Array
from onnxhone.pipeline.judging.held_out import HeldOutCheck
from onnxhone.pipeline.results import Measurement, Pace, TextPair, Texts, Timed
from onnxhone.samples.feeds import Feed, Outputs, Reserve, Run, Sample
from onnxhone.samples.generated import generate
from onnxhone.samples.inputs import inputs_of
from onnxhone.samples.resized import enlarged, longest_axis, padded_batch
from onnxhone.targets.child import TimedOutputs
from onnxhone.whole.assembly import AssemblyJudge, Graphs
from onnxhone.whole.generation.loop import Loop
from onnxhone.whole.generation.paths import key_of
from onnxhone.whole.generation.readings import WRITTEN, words_kept
from onnxhone.whole.generation.subject import PATH, Generation, all_in
from onnxhone.whole.verdict import SPLIT

_VARIATIONS, _PADDED_TRIALS, _WORST_TEXTS = 4, 4, 3
_FIRST_LOOK = 32
_PADDING = 3  # Tokens, at least.
_GENERATED_SIZES = (8, 224, 384)


class _Stopwatch:
    """Runs along a path, and counts only the time that the runtime takes."""

    def __init__(self, subject: Generation, loaded: Graphs) -> None:
        timed = {role: graph._replace(run=partial(self._timed, graph.run)) for role, graph in loaded.items()}
        self._subject, self._loop, self._seconds = subject, Loop(timed, subject.rules), 0.0
        self._laps: list[list[float]] = []

    def _timed(self, run: Run, feed: Feed) -> Outputs:
        start = time.perf_counter()
        outputs = run(feed)
        self._seconds += outputs.seconds if isinstance(outputs, TimedOutputs) else time.perf_counter() - start
        return outputs

    def __call__(self, feed: Feed) -> Outputs:
        (encoded, start, path, mask), loop, self._seconds = self._subject.taken_apart(feed), self._loop, 0.0
        self._laps.append([self._seconds for _ in loop.follow(loop.begin(loop.encode(encoded), start, mask), path)])
        return TimedOutputs([], self._seconds)

    @property
    def pace(self) -> Pace:
        first, *steps = np.diff(self._laps, prepend=0).min(0).tolist()
        return Pace(1000 * first, len(steps) / sum(steps) if sum(steps) else None)


class GenerationJudge(AssemblyJudge):
    subject: Generation

    def __init__(self, subject: Generation) -> None:
        super().__init__(subject)
        dataset, options = self.dataset, self.options
        self._labelled, self._truths = list[Sample](), None
        if options.labels is not None and options.check:
            if not dataset.held_out:
                raise OnnxhoneError("there are no held-out samples for --labels", "give --data or --test-data")
            self._labelled = subject.continued(labelled_samples(subject.prompts, options, self.most_held_out))
            self._truths = Transcripts(options, self._labelled)
        elif len(dataset.held_out) > _FIRST_LOOK and options.check and not subject.run.failure:
            # Each holds many answers, so a few often settle the verdict. Those that were given for it all count.
            is_given = options.test_data is not None or not dataset.calibration
            first = max(self.most_held_out, _FIRST_LOOK) if is_given else _FIRST_LOOK
            reserve = Reserve([sample] for sample in chain(dataset.held_out[first:], all_in(dataset.reserve)))
            self.dataset = replace(dataset, held_out=dataset.held_out[:first], reserve=reserve)

    def _labels(self) -> None:
        """They are transcripts, for the texts that it writes."""

    @cached_property
    def generated(self) -> Reference | None:
        subject, front = self.subject, self.subject.prompter.front
        for size in _GENERATED_SIZES:
            try:
                feeds = [generate(front, size, seed) for seed in range(2)]
                return subject.record(
                    subject.continued([Sample("generated", partial(dict, feed)) for feed in feeds]), {}
                )
            except OnnxhoneError:
                continue
        return None

    def _recorded(self, samples: Sequence[Sample], feeds: Sequence[Feed | None]) -> Reference | None:
        """None unless the original takes them."""
        kept = [Sample(sample.label, partial(dict, feed)) for sample, feed in zip(samples, feeds, strict=True) if feed]
        try:
            return self.subject.record(kept, {}) if kept else None
        except OnnxhoneError:
            return None

    def _longer(self, sample: Sample) -> Feed | None:
        subject, front = self.subject, self.subject.prompter.front
        encoded, start, _, _ = subject.taken_apart(sample.read())
        ids = next((name for name, spec in inputs_of(front).items() if spec.role == "ids"), None)
        if (
            ids is None
            or (length := longest_axis(front, encoded) if encoded else start.size) >= subject.prompter.longest
        ):
            return None
        extra = subject.prompter.longest - length
        prompt = enlarged(front, encoded, extra) if encoded else {ids: np.resize(start, (1, length + extra))}
        try:
            return subject.continued([Sample(sample.label, partial(dict, prompt))])[0].read()
        except OnnxhoneError:
            return None

    def _batch(self, sample: Sample, other: Sample) -> Feed | None:
        """The sample comes last, and is padded if it can be."""
        subject = self.subject
        (encoded, start, path, _), (other_encoded, other_start, other_path, _) = (
            subject.taken_apart(each.read()) for each in (sample, other)
        )
        both = padded_batch(subject.prompter.front, [other_encoded, encoded]) if encoded else {}
        if both is None:
            return None
        padding = max(other_start.size - start.size, _PADDING) if subject.takes_padding and not encoded else 0
        padding = min(padding, max(subject.prompter.longest - start.size, 0))
        own, mask = (np.pad(array, ((0, 0), (padding, 0))) for array in (start, np.ones_like(start)))
        starts, paths = (
            np.vstack([np.resize(other_start, own.shape), own]),
            np.vstack([np.resize(other_path, path.shape), path]),
        )
        return subject.feed(both, starts, paths, np.vstack([np.ones_like(mask), mask]))

    def _batches(self, samples: Sequence[Sample]) -> Reference | None:
        return self._recorded(samples, list(map(self._batch, samples, [*samples[1:], *samples[:1]])))

    @cached_property
    def variations(self) -> dict[str, Reference]:
        if (reference := self.reference) is None:
            return {}
        samples = reference.samples[:_VARIATIONS]
        few = samples[: _VARIATIONS // 2]
        found = {
            "after a long prompt": self._recorded(few, list(in_parallel(self._longer, few))),
            "in a batch": self._batches(samples),
            SPLIT: reference.only(range(len(samples))),
        }
        return {where: reference for where, reference in found.items() if reference is not None}

    @cached_property
    def padded_calibration(self) -> Reference | None:
        return self._batches(self.dataset.calibration[:_PADDED_TRIALS])

    def _texts(self, samples: Sequence[Sample], run: Run, written: dict[bytes, Array]) -> list[TextPair]:
        """Only those samples are run that have not been."""

        def pair(sample: Sample) -> TextPair:
            feed = sample.read()
            own = written[key] if (key := key_of(feed)) in written else run(feed)[WRITTEN]
            return TextPair(sample.label, *map(self.subject.prompter.decode, (feed[PATH], own)))

        return list(progress.track(in_parallel(pair, samples), "Reading the texts", len(samples)))

    def held_out_check(self, loaded: Graphs, blank: Measurement, exact: bool, is_half: bool) -> Measurement:
        """The first samples show how it runs free. For the rest, that would only take time."""
        free, bound = self.subject.wired(loaded, runs_free=True), self.subject.wired(loaded)
        assert self.held_out is not None
        shown, written = {key_of(sample.read()) for sample in self.held_out.samples}, dict[bytes, Array]()

        def run(feed: Feed) -> Outputs:
            if (key := key_of(feed)) not in shown and self._truths is None:
                return bound(feed)
            written[key] = (outputs := free(feed))[WRITTEN]
            return outputs

        found = HeldOutCheck(run, self, exact).measurement(blank, is_half)
        pairs = self._texts(self.held_out.samples, run, written)
        words = [words_kept(pair.original, pair.variant) for pair in pairs]
        differing = [
            (kept - total, pair)
            for (kept, total), pair in zip(words, pairs, strict=True)
            if pair.original != pair.variant
        ]
        worst = [pair for _, pair in sorted(differing, key=lambda entry: entry[0])[:_WORST_TEXTS]]
        kept, total = map(sum, zip(*words, strict=True))
        found = replace(
            found, texts=Texts(len(pairs), 1 - len(differing) / len(pairs), kept / total if total else None, worst)
        )
        if self.subject.rules.samples and not exact:
            found = replace(
                found, notes=[*found.notes, "its config draws tokens by chance, and only the likeliest are judged"]
            )
        if self._truths is None:
            return found
        pairs = self._texts(self._labelled, run, written)
        labelled = self._truths.compare([pair.original for pair in pairs], [pair.variant for pair in pairs])
        if found.verdict != "fail" and (failure := labelled.failure(self.options.min_agreement)):
            found = replace(found, verdict="fail", reason=failure)
        return replace(found, labelled=labelled)

    @property
    def timed(self) -> Timed | None:
        """By what a user would know it: the prompt, and the tokens written."""
        if (timed := super().timed) is None or self.timing_feed is None:
            return None
        encoded, start, path, _ = self.subject.taken_apart(self.timing_feed)
        prompt = {name: array.shape for name, array in (encoded or {"prompt": start}).items()}
        return replace(timed, shapes=prompt | {"new tokens": path.shape})

    def with_times(self, found: Measurement, loaded: Sequence[Graphs], feed: Feed) -> Measurement:
        watches = [_Stopwatch(self.subject, each) for each in loaded]
        latency = paired_latency(watches, feed)[-1]
        found = replace(found, pace=watches[-1].pace, original_pace=watches[0].pace if watches[1:] else None)
        return replace(found, speedup=latency.speedup, milliseconds=latency.milliseconds, timing_noise=latency.noise)
