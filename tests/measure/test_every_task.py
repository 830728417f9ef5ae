"""For every task, harmless noise passes, and answers that are constant, shuffled or partly dead do not."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onnxhone
from onnxhone.measure.tasks import TASKS

SAMPLES = 96


def one_hot(rng, picks, classes, lead=9):
    return np.eye(classes)[picks] * lead + rng.normal(0, 0.5, (*np.shape(picks), classes))


def dead(where, value):
    def kill(answers):
        answers = answers.copy()
        answers[(..., *where)] = value
        return answers

    return kill


def classes(rng):
    picks = rng.integers(0, 20, SAMPLES)
    return one_hot(rng, picks, 20), dead([np.bincount(picks).argmax()], -9)


def tags(rng):
    """Few tokens are not "O"."""
    picks = np.where(rng.random((SAMPLES, 200)) < 0.008, rng.integers(1, 5, (SAMPLES, 200)), 0)
    return one_hot(rng, picks, 5), dead([3], -9)


def labels(rng):
    given = rng.random((SAMPLES, 30)) < np.r_[1, 1, 0.08, np.full(27, 0.4)]
    return np.where(given, 5, -5) + rng.normal(0, 1, given.shape), dead([2], -9)


def detections(rng):
    head = np.concatenate([rng.uniform(50, 400, (SAMPLES, 2, 80)), rng.uniform(20, 60, (SAMPLES, 2, 80))], 1)
    scores = rng.uniform(0, 0.01, (SAMPLES, 4, 80))
    scores[:, 0, :6] = rng.uniform(0.75, 0.95, (SAMPLES, 6))
    scores[::16, 3, 9] = 0.9
    return np.concatenate([head, scores], 1), dead([7, slice(None)], 0)


def heat_maps(rng):
    x, y = rng.uniform(2, 22, (2, SAMPLES, 9, 1, 1))
    rows, columns = np.mgrid[:24, :24]
    return np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / 4), dead([4, slice(None), slice(None)], 0)


def points(rng):
    return rng.uniform(0, 600, (SAMPLES, 1, 2)) + rng.uniform(0, 60, (SAMPLES, 120, 2)), dead([7, slice(None)], 330)


def masks(rng):
    picks = np.zeros((SAMPLES, 40, 40), int)
    for picture, (top, left, spot) in zip(picks, rng.integers(0, 9, (SAMPLES, 3)), strict=True):
        picture[top : top + 30, left : left + 30] = 1
        picture[12 + spot : 14 + spot, 20:22] = 2
    return np.moveaxis(one_hot(rng, picks, 3), -1, 1), dead([2, slice(None), slice(None)], -9)


def frames(rng):
    picks = np.where(rng.random((SAMPLES, 60)) < 0.5, 0, rng.integers(1, 150, (SAMPLES, 60)))
    return one_hot(rng, picks, 150), dead([7], -9)


def vectors(rng):
    """Two tight clusters in a narrow cone. The dead part is all that tells a cluster's members apart."""
    centres = np.repeat(rng.normal(0, 1, (2, 64)), SAMPLES // 2, 0) + 5
    return np.c_[centres, rng.normal(0, 0.06, (SAMPLES, 32))][rng.permutation(SAMPLES)], dead([slice(64, None)], 0)


def tokens(rng):
    return rng.normal(0, 1, (SAMPLES, 150, 32)) + rng.normal(0, 1, (SAMPLES, 1, 32)), dead([0, slice(None)], 0)


def ratings(rng):
    return 50 + rng.normal(0, 1, (SAMPLES, 6)) * [1, 1, 1, 1, 1, 0.02], dead([5], 50)


def features(rng):
    return rng.normal(0, 1, (SAMPLES, 200)) * np.r_[np.ones(199), 0.01], dead([199], 0)


def candidates(rng):
    """The queries lie far apart, so the order within each is a small part of the scores."""
    return rng.normal(0, 30, (SAMPLES, 1)) + rng.normal(0, 3, (SAMPLES, 10)), dead([4], -99)


def spans(rng):
    starts = rng.integers(0, 40, SAMPLES)
    return np.stack([one_hot(rng, starts, 50), one_hot(rng, starts + 3, 50)], -1), dead([1], 0)


KINDS = {
    candidates: "rank",
    spans: "span",
    classes: "classify",
    tags: "classify",
    labels: "multilabel",
    detections: "detect",
    heat_maps: "keypoints",
    points: "keypoints",
    masks: "segment",
    frames: "text",
    vectors: "embed",
    tokens: "embed",
    ratings: "tensor",
    features: "tensor",
}


def lookup(answers):
    """A model that gives these answers, each for its own number."""
    graph = helper.make_graph(
        [helper.make_node("Gather", ["answers", "number"], ["y"])],
        "lookup",
        [helper.make_tensor_value_info("number", onnx.TensorProto.INT64, [1])],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [1, *answers.shape[1:]])],
        [numpy_helper.from_array(answers.astype(np.float32), "answers")],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def test_every_task_is_covered():
    assert set(KINDS.values()) == set(TASKS)


@pytest.mark.usefixtures("brief_timing")
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_only_harmless_noise_passes(kind, seed):
    rng = np.random.default_rng(seed)
    answers, kill = kind(rng)
    others = {
        "noisy": answers + rng.normal(0, 1e-3, answers.shape) * answers.std(0),
        "the mean": np.broadcast_to(answers.mean(0), answers.shape),
        "the first": np.broadcast_to(answers[0], answers.shape),
        "shuffled": rng.permutation(answers),
        "partly dead": kill(answers),
        "one NaN": np.where(np.arange(answers.size).reshape(answers.shape) == answers.size // 2, np.nan, answers),
    }
    data = [{"number": np.array([number])} for number in range(SAMPLES)]
    result = onnxhone.compare(lookup(answers), *map(lookup, others.values()), data=data, task=KINDS[kind])
    verdicts = dict(zip(others, (found.verdict for found in result.comparisons), strict=True))
    assert verdicts == dict.fromkeys(others, "fail") | {"noisy": "pass"}
