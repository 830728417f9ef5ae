import itertools
import json

import numpy as np
import pytest
from samples.support import feeds, read

from onnxhone.errors import OnnxhoneError
from onnxhone.samples.text.tables import texts_in

TEXTS = ["café, then tea", 'a "b"; c']
IDS = "int64[B,S] input_ids"


@pytest.mark.parametrize(
    ("name", "content", "column"),
    [
        ("a.txt", '\ufeffcafé, then tea\r\n\r\n  a "b"; c', None),
        ("a.txt", '```text\ncafé, then tea\na "b"; c\n```\n', None),
        ("a.csv", '\ufeffid,Text \r\n1,"café, then tea"\r\n,\r\n2,"a ""b""; c"\r\n', None),
        ("a.CSV", 'sep=;\nExport;\n\nid;Satz\n1;café, then tea\nid;Satz\n2;"a ""b""; c"\n', "satz"),
        ("a.csv", 'text\ncafé, then tea\n"a ""b""; c"\n', None),
        ("a.csv", '1,"café, then tea"\n2,"a ""b""; c"\n', "2"),
        ("a.tsv", 'café, then tea\t"x\na "b"; c\t0\n', "1"),
        ("a.tsv", 'sentence\tlabel\ncafé, then tea\t1\n\t1\n"a ""b""; c"\t0\n', None),
        ("a.jsonl", '{"id": 1, "text": "caf\\u00e9, then tea"}\r\n\r\n{"text": null}\n"a \\"b\\"; c"', None),
    ],
)
def test_files_as_editors_and_spreadsheets_save_them(tmp_path, name, content, column):
    (tmp_path / name).write_bytes(content.encode())
    assert [text for _, (text,) in texts_in(tmp_path / name, column, set())] == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "café".encode("cp1252"), "not UTF-8"),
        ("a.txt", "café".encode("utf-16"), "not UTF-8"),
        ("a.txt", "tea".encode("utf-16-le"), "UTF-16"),
        ("a.csv", b"title,body\na,b\n", "which column is the text; it has 'title', 'body'"),
        ("a.csv", b"said,intent\nwhy,question\nhi,greeting\n", "which column"),
        ("a.csv", b"why,question\nhi,greeting\nhow,question\n", "which column"),
        ("a.csv", b"text,label\none, two,1\n", "line 2: 3 cells"),
        ("a.csv", b'text,label\n"one,1\ntwo,0\n', "line 2: unexpected end"),
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', "line 2 is not JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"query": "b"}\n', "line 2 has no column 'text'"),
        ("a.jsonl", b'{"text": [1]}\n', "not a text"),
    ],
)
def test_unclear_files_are_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(OnnxhoneError, match=message):
        list(texts_in(tmp_path / name, None, set()))


@pytest.mark.parametrize(
    ("name", "content", "column", "announced"),
    [
        ("a.jsonl", '{"passage": "b", "query": "a", "y": 1}', None, "'query' and 'passage' as a pair, and not 'y'"),
        ("a.jsonl", '{"text": "b", "q": "a"}', "q, Text", "'q' and 'text' as a pair"),
        ("a.jsonl", '["a", "b"]', None, ""),
        ("a.csv", "id;Sentence 1;Sentence 2\n1;a;b\n2;c;\n", None, "'Sentence 1' and 'Sentence 2' as a pair"),
        ("a.csv", "context,question,answer\nb,a,c\n", None, "'question' and 'context' as a pair, and not 'answer'"),
        ("a.tsv", "premise\thypothesis\na\tb\n", ["premise", "hypothesis"], "'premise' and 'hypothesis' as a pair"),
        ("a.tsv", "b\t0\ta\n", "3,1", "'3' and '1' as a pair, and not '2'"),
    ],
)
def test_pairs(tmp_path, said, name, content, column, announced):
    (tmp_path / name).write_text(content)
    assert [texts for _, texts in texts_in(tmp_path / name, column, set())] == [("a", "b")]
    assert announced in said.text


@pytest.mark.parametrize(("column", "text"), [("query", "a"), ("why, how", "c")])
def test_one_column_of_a_pair_can_be_chosen(tmp_path, said, column, text):
    (tmp_path / "a.csv").write_text('query,passage,"why, how"\na,b,c\n')
    assert [texts for _, texts in texts_in(tmp_path / "a.csv", column, set())] == [(text,)]
    assert f"reading the column {column!r}, and not" in said.text


@pytest.mark.parametrize(("column", "message"), [("a,d", "no column 'd'; it has 'a'"), ("a,b,c", "names 3 columns")])
def test_wrong_columns_are_refused(tmp_path, column, message):
    (tmp_path / "a.csv").write_text("a,b,c\n1,2,3\n")
    with pytest.raises(OnnxhoneError, match=message):
        list(texts_in(tmp_path / "a.csv", column, set()))


def amend(path, **settings):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))


@pytest.fixture
def folder(tmp_path):
    vocab = {"?": 0, "[CLS]": 1, "[SEP]": 2, "a": 3, "b": 4, "[PAD]": 5}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]},
        "model": {"type": "WordLevel", "vocab": vocab, "unk_token": "?"},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    return tmp_path


def encoded(folder, inputs, text, **options):
    (folder / "a.txt").write_text(text)
    return feeds(read(inputs, folder / "a.txt", folder / "model.onnx", **options))


def lists(feed):
    return {name: array.tolist() for name, array in feed.items()}


def test_a_decoder_gets_all_its_inputs(folder):
    others = "float[B,T] attention_mask, int32[B,S] position_ids, int64[B,S] token_type_ids, bool[1] use_cache_branch"
    (feed,) = encoded(folder, f"{IDS}, {others}, float[B,2,P,8] past_key_values_0_key", "a b")
    assert feed.pop("past_key_values_0_key").shape == (1, 2, 0, 8)
    assert (feed["attention_mask"].dtype, feed["position_ids"].dtype) == (np.float32, np.int32)
    assert lists(feed) == {
        "input_ids": [[1, 3, 4, 2]],
        "attention_mask": [[1, 1, 1, 1]],
        "position_ids": [[0, 1, 2, 3]],
        "token_type_ids": [[0, 0, 0, 0]],
        "use_cache_branch": [False],
    }


@pytest.mark.parametrize(("dims", "shapes"), [("2,5", {}), ("B,S", {"text": (2, 5)})])
def test_fixed_shapes_are_padded_and_cut(folder, dims, shapes):
    inputs = f"int32[{dims}] text, int64[{dims}] attention_mask"
    (feed,) = encoded(folder, inputs, "a\nb b b b b b", sample_shapes=shapes)
    assert lists(feed) == {"text": [[1, 3, 2, 5, 5], [1, 4, 4, 4, 2]], "attention_mask": [[1, 1, 1, 0, 0], [1] * 5]}


def test_a_pair_is_one_sequence_of_two_types(folder):
    (folder / "a.csv").write_text("query,passage\na,b b b b b\n")
    (feed,) = feeds(read("int64[1,6] input_ids, int64[1,6] token_type_ids", folder / "a.csv", folder / "model.onnx"))
    assert lists(feed) == {"input_ids": [[1, 3, 2, 4, 4, 2]], "token_type_ids": [[0, 0, 0, 1, 1, 1]]}
    with pytest.raises(OnnxhoneError, match="takes one string"):
        read("string[N] s", folder / "a.csv")


@pytest.mark.parametrize(
    ("padding", "ids", "positions"),
    [
        ({"strategy": {"Fixed": 5}}, [1, 3, 2, 5, 5], [0, 1, 2, 3, 4]),
        ({"strategy": {"Fixed": 5}, "direction": "Left"}, [5, 5, 1, 3, 2], [0, 0, 0, 1, 2]),
        ({"pad_to_multiple_of": 2}, [1, 3, 2, 5], [0, 1, 2, 3]),
        ({}, [1, 3, 2], [0, 1, 2]),
    ],
)
def test_the_tokenizers_own_padding(folder, padding, ids, positions):
    usual = {"strategy": "BatchLongest", "direction": "Right", "pad_id": 5, "pad_type_id": 0, "pad_token": "[PAD]"}
    amend(folder / "tokenizer.json", padding=usual | padding)
    (feed,) = encoded(folder, f"{IDS}, int64[B,S] attention_mask, int64[B,S] position_ids", "a")
    assert lists(feed) == {"input_ids": [ids], "attention_mask": [[n != 5 for n in ids]], "position_ids": [positions]}


def test_the_sides_and_the_pad_token_of_the_settings(folder):
    amend(folder / "tokenizer_config.json", padding_side="left", truncation_side="left", pad_token="?")
    (feed,) = encoded(folder, "int64[2,4] input_ids", "a\na a a b")
    assert lists(feed) == {"input_ids": [[0, 1, 3, 2], [1, 3, 4, 2]]}


@pytest.mark.parametrize(
    ("family", "positions"), [("xlm-roberta", [2, 3, 4, 1]), (None, [2, 3, 4, 1]), ("opt", [0, 1, 2, 3])]
)
def test_roberta_counts_positions_from_its_pad_token(folder, family, positions):
    model = {"type": "WordLevel", "vocab": {"<s>": 0, "<pad>": 1, "</s>": 2, "a": 3}, "unk_token": "a"}
    ends = {"type": "BertProcessing", "cls": ["<s>", 0], "sep": ["</s>", 2]}
    amend(folder / "tokenizer.json", model=model, post_processor=ends)
    if family:
        amend(folder / "config.json", model_type=family)
    (feed,) = encoded(folder, "int64[1,4] input_ids, int64[1,4] position_ids", "a")
    assert lists(feed) == {"input_ids": [[0, 3, 2, 1]], "position_ids": [positions]}


def test_a_vocabulary_without_a_tokenizer_json(tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\ntea\n##s\n")
    amend(tmp_path / "tokenizer_config.json", tokenizer_class="BertTokenizer", do_lower_case=True)
    assert lists(encoded(tmp_path, IDS, "Teas")[0]) == {"input_ids": [[2, 5, 6, 3]]}


def test_long_texts_are_cut_to_what_the_model_takes(folder):
    assert encoded(folder, IDS, "a " * 600)[0]["input_ids"].shape == (1, 512)
    (folder / "tokenizer_config.json").write_text('{"model_max_length": 77}')
    assert encoded(folder, IDS, "a " * 600)[0]["input_ids"].shape == (1, 77)


def test_the_draw_reaches_the_whole_file(folder):
    lines = [" ".join(words) for words in itertools.product("ab", repeat=8)]
    firsts = [feed["input_ids"][0, 1] for feed in encoded(folder, IDS, "\n".join(lines), calib_limit=20)]
    assert len(firsts) == 20 and set(firsts) == {3, 4}


def test_a_string_input_needs_no_tokenizer(tmp_path):
    assert lists(encoded(tmp_path, "string[N,1] s", "a b")[0]) == {"s": [["a b"]]}


def test_the_tokenizer_may_be_elsewhere(folder):
    (other := folder / "other").mkdir()
    assert lists(encoded(other, IDS, "b", tokenizer=folder)[0]) == {"input_ids": [[1, 4, 2]]}
    for tokenizer, message in [
        (None, "needs a tokenizer"),
        (other, "does not exist"),
        (other / "a.txt", "cannot read"),
    ]:
        with pytest.raises(OnnxhoneError, match=message):
            encoded(other, IDS, "b", tokenizer=tokenizer)


@pytest.mark.parametrize(
    ("inputs", "text", "message"),
    [("float[1,4] x", "a", "the data is text"), (f"{IDS}, float[1] speed", "a", "speed=VALUE"), (IDS, "\n", "0 texts")],
)
def test_text_that_cannot_feed_the_model_is_refused(folder, inputs, text, message):
    with pytest.raises(OnnxhoneError, match=message):
        encoded(folder, inputs, text)
