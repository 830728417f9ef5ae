import attending
import numpy as np
import onnx
import pytest
from networks import operators

import onnxhone


def texts(count=48):
    rng = np.random.default_rng(0)
    rows = (rng.integers(0, attending.VOCABULARY, (1, length)) for length in rng.integers(3, 20, count))
    return [{"input_ids": ids, "attention_mask": np.ones_like(ids)} for ids in rows]


@pytest.mark.parametrize(("target", "is_written"), [("ort", True), ("portable", False), (["ort", "portable"], False)])
@pytest.mark.parametrize(("network", "operator"), [("classifier", "NonZero"), ("cached_decoder", "RotaryEmbedding")])
def test_only_targets_that_take_a_rewrite_get_it(tmp_path, target, is_written, network, operator):
    model = getattr(attending, network)()
    result = onnxhone.convert(model, tmp_path / "a.onnx", to="int8-weights", target=target, check=False)
    assert (operator in operators(result.path)) == is_written
    assert operator not in [node.op_type for node in onnxhone.slim(model, model_check=False).graph.node]


def test_the_option_is_offered_with_its_gain(tmp_path):
    result = onnxhone.convert(attending.tagger(), tmp_path / "a.onnx", to="int8-weights", data=texts(), check=False)
    assert "NonZero" not in operators(result.path)
    assert any("--skip-padding makes a batch of 32 of these samples up to 1." in note for note in result.notes)


@pytest.mark.parametrize("variant", ["int8-dynamic", "fp16"])
def test_a_packed_model_is_searched_and_judged(tmp_path, variant):
    options = {"to": variant, "data": texts(), "skip_padding": True, "min_agreement": 0.9}
    result = onnxhone.convert(attending.tagger(), tmp_path / "a.onnx", **options)
    assert result.verdict == "pass" and "NonZero" in operators(result.path) and result.size < 0.7
    assert not any("padding" in note for note in result.notes)


@pytest.mark.parametrize(
    ("pooling", "target", "why"), [("mean", "ort", "no layers"), ("first", "portable", "on a CPU")]
)
def test_it_is_said_when_the_option_does_nothing(tmp_path, pooling, target, why):
    options = {"to": "int8-weights", "skip_padding": True, "target": target, "check": False}
    result = onnxhone.convert(attending.classifier(pooling), tmp_path / "a.onnx", **options)
    assert any("--skip-padding changed nothing" in note and why in note for note in result.notes)


def test_a_plan_replays_for_a_target_with_other_rewrites(tmp_path):
    model = attending.classifier()
    first = onnxhone.convert(model, tmp_path / "a.onnx", to="fp16", check=False)
    again = onnxhone.convert(
        model, tmp_path / "b.onnx", to="fp16", plan=first.plan_path, target="portable", check=False
    )
    assert again.size < 0.6 and len(again.plan.layers) < len(first.plan.layers)


def test_an_original_is_kept_when_its_variant_skips_padding_in_its_place(tmp_path):
    onnx.save(attending.tagger(), path := tmp_path / "model.onnx")
    before = path.read_bytes()
    assert onnxhone.convert(path, path, to="slim", skip_padding=True).verdict == "pass"
    assert (tmp_path / "replaced/1/model.onnx").read_bytes() == before != path.read_bytes()
