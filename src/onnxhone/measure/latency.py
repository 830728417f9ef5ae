"""Timing models against each other."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from onnxhone.measure.turns import alone
from onnxhone.samples.feeds import Feed, Run
from onnxhone.targets.child import TimedOutputs

_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 200
_CACHE_MATTERS_SECONDS = 0.2


@dataclass(frozen=True)
class Latency:
    milliseconds: float
    speedup: float  # Over the first model.
    noise: float = 0.0  # By what share the speed-up differs between the start, the middle and the end of the timing.


def paired_latency(runs: Sequence[Run], feed: Feed, seconds: float = 1.5) -> list[Latency]:
    """The models take turns. Other work on the machine only ever adds time, so each one's fastest tenth counts."""

    def timed(run: Run) -> float:
        start = time.perf_counter()
        outputs = run(feed)
        return max(outputs.seconds if isinstance(outputs, TimedOutputs) else time.perf_counter() - start, 1e-9)

    with alone():
        quick = max(map(timed, runs)) < _CACHE_MATTERS_SECONDS
        rounds: list[list[float]] = []
        deadline = time.perf_counter() + seconds
        while len(rounds) < _FEWEST_ROUNDS or (len(rounds) < _MOST_ROUNDS and time.perf_counter() < deadline):
            # A quick model runs twice, since the first run only wins back the cache from the others.
            rounds.append([min(timed(run) for _ in range(1 + quick)) for run in runs])
    undisturbed = _first_deciles(rounds)
    thirds = [_first_deciles(rounds[len(rounds) * third // 3 : len(rounds) * (third + 1) // 3]) for third in range(3)]
    ratios = zip(*([times[0] / each for each in times] for times in thirds), strict=True)
    return [
        Latency(1000 * each, undisturbed[0] / each, max(own) / min(own) - 1)
        for each, own in zip(undisturbed, ratios, strict=True)
    ]


def _first_deciles(rounds: Sequence[Sequence[float]]) -> list[float]:
    return [sorted(times)[len(times) // 10] for times in zip(*rounds, strict=True)]
