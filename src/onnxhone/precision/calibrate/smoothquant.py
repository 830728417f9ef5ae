"""SmoothQuant: what to divide each input channel by, the weights making up for it, so that one scale fits all."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from onnxhone.model.graph import name_of
from onnxhone.model.tensors import Array
from onnxhone.precision.calibrate.statistics import Statistics, moments_key
from onnxhone.precision.graph.layers import Layer

_QUIETEST = 1 / 32  # A channel that the samples hardly used may still fire later.
_WORTHWHILE = 0.85  # Of the error without it. A smaller gain is not worth a node, or the risk.
_WEIGHT_STEPS = 2 * 64 * 1.5  # Of a weight's range, counting what GPTQ wins back.
_SAMPLED_CHANNELS = 256  # More estimate the error better, and take longer.
_DOMINANT = 4  # Times the rest. A shared part that is any smaller does not pay for the nodes that take it out.


def input_energy(layer: Layer, statistics: Statistics) -> Array:
    """Each input channel's mean square."""
    return np.asarray(statistics.moments[moments_key(layer)].energy.reshape(layer.input_channels, -1).mean(1))


def _some_channels(layer: Layer) -> tuple[Array, int]:
    """Every so-manyth row of the weight matrix, and that step."""
    step = -(-layer.weight.channels // _SAMPLED_CHANNELS)
    return layer.weight.as_matrix(layer.weight.tensor.numpy())[::step], step


def _is_mostly_shared(rows: Array, energy: Array) -> bool:
    return len(rows) >= 64 and bool(energy @ np.square(rows.mean(0)) > _DOMINANT * energy @ rows.var(0))


def has_dominant_mean(layer: Layer, statistics: Statistics) -> bool:
    """Whether most of a product's result is the same for all its channels, as in a language model's logits."""
    return layer.kind == "product" and _is_mostly_shared(_some_channels(layer)[0], input_energy(layer, statistics))


class Activation(NamedTuple):
    readers: Sequence[Layer]
    reach: Array  # Of each channel.
    energy: Array


def _noise_model(activation: Activation) -> tuple[Callable[[Array], Array], Array]:
    """Under any divisors, the readers' expected noise from activations and from weights; and each channel's gain.

    Under none, the two add up to 1.
    """
    readers, reach, energy = activation
    gains, peaks = np.zeros(len(reach)), [np.zeros((1, len(reach)), np.float32)]
    for layer in readers:
        if layer.is_depthwise:  # Each channel has its own weight scale, so its weights lose nothing.
            gains += np.square(layer.weight.as_matrix(layer.weight.tensor.numpy())).sum(1)
            continue
        rows, step = _some_channels(layer)
        if layer.kind == "product" and _is_mostly_shared(rows, energy):  # That part will be computed apart.
            rows = rows - rows.mean(0)
        taps = rows.reshape(len(rows), len(reach), -1)
        gains += np.square(taps).sum((0, 2)) * step
        peaks.append(np.abs(taps).max(2) * math.sqrt(step * taps.shape[2]))
    peak = np.concatenate(peaks)

    def noise(divisors: Array) -> Array:
        of_activations = (2 * (reach / divisors).max() / 255) ** 2 * (gains * divisors**2).sum()
        of_weights = np.square(2 * (peak * divisors).max(1) / _WEIGHT_STEPS).sum() * (energy / divisors**2).sum()
        return np.array([of_activations, of_weights], np.float64) + 1e-300

    unchanged = noise(np.ones(len(reach))).sum()
    return lambda divisors: noise(divisors) / unchanged, gains


def best_divisors(activations: Sequence[Activation]) -> Array | None:
    """Among a few strengths, the divisors with the least expected noise from activations and weights together."""
    live = [activation for activation in activations if activation.reach.max() > 0]
    models = [_noise_model(activation) for activation in live if activation.readers]
    if not models:
        return None

    def noise(divisors: Array) -> float:
        return sum(float(model(divisors).sum()) for model, _ in models) / len(models)

    reach = np.max([activation.reach / activation.reach.max() for activation in live], axis=0).astype(np.float64)
    level, gains = np.maximum(reach, min(_QUIETEST, np.median(reach[reach > 0]) / 2)), models[0][1]
    loudness = np.sqrt(np.maximum(gains, gains.max() * _QUIETEST**2) + 1e-30)
    best = min([*(level**strength for strength in (0.25, 0.5, 0.75, 1)), np.sqrt(level / loudness)], key=noise)
    return (best / np.median(best)).astype(np.float32) if noise(best) < _WORTHWHILE else None


def _input_of(readers: Sequence[Layer], statistics: Statistics, per_token: bool = False) -> Activation:
    first = readers[0]
    energy = input_energy(first, statistics)
    measured = statistics.ranges[name_of(first.data)].per_channel(first.channel_axis, len(energy))
    # Per token, the largest rows do not set the scale.
    return Activation(readers, 3 * np.sqrt(energy) if per_token else measured.reach, energy)


def smoothing_divisors(readers: Sequence[Layer], statistics: Statistics, per_token: bool) -> Array | None:
    """For layers with the same input, which is divided at run time."""
    return best_divisors([_input_of(readers, statistics, per_token)])


def share_of_weights(layer: Layer, statistics: Statistics) -> float | None:
    """How much of an integer product's noise comes from its weights. Outliers in its input make that little."""
    if layer.kind != "product" or moments_key(layer) not in statistics.moments:
        return None
    noise, _ = _noise_model(_input_of([layer], statistics))
    return float(noise(np.ones(layer.input_channels))[1])
