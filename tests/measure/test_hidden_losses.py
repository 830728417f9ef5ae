"""Losses that an average hides, and samples that could not show them."""

import io
import re
from base64 import b64decode

import numpy as np
import onnx
import pytest
from PIL import Image

import onnxhone
from onnxhone.cli import main

pytestmark = pytest.mark.usefixtures("brief_timing")
f32 = np.float32


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, f32)


def pictures(count, channels=3, side=24):
    ramp = np.linspace(0, 1, side)
    across, down, phase = np.random.default_rng(0).uniform(-5, 5, (3, count, channels, 1, 1))
    return f32(0.5 + 0.3 * np.sin(across * ramp + down * ramp[:, None] + phase))


def model(graph, metadata=None, **weights):
    parsed = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17, "ai.onnx.ml": 1]> g {graph}')
    parsed.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in weights.items())
    onnx.helper.set_model_props(parsed, metadata or {})
    return parsed


def judge(original, other, data, **options):
    return onnxhone.compare(original, other, data=data, **options).comparisons[0]


def only_the_damaged_fails(graph, data, damage, damaged_graph=None, metadata=None, **weights):
    """Returns the reason."""
    nudged = {k: v * f32(1.0001) if k == "w" else v for k, v in weights.items()}
    others = model(graph, metadata, **nudged), model(damaged_graph or graph, metadata, **weights | damage)
    harmless, damaged = onnxhone.compare(model(graph, metadata, **weights), *others, data=data).comparisons
    assert (harmless.ok, damaged.verdict) == (True, "fail"), (harmless.reason, damaged.reason)
    return damaged.reason


def test_what_passes_through_comes_for_free():
    graph = """(float[N,3,24,24] x) => (float[N,3,24,24] y)
        { a = Conv<pads=[1,1,1,1]>(x, w)  b = Sin(a)  m = Mul(b, strength)  u = Mul(x, white)  y = Add(u, m) }"""
    weights = {"w": normal(3, 3, 3, 3), "strength": f32(2), "white": f32(255)}
    only_the_damaged_fails(graph, {"x": pictures(32)}, {"strength": f32(0)}, **weights)


def test_so_does_an_input_at_another_size():
    graph = """(float[N,3,24,24] x) => (float[N,3,48,48] y) { u = Mul(x, w)  y = Resize<mode="%s">(u, , scales) }"""
    weights = {"w": f32(1), "scales": f32([1, 1, 2, 2])}
    only_the_damaged_fails(graph % "linear", {"x": pictures(32)}, {}, graph % "nearest", **weights)


def test_a_few_huge_answers_do_not_speak_for_the_rest():
    graph = "(float[N,1] x) => (float[N,1] y) { a = Mul(x, w)  y = Max(a, floor) }"
    x = normal(200, 1)
    x[::50] = [[1e3], [2e3], [3e3], [4e3]]
    only_the_damaged_fails(graph, {"x": x}, {"floor": f32(5)}, w=f32(1), floor=f32(-99))


def test_the_rare_peaks_of_a_raw_head_count():
    graph = "(float[1,32,24,24] x) => (float[1,32,24,24] y) { a = Min(x, most)  y = Conv(a, w, bias) }"
    x = normal(32, 32, 24, 24)
    x[::2, 5, 9, 9] = 8
    weights = {"w": f32(np.eye(32)[..., None, None]), "bias": f32(np.full(32, -6)), "most": f32(99)}
    assert "y loses channel 5: 0 of 16 peaks" in only_the_damaged_fails(graph, {"x": x}, {"most": f32(5)}, **weights)


def tables(original, *others, name="y", last="Identity(rows)", **constants):
    """The verdicts on models that look each sample's answer up."""

    def lookup(answers):
        rank = ",".join("?" * answers.ndim)
        graph = f"(int64[1] n) => (float[{rank}] {name}) {{ rows = Gather(answers, n)  {name} = {last} }}"
        return model(graph, answers=f32(answers), **constants)

    data = [{"n": np.array([number])} for number in range(len(original))]
    return [each.verdict for each in onnxhone.compare(*map(lookup, (original, *others)), data=data).comparisons]


@pytest.mark.parametrize("shape", [(600, 1), (600, 4), (40, 3, 16, 16)])
def test_unnamed_logits_keep_their_decisions(shape):
    logits = normal(*shape) * 4
    logits[:, -1] -= 8
    clipped, bar = logits.copy(), logits[:, :-1].max(1) if shape[1] > 1 else 0
    clipped[:, -1] = np.minimum(logits[:, -1], bar - 0.3)
    noisy, last = logits + normal(*shape, seed=1) / 25, "Conv(rows, w)" if len(shape) > 2 else "MatMul(rows, w)"
    w = f32(np.eye(shape[1])).reshape(shape[1], shape[1], *[1] * (len(shape) - 2))
    assert tables(logits, noisy, clipped, last=last, w=w) == ["pass", "fail"]


@pytest.mark.parametrize("fill", [-1e4, -3e38, -np.inf])
def test_a_masks_fill_neither_counts_nor_hides_a_loss(fill):
    values, hidden = normal(40, 9, 9), np.triu(np.ones((9, 9), bool), 1)
    others = np.where(hidden, -6e4, values), np.where(hidden, fill, -values), np.where(hidden, 50, values)
    assert tables(np.where(hidden, fill, values), *others) == ["pass", "fail", "fail"]


def test_unnamed_points_that_move_together_count_by_their_oks():
    points = (200 * normal(64, 1, 2) + 10 * normal(64, 12, 2)).reshape(64, 24)
    assert tables(points, points + 0.3, points + 9) == ["pass", "fail"]


def test_an_answer_of_another_shape_loses_all_that_it_held():
    graph = "(float[1,1] x, int64[1] n) => (int64[?] y) { c = Cast<to=7>(x)  k = Min(n, most)  s = Slice(w0, zero, k)"
    graph += "  f = Squeeze(c)  y = Add(s, f) }"
    data = [{"x": f32([[at]]), "n": np.int64([500 + at % 3 // 2])} for at in range(60)]
    pair = (model(graph, w0=np.arange(600), zero=np.int64([0]), most=np.int64([most])) for most in (600, 500))
    assert judge(*pair, data).agreement == pytest.approx(2 / 3, abs=0.01)


@pytest.mark.parametrize(
    ("shape", "passing"),
    [("1,3,24,24", "Transpose<perm=[0,2,3,1]>(x)"), ("1,3,24,24", "Gather<axis=1>(x, bgr)"), ("1,1728", "Neg(x)")],
)
def test_an_input_shows_through_in_any_layout(shape, passing):
    graph = f"""(float[{shape}] x) => (float[{re.sub("[0-9]+", "?", shape)}] y)
        {{ p = {passing}  a = Mul(p, w)  b = Sin(a)  m = Mul(b, strength)  y = Add(p, m) }}"""
    data = {"x": pictures(32).reshape(32, *map(int, shape.split(",")[1:]))}
    only_the_damaged_fails(graph, data, {"strength": f32(0)}, w=f32(40), strength=f32(0.01), bgr=np.int64([2, 1, 0]))


def test_a_label_is_judged_with_the_scores_that_it_is_picked_from():
    graph = """(float[N,8] x) => (int64[N] label, float[N,3] p)
        { l = MatMul(x, w)  p = Softmax(l)  a = ArgMax<axis=1, keepdims=0>(p)  label = Min(a, most) }"""
    weights, data = {"w": normal(8, 3), "most": np.int64(2)}, {"x": normal(32, 8)}
    others = model(graph, **weights), model(graph, **weights | {"most": np.int64(1)})
    assert [judge(others[0], other, data).verdict for other in others] == ["pass", "fail"]


def test_shades_in_bytes_are_numbers_and_not_labels():
    graph = """(float[N,3,24,24] x) => (uint8[N,24,24,3] y)
        { a = Mul(x, x)  b = Sin(a)  c = Mul(b, w)  t = Transpose<perm=[0,2,3,1]>(c)  y = Cast<to=2>(t) }"""
    found = [judge(model(graph, w=f32(250)), model(graph, w=f32(w)), {"x": pictures(16)}) for w in (250.05, 230)]
    assert [each.verdict for each in found] == ["pass", "fail"]


def test_one_ruined_sample_is_named():
    graph = """(float[N,64] x) => (float[N,64] y)
        { m = ReduceMax<axes=[1]>(x)  ok = Less(m, most)  a = Mul(x, w)  y = Where(ok, a, zero) }"""
    x = normal(250, 64)
    x[77, 0] = 5.5
    reason = only_the_damaged_fails(graph, {"x": x}, {"most": f32(5.4)}, w=f32(1), most=f32(9), zero=f32(0))
    assert reason == "it gives nothing like the original's answer in y on 1 of 250 samples: data[77]"


@pytest.mark.parametrize("which", ["NaN", "infinity"])
def test_a_non_number_on_one_sample_is_named_even_in_a_random_output(which):
    graph = """(float[N,4] x) => (float[N,4] y)
        { r = RandomNormalLike(x)  ok = Less(x, most)  a = Add(x, r)  y = Where(ok, a, other) }"""
    x = normal(100, 4)
    x[9, 0] = 9
    original, other = (model(graph, most=f32(most), other=f32(which)) for most in (99, 8))
    assert judge(original, other, {"x": x}).reason == f"it gives {which} in y on 1 of 100 samples: data[9]"


DEFECTS = "(float[N,8] x) => (float[N,2] p) { l = Gemm(x, w, bias)  p = Softmax(l) }"
DEFECT_WEIGHTS = {"w": f32([[0, 0]] + [[0, 3]] + [[0, 0]] * 6), "bias": f32([0, -8])}


def test_a_rare_class_is_found_in_a_large_set_and_named():
    x = normal(3000, 8)  # Nothing in the inputs stands out.
    names = {"names": "{0: 'good', 1: 'cracked'}"}
    reason = only_the_damaged_fails(DEFECTS, {"x": x}, {"bias": f32([0, -80])}, metadata=names, **DEFECT_WEIGHTS)
    assert re.search(r"p loses class 1 \(cracked\): 0 of \d+ kept", reason)


def test_samples_that_all_get_one_answer_prove_nothing(capsys, tmp_path):
    onnx.save(model(DEFECTS, **DEFECT_WEIGHTS), path := str(tmp_path / "m.onnx"))
    np.savez(tmp_path / "x.npz", x=normal(64, 8) / 4)
    assert main(["compare", path, path, "--data", str(tmp_path / "x.npz")]) == 0
    printed = capsys.readouterr().out
    assert "m.onnx: unverified" in printed
    assert "a model which ignores its input would pass" in printed
    assert "showed these in p, so they are unproven: class 1." in printed


def test_an_output_that_is_constant_by_design_need_not_vary():
    graph = "(float[N,8] x) => (float[N,8] y, float[3] strides) { y = Tanh(x)  strides = Identity(s) }"
    same = model(graph, s=f32([8, 16, 32]))
    assert [judge(same, other, {"x": normal(16, 8)}).verdict for other in (same, model(graph, s=f32([8, 8, 8])))] == [
        "pass",
        "fail",
    ]


@pytest.mark.parametrize("head", ["Sigmoid(l)", "Softmax(l)"])
def test_scores_that_never_say_yes_may_be_read_as_a_ranking(head):
    width = 1 + head.startswith("Softmax")
    graph = f"(float[N,8] x) => (float[N,{width}] risk) {{ l = Gemm(x, w, bias)  risk = {head} }}"
    w = normal(8, width) / 8
    only_the_damaged_fails(graph, {"x": normal(128, 8)}, {"w": -w}, w=w, bias=f32([0, -3][-width:]))


def test_masked_positions_neither_count_nor_hide_a_loss():
    graph = """(int64[N,64] input_ids, int64[N,64] attention_mask) => (float[N,64,32] last_hidden_state)
        { last_hidden_state = Gather(w, input_ids) }"""
    ids = np.random.default_rng(0).integers(1, 50, (32, 64)) * (np.arange(64) < 3)
    data, w = {"input_ids": ids, "attention_mask": (ids > 0).astype(np.int64)}, normal(50, 32)
    padding, noise = (np.arange(50) == 0)[:, None], normal(50, 32, seed=1) / 4
    others = model(graph, w=w + 9 * noise * padding), model(graph, w=w + noise * ~padding)
    assert [judge(model(graph, w=w), other, data).verdict for other in others] == ["pass", "fail"]


@pytest.mark.parametrize("right_rows", [1, 2])
def test_later_rows_of_a_batch_are_judged(right_rows):
    graph = """(float[N,16] x) => (float[N,10] p) {
        n = Shape<end=1>(x)  s = Squeeze(n)  r = Range(zero, s, one)  i = Min(r, last)  g = Gather(x, i)
        l = MatMul(g, w)  p = Softmax(l) }"""
    weights = {"w": normal(16, 10), "zero": np.int64(0), "one": np.int64(1), "last": np.int64(99)}
    reason = only_the_damaged_fails(graph, {"x": normal(64, 16)}, {"last": np.int64(right_rows - 1)}, **weights)
    assert reason == "its answers differ in a batch"


@pytest.mark.parametrize(("length", "rows"), [(64, 512), (300, 512), (90, 128)])
def test_inputs_longer_than_the_samples_are_judged(length, rows):
    graph = """(int64[N,S] ids) => (float[N,S,32] last_hidden_state)
        { t = Gather(w, ids)  n = Shape<start=1>(ids)  p = Slice(places, zero, n)  last_hidden_state = Add(t, p) }"""
    places, data = normal(rows, 32), {"ids": np.random.default_rng(0).integers(0, 99, (16, 1, 48))}
    damage = {"places": places * (np.arange(rows) < length)[:, None]}
    reason = only_the_damaged_fails(graph, data, damage, w=normal(99, 32), places=places, zero=np.int64([0]))
    assert reason == "its answers differ at a larger size"


WIDE = "(float[N,64] x) => (float[N,64] y) { [first] h = MatMul(x, w)  r = Relu(h)  s = MatMul(r, v)  y = Tanh(s) }"


@pytest.mark.parametrize(
    ("to", "said"),
    [
        ("fp16", r"gives NaN in y on 4 of 16 samples: test_data\[.*first reaches .* overflows fp16: .*--exclude first"),
        ("int8-static", r"reaches .* times its range in calibration, which a static range clips: put samples like it"),
    ],
)
def test_a_range_that_calibration_missed_gets_its_remedy(tmp_path, to, said):
    original, test = model(WIDE, w=normal(64, 64) * 100, v=normal(64, 64, seed=1) / 6400), normal(16, 64, seed=2)
    test[::4] *= 100
    result = onnxhone.convert(original, tmp_path / "out.onnx", to, {"x": normal(32, 64)}, test_data={"x": test})
    assert (result.verdict, bool(result.accepting_flags)) == ("fail", to != "fp16")
    assert re.search(said, result.reason), result.reason


def test_extreme_samples_reach_calibration_however_few_it_uses(tmp_path):
    original, x = model(WIDE, w=normal(64, 64) * 100, v=normal(64, 64, seed=1) / 6400), normal(1500, 64)
    x[::300] *= 100
    result = onnxhone.convert(original, tmp_path / "out.onnx", "fp16", {"x": x})
    assert judge(original, result.path, {"x": x[::100]}).ok


def test_copies_are_not_counted_as_samples(tmp_path):
    original = model(WIDE, w=normal(64, 64) / 8, v=normal(64, 64, seed=1) / 8)
    result = onnxhone.build(original, tmp_path, "int8", {"x": np.repeat(normal(4, 64), 64, 0)})
    assert (result.calibration_samples, result.held_out_samples, result.variants[0].verdict) == (3, 1, "provisional")
    both = onnxhone.build(original, tmp_path / "b", "int8", {"x": normal(40, 64)}, test_data={"x": normal(40, 64)[:9]})
    assert (both.calibration_samples, both.held_out_samples) == (31, 9)


def test_the_draw_goes_on_until_the_verdict_is_settled(monkeypatch):
    graph, w = "(float[N,16] x) => (float[N,5] p) { l = MatMul(x, w)  p = Softmax(l) }", normal(16, 5)
    pair, data = (model(graph, w=w), model(graph, w=w + normal(16, 5, seed=1) / 40)), {"x": normal(3000, 16)}
    result = onnxhone.compare(*pair, data=data, calib_limit=16)
    assert result.comparisons[0].verdict == "pass"
    assert 16 < result.samples == result.comparisons[0].measurements[0].agreement.samples < 2048
    monkeypatch.setattr("onnxhone.pipeline.judging.judge.TEST_LIMIT", 20)
    capped = judge(*pair, data, calib_limit=16)
    assert (capped.verdict, "its cap of 20 held-out samples" in capped.notes[0]) == ("provisional", True)


def test_a_metric_that_returns_nan_is_lost_unless_there_was_nothing_to_find():
    def precision(expected, got):
        with np.errstate(invalid="ignore"):
            return ((got[0] > 1) & (expected[0] > 1)).sum() / (got[0] > 1).sum()

    same, dead = (model("(float[N,4] x) => (float[N,4] y) { y = Mul(x, w) }", w=f32(w)) for w in (1, 0))
    found = [judge(same, other, {"x": normal(64, 4)}, task=precision) for other in (same, dead)]
    assert [(each.verdict, each.agreement) for each in found] == [("pass", 1), ("fail", 0)]
    with pytest.raises(onnxhone.OnnxhoneError, match="returned None"):
        judge(same, same, {"x": normal(64, 4)}, task=lambda expected, got: None)


def test_probabilities_in_a_zipmap_are_judged():
    graph = """(float[N,8] x) => (seq(map(int64, float)) z)
        { l = MatMul(x, w)  p = Softmax(l)  z = ai.onnx.ml.ZipMap<classlabels_int64s=[0,1,2]>(p) }"""
    w = normal(8, 3)
    assert "class 2" in only_the_damaged_fails(graph, {"x": normal(64, 8)}, {"w": w[:, [0, 1, 1]]}, w=w)


DRAWN = {
    "segment": ("float[1,3,24,24] y", "c = Conv(x, w)  y = Softmax<axis=1>(c)"),
    "tensor": ("float[1,3,24,24] y", "y = Conv(x, w)"),
    "keypoints": ("float[1,3,24,24] heatmaps", "heatmaps = Conv(x, w)"),
    "detect": (
        "float[1,7,576] y",
        "c = Conv(x, w)  r = Reshape(c, flat)  l = Sub(r, six)  s = Sigmoid(l)  y = Concat<axis=1>(boxes, s)",
    ),
}


@pytest.mark.parametrize("task", DRAWN)
def test_the_report_draws_both_answers_on_the_worst_samples(tmp_path, task):
    output, body = DRAWN[task]
    cells = np.mgrid[:24, :24].reshape(2, -1)[::-1]
    constants = {"flat": np.int64([1, 3, 576]), "six": f32(7), "boxes": f32(np.r_[cells, np.full((2, 576), 6)][None])}
    w = f32(np.kron(np.eye(3), np.ones((81, 1))).reshape(3, 81, 3).swapaxes(1, 2).reshape(3, 3, 9, 9) / 8)
    graph = f"(float[1,3,24,24] x) => ({output}) {{ {body.replace('Conv(', 'Conv<pads=[4,4,4,4]>(')} }}"
    original = model(graph, w=w + normal(3, 3, 9, 9) / 20, ballast=normal(999), **constants)
    result = onnxhone.build(original, tmp_path, "int4-weights", {"x": pictures(32)}, search=False, min_agreement=0.5)
    assert result.variants[0].measurements[0].outputs[0].task == task
    drawings = re.findall(r"base64,([^\"]+)", (tmp_path / "model.report.html").read_text("utf-8"))
    sheets = [np.asarray(Image.open(io.BytesIO(b64decode(each))), int) for each in drawings]
    assert [sheet.shape for sheet in sheets] == [(256, 516, 3)] * 6
    assert max(np.abs(sheet[:, :256] - sheet[:, 260:]).max() for sheet in sheets) > 2
