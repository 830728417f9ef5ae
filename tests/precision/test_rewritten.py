"""Variants of graphs whose layers were moved, narrowed or packed. The plans are from onnxhone 0.1.0."""

import json
from pathlib import Path

import attending
import networks
import pytest
from graphs import parse
from networks import noise, relative_error

import onnxhone
from onnxhone.model.io.load import load
from onnxhone.model.shapes import infer_shapes
from onnxhone.pipeline.workload import workload
from onnxhone.precision.plan import FP16, LayerPlan, Plan, Settings, graph_hash
from onnxhone.precision.replay import fitted
from onnxhone.simplify import simplify
from onnxhone.simplify.driver import MASKED_OUTPUTS, PADDING

PLANS = Path(__file__).with_name("plans")
SAMPLES = {
    "classifier": list(attending.padded_batches(24)),
    "cached_decoder": list(attending.steps(8)),
    "upsampler": noise(attending.upsampler()),
}


def layer_forms(plan):
    return [layer.form for layer in plan.layers.values() if layer.op in ("Conv", "Gemm", "MatMul")]


@pytest.mark.parametrize(
    "name",
    [
        "classifier.int8-dynamic",
        "classifier.fp16",
        "cached_decoder.int8-dynamic",
        "cached_decoder.fp16",
        "upsampler.int8-static",
    ],
)
def test_a_plan_of_version_1_replays(tmp_path, name):
    network, variant = name.split(".")
    model, path, samples = getattr(attending, network)(), PLANS / f"{name}.json", SAMPLES[network]
    data = None if network == "cached_decoder" else samples
    result = onnxhone.convert(model, tmp_path / "a.onnx", to=variant, plan=path, data=data, check=False)
    old = Plan.read(path)
    assert not result.plan.graph_hash.endswith(old.graph_hash) and layer_forms(result.plan) == layer_forms(old)
    assert result.size < 0.8 and relative_error(model, result.path, samples) < 0.1
    again = onnxhone.convert(model, tmp_path / "b.onnx", to=variant, plan=result.plan_path, data=data, check=False)
    assert again.path.read_bytes() == result.path.read_bytes()


def test_the_work_of_a_packed_model_is_counted_as_if_nothing_were_padding():
    model = load(attending.tagger())
    plain = workload(model.clone(), {"input_ids": (2, 9)})
    simplify(model, also=[PADDING, MASKED_OUTPUTS])
    packed = workload(model, {"input_ids": (2, 9)})
    assert (packed.multiply_adds, packed.uncounted) == (plain.multiply_adds, 0)


def test_sizes_taken_from_halves_stay_out_of_a_replayed_plan():
    model = load(parse("(float[N] x) => (int64 y) ", "a = Relu(x) s = Shape(a) y = Gather(s, i)", "int64 i = {0}"))
    infer_shapes(model)
    layers = {"a": LayerPlan("Relu", FP16), "s": LayerPlan("Shape", FP16)}
    plan = Plan("fp16", "ort", f"{graph_hash(model)}-other", Settings(), layers)
    simplified = model.clone()
    simplified.graph.outputs[0].name = "renamed"
    assert fitted(plan, model, simplified).layers == layers


def test_a_first_plan_for_webgpu_replays_in_the_blocks_that_it_gets_right(tmp_path):
    plan = PLANS / "encoder.int4-weights.webgpu.json"
    result = onnxhone.convert(
        networks.encoder(), tmp_path / "a.onnx", "int4-weights", plan=plan, target="webgpu", check=False
    )
    stored = json.loads(plan.read_text())["layers"]
    assert max(layer.get("block", 0) for layer in stored.values()) == 64
    assert {key: form.name for key, form in result.plan.forms.items()} == {
        key: layer["form"] for key, layer in stored.items()
    }
    assert result.ok and max(form.block for form in result.plan.forms.values()) == 32
