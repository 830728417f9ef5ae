"""--labels: each task's usual metric, from labels as users keep them."""

import json
import math

import numpy as np
import pytest
from measure.tiny import SHADE, WORDS, by_shade, home, jsonl, model, picture, pointing, summing, verdicts

import onnxhone
from onnxhone import OnnxhoneError
from onnxhone.cli import main
from onnxhone.measure.metrics.paired import paired
from onnxhone.measure.metrics.words import word_error_rates, word_errors
from onnxhone.options import Options
from onnxhone.samples.feeds import Origin, Sample
from onnxhone.zoo.inputs import find_inputs
from onnxhone.zoo.recipe import read_recipe

pytestmark = pytest.mark.usefixtures("brief_timing")
SENTIMENT = {"id2label": {"0": "NEGATIVE", "1": "Very Good"}, "architectures": ["BertForSequenceClassification"]}
ODD = np.eye(2)[np.arange(WORDS) % 2]  # Says whether a word's number is odd.


def test_the_interval_covers_the_true_difference():
    rng, covered = np.random.default_rng(0), []
    for _ in range(400):
        ours = rng.random(200) < 0.8
        theirs = np.where(ours, rng.random(200) > 0.05, rng.random(200) < 0.05)
        found = paired("accuracy", ours.tolist(), theirs.tolist())
        covered.append(found.low <= -0.03 <= found.high)
    assert 0.87 < np.mean(covered) < 0.97


@pytest.mark.parametrize(("lost", "of", "fails"), [(2, 50, False), (30, 5000, False), (30, 1000, True)])
def test_a_drop_fails_only_beyond_both_chance_and_the_budget(lost, of, fails):
    worse = [0] * lost + [1] * (of - lost)
    assert bool(paired("accuracy", [1] * of, worse).failure(0.99)) == fails
    assert bool(paired("wer", [0] * of, [1 - each for each in worse]).failure(0.99)) == fails
    assert not paired("accuracy", worse, [1] * of).failure(0.99)


@pytest.mark.parametrize(
    ("name", "head", "row", "options"),
    [
        ("a.tsv", "", "w{n}\t{odd}", {"text_column": "1", "labels": "2"}),
        ("a.csv", "\ufeffTitle;\nLabel;Text\n", "{odd}.0;w{n}", {"labels": "label"}),
        ("a.csv", "sentence,y\n", "w{n},{word}", {"labels": 2}),
        ("a.jsonl", "", '{{"text": "w{n}", "y": {odd}}}', {"labels": "y"}),
    ],
)
def test_every_row_of_the_test_data_counts(tmp_path, monkeypatch, name, head, row, options):
    monkeypatch.setattr("onnxhone.samples.dataset.TEST_LIMIT", 16)
    truths = [(n, (n + (n < 14)) % 2) for n in [*range(4, 54), *[4] * 10]]  # Twenty of sixty are wrong.
    lines = (row.format(n=n, odd=odd, word=["negative", "very_good"][odd]) + "\r\n" for n, odd in truths)
    (tmp_path / name).write_text(head + "".join(lines), "utf-8", newline="")
    original = home(tmp_path, summing(9 * ODD), **SENTIMENT)
    result = onnxhone.compare(original, original, test_data=tmp_path / name, calib_limit=8, **options)
    found = result.comparisons[0].labelled
    assert (found.metric, found.original, found.variant, found.samples) == ("accuracy", 2 / 3, 2 / 3, 60)
    assert found.low < 0 < found.high


def test_near_ties_that_all_go_wrong_fail_by_the_labels_alone(tmp_path, capsys):
    close = np.arange(WORDS) % 10 < 2
    table = ODD * np.where(close, 0.002, 3)[:, None]
    data = jsonl(tmp_path / "a.jsonl", [{"text": f"w{n}", "y": n % 2} for n in range(4, WORDS)])
    original, other = home(tmp_path, summing(table), **SENTIMENT), summing(np.where(close[:, None], -table, table))
    assert verdicts(onnxhone.compare(original, other, data=data)) == ["pass"]
    (found,) = onnxhone.compare(original, other, data=data, labels="y").comparisons
    assert found.verdict == "fail" and found.reason.startswith("its accuracy goes from 1.000 to 0.803")
    again = onnxhone.compare(original, other, data=data, labels="y", min_agreement=found.accepted_at)
    assert verdicts(again) == ["pass"]


def test_labels_are_reported_and_change_no_file(tmp_path, capsys):
    rng = np.random.default_rng(0)
    data = jsonl(tmp_path / "a.jsonl", [{"text": f"w{n}", "y": n % 2} for n in range(4, 84)])
    original = home(tmp_path, summing(9 * ODD + rng.normal(0, 1, ODD.shape)), **SENTIMENT)
    for folder, more in (("plain", []), ("labelled", ["--labels", "y"])):
        command = ["build", str(original), "--data", str(data), "--variants", "fp16", "-o", str(tmp_path / folder)]
        assert main([*command, *more]) == 0
    assert len({(tmp_path / folder / "model.fp16.onnx").read_bytes() for folder in ("plain", "labelled")}) == 1
    (variant,) = json.loads((tmp_path / "labelled/model.report.json").read_text())["variants"]
    assert variant["labelled"].keys() == {"metric", "original", "variant", "low", "high", "samples"}
    assert (variant["labelled"]["variant"], variant["labelled"]["samples"]) == (1, 20)
    assert "accuracy 1.000" in capsys.readouterr().out
    assert "accuracy 1.000" in (tmp_path / "labelled/model.report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("label", "labels", "message"),
    [
        ("neutral", "y", "match no class of the model: 'neutral'. Its classes are 'NEGATIVE', 'Very Good'"),
        (2, "y", "match no class of the model: '2'"),
        (None, "y", r"no label for 1 of 9 samples: \S+a.jsonl:9"),
        (0, "label", "has no column 'label'; it has 'text', 'y'"),
        (0, "absent.csv", "absent.csv does not exist"),
    ],
)
def test_labels_that_do_not_fit_stop_the_job_at_once(tmp_path, label, labels, message):
    rows = [*({"text": f"w{n}", "y": "negative" if label == "neutral" else 0} for n in range(4, 12))]
    data = jsonl(tmp_path / "a.jsonl", [*rows, {"text": "w99", "y": label}])
    with pytest.raises(OnnxhoneError, match=message):
        onnxhone.build(home(tmp_path, summing(ODD), **SENTIMENT), tmp_path / "out", test_data=data, labels=labels)
    assert not list(tmp_path.glob("out/*"))


@pytest.fixture
def photos(tmp_path):
    """The model is right on all but the first. Every folder has the same file names."""
    for n in range(12):
        picture(tmp_path / "photos" / ["ant", "bee", "cat"][n % 3] / f"{n // 3}.png", n)
    return by_shade(9 * np.eye(3)[[1, *np.arange(1, 12) % 3]])


def accuracy(original, tmp_path, labels):
    result = onnxhone.compare(original, original, data=tmp_path / "photos", preprocess="scale=1", labels=labels)
    return result.comparisons[0].labelled.original


def test_class_folders(tmp_path, photos):
    assert accuracy(photos, tmp_path, "folders") == 11 / 12
    assert (
        accuracy(home(tmp_path, photos, id2label={0: "bee", 1: "ant", 2: "Cat, puss"}), tmp_path, "folders") == 5 / 12
    )
    with pytest.raises(OnnxhoneError, match="no class of the model: 'cat'"):
        accuracy(home(tmp_path, photos, id2label={0: "ant", 1: "bee", 2: "dog"}), tmp_path, "folders")


def test_labels_show_that_plain_scores_are_classes(tmp_path, photos):
    photos.graph.output[0].name = photos.graph.node[-1].output[0] = "y"
    assert accuracy(photos, tmp_path, "folders") == 11 / 12


def test_a_table_by_file_name(tmp_path, photos):
    rows = [f"{['ant', 'bee', 'cat'][n % 3]}\\{n // 3}.png,{n % 3}\n" for n in range(12)]
    for head in ("", "filename,kind\n"):
        (tmp_path / "labels.csv").write_text(head + "".join(rows))
        assert accuracy(photos, tmp_path, tmp_path / "labels.csv") == 11 / 12
    for lines, message in (
        (rows[1:], r"no label for 1 of 12 samples: \S+ant.0.png"),
        (["x.png,1"], "it names 'x.png'"),
        (["0.png,1"], "with its folder if others have its name"),
    ):
        (tmp_path / "labels.csv").write_text("".join(lines))
        with pytest.raises(OnnxhoneError, match=message):
            accuracy(photos, tmp_path, tmp_path / "labels.csv")


def test_a_recipe_follows_its_labels(tmp_path, photos):
    home(tmp_path, photos)
    recipe = tmp_path / "zoo.toml"
    keys = 'model = "model.onnx"\ndata = "photos"\npreprocess = "scale=1"\nlabels = "labels.csv"\nvariants = ["slim"]'
    recipe.write_text(f"[[models]]\n{keys}\n")
    (tmp_path / "labels.csv").touch()
    (entry,) = read_recipe(recipe).entries
    assert entry.options["labels"] == tmp_path / "labels.csv" and entry.options["labels"] in find_inputs(entry)[0]


def test_boxes_are_scored_in_the_images_own_pixels(tmp_path):
    rng, heads, images, annotations = np.random.default_rng(0), np.zeros((40, 6, 80)), [], []
    heads[:, :4], heads[:, 4:] = rng.uniform(2, 30, (40, 4, 80)), rng.uniform(0, 5e-4, (40, 2, 80))
    for n in range(40):
        images.append({"id": n + 7, "file_name": picture(tmp_path / f"photos/{n}.png", n, (128, 64)).name})
        left, top, width, height = rng.uniform(15, 30, 4)
        annotations.append({"image_id": n + 7, "category_id": [5, 3][n % 2], "bbox": [left, top, width, height]})
        # Half the size, below 16 rows of padding; and found twice.
        heads[n, :4, :2] = np.array([left + width / 2, top + height / 2 + 32, width, height])[:, None] / 2
        heads[n, 4 + n % 2, :2] = np.array([1, 0.99]) * rng.uniform(0.8, 0.9)
    content = {"images": images, "annotations": annotations}
    content["categories"] = [{"id": 3, "name": "dog"}, {"id": 5, "name": "cat"}]
    (tmp_path / "boxes.json").write_text(json.dumps(content))
    blind = heads * np.where((np.arange(40)[:, None, None] < 20) & (np.arange(6)[:, None] >= 4), 0, 1)
    original, other = (by_shade(each, "output0", 64) for each in (heads, blind))
    original.metadata_props.add(key="task", value="detect")
    names = original.metadata_props.add(key="names", value="{0: 'cat', 1: 'dog'}")
    options = {"data": tmp_path / "photos", "preprocess": "letterbox=pad:0 scale=1", "labels": tmp_path / "boxes.json"}
    found = onnxhone.compare(original, other, **options).comparisons[0].labelled
    assert (found.metric, found.original, found.variant) == ("mAP", pytest.approx(1), pytest.approx(51 / 101))
    assert found.low <= found.variant - 1 + 1e-9 and found.high < 0
    for names.value, message in (
        ("['cat', 'cow']", "no class of the model: 'dog'"),
        ("['dog', 'cat']", "next to none"),
    ):
        with pytest.raises(OnnxhoneError, match=message):
            onnxhone.compare(original, other, **options)


def test_boxes_in_shares_of_the_sides_and_classes_by_id(tmp_path):
    rng, images, annotations = np.random.default_rng(0), [], []
    logits, boxes = np.tile(9 * np.eye(6)[5], (8, 10, 1)), rng.uniform(0.3, 0.5, (8, 10, 4))
    for n, (x, y, width, height) in enumerate(boxes[:, 0] * [120, 40, 120, 40]):
        images.append({"id": n, "file_name": picture(tmp_path / f"photos/{n}.png", n, (120, 40)).name})
        annotations.append({"image_id": n, "category_id": 3, "bbox": [x - width / 2, y - height / 2, width, height]})
        logits[n, 0, 3] = 20
    content = {"images": images, "annotations": annotations, "categories": [{"id": 3, "name": "dog"}]}
    (tmp_path / "boxes.json").write_text(json.dumps(content))
    (tmp_path / "preprocessor_config.json").write_text('{"size": 16, "do_normalize": false, "rescale_factor": 1.0}')
    graph = f"""(float[1,3,16,16] pixels) => (float[1,10,6] logits, float[1,10,4] pred_boxes) {{
        {SHADE}  logits = Gather(scores, shade)  pred_boxes = Gather(places, shade) }}"""
    original = home(tmp_path, model(graph, scores=logits, places=boxes))
    result = onnxhone.compare(original, original, data=tmp_path / "photos", labels=tmp_path / "boxes.json")
    assert result.comparisons[0].labelled.original == pytest.approx(1)


def test_relevance(tmp_path):
    rows = [{"query": f"w{q}", "passage": f"w{p}", "y": p == 201} for p in (200, 201, 202) for q in range(4, 24)]
    data, rising = jsonl(tmp_path / "a.jsonl", rows), np.arange(WORDS, dtype=float)
    other = summing(np.where(rising == 201, 0, rising))
    found = onnxhone.compare(home(tmp_path, summing(rising)), other, data=data, labels="y").comparisons[0].labelled
    assert (found.metric, found.samples) == ("ndcg@10", 20)
    assert (found.original, found.variant) == pytest.approx((1 / math.log2(3), 1 / 2))


def test_answers(tmp_path):
    answers = {"text": ["W200, w201", "w7"], "answer_start": [5, 0]}
    rows = [{"question": f"w{n}", "context": "w100 w200 w201 w202 w101", "answers": answers} for n in range(4, 24)]
    starts, ends, later = 9 * np.eye(WORDS)[[200, 201, 202]]
    original, data = home(tmp_path, pointing(starts, ends)), jsonl(tmp_path / "a.jsonl", rows)
    found = onnxhone.compare(original, pointing(starts, later), data=data, labels="answers").comparisons[0].labelled
    assert (found.metric, found.original, found.variant) == ("f1", 1, pytest.approx(0.8))


def test_a_task_without_a_metric(tmp_path):
    original = home(tmp_path, summing(np.random.default_rng(0).normal(0, 1, (WORDS, 64)), "embedding"))
    data = jsonl(tmp_path / "a.jsonl", [{"text": f"w{n}", "y": 0} for n in range(4, 12)])
    with pytest.raises(OnnxhoneError, match="no metric for embedding as embed"):
        onnxhone.compare(original, original, data=data, labels="y")


def test_case_and_punctuation_are_no_word_errors():
    assert word_errors("It\N{RIGHT SINGLE QUOTATION MARK}s well-known, sir.", "ITS WELL KNOWN") == (1, 4)
    assert word_errors("", "um") == (1, 0)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("said.txt", "a one two\nb three four\n"),
        ("said.csv", "a|one two|1 2\nb|three four|3 4\n"),
        (
            "said.jsonl",
            '{"audio_filepath": "/x/a.wav", "text": "one two"}\n{"audio_filepath": "b", "text": "three four"}',
        ),
        ("said/1.trans.txt", "a ONE TWO\nb THREE FOUR\n"),
    ],
)
def test_transcripts_as_data_sets_keep_them(tmp_path, name, content):
    (tmp_path / "said").mkdir()
    (tmp_path / name).write_text(content)
    samples = [Sample(stem, dict, origins=[Origin(tmp_path / f"{stem}.wav")]) for stem in "ba"]
    options = Options(labels=tmp_path / name.partition("/")[0])
    found = word_error_rates(options, samples, ["three four", "one"], ["tree", "one"])
    assert (found.original, found.variant) == (1 / 4, 3 / 4)
