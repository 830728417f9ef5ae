import json

import numpy as np
import onnx
import pytest

from onnxhone import OnnxhoneError
from onnxhone.measure.hints import read_hints
from onnxhone.measure.roles import find_roles
from onnxhone.measure.tally import Tally, summarize
from onnxhone.measure.tasks.classify import Classify
from onnxhone.measure.tasks.reading import Example, sigmoid
from onnxhone.measure.tasks.segment import Segment
from onnxhone.measure.tasks.text import Text
from onnxhone.model.io.load import load
from onnxhone.model.shapes import infer_shapes

RNG = np.random.default_rng(0)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def softmax(logits, axis=-1):
    return np.exp(logits) / np.exp(logits).sum(axis, keepdims=True)


def all_roles(graph, *outputs, task=None, hints=None):
    model = load(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> g {graph}'))
    infer_shapes(model)
    return find_roles(model, [Example(outputs)], task, hints)


def roles(*arguments, **options):
    return [role for role in all_roles(*arguments, **options) if not role.is_second]


def agreement(role, expected, got):
    tally = role.compare(expected, got)
    return tally.agreeing / tally.total


def ctc_frames(*classes):
    return softmax(np.eye(30, dtype=np.float32)[None, list(classes)] * 9)


PEAKED = normal(4, 100) + 12 * np.eye(100, dtype=np.float32)[:4]
CHANNELS_LAST = """(float[1,8,32,32] x, float[21,8,1,1] w) => (float[1,32,32,21] y)
    { c = Conv(x, w)  y = Transpose<perm=[0,2,3,1]>(c) }"""
PIANO_ROLL = sigmoid(0.1 * normal(1, 172, 88) - np.linspace(2, 3, 88, dtype="f"))


@pytest.mark.parametrize(
    ("graph", "output", "task"),
    [
        ("(float[4,100] x) => (float[4,100] y) { y = Softmax(x) }", softmax(PEAKED), "classify"),
        ("(float[4,8] x, float[8,100] w) => (float[4,100] y) { y = MatMul(x, w) }", PEAKED, "classify"),
        ("(float[4,8] x, float[8,2] w) => (float[4,2] logits) { logits = MatMul(x, w) }", normal(4, 2), "classify"),
        ("(float[4,8] x, float[8,100] w) => (float[4,100] y) { y = MatMul(x, w) }", normal(4, 100), "tensor"),
        ("(float[1,512] x) => (float[1,512] y) { y = LpNormalization(x) }", normal(1, 512), "embed"),
        ("(float[1,512] x) => (float[1,512] image_embeds) { image_embeds = Neg(x) }", normal(1, 512), "embed"),
        ("(float[1,6,30] x) => (float[1,6,30] y) { y = Softmax(x) }", ctc_frames(0, 3, 0, 0, 4, 0), "text"),
        (
            "(float[1,1,32,32] x) => (float[1,1,32,32] y) { y = Sigmoid(x) }",
            sigmoid(normal(1, 1, 32, 32)),
            "segment",
        ),
        (
            "(float[1,3,32,32] x) => (float[1,3,32,32] y) { y = Sigmoid(x) }",
            sigmoid(normal(1, 3, 32, 32)),
            "tensor",
        ),
        ("(float[1,3,32,32] x) => (float[1,3,32,32] y) { y = Tanh(x) }", normal(1, 3, 32, 32), "tensor"),
        ("(float[4,100] x, float[4,1] s) => (float[4,100] y) { y = Div(x, s) }", softmax(PEAKED), "classify"),
        (
            "(float[1,32,32,1] x) => (float[1,32,32,1] y) { y = Sigmoid(x) }",
            sigmoid(normal(1, 32, 32, 1)),
            "segment",
        ),
        (CHANNELS_LAST, 3 * normal(1, 32, 32, 21), "segment"),
        (CHANNELS_LAST, 0.01 * normal(1, 32, 32, 21), "tensor"),
        ("(float[1,172,88] x) => (float[1,172,88] y) { y = Sigmoid(x) }", PIANO_ROLL, "tensor"),
    ],
)
def test_the_task_is_worked_out(graph, output, task):
    assert [role.task for role in roles(graph, output)] == [task]


def test_the_task_can_be_overridden():
    graph, outputs = "(float[4,100] x) => (float[4,100] a, float[4,100] b) { a = Neg(x)  b = Abs(x) }", (PEAKED, PEAKED)
    assert [role.task for role in roles(graph, *outputs, task=["b=classify", "embed"])] == ["embed", "classify"]
    (custom,) = roles(graph, *outputs, task=lambda expected, got: 0.25)
    assert agreement(custom, outputs, outputs) == 0.25
    with pytest.raises(OnnxhoneError, match="did you mean 'classify'"):
        roles(graph, *outputs, task="clasify")
    with pytest.raises(OnnxhoneError, match="does not fit"):
        roles(graph, *outputs, task="a=text")


def test_a_flip_costs_by_the_originals_probabilities():
    expected = np.log(np.float32([[0.5, 0.49, 0.01], [0.9, 0.06, 0.04]]))
    near_tie, blunder = expected[:, [1, 0, 2]], expected.copy()
    near_tie[1], blunder[1] = expected[1], expected[1, ::-1]
    assert Classify().compare(Example(expected), near_tie)[:2] == pytest.approx((1.39, 1.4))
    assert Classify().compare(Example(expected), blunder)[:2] == pytest.approx((0.54, 1.4))


def test_the_smooth_error_predicts_the_flips():
    logits, moves = RNG.uniform(-6, 6, (40_000, 2)).astype("f"), RNG.normal(0, 0.25, (40_000, 2)).astype("f")
    tally = Classify().compare(Example(logits), logits + moves)
    assert tally.error == pytest.approx(tally.total - tally.agreeing, rel=0.25)


def test_text_is_compared_after_decoding():
    def read(*classes):
        return Text(Classify(True)).compare(Example(ctc_frames(1, 1, 0, 2, 0, 2, 3)), ctc_frames(*classes))[:2]

    assert read(0, 1, 2, 2, 0, 2, 3) == (4, 4)
    assert read(1, 1, 0, 2, 2, 2, 3) == (3, 4)


def test_masks_are_compared_without_their_background():
    expected, got = np.zeros((2, 1, 1, 32, 32), np.float32)
    expected[..., :4, :4], got[..., :4, :2] = 0.9, 0.9
    assert Segment(True).compare(Example(expected), got)[:2] == (8, 16)


def test_masks_with_their_classes_last_are_compared_by_pixel():
    expected = 3 * normal(1, 32, 32, 21)
    got, (role,) = expected.copy(), roles(CHANNELS_LAST, expected)
    got[:, :8] = np.roll(got[:, :8], 1, axis=-1)
    assert agreement(role, [expected], [got]) == pytest.approx(0.75, abs=0.02)


DENSE = "(float[1,4,200] b, float[1,3,200] s) => (float[1,7,200] y) { p = Sigmoid(s)  y = Concat<axis=1>(b, p) }"


def dense_head():
    head = np.concatenate([np.random.default_rng(0).uniform(20, 300, (1, 4, 200)), np.full((1, 3, 200), 1e-3)], 1)
    head[0, 4, 10] = head[0, 6, 50] = 0.9
    return head.astype(np.float32)


@pytest.mark.parametrize(
    ("where", "value", "kept"),
    [
        ((4, 10), 0.85, 1),
        ((slice(4, 7), slice(None)), 0, 0),  # The cosine of the whole output is still above 0.99.
        ((4, 10), 0, 2 / 3),
        ((5, 99), 0.9, 4 / 5),
        ((0, 10), 900, 1 / 2),
        ((0, 11), 900, 1),
        ((0, 11), np.nan, 0),
    ],
    ids=["wavering", "silent", "lost", "invented", "moved", "moved background", "NaN"],
)
def test_a_dense_head(where, value, kept):
    (role,), changed = roles(DENSE, dense_head()), dense_head()
    changed[0][where] = value
    assert role.task == "detect"
    assert agreement(role, [dense_head()], [changed]) == pytest.approx(kept)


def test_class_scores_count_only_where_there_is_an_object():
    head = dense_head()
    head[0, 5:] = np.random.default_rng(1).random((2, 200))
    head[0, 5, 10] = 0.99
    (role,), changed = roles(DENSE, head), head.copy()
    changed[0, 5:, 20:] = 0
    assert agreement(role, [head], [changed]) == 1


def test_selected_detections_match_in_any_order():
    graph = """(float[1,9] s, float[1,9,4] b, float[1,9,8,8] m)
        => (int64[1,3] i, float[1,3,4] box, float[1,3] score, float[1,3,8,8] mask)
        <int64[1] k = {3}, int64[1] a = {0}>
        { score, i = TopK(s, k)  j = Squeeze(i, a)  box = Gather<axis=1>(b, j)  mask = Gather<axis=1>(m, j) }"""
    boxes = np.float32([[[0.1, 0.1, 0.3, 0.3], [0.5, 0.5, 0.9, 0.8], [0.2, 0.6, 0.4, 0.9]]])
    outputs = [np.array([[2, 7, 2]]), boxes, np.float32([[0.9, 0.8, 0.75]]), normal(1, 3, 8, 8)]
    (role,) = roles(graph, *outputs)
    assert agreement(role, outputs, [array[:, ::-1] for array in outputs]) == 1
    for index, wrong in enumerate([5, 0, 0.1, -outputs[3][0, 0]]):
        changed = [array.copy() for array in outputs]
        changed[index][0, 0] = wrong
        assert 0.6 < agreement(role, outputs, changed) < 0.85


def test_a_listed_detection_that_comes_twice_is_matched_once():
    rows = np.float32([[[10, 10, 50.5, 50.5, 0.9, 1], [60.5, 60.5, 90, 95, 0.01, 1]]])
    (role,) = roles("(float[1,2,6] x) => (float[1,2,6] y) { y = Identity(x) }", rows, task="detect")
    assert agreement(role, [rows], [rows[:, [0, 0]]]) == pytest.approx(2 / 3)


def test_intervals_allow_for_flips_not_yet_seen():
    few, many = (summarize([Tally(1, 1, 0, 1, 1)] * count) for count in (20, 400))
    assert few.low < 0.9 < 0.99 < many.low
    assert 150 < few.samples_to_settle(0.99, few.samples) < 400
    assert 450 < few.samples_to_settle(0.99, 3 * few.samples) < 1200  # Two in three gave no answer.
    assert summarize([Tally(1, 1, 0, 1, 0.001)] * 20).low > 0.99
    assert summarize([Tally(0, 0, 0, 0)] * 20) is None


def test_intervals_cover_the_truth():
    rng = np.random.default_rng(0)
    found = [summarize([Tally(kept, 1, 0, 1, 1) for kept in rng.random(80) < 0.95]) for _ in range(300)]
    assert np.mean([agreement.low <= 0.95 <= agreement.high for agreement in found]) > 0.88


@pytest.mark.parametrize(("overlap", "kept"), [(0.97, 1), (0.8, 0.7), (0.55, 0.2), (0.4, 0)])
def test_a_box_counts_by_the_iou_thresholds_that_it_clears(overlap, kept):
    head = dense_head()
    head[0, 2:4] /= 5
    (role,), changed = roles(DENSE, head), head.copy()
    changed[0, 2] *= overlap
    assert agreement(role, [head], [changed]) == pytest.approx(kept, abs=1e-4)


@pytest.mark.parametrize(("pixels", "low", "high"), [(1, 1, 1), (23, 0, 0.5)])
def test_a_detections_keypoints_count_by_their_oks(pixels, low, high):
    graph = """(float[1,4,200] b, float[1,1,200] s, float[1,34,200] k) => (float[1,39,200] y)
        { p = Sigmoid(s)  y = Concat<axis=1>(b, p, k) }"""
    rng = np.random.default_rng(0)
    centres, scores = rng.uniform(100, 540, (1, 2, 200)), np.full((1, 1, 200), 1e-3)
    scores[..., :3] = 0.9
    points = np.tile(centres, (1, 17, 1)) + rng.uniform(-50, 50, (1, 34, 200))
    head = np.concatenate([centres, rng.uniform(100, 200, (1, 2, 200)), scores, points], 1).astype("f")
    (role,), changed = roles(graph, head), head.copy()
    changed[0, 5:] += pixels
    assert low <= agreement(role, [head], [changed]) <= high


def test_logits_and_boxes_by_query_are_detections():
    graph = "(float[1,9,5] a, float[1,9,4] b) => (float[1,9,5] logits, float[1,9,4] pred_boxes)"
    logits, boxes = (
        np.float32(9 * np.eye(5)[None, [4] * 7 + [0, 2]]),
        np.float32(np.tile([0.5, 0.5, 0.1, 0.1], (1, 9, 1))),
    )
    (role,) = roles(graph + "{ logits = Neg(a)  pred_boxes = Sigmoid(b) }", logits, boxes)
    unseen, seen = boxes.copy(), boxes.copy()
    unseen[0, :7, 0] = seen[0, 7, 0] = 0.6
    assert [agreement(role, [logits, boxes], [logits, moved]) for moved in (unseen, seen)] == pytest.approx([1, 0.5])


def test_keypoints_beside_an_anchor_heads_boxes_are_not_taken_for_logits():
    graph = """(float[1,200,8] x, float[8,1] a, float[8,4] b, float[8,10] c)
        => (float[1,200,1] score, float[1,200,4] bbox, float[1,200,10] kps)
        { s = MatMul(x, a)  score = Sigmoid(s)  bbox = MatMul(x, b)  kps = MatMul(x, c) }"""
    (role,) = roles(graph, sigmoid(3 * normal(1, 200, 1) - 7), normal(1, 200, 4), normal(1, 200, 10))
    assert (role.task, role.label) == ("detect", "score, bbox, kps")


LINEAR = "(float[4,8] x, float[8,12] w) => (float[4,12] {0}) {{ {0} = MatMul(x, w) }}"
PICTURE = "(float[1,1,32,32] x) => (float[1,1,32,32] y) { y = Sigmoid(x) }"


@pytest.mark.parametrize(
    ("graph", "output", "tasks"),
    [
        (LINEAR.format("logits"), normal(4, 12), ["classify", "tensor", "multilabel"]),
        ("(float[4,12] x) => (float[4,12] y) { y = Sigmoid(x) }", sigmoid(normal(4, 12)), ["multilabel", "tensor"]),
        ("(float[4,1] x) => (float[4,1] y) { y = Sigmoid(x) }", sigmoid(normal(4, 1)), ["classify", "tensor"]),
        (PICTURE, sigmoid(normal(1, 1, 32, 32)), ["segment", "tensor"]),
        (LINEAR.format("scores"), normal(4, 12), ["classify", "tensor", "multilabel", "tensor"]),
        (LINEAR.format("landmarks"), normal(4, 12), ["keypoints", "tensor"]),
        ("(float[1,17,2] x) => (float[1,17,2] y) { y = Neg(x) }", normal(1, 17, 2), ["keypoints", "tensor"]),
        (
            "(float[9,4] x) => (float[9,4] box) { box = Abs(x) }",
            np.abs(normal(9, 4)),
            ["tensor", "detect", "classify", "keypoints"],
        ),
        (
            "(float[1,7,99] x) => (float[1,7,99] logits) { logits = Neg(x) }",
            normal(1, 7, 99),
            ["classify", "multilabel"],
        ),
    ],
)
def test_every_plausible_reading_counts_unless_the_task_is_named(graph, output, tasks):
    assert [role.task for role in all_roles(graph, output)] == tasks
    assert [role.task for role in all_roles(graph, output, task=tasks[0])] == tasks[:1]


@pytest.mark.parametrize(
    ("config", "metadata", "task", "names"),
    [
        ({"problem_type": "multi_label_classification", "id2label": {"3": "spam"}}, {}, "multilabel", {3: "spam"}),
        ({"architectures": ["ViTForImageClassification"], "id2label": {"0": "LABEL_0"}}, {}, "classify", {}),
        ({"architectures": ["BertForSequenceClassification"], "id2label": {"0": "fit"}}, {}, "tensor", {0: "fit"}),
        ({}, {"task": "classify", "names": "{0: 'cat', 1: 'dog'}"}, "classify", {0: "cat", 1: "dog"}),
    ],
)
def test_the_models_own_files_settle_the_task(tmp_path, config, metadata, task, names):
    (tmp_path / "config.json").write_text(json.dumps(config), "utf-8-sig")
    (role,) = all_roles(LINEAR.format("logits"), normal(4, 12), hints=read_hints(metadata, tmp_path / "model.onnx"))
    assert (role.task, role.names) == (task, names)


def test_a_config_says_nothing_of_an_output_that_is_not_its_head(tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["BertForMaskedLM"]}')
    graph = "(float[1,5,64] x) => (float[1,5,64] last_hidden_state) { last_hidden_state = Neg(x) }"
    assert [role.task for role in roles(graph, normal(1, 5, 64), hints=read_hints({}, tmp_path / "m.onnx"))] == [
        "embed"
    ]
