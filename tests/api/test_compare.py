import json
from functools import partial

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import onnxhone
from onnxhone import OnnxhoneError
from onnxhone.cli import main
from onnxhone.measure.latency import paired_latency

RNG = np.random.default_rng(0)
WEIGHTS = {name: RNG.normal(size=shape) / 3 for name, shape in (("w1", (8, 16)), ("w2", (16, 16)), ("w3", (16, 4)))}
SAMPLES = [{"x": RNG.normal(size=(5, 8)).astype(np.float32)} for _ in range(12)]
BODY = "a = MatMul(x, w1)  b = Relu(a)  c = MatMul(b, w2)  d = Tanh(c)  y = MatMul(d, w3)"
INTERFACE = "(float[5,8] x) => (float[5,4] y)"


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr("onnxhone.pipeline.judging.verdict.paired_latency", partial(paired_latency, seconds=0))


def network(body=BODY, interface=INTERFACE, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> g {interface} {{ {body} }}')
    for name, array in (WEIGHTS | weights).items():
        array = np.asarray(array)
        stored = array.astype(np.float32) if array.dtype.kind == "f" else array
        model.graph.initializer.append(numpy_helper.from_array(stored, name))
    return model


def damaged():
    return network(w2=WEIGHTS["w2"] + np.random.default_rng(1).normal(size=(16, 16)) / 2)


def judge(other, original=None, data=SAMPLES, **options):
    return onnxhone.compare(original or network(), other, data=data, **options).comparisons[0]


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, model in {"original": network(), "same": network(), "damaged": damaged()}.items():
        onnx.save(model, f"{name}.onnx")
    (tmp_path / "data").mkdir()
    for number, feed in enumerate(SAMPLES):
        np.savez(f"data/{number}.npz", **feed)


def test_every_sample_judges_and_the_arguments_stay_as_they_are():
    original, other = network(), network()
    result = onnxhone.compare(original, other, data=SAMPLES, layers=True)
    (found,) = result.comparisons
    assert (result.ok, result.samples, found.verdict, found.agreement, found.size) == (True, 12, "pass", 1, 1)
    assert found.speedup > 0
    assert (len(found.layers.layers), found.layers.culprit) == (5, None)
    assert original == other == network()


def test_the_error_of_each_output_is_measured():
    found = judge(network(w3=WEIGHTS["w3"] * 1.02), data=SAMPLES[:8])
    answers = [np.tanh(np.maximum(feed["x"] @ WEIGHTS["w1"], 0) @ WEIGHTS["w2"]) @ WEIGHTS["w3"] for feed in SAMPLES]
    (error,) = found.errors
    assert (error.output, error.relative) == ("y", pytest.approx(0.02, rel=1e-3))
    assert error.largest == pytest.approx(0.02 * np.abs(answers[:8]).max(), rel=1e-3)


def test_the_limit_decides():
    other = network(w3=WEIGHTS["w3"] * 1.05)
    assert [judge(other, min_agreement=limit).verdict for limit in (0.99, 0.999)] == ["pass", "fail"]


def test_without_data_only_gross_errors_fail():
    verdicts = [judge(other, data=None).verdict for other in (network(), damaged(), network(w3=WEIGHTS["w3"] * np.nan))]
    assert verdicts == ["unverified", "fail", "fail"]


@pytest.mark.parametrize("data", [None, SAMPLES])
def test_lost_metadata_fails_but_is_still_measured(data):
    original = network()
    onnx.helper.set_model_props(original, {"names": "cat"})
    found = judge(network(), original, data)
    assert (found.verdict, found.reason) == ("fail", "metadata is lost or changed: names")
    assert found.errors[0].relative == 0


def test_half_precision_inputs_are_fed_though_they_break_the_contract():
    body = f"x32 = Cast<to=1>(x)  {BODY.replace('(x,', '(x32,')}"
    found = judge(network(body, INTERFACE.replace("float[5,8]", "float16[5,8]")), layers=True)
    assert "the inputs were" in found.reason
    assert found.agreement > 0.9999
    assert found.layers.culprit.tensor == "a"


@pytest.mark.parametrize(
    ("body", "interface"),
    [
        (BODY.replace("(x,", "(z,"), "(float[5,8] z) => (float[5,4] y, float[5,16] d)"),
        (BODY, "(float[5,8] x) => (float[5,16] d, float[5,4] y)"),
        (BODY, INTERFACE),
        (f"{BODY} s = Cast<to=8>(d)", "(float[5,8] x) => (float[5,4] y, string[5,16] s)"),
    ],
)
def test_an_interface_that_does_not_line_up_is_not_run(body, interface):
    found = judge(network(body, interface), network(BODY, "(float[5,8] x) => (float[5,4] y, float[5,16] d)"))
    assert (found.verdict, found.measurements) == ("fail", ())
    assert "not run" in found.notes[0]


def test_a_model_that_the_runtime_refuses_fails():
    other = network(BODY.replace("Tanh", "acme.Tanh"))
    other.opset_import.add(domain="acme", version=1)
    found = judge(other, layers=True)
    assert (found.verdict, found.layers) == ("fail", None)
    assert "cannot load" in found.reason


def test_the_layer_that_causes_the_error_is_told_from_those_that_inherit_it():
    found = judge(damaged(), layers=True).layers
    assert found.culprit.tensor == "c"
    assert [layer.tensor for layer in found.layers if layer.own > 1e-4] == ["c"]
    assert [layer.tensor for layer in found.layers if layer.accumulated > 0.1] == ["c", "d", "y"]


def test_the_first_nan_is_the_culprit():
    found = judge(network(w2=WEIGHTS["w2"] * np.nan), layers=True)
    assert (found.layers.culprit.tensor, found.errors[0].largest) == ("c", None)


def test_channels_rescaled_on_purpose_are_not_blamed():
    gains = np.linspace(0.2, 5, 16)
    other = network(w1=WEIGHTS["w1"] * gains, w2=WEIGHTS["w2"] / gains[:, None], w3=WEIGHTS["w3"] * 1.03)
    found = judge(other, layers=True).layers
    assert ([layer.tensor for layer in found.layers], found.culprit.tensor) == (["c", "d", "y"], "y")


def test_clipping_that_the_next_layer_discards_is_not_blamed():
    body = BODY.replace("a = MatMul(x, w1)", "raw = MatMul(x, w1)  a = Relu(raw)")
    found = judge(network(body, w3=WEIGHTS["w3"] * 1.03), layers=True).layers
    assert found.layers[0].own > 0.5
    assert (found.layers[0].lasting, found.culprit.tensor) == (0, "y")


def test_a_model_with_no_name_in_common_pairs_nothing():
    other = network("p = MatMul(x, w1)  z = Relu(p)", "(float[5,8] x) => (float[5,16] z)")
    found = judge(other, network("a = MatMul(x, w1)  y = Relu(a)", "(float[5,8] x) => (float[5,16] y)"), layers=True)
    assert (found.verdict, found.agreement, found.layers.layers, found.layers.culprit) == ("fail", 1, [], None)


def test_namesakes_of_another_shape_are_not_paired():
    body = "a = Transpose(x)  t = Transpose(a)  u = MatMul(t, w1)  b = Relu(u)" + BODY.partition("Relu(a)")[2]
    found = judge(network(body), layers=True).layers
    assert ([layer.tensor for layer in found.layers], found.tensors) == (["b", "c", "d", "y"], 5)


def test_scores_quantized_together_with_boxes_are_pointed_at():
    head = "boxes = MatMul(x, wide)  a = MatMul(x, w1)  scores = Sigmoid(a)  head = Concat<axis=1>(boxes, scores)"
    interface, wide = "(float[5,8] x) => (float[20,5] y)", WEIGHTS["w1"][:, :4] * 200
    rounded = "q = QuantizeLinear(head, step, zero)  r = DequantizeLinear(q, step, zero)  y = Transpose(r)"
    original = network(f"{head}  y = Transpose(head)", interface, wide=wide)
    found = judge(network(f"{head}  {rounded}", interface, wide=wide, step=6.0, zero=np.int8(0)), original, layers=True)
    assert found.verdict == "fail"
    assert found.errors[0].relative < 0.05  # The whole tensor hides it.
    assert (found.layers.culprit.tensor, found.layers.culprit.own) == ("head", 1)
    assert found.layers.culprit.note.startswith("it joins scores, which spans 0.")


def test_there_must_be_something_to_compare():
    with pytest.raises(OnnxhoneError, match="nothing to compare"):
        onnxhone.compare(network())


def test_the_command_is_a_gate(files, capsys):
    assert main(["compare", "original.onnx", "same.onnx", "--data", "data"]) == 0
    assert main(["compare", "original.onnx", "same.onnx"]) == 0
    assert "unverified" in capsys.readouterr().out
    assert main(["compare", "original.onnx", "same.onnx", "damaged.onnx", "--data", "data", "--layers"]) == 1
    out, err = capsys.readouterr()
    assert "The error first grows at c (MatMul)" in out
    assert "Judging" in err
    assert "Judging" not in out


def test_a_missing_file_stops_it_before_any_work(files, capsys):
    assert main(["compare", "original.onnx", "same.onnx", "absent.onnx", "--data", "data"]) == 2
    out, err = capsys.readouterr()
    assert not out
    assert err.startswith("error: cannot read absent.onnx")


def test_json(files, capsys):
    assert main(["compare", "original.onnx", "damaged.onnx", "--data", "data", "--layers", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    (found,) = report["comparisons"]
    assert (report["format_version"], found["model"], found["verdict"]) == (2, "damaged.onnx", "fail")
    assert (found["layers"]["culprit"], found["errors"][0]["output"]) == ("c", "y")
    assert found["measurements"][0]["agreement"]["samples"] == 12


def test_names_stay_text_on_the_terminal(files, capsys):
    for name, model in {"original": network(), "damaged": damaged()}.items():
        model.graph.node[2].output[0] = model.graph.node[3].input[0] = "[/red]\x1b[2J:smile:"
        onnx.save(model, f"{name}.onnx")
    main(["compare", "original.onnx", "damaged.onnx", "--layers"])
    out = capsys.readouterr().out
    assert out.count(r"[/red]\x1b[2J:smile:") == 2
    assert "\x1b" not in out
