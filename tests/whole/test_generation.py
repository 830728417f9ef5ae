import json
import shutil

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from whole import models

import onnxhone
from onnxhone import OnnxhoneError, Options
from onnxhone.cli import main
from onnxhone.measure.tasks.reading import Example
from onnxhone.whole.generation.readings import Tokens
from onnxhone.whole.generation.rules import Rules
from onnxhone.whole.opening import open_job

pytestmark = pytest.mark.usefixtures("brief_timing")
IDS = np.array([[7, 30, 12, 9]])


@pytest.fixture
def prompts(tmp_path):
    return models.write_samples(tmp_path / "prompts.txt")


def codes(path):
    tensors = (each for each in onnx.load(path).graph.initializer if each.data_type == each.INT8)
    return {numpy_helper.to_array(each).tobytes() for each in tensors if len(each.dims) == 2}


def test_an_encoder_and_its_decoders_are_built_from_plain_text(tmp_path, prompts, capsys):
    source, out = models.translator(tmp_path / "tiny"), tmp_path / "out"
    flags = ["--variants", "slim,fp16,int8-dynamic,int4-weights", "--min-agreement", "0.9"]
    assert main(["build", str(source), "--data", str(prompts), "-o", str(out), *flags]) == 0
    assert "to the first token" in capsys.readouterr().out
    expected = models.translate(source, IDS)
    for variant, error in (("slim", 1e-5), ("fp16", 0.01), ("int8-dynamic", 0.15), ("int4-weights", 0.6)):
        assert {file.name for file in source.iterdir()} < {file.name for file in (out / variant).iterdir()}
        merged, split = (models.translate(out / variant, IDS, split) for split in (False, True))
        assert np.linalg.norm(merged - expected) < error * np.linalg.norm(expected)
        np.testing.assert_allclose(merged, split, atol=0.02)
    first, later, merged, encoder = (
        codes(out / "int8-dynamic" / f"{name}.onnx")
        for name in ("decoder_model", "decoder_with_past_model", "decoder_model_merged", "encoder_model")
    )
    assert len(later) >= 5 and later < first == merged
    assert len(encoder & later) == 1  # The table of words.
    report = json.loads((out / "tiny.report.json").read_text())["variants"]
    slim, narrow = (report[at]["measurements"][0] for at in (0, -1))
    assert slim["texts"]["identical"] == 1 and slim["outputs"][0]["task"] == "generate"
    assert slim["pace"]["tokens_per_second"] > 0 < slim["original_pace"]["first_token_milliseconds"]
    assert report[2]["size"] < 0.5 and all(pair["original"] != pair["variant"] for pair in narrow["texts"]["worst"])


@pytest.mark.parametrize("variant", ["fp16", "int8-dynamic"])
def test_a_plan_replays_to_the_same_files(tmp_path, prompts, variant):
    source = models.translator(tmp_path / "tiny", files=["decoder_model_merged"])
    first = onnxhone.convert(source, tmp_path / "a", variant, prompts, min_agreement=0.9)
    onnxhone.convert(source, tmp_path / "b", variant, prompts, min_agreement=0.9, plan=first.plan_path)
    for name in ("encoder_model.onnx", "decoder_model_merged.onnx"):
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()


def test_a_table_that_is_rescaled_first_is_still_rounded_once(tmp_path, prompts):
    source = models.translator(tmp_path / "tiny", files=["decoder_model_merged"])
    for file in source.glob("*.onnx"):
        models.scale_weight(file, "table", 1, offset=np.resize([4, -4], models.WIDTH))
    result = onnxhone.convert(source, tmp_path / "out", "int8-dynamic", prompts, search=False, check=False)
    assert any(key.startswith("replaced") for key in result.plan.layers)  # The names that rescaling gives.
    tables = {
        each
        for file in result.path.glob("*.onnx")
        for each in codes(file)
        if len(each) == len(models.WORDS) * models.WIDTH
    }
    assert len(tables) == 1


def test_an_excluded_layer_stays_wide_in_every_step(tmp_path, prompts):
    source = models.translator(tmp_path / "tiny", files=["decoder_model", "decoder_with_past_model"])
    for file in source.glob("decoder*.onnx"):
        models.edit(file, lambda model: [setattr(node, "name", node.output[0]) for node in model.graph.node])
    onnxhone.convert(source, tmp_path / "out", "int8-dynamic", prompts, min_agreement=0.9, exclude="up")
    for file in (tmp_path / "out").glob("decoder*.onnx"):
        wide = [
            each.name
            for each in onnx.load(file).graph.initializer
            if list(each.dims) == [models.WIDTH] * 2 and each.data_type == each.FLOAT
        ]
        assert wide == ["w_up"]


@pytest.mark.parametrize("sees_padding", [False, True])
def test_the_path_is_the_originals_greedy_one_after_its_chat_template(tmp_path, prompts, sees_padding):
    source = models.language_model(tmp_path / "chat", chat=True, suppress_tokens=[models.END])
    models.edit(source / "model.onnx", _blind_to_padding if sees_padding else lambda model: None)
    samples = open_job(source, Options(data=prompts)).subject.dataset.calibration
    sample = min(samples, key=lambda each: each.read()["decoder_input_ids"].size)
    line = prompts.read_text().splitlines()[sample.origins[0].line - 1]
    tokens = [models.WORDS.index(word) for word in f"<user> {line} <s>".split()]
    empty = {f"past_key_values.0.{side}": np.zeros((1, 1, 0, models.WIDTH), np.float32) for side in ("key", "value")}
    for _ in range(8):
        ids = np.array([tokens])
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
        logits = models.run(source / "model.onnx", feed | empty)["logits"][0, -1]
        logits[models.END] = -np.inf
        tokens.append(int(logits.argmax()))
    feed = sample.read()
    assert feed["decoder_input_ids"].tolist() == [tokens[:-1]] and feed["path"].tolist() == [tokens[-8:]]


def _after(model, output, op, *constants):
    """Put the output through one more operator, where nothing in the graph sees it."""
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = ["inner_" + name if name == output else name for name in names]
    names = [f"constant{at}" for at in range(len(constants))]
    model.graph.initializer.extend(map(numpy_helper.from_array, constants, names))
    model.graph.node.append(helper.make_node(op, ["inner_" + output, *names], [output]))


def _forgetful(model):
    _after(model, "present.0.value", "Mul", np.zeros(1, np.float32))


def _never_ending(model):
    _after(model, "logits", "Add", np.where(np.arange(len(models.WORDS)) == models.END, -99, 0).astype(np.float32))


def _not_a_number(model):
    _after(model, "logits", "Add", np.where(np.arange(len(models.WORDS)) == 20, np.nan, 0).astype(np.float32))


def _blind_to_padding(model):
    next(node for node in model.graph.node if node.op_type == "And").input[1] = "causal"


@pytest.mark.parametrize(
    ("damage", "reason"),
    [(None, ""), (_forgetful, "it keeps"), (_not_a_number, "NaN"), (_blind_to_padding, "differ in a batch")],
)
def test_a_decoder_is_judged_on_its_own_cache(tmp_path, prompts, damage, reason):
    source = models.language_model(tmp_path / "tiny")
    other = shutil.copytree(source, tmp_path / "other")
    models.edit(other / "model.onnx", damage or (lambda model: None))
    (found,) = onnxhone.compare(source, other, data=prompts).comparisons
    assert found.verdict == ("fail" if damage else "pass") and reason in found.reason
    assert (found.measurements[0].texts.identical < 1) == (damage in (_forgetful, _not_a_number))


def test_the_judged_token_is_the_one_that_the_rules_leave(tmp_path, prompts):
    """A penalty divides positive logits and multiplies negative ones, so there an offset matters."""
    source = models.language_model(tmp_path / "tiny", repetition_penalty=1.3)
    other = shutil.copytree(source, tmp_path / "other")
    models.edit(other / "model.onnx", lambda model: _after(model, "logits", "Sub", np.float32([100])))
    assert not onnxhone.compare(source, other, data=prompts).ok
    assert onnxhone.convert(source, tmp_path / "out", "int8", prompts, min_agreement=0.95).size < 0.5


def test_another_folders_settings_and_left_out_graphs_are_named(tmp_path, prompts):
    source = models.language_model(tmp_path / "tiny")
    other = models.language_model(tmp_path / "other", eos_token_id=5)
    shutil.copy(other / "model.onnx", other / "model_quantized.onnx")
    (found,) = onnxhone.compare(source, other, data=prompts).comparisons
    assert found.verdict == "unverified" and "generation_config.json has another eos_token_id" in found.reason
    assert "not model_quantized.onnx" in found.notes[0]


def test_a_decoder_takes_arrays_of_tokens_alone(tmp_path):
    source = models.language_model(tmp_path / "tiny", chat=True)
    np.savez(tmp_path / "prompts.npz", input_ids=np.random.default_rng(0).integers(4, 40, (12, 5)))
    assert (
        onnxhone.convert(source, tmp_path / "out", "slim", tmp_path / "prompts.npz").measurements[0].texts.samples == 3
    )


def test_a_variant_that_never_ends_its_text_fails_though_few_tokens_differ(tmp_path):
    source = models.language_model(tmp_path / "tiny", max_new_tokens=20)
    other = shutil.copytree(source, tmp_path / "other")
    models.edit(other / "model.onnx", _never_ending)
    prompts = models.write_samples(tmp_path / "prompts.txt", count=80)
    (found,) = onnxhone.compare(source, other, data=prompts, min_agreement=0.9).comparisons
    assert found.measurements[0].texts.samples == 80
    assert found.agreement > 0.9 and found.verdict == "fail" and "the end of the text" in found.reason


@pytest.mark.parametrize(
    ("file", "weight", "reason"),
    [("encoder_model", "w_encoder", "it keeps"), ("decoder_with_past_model", "w_up", "with its split decoder")],
)
def test_damage_in_any_graph_fails_the_whole(tmp_path, prompts, file, weight, reason):
    source = models.translator(tmp_path / "tiny")
    other = shutil.copytree(source, tmp_path / "other")
    models.scale_weight(other / f"{file}.onnx", weight, -1)
    (found,) = onnxhone.compare(source, other, data=prompts).comparisons
    assert found.verdict == "fail" and reason in found.reason


def test_speech_is_judged_by_its_words_and_against_transcripts(tmp_path):
    source = models.translator(tmp_path / "tiny", "audio", ["decoder_model_merged"])
    clips = models.write_samples(tmp_path / "clips", "audio")
    subject = open_job(source, Options(test_data=clips)).subject
    rows = [
        f"{each.origins[0].file.name}\t{subject.prompter.decode(each.read()['path'])}"
        for each in subject.dataset.held_out
    ]
    (labels := tmp_path / "labels.tsv").write_text("\n".join(rows))
    good = onnxhone.convert(source, tmp_path / "good", "int8-weights", clips, min_agreement=0.7, labels=labels)
    assert good.ok and [output.outputs for output in good.measurements[0].outputs] == ["the next tokens", "the words"]
    assert good.labelled.original == 0
    other = shutil.copytree(source, tmp_path / "other")
    models.scale_weight(other / "encoder_model.onnx", "w_encoder", 0.5)
    (bad,) = onnxhone.compare(source, other, test_data=clips, labels=labels).comparisons
    tokens, words = (output.agreement.value for output in bad.measurements[0].outputs)
    assert bad.verdict == "fail" and bad.agreement == words < tokens and bad.labelled.variant > 0.1


def test_photos_feed_a_decoder_without_a_cache(tmp_path):
    source = models.translator(tmp_path / "tiny", "image", ["decoder_model"])
    photos = models.write_samples(tmp_path / "photos", "image")
    result = onnxhone.convert(source, tmp_path / "out", "int8", photos, min_agreement=0.9)
    assert result.ok and result.size < 0.6 and result.measurements[0].texts.samples == 6


def test_without_data_only_the_exact_variant_is_verified(tmp_path):
    source = models.translator(tmp_path / "tiny")
    result = onnxhone.build(source, tmp_path / "out", "slim,int8")
    assert [variant.verdict for variant in result.variants] == ["pass", "unverified"]


def test_one_file_is_judged_in_its_loop_on_request(tmp_path, prompts):
    source = models.language_model(tmp_path / "tiny") / "model.onnx"
    result = onnxhone.convert(source, tmp_path / "out.onnx", "int8", prompts, task="generate", min_agreement=0.9)
    assert result.path.is_file() and result.measurements[0].texts and result.plan_path.name == "out.plan.json"


def test_graphs_that_make_no_loop_are_refused(tmp_path, prompts):
    graphs = {"encoder_model": models.encoder("image"), "decoder_model": models.decoders(True)["decoder_model"]}
    with pytest.raises(OnnxhoneError, match=r"gives decoder_model\.onnx its input 'encoder_attention_mask'"):
        onnxhone.convert(models.write_folder(tmp_path / "a", graphs), tmp_path / "out", data=prompts)
    stale = models.translator(tmp_path / "b")
    models.scale_weight(stale / "decoder_model.onnx", "w_up", 2)
    with pytest.raises(OnnxhoneError, match="has other weights"):
        onnxhone.convert(stale, tmp_path / "out", data=prompts)


def test_going_in_circles_earns_no_credit():
    ids = np.array([[[5, 6]] + [[7, 6]] * 99])
    ours, theirs = np.tile(np.float32([9, 0]), (1, 100, 1)), np.tile(np.float32([9, 0]), (1, 100, 1))
    other_ids = ids.copy()
    other_ids[0, 0] = 6, 5
    tally = Tokens(frozenset()).compare(Example([ids, ours]), [other_ids, theirs])
    assert tally.agreeing / tally.total == pytest.approx(0.75, abs=0.01)
    rules = Rules.of({}, {}, has_encoder=False)
    assert rules.is_over([1, 2] * 4) and not rules.is_over([1, 2, 1, 2, 1, 2, 1])


@pytest.mark.parametrize(
    ("config", "tokens", "written", "pick"),
    [
        ({}, [0], 0, 4),
        ({"suppress_tokens": [4, 99]}, [0], 0, 3),
        ({"begin_suppress_tokens": [4]}, [0], 0, 3),
        ({"begin_suppress_tokens": [4]}, [0, 1], 1, 4),
        ({"eos_token_id": [4, 3], "min_new_tokens": 2}, [0, 1], 1, 2),
        ({"eos_token_id": 4, "min_length": 2}, [0, 1], 1, 4),
        ({"repetition_penalty": 1.5}, [4], 0, 3),
        ({"no_repeat_ngram_size": 2}, [1, 4, 1], 2, 3),
        ({"no_repeat_ngram_size": 2}, [1, 4, 2], 2, 4),
        ({"bad_words_ids": [[4], [1, 3]]}, [0, 1], 1, 2),
        ({"bad_words_ids": [[4], [1, 3]]}, [0, 2], 1, 3),
    ],
)
def test_the_pick_follows_the_generation_config(config, tokens, written, pick):
    assert Rules.of({}, config, has_encoder=False).scores(np.arange(5.0), tokens, written).argmax() == pick


WHISPER = {
    "lang_to_id": {"<|en|>": 5, "<|de|>": 6},
    "task_to_id": {"transcribe": 7, "translate": 8},
    "no_timestamps_token_id": 9,
}


@pytest.mark.parametrize(
    ("config", "opening"),
    [
        ({"forced_bos_token_id": 0}, [[0]]),
        (WHISPER, [[5, 6], [7], [9]]),
        (WHISPER | {"forced_decoder_ids": [[1, None], [2, 8]]}, [[5, 6], [8], [9]]),
        (WHISPER | {"language": "de", "task": "translate", "return_timestamps": True}, [[6], [8]]),
        ({"forced_decoder_ids": [[1, 9]], "no_timestamps_token_id": 9, "is_multilingual": False}, [[9]]),
    ],
)
def test_a_decoder_opens_as_its_config_says(config, opening):
    assert Rules.of({"decoder": {"decoder_start_token_id": 2}}, config, has_encoder=True).opening == [[2], *opening]
