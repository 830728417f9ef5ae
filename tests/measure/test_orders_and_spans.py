"""Rerankers, question answering, speech, and pictures with texts: each is judged at its own job."""

import json
from collections import Counter

import numpy as np
import onnx_ir as ir
import pytest
import soundfile
from measure import tiny
from measure.tiny import WORDS, home, jsonl, pointing, summing, tasks, verdicts
from networks import Net

import onnxhone
from onnxhone import OnnxhoneError
from onnxhone.measure.tally import summarize
from onnxhone.measure.tasks.rank.matches import Vectors, match_tallies
from onnxhone.options import Options
from onnxhone.samples.dataset import read_dataset
from onnxhone.samples.text.pairs import pairs_in

pytestmark = pytest.mark.usefixtures("brief_timing")
RERANKER = {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "LABEL_0"}}
QUERIES, PASSAGES = slice(4, 200), slice(200, None)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def pairs(rng, queries=40, candidates=6):
    """In no order."""
    rows = [
        {"query": f"w{4 + query}", "passage": f"w{passage}"}
        for query in range(queries)
        for passage in rng.choice(range(200, WORDS), candidates, replace=False)
    ]
    return [rows[at] for at in rng.permutation(len(rows))]


def scores(rng):
    """Queries differ far more than their candidates."""
    return np.r_[rng.normal(0, 40, 200), rng.normal(0, 2, 200)]


def changed(table, where, by):
    table = table.copy()
    table[where] += by
    return table


@pytest.mark.parametrize("config", [RERANKER, {}], ids=["config", "bare"])
def test_a_reranker_keeps_its_order_and_its_scores(tmp_path, rng, config):
    table, data = scores(rng), jsonl(tmp_path / "pairs.jsonl", pairs(rng))
    others = [
        changed(table, PASSAGES, rng.normal(0, 0.01, 200)),
        changed(table, PASSAGES, rng.normal(0, 1, 200)),
        changed(table, QUERIES, 9),
    ]
    original, others = home(tmp_path, summing(table), **config), list(map(summing, others))
    result = onnxhone.compare(original, *others, data=data)
    assert verdicts(result) == ["pass", "fail", "fail"]
    order, *_, values = result.comparisons[1].measurements[0].outputs
    assert (order.task, order.agreement.samples) == ("rank", 40)
    assert order.agreement.value < 0.95 < 0.995 < values.agreement.value
    assert verdicts(onnxhone.compare(original, *others, data=data, task="rank")) == ["pass", "fail", "pass"]


def test_scores_of_any_scale_are_no_ties(tmp_path, rng):
    table = scores(rng) / 1000
    other = summing(changed(table, PASSAGES, rng.normal(0, 1e-3, 200)))
    result = onnxhone.compare(home(tmp_path, summing(table)), other, data=jsonl(tmp_path / "a.jsonl", pairs(rng)))
    assert verdicts(result) == ["fail"]


def test_near_ties_may_swap_but_not_become_ties(tmp_path, rng):
    table = np.r_[np.zeros(200), np.repeat([0, 4, 8], 67)[:200] + rng.normal(0, 0.002, 200)]
    swapped, flat = changed(table, PASSAGES, rng.normal(0, 0.004, 200)), np.minimum(table, 3)
    data = jsonl(tmp_path / "a.jsonl", pairs(rng))
    result = onnxhone.compare(home(tmp_path, summing(table)), summing(swapped), summing(flat), data=data, task="rank")
    assert verdicts(result) == ["pass", "fail"]
    assert result.comparisons[0].agreement < 1


def test_a_reranker_must_take_longer_texts(tmp_path, rng):
    table = scores(rng)
    graph = f"""({tiny.TOKENS}) => (float[B,1] logits) {{
        length = Shape<start=1>(input_ids)  sign = Gather(signs, length)  axis = Constant<value_ints=[1]>()
        rows = Gather(table, input_ids)  sum = ReduceSum<keepdims=0>(rows, axis)  logits = Mul(sum, sign) }}"""
    other = tiny.model(graph, table=np.r_[np.zeros(4), table[4:]][:, None], signs=np.where(np.arange(513) > 16, -1, 1))
    data = jsonl(tmp_path / "a.jsonl", pairs(rng))
    (found,) = onnxhone.compare(home(tmp_path, summing(table)), other, data=data, task="rank").comparisons
    assert (found.verdict, found.reason) == ("fail", "its answers differ at a larger size")


def test_one_candidate_shows_no_order(tmp_path, rng):
    table, rows = scores(rng), pairs(rng, 100, 1)
    original, other = home(tmp_path, summing(table), **RERANKER), summing(table + 1e-3)
    (found,) = onnxhone.compare(original, other, data=jsonl(tmp_path / "a.jsonl", rows)).comparisons
    assert (found.verdict, found.reason.rpartition("; ")[2]) == ("unverified", "add several candidates for each query")
    likeness = jsonl(tmp_path / "b.jsonl", [{"sentence1": row["query"], "sentence2": row["passage"]} for row in rows])
    (found,) = onnxhone.compare(original, other, data=likeness).comparisons
    assert (found.verdict, tasks(found)) == ("pass", ["tensor"])


def test_arrays_of_pairs_may_be_ranked_too(tmp_path, rng):
    table = scores(rng)
    ids = np.array([[2, int(row["query"][1:]), 3, int(row["passage"][1:]), 3] for row in pairs(rng)])
    other = summing(changed(table, PASSAGES, rng.normal(0, 1, 200)))
    data = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    (found,) = onnxhone.compare(home(tmp_path, summing(table), **RERANKER), other, data=data).comparisons
    assert found.verdict == "fail" and "read as rank" in found.reason


@pytest.mark.parametrize("limit", [16, 256])
def test_no_query_is_split(tmp_path, rng, limit):
    original = summing(scores(rng))
    rows, path = pairs(rng, 90, 7), home(tmp_path, original)
    data, tested = jsonl(tmp_path / "a.jsonl", rows), jsonl(tmp_path / "b.jsonl", pairs(rng, 5, 7))
    for options in (Options(data, calib_limit=limit), Options(data, tested, calib_limit=limit)):
        dataset = read_dataset(ir.from_proto(original), path, options)
        sides = [dataset.calibration, dataset.held_out, dataset.reserve.first(10)]
        counts = [Counter(sample.query for sample in side) for side in sides]
        assert {size for side in counts for size in side.values()} == {7}
        assert len(set().union(*counts)) == sum(map(len, counts)) >= limit // 4


def test_the_search_keeps_the_order(tmp_path, rng):
    """A query's vector is so large that int8 would round away what tells the candidates apart."""
    net = Net()
    ids, _ = net.input("input_ids", ["B", "S"], np.int64), net.input("attention_mask", ["B", "S"], np.int64)
    table = np.r_[np.zeros((4, 64)), rng.normal(0, 1000, (196, 64)), rng.normal(0, 1, (200, 64))].astype(np.float32)
    summed = net.op("ReduceSum", net.op("Gather", table, ids), np.array([1]), keepdims=0)
    net.op("MatMul", net.linear(summed, 64, 64), net.random(64, 1), name="logits")
    path, data = home(tmp_path, net.model(logits=["B", 1])), jsonl(tmp_path / "a.jsonl", pairs(rng, 60, 4))
    blind = onnxhone.convert(path, tmp_path / "blind.onnx", "int8-dynamic", data=data, search=False)
    searched = onnxhone.convert(path, tmp_path / "searched.onnx", "int8-dynamic", data=data)
    assert tasks(blind)[0] == "rank" and blind.agreement < 0.95
    assert searched.verdict in ("pass", "provisional") and searched.agreement > 0.99


def questions(rng, count=120):
    def words(low, high, size):
        return " ".join(f"w{number}" for number in rng.choice(range(low, high), size, replace=False))

    return [{"question": words(4, 100, 3), "context": words(100, WORDS, rng.integers(8, 16))} for _ in range(count)]


@pytest.mark.parametrize("named", [True, False], ids=["by name", "by config"])
def test_spans_lie_in_the_context(tmp_path, rng, named):
    starts, ends = rng.normal(0, 3, (2, WORDS))
    starts[:100] = ends[:100] = rng.normal(60, 30, 100)  # The question's tokens would win, were they candidates.
    starts[2] = -90
    names = ("start_logits", "end_logits") if named else ("first", "second")
    config = {} if named else {"architectures": ["BertForQuestionAnswering"]}
    others = [
        (starts, ends + rng.normal(0, 0.01, WORDS)),
        (starts, changed(ends, slice(100, None), rng.normal(0, 1.2, 300))),
        (changed(starts, 2, 200), ends),  # It says that there is no answer.
    ]
    scale = 1 if named else 1e-3  # Small scores are no ties.
    starts, ends, others = scale * starts, scale * ends, scale * np.array(others)
    original, data = (
        home(tmp_path, pointing(starts, ends, names), **config),
        jsonl(tmp_path / "a.jsonl", questions(rng)),
    )
    result = onnxhone.compare(original, *(pointing(*other, names) for other in others), data=data)
    assert verdicts(result) == ["pass", "fail", "fail"]
    assert tasks(result.comparisons[0]) == ["span"]


@pytest.mark.parametrize(
    ("ids", "mask", "types", "second"),
    [
        ([2, 9, 3, 7, 8, 3, 0], [1, 1, 1, 1, 1, 1, 0], None, [3, 4]),
        ([0, 9, 2, 2, 7, 8, 2], None, None, [4, 5]),
        ([0, 2, 9, 3, 7, 3], [0, 1, 1, 1, 1, 1], [0, 0, 0, 0, 1, 1], [4]),
        ([2, 9, 8, 3], None, None, [0, 1, 2, 3]),
    ],
    ids=["BERT", "RoBERTa", "padded on the left", "one text"],
)
def test_the_second_text_is_found(ids, mask, types, second):
    given = {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}
    (pair,) = pairs_in({name: np.array([row]) for name, row in given.items() if row})
    assert pair.second.tolist() == second


ALPHABET = "ABCDEFGH|"  # The blank follows these, and is neither first nor last.


def speaker(table):
    """Each value of the waveform is a frame, and numbers its row of the table."""
    graph = """(float[1,T] wave) => (float[1,T,12] logits) {
        near = Round(wave)  keys = Cast<to=7>(near)  logits = Gather(table, keys) }"""
    return tiny.model(graph, table=table)


def test_speech_is_judged_and_scored_by_its_words(tmp_path, rng):
    table = np.eye(12)[[*range(12), 0]] * 12  # The last row is a rare sound of A,
    misheard = table[[*range(12), 1]]  # which the other hears as B.
    vocabulary = {token: at for at, token in enumerate([*ALPHABET, "[PAD]", "<s>", "</s>"])}
    (tmp_path / "vocab.json").write_text(json.dumps(vocabulary))
    original = home(tmp_path, speaker(table), architectures=["Wav2Vec2ForCTC"], pad_token_id=9)
    (tmp_path / "clips").mkdir()
    lines = ["file_name\ttext"]
    for number in range(60):
        words = ["A" + "".join(rng.choice(list("CDEFGH"), 7)) for _ in range(20)]
        keys = [key for char in "|".join(words) for key in (vocabulary[char], 9)]
        keys[0] = 12
        soundfile.write(tmp_path / f"clips/{number}.wav", np.array(keys, np.int16), 16000)
        lines.append(f"{number}.wav\t{', '.join(words).lower()} more.")
    (tmp_path / "said.tsv").write_text("\n".join(lines))
    options = {"data": tmp_path / "clips", "preprocess": "rate=16000 scale=32768", "labels": tmp_path / "said.tsv"}
    same, other = onnxhone.compare(original, speaker(table + 0.01), speaker(misheard), **options).comparisons
    assert (same.verdict, other.verdict, other.agreement) == ("pass", "fail", pytest.approx(19 / 20))
    assert (other.labelled.metric, other.labelled.original) == ("wer", pytest.approx(1 / 21))
    assert other.labelled.variant == pytest.approx(2 / 21) and "wer goes from" in other.reason


def test_matches_are_between_the_variants_own_vectors(rng):
    images = rng.normal(0, 1, (200, 32))
    original = Vectors(images, np.tile(images + rng.normal(0, 1, images.shape), (2, 1)))
    turn = np.linalg.qr(rng.normal(0, 1, (32, 32)))[0]

    def kept(*variant):
        return [summarize(tallies).value for tallies in match_tallies(original, Vectors(*variant))]

    assert kept(original.images @ turn, 3 * original.texts @ turn) == pytest.approx([1, 1])
    assert max(kept(original.images @ turn, original.texts)) < 0.5
    assert match_tallies(original, Vectors(images * np.nan, original.texts))[0][0].fault == "NaN"


def towers(images, texts, vectors=True, logit_bias=0):
    outputs = ", float[1,32] image_embeds, float[T,32] text_embeds" * vectors
    graph = f"""(float[1,3,8,8] pixels, int64[T,S] input_ids) => (float[1,T] logits_per_image{outputs}) {{
        {tiny.SHADE}  image_embeds = Gather(images, shade)
        rows = Gather(texts, input_ids)  text_embeds = ReduceMean<axes=[1], keepdims=0>(rows)
        logits_per_image = Gemm<transB=1>(image_embeds, text_embeds, bias) }}"""
    return tiny.model(graph, images=images, texts=texts, bias=[logit_bias])


@pytest.fixture
def gallery(tmp_path, rng):
    """Picture N goes with the word N."""
    images = rng.normal(0, 1, (WORDS, 32))
    texts = (images + rng.normal(0, 0.5, images.shape)) * (np.arange(WORDS) >= 4)[:, None]
    rows = [{"file_name": tiny.picture(tmp_path / f"photos/{n}.png", n).name, "text": f"w{n}"} for n in range(4, 64)]
    (tmp_path / "captions.txt").write_text("".join(row["text"] + "\n" for row in rows))
    return images, texts, rows


@pytest.mark.parametrize("layout", ["lines", "table", "folder", "beside", "scores only"])
def test_pictures_with_captions(tmp_path, rng, gallery, layout):
    (images, texts, rows), photos = gallery, tmp_path / "photos"
    data = [photos, tmp_path / "captions.txt"] if layout in ("lines", "scores only") else photos
    if layout in ("table", "folder"):
        table = jsonl(photos / "metadata.jsonl", rows[::-1])
        data = table if layout == "table" else photos
    for row in rows if layout == "beside" else ():
        (photos / row["file_name"]).with_suffix(".txt").write_text(row["text"])
    vectors, swapped = layout != "scores only", texts[[*range(4), *range(9, 3, -1), *range(10, WORDS)]]
    others = towers(images + 1e-3, texts, vectors), towers(images, swapped, vectors), towers(images, texts, vectors, 9)
    labels = {"folder": "text", "beside": photos}.get(layout)
    original = home(tmp_path, towers(images, texts, vectors))
    result = onnxhone.compare(original, *others, data=data, preprocess="scale=1", labels=labels)
    assert verdicts(result) == ["pass", "fail", "fail"]
    first = result.comparisons[1].measurements[0].outputs[0]
    assert first.task == "rank" and first.agreement.high < 0.99
    if labels:
        found = result.comparisons[1].labelled
        assert (found.metric, found.original, found.variant) == ("recall@1", 1, 0.9)


def test_pictures_need_their_texts(tmp_path, gallery):
    original = home(tmp_path, towers(*gallery[:2]))
    with pytest.raises(OnnxhoneError, match="the data has no texts"):
        onnxhone.compare(original, original, data=tmp_path / "photos", preprocess="scale=1")


def test_siglip_gets_the_padding_that_it_was_trained_with(tmp_path, gallery):
    original = towers(*gallery[:2])
    path = home(tmp_path, original, model_type="siglip", text_config={"max_position_embeddings": 16})
    options = Options([tmp_path / "photos", tmp_path / "captions.txt"], preprocess="scale=1")
    feed = read_dataset(ir.from_proto(original), path, options).held_out[0].read()
    assert feed["input_ids"].tolist() == [[2, feed["pixels"].max(), 3, *[0] * 13]]
