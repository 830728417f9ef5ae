"""What a job found."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from onnxhone.measure.metrics.paired import Labelled
from onnxhone.measure.tally import Agreement
from onnxhone.pipeline.budget import Budget
from onnxhone.precision.plan import Plan

Verdict = Literal["pass", "provisional", "fail", "unverified"]

_SAME_SPEED = 1.05
_SMALLER, _FASTER = 0.95, 1.1


@dataclass(frozen=True)
class OutputResult:
    outputs: str
    task: str
    agreement: Agreement | None
    lost: Sequence[str] = ()  # Classes and channels that are lost beyond chance, in words.
    unseen: Sequence[str] = ()  # Classes that no held-out sample showed.


@dataclass(frozen=True)
class SampleResult:
    label: str
    agreement: float | None
    picture: Callable[[], bytes] | None = field(default=None, repr=False)
    drawing: Callable[[], bytes | None] | None = field(default=None, repr=False)  # Both answers, the original's first.


@dataclass(frozen=True)
class DeviceRun:
    """What ran on a GPU or an NPU, or on its emulator."""

    runtime: str
    emulated: bool
    samples: int
    nodes: int  # Those on the device.
    on_cpu: Mapping[str, int]  # Those that fell back, by operator.


@dataclass(frozen=True)
class TextPair:
    label: str
    original: str
    variant: str


@dataclass(frozen=True)
class Texts:
    """What a variant writes when it runs free, against what the original writes."""

    samples: int
    identical: float  # The share of them.
    words_kept: float | None
    worst: Sequence[TextPair]


@dataclass(frozen=True)
class Pace:
    first_token_milliseconds: float
    tokens_per_second: float | None  # After the first.


@dataclass(frozen=True)
class Measurement:
    """A variant on one target."""

    target: str
    runtime: str  # With its version: what produced the figures.
    verdict: Verdict
    reason: str = ""
    agreement: Agreement | None = None  # Of the worst output.
    outputs: Sequence[OutputResult] = ()
    speedup: float | None = None
    milliseconds: float | None = None
    worst_samples: Sequence[SampleResult] = ()
    notes: Sequence[str] = ()  # What the figures leave out.
    timing_noise: float = 0.0  # By what share the speed-up moved while it was measured.
    accepted_at: float | None = None  # If it failed on its agreement alone, a limit at which it would not.
    labelled: Labelled | None = None
    device: DeviceRun | None = None
    texts: Texts | None = None
    pace: Pace | None = None
    original_pace: Pace | None = None


class Judged:
    """A file that was held against the original."""

    verdict: Verdict
    size_bytes: int
    size: float
    measurements: Sequence[Measurement]

    @property
    def agreement(self) -> float | None:
        return min((found.agreement.value for found in self.measurements if found.agreement), default=None)

    @property
    def speedup(self) -> float | None:
        return self.measurements[0].speedup if self.measurements else None

    @property
    def milliseconds(self) -> float | None:
        return self.measurements[0].milliseconds if self.measurements else None

    @property
    def labelled(self) -> Labelled | None:
        """On the target where the variant does worst."""
        found = [each.labelled for each in self.measurements if each.labelled]
        return max(found, key=lambda each: each.drop, default=None)

    @property
    def timing_noise(self) -> float:
        return self.measurements[0].timing_noise if self.measurements else 0

    @property
    def accepted_at(self) -> float | None:
        limits = [found.accepted_at for found in self.measurements if found.verdict == "fail"]
        return min(filter(None, limits)) if limits and all(limits) else None

    @property
    def gains(self) -> bool:
        """Whether it is smaller or faster than the original, by more than a timing could be wrong."""
        return self.size < _SMALLER or (self.speedup or 1) > _FASTER + self.timing_noise

    @property
    def ok(self) -> bool:
        return self.verdict != "fail"

    @property
    def is_verified(self) -> bool:
        return self.verdict in ("pass", "provisional")


@dataclass(frozen=True)
class VariantResult(Judged):
    variant: str
    path: Path  # Under rejected/ if it failed.
    verdict: Verdict
    reason: str
    size_bytes: int
    size: float  # Over the original's.
    measurements: Sequence[Measurement] = ()  # The first is on the target that it was optimized for.
    plan: Plan | None = field(default=None, repr=False)
    plan_path: Path | None = None
    integer_layers: int | None = None  # As counted in a run on ONNX Runtime.
    notes: Sequence[str] = ()
    accepting_flags: str = ""  # Those with which the same command would accept a rejected variant.
    oldest_runtime: str | None = None  # The first ONNX Runtime that loads the file, if that is known.


@dataclass(frozen=True)
class Preview:
    """A sample as the model sees it."""

    label: str
    confidence: str  # The original's, in words. Empty if its outputs show none.
    picture: bytes = field(repr=False)


@dataclass(frozen=True)
class Timed:
    """The load under which the times were taken."""

    batch_size: int
    threads: int
    shapes: Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class BuildResult:
    model: str
    size_bytes: int
    min_agreement: float
    data: str  # What was read, and how it was prepared.
    calibration_samples: int
    held_out_samples: int
    variants: Sequence[VariantResult]
    previews: Sequence[Preview] = ()
    source: str = ""  # The model's path from the report's folder, by which a later build knows it.
    load: Timed | None = None
    budget: Budget | None = None

    @property
    def ok(self) -> bool:
        """Under a budget, one variant to ship is all that was asked for."""
        return self.recommended is not None if self.budget else all(variant.ok for variant in self.variants)

    @property
    def within_budget(self) -> list[VariantResult]:
        return [
            each for each in self.variants if not self.budget or self.budget.holds(each.size_bytes, each.milliseconds)
        ]

    @property
    def proven(self) -> list[VariantResult]:
        return [
            variant
            for variant in self.variants
            if variant.verdict == "pass"
            or (variant.verdict == "provisional" and (variant.agreement or 0) >= self.min_agreement)
        ]

    @property
    def recommended(self) -> VariantResult | None:
        """Of those that hold the agreement and gain something, the smallest that is about as fast as the fastest.

        Under a budget, it is the most faithful that keeps to it.
        """
        if self.budget:
            fitting = (variant for variant in self.proven if variant in self.within_budget)
            return max(fitting, key=lambda each: (each.agreement or 1, each.size), default=None)
        gaining = [variant for variant in self.proven if variant.gains]
        fastest = max((variant.speedup or 1 for variant in gaining), default=1)
        quick = [variant for variant in gaining if (variant.speedup or 1) * _SAME_SPEED >= fastest]
        return min(quick, key=lambda variant: variant.size, default=None)

    @property
    def too_noisy_to_rank(self) -> bool:
        """Whether the timings moved by enough to change which is fastest, the original included."""
        if self.budget:
            return False
        timed = [(1.0, 0.0), *((each.speedup, each.timing_noise) for each in self.proven if each.speedup)]
        fastest, *others = sorted(timed, reverse=True)
        return any(
            (noise := fastest[1] + own) > _SAME_SPEED - 1 and fastest[0] < speedup * (1 + noise)
            for speedup, own in others
        )
