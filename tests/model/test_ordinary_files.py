"""Files as exporters and caches leave them."""

import json
import pickle

import numpy as np
import onnx
import pytest
from graphs import assert_same_outputs, parse
from onnx import helper, numpy_helper

import onnxhone
from onnxhone import OnnxhoneError
from onnxhone.model.io import hub
from onnxhone.model.io.load import load
from onnxhone.model.io.save import to_proto
from onnxhone.model.limits import check_demands

PRODUCT = "(float[N,96] x) => (float[N,96] y)", "y = MatMul(x, w)"


def pruned(indices, in_node=False):
    model, values = parse(*PRODUCT), numpy_helper.from_array(np.linspace(1, 2, 96, dtype=np.float32), "w")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(indices), [96, 96])
    if in_node:
        model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], sparse_value=sparse))
    else:
        model.graph.sparse_initializer.append(sparse)
    return model


@pytest.mark.parametrize("in_node", [False, True])
@pytest.mark.parametrize("indices", [np.arange(96) * 95, np.stack([np.arange(96), np.arange(96) // 2], 1)])
def test_sparse_weights_stay_sparse(indices, in_node, tmp_path):
    model = pruned(indices, in_node)
    before = model.SerializeToString()
    for result in (onnxhone.slim(model), onnx.load(onnxhone.convert(model, tmp_path / "a.onnx", "int8").path)):
        assert_same_outputs(model, result)
        assert result.ByteSize() < 1.1 * len(before)
    assert model.SerializeToString() == before


@pytest.mark.parametrize("indices", [np.arange(96) - 1, np.arange(96) * 200, np.arange(95), np.zeros((96, 3), int)])
def test_damaged_sparse_weights_are_named(indices):
    with pytest.raises(OnnxhoneError, match="the sparse tensor 'w' is damaged"):
        load(pruned(indices))


@pytest.fixture
def snapshot(tmp_path):
    """A hub cache in which the model and its data link into different folders of the shared store."""
    repository, store = tmp_path / "models--owner--name", tmp_path / "blobs"
    folder = repository / "snapshots/0/onnx"
    for made in (folder, repository / "blobs", store / "0", store / "1"):
        made.mkdir(parents=True)
    (store / ".huggingface-shared-blobs").write_text("1\n")
    onnx.save(linear(), folder / "model.onnx", save_as_external_data=True, location="weights")
    for number, file in enumerate([folder / "model.onnx", folder / "weights"]):
        (repository / f"blobs/{number}").symlink_to(file.rename(store / f"{number}/blob"))
        file.symlink_to(f"../../../blobs/{number}")
    return folder


def linear():
    model = parse(*PRODUCT)
    model.graph.initializer.append(numpy_helper.from_array(np.eye(96, dtype=np.float32), "w"))
    return model


def test_the_shared_blob_store_is_read(snapshot):
    assert_same_outputs(linear(), to_proto(load(snapshot / "model.onnx")))


@pytest.mark.parametrize("trick", ["a link out", "a linked store", "no mark"])
def test_a_cache_opens_no_way_to_other_files(trick, snapshot, tmp_path):
    if trick == "a link out":
        (tmp_path / "blobs/1/blob").symlink_to((tmp_path / "blobs/1/blob").rename(tmp_path / "private"))
    elif trick == "a linked store":
        (tmp_path / "blobs").symlink_to((tmp_path / "blobs").rename(tmp_path / "private"))
    else:
        (tmp_path / "blobs/.huggingface-shared-blobs").unlink()
    with pytest.raises(OnnxhoneError, match="outside its folder"):
        load(snapshot / "model.onnx")


@pytest.mark.parametrize(
    ("spelt", "revision"), [("", None), ("@v1", "v1"), ("@refs/pr/3", "refs/pr/3"), ("@my%2Fbranch", "my/branch")]
)
def test_every_file_comes_from_the_revision(spelt, revision, snapshot, monkeypatch):
    asked = set()

    def download(repository, file, revision):
        asked.add((repository, file, revision))
        return snapshot.parent / file

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    load(f"hf://owner/name{spelt}/onnx/model.onnx")
    assert asked == {("owner/name", file, revision) for file in ("onnx/model.onnx", "onnx/weights")}


@pytest.mark.parametrize("address", ["hf://owner/name", "hf://owner/name@v1", "hf://owner/name@/a", "hf://a/b/../c"])
def test_an_address_without_a_file(address):
    with pytest.raises(OnnxhoneError, match="names no file"):
        hub.local_path(address)


HEADER = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("model.onnx", len(HEADER).to_bytes(8, "little") + HEADER + bytes(4), "a safetensors file"),
        ("model.pkl", pickle.dumps({"w": 1}), "a pickle"),
        ("model.h5", b"\x89HDF\r\n\x1a\n" + bytes(99), "Keras"),
        ("saved_model.pb", b"\x08\x01\x12\x02\x0a\x00", "TensorFlow"),
        ("config.json", b'{"a": 1}', "JSON"),
    ],
)
def test_other_checkpoints_are_named(name, content, kind, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(OnnxhoneError, match=kind):
        load(tmp_path / name)


@pytest.mark.parametrize(
    "trace",
    ["/home/someone/net.py(12): forward\n", '  File "C:\\Users\\someone\\net.py", line 3', "# /home/someone/n.py:1:0"],
)
def test_stack_traces_go_and_other_notes_stay(trace):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 17, "local" : 1]>
        g (float[2] x, bool c) => (float[2] y) {
            y = If(c) <then_branch = a () => (float[2] p) { p = local.F(x) },
                       else_branch = b () => (float[2] q) { q = Mul(x, x) }> }
        <domain: "local", opset_import: ["" : 16]> F (i) => (o) { o = Sin(i) }""")
    graph, function, branch = model.graph, model.functions[0], model.graph.node[0].attribute[0].g
    for item in (graph, graph.node[0], graph.output[0], branch, branch.node[0], function, function.node[0]):
        item.doc_string = trace
        item.metadata_props.add(key="origin", value=trace)
        item.metadata_props.add(key="pkg.torch.onnx.stack_trace", value="someone")
    model.doc_string, graph.input[0].doc_string = "See train.py:12.", "Two numbers."
    model.metadata_props.add(key="script", value="train.py:12")
    graph.node[0].metadata_props.add(key="layer_ann", value="head")
    result = onnxhone.slim(model)
    assert result.functions and b"someone" not in result.SerializeToString()
    assert (result.doc_string, result.metadata_props) == (model.doc_string, model.metadata_props)
    assert result.graph.input[0].doc_string == "Two numbers."
    assert [entry.key for entry in result.graph.node[0].metadata_props] == ["layer_ann"]


def loop(turns, inside="b = Sin(a)", names=("x", "y", "i", "c", "a", "d", "b")):
    x, y, i, c, a, d, b = names
    return f"""n{i} = Constant<value_int={turns}>()
        {y} = Loop(n{i}, , {x}) <body = g{i} (int64 {i}, bool {c}, float[1] {a}) => (bool {d}, float[1] {b}) {{
            {d} = Constant<value = bool {{1}}>()  {inside} }}>"""


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (loop(20_000_000), "turns"),
        (loop(5000, loop(5000, "v = Sin(u)", ("a", "b", "j", "e", "u", "f", "v"))), "turns"),
        ("s = Constant<value = int64[2] {100000, 100000}>() e = Expand(x, s) y = ReduceMax(e)", "4 GiB"),
        ("n = Constant<value_ints=[1000, 1000, 1000]>() s = Add(n, n) e = Expand(x, s) y = ReduceMax(e)", "4 GiB"),
    ],
    ids=range(4),
)
def test_sizes_in_constant_nodes_count_toward_the_limits(body, message):
    with pytest.raises(OnnxhoneError, match=message):
        check_demands(load(parse("(float[1] x) => (float[1] y)", body)))
    check_demands(load(parse("(float[1] x) => (float[1] y)", body.replace("000", ""))))


def test_an_inputs_default_counts_toward_the_limits():
    model = parse("(float[1] x, int64[2] s) => (float[?,?] y)", "y = Expand(x, s)", "int64[2] s = {100000, 100000}")
    with pytest.raises(OnnxhoneError, match="4 GiB"):
        check_demands(load(model))


@pytest.mark.parametrize("variant", ["slim", "int8-static"])
def test_maps_are_carried_through(variant, tmp_path, brief_timing):
    """At opset 11, so that int8-static converts it."""
    signature = "(float[N,96] x) => (seq(map(int64, float)) y)"
    body = "a = MatMul(x, w) b = MatMul(a, v) p = Softmax(b) y = ai.onnx.ml.ZipMap<classlabels_int64s=[4,5,6]>(p)"
    model = parse(signature, body, "float[96,3] v", opset=11, more=', "ai.onnx.ml": 1')
    model.graph.initializer.extend(linear().graph.initializer)
    before, x = model.SerializeToString(), np.random.default_rng(0).normal(size=(64, 96)).astype(np.float32)
    result = onnxhone.convert(model, tmp_path / "a.onnx", variant, x, search=False, min_agreement=0.8)
    assert result.ok and result.agreement > 0.8 and model.SerializeToString() == before
    assert (
        list(onnx.load(result.path).graph.output) == list(onnxhone.slim(model).graph.output) == list(model.graph.output)
    )


def test_a_map_as_an_input():
    body = 'a = ai.onnx.ml.DictVectorizer<string_vocabulary=["a","b"]>(x) y = Identity(a)'
    model = parse("(map(string, float) x) => (float[1,2] y)", body, more=', "ai.onnx.ml": 1')
    result = onnxhone.slim(model)
    assert list(result.graph.input) == list(model.graph.input) and len(result.graph.node) == 1
