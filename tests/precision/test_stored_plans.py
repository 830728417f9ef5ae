"""The files in plans/ were written by onnxhone 0.1.0."""

import json
from pathlib import Path

import networks
import pytest
from networks import noise, pair_scorer, relative_error

import onnxhone
from onnxhone import OnnxhoneError
from onnxhone.precision.plan import Plan

PLANS = Path(__file__).with_name("plans")


def replay(model, path, folder):
    variant = Plan.read(path).variant
    return onnxhone.convert(model, folder / "a.onnx", to=variant, plan=path, data=noise(model), check=False)


@pytest.mark.parametrize(
    ("name", "graph_changed"),
    [("pair_scorer.int8-dynamic", True), ("pair_scorer.fp16", True), ("residual_cnn.int8-static", False)],
)
def test_a_plan_of_version_1_replays(tmp_path, name, graph_changed):
    model, old = getattr(networks, name.split(".")[0])(), Plan.read(PLANS / f"{name}.json")
    result = replay(model, PLANS / f"{name}.json", tmp_path)
    assert (old.format_version, old.graph_hash not in result.plan.graph_hash) == (1, graph_changed)
    assert result.plan.forms == old.forms and result.plan.settings == old.settings
    assert result.size < 0.65 and relative_error(model, result.path, noise(model)) < 0.1
    assert Plan.read(result.plan_path).format_version == 2


@pytest.mark.parametrize("variant", ["int8-dynamic", "fp16"])
@pytest.mark.parametrize("model", [pair_scorer(layers=1), pair_scorer(layers=3)])
def test_it_is_refused_for_another_model(tmp_path, model, variant):
    with pytest.raises(OnnxhoneError, match="another graph"):
        replay(model, PLANS / f"pair_scorer.{variant}.json", tmp_path)


def test_a_new_plan_outlasts_a_change_to_the_rules(tmp_path):
    first = onnxhone.convert(pair_scorer(), tmp_path / "first.onnx", to="int8-weights", check=False)
    plan = json.loads(first.plan_path.read_text())
    plan["graph_hash"] = plan["graph_hash"].split("-")[0] + "-other"
    first.plan_path.write_text(json.dumps(plan))
    assert replay(pair_scorer(), first.plan_path, tmp_path).plan.forms == first.plan.forms
    with pytest.raises(OnnxhoneError, match="another graph"):
        replay(pair_scorer(layers=3), first.plan_path, tmp_path)
