import io
import os

import numpy as np
import onnx
import pytest
from networks import Net, noise, relative_error, residual_cnn
from onnx import helper, numpy_helper

from onnxhone import OnnxhoneError
from onnxhone.model.contract import Contract, checker_complaint, freeze_weight_inputs
from onnxhone.model.io import save as saving
from onnxhone.model.io import wire
from onnxhone.model.io.load import load
from onnxhone.model.io.save import save, to_proto
from onnxhone.model.opsets import with_opset
from onnxhone.model.tensors import DiskTensor


def weights_everywhere():
    """Large weights as an initializer, as float_data, in a Constant node and in a branch."""
    net = Net()
    x = net.op("MatMul", net.input("x", [1, 80]), net.random(80, 80))
    net.weights.append(helper.make_tensor("listed", onnx.TensorProto.FLOAT, [80, 80], net.random(80, 80).ravel()))
    x = net.op(
        "MatMul", net.op("MatMul", x, "listed"), net.op("Constant", value=numpy_helper.from_array(net.random(80, 80)))
    )
    branches = {
        side: helper.make_graph(
            [helper.make_node("MatMul", [x, "inner"], [side])],
            side,
            [],
            [helper.make_tensor_value_info(side, onnx.TensorProto.FLOAT, [1, 80])],
            [numpy_helper.from_array(net.random(80, 80), "inner")],
        )
        for side in ("then_branch", "else_branch")
    }
    net.op("If", np.array(True), name="y", **branches)
    return net.model(y=[1, 80])


@pytest.mark.parametrize("external_in", [False, True])
@pytest.mark.parametrize("external_out", [False, True])
def test_weights_stay_on_disk_and_come_out_whole(tmp_path, external_in, external_out):
    original = weights_everywhere()
    onnx.save(weights_everywhere(), tmp_path / "in.onnx", save_as_external_data=external_in, convert_attribute=True)
    model = load(tmp_path / "in.onnx")
    assert sum(isinstance(value.const_value, DiskTensor) for value in model.graph.initializers.values()) == 2
    save(model, tmp_path / "new" / "out.onnx", external_out)
    assert len(list((tmp_path / "new").iterdir())) == 1 + external_out
    onnx.checker.check_model(tmp_path / "new" / "out.onnx", full_check=True)
    assert relative_error(original, tmp_path / "new" / "out.onnx", noise(original, 1)) == 0
    assert relative_error(original, to_proto(model), noise(original, 1)) == 0


def test_a_proto_is_never_changed():
    proto = weights_everywhere()
    before = proto.SerializeToString()
    model = load(proto)
    for index, value in enumerate(list(model.graph.initializers.values())):
        value.name = f"renamed{index}"
    to_proto(model)
    assert proto.SerializeToString() == before


def test_saving_over_the_input_replaces_its_data_file(tmp_path):
    path, original = tmp_path / "model.onnx", residual_cnn()
    save(load(original), path, external_data=True)
    (first,) = tmp_path.glob("*.data")
    model = load(path)
    model.graph.initializers["w0"].const_value = load(residual_cnn()).graph.initializers["w6"].const_value
    save(model, path, external_data=True)
    (second,) = tmp_path.glob("*.data")
    assert first != second
    assert onnx.load(path).graph.initializer[2].raw_data == original.graph.initializer[2].raw_data


def test_a_data_file_that_another_input_reads_is_kept(tmp_path):
    save(load(residual_cnn()), tmp_path / "out.onnx", external_data=True)
    (tmp_path / "out.onnx").rename(tmp_path / "kept.onnx")
    save(load(tmp_path / "kept.onnx"), tmp_path / "out.onnx")
    assert (
        onnx.load(tmp_path / "kept.onnx").graph.initializer[0].raw_data == residual_cnn().graph.initializer[0].raw_data
    )


def test_too_large_for_one_file_means_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "PROTOBUF_LIMIT", 100_000)
    size = save(load(residual_cnn()), tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx").stat().st_size < 10_000 < size


def test_a_failed_write_leaves_the_old_file(tmp_path):
    onnx.save(residual_cnn(), tmp_path / "in.onnx")
    (tmp_path / "out.onnx").write_bytes(b"older")
    model = load(tmp_path / "in.onnx")
    os.truncate(tmp_path / "in.onnx", 1000)
    with pytest.raises(OnnxhoneError, match="changed while"):
        save(model, tmp_path / "out.onnx")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.onnx", "out.onnx"]
    assert (tmp_path / "out.onnx").read_bytes() == b"older"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"PK\x03\x04" + bytes(99), "PyTorch"),
        (b"\x14\0\0\0ORTM" + bytes(99), r"\.ort format"),
        (b"just some words", "not an ONNX model"),
        (residual_cnn().SerializeToString()[:200_000], "truncated"),
    ],
    ids=range(6),
)
def test_what_is_not_a_model_is_named(tmp_path, content, message):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(OnnxhoneError, match=message):
        load(tmp_path / "model.onnx")


def external(tmp_path, location):
    folder = tmp_path / "model"
    folder.mkdir()
    onnx.save(residual_cnn(), folder / "model.onnx", save_as_external_data=True, location="weights")
    proto = onnx.load(folder / "model.onnx", load_external_data=False)
    for entry in (
        entry for tensor in proto.graph.initializer for entry in tensor.external_data if entry.key == "location"
    ):
        entry.value = location
    (folder / "model.onnx").write_bytes(proto.SerializeToString())
    return folder


@pytest.mark.parametrize("location", ["../weights", "{}/weights", "link", "C:\\weights", "..\\weights"])
def test_external_data_cannot_leave_the_folder(tmp_path, location):
    folder = external(tmp_path, location.format(tmp_path))
    (folder / "link").symlink_to((folder / "weights").rename(tmp_path / "weights"))
    with pytest.raises(OnnxhoneError, match="outside its folder"):
        load(folder / "model.onnx")


def test_a_hub_caches_links_work(tmp_path):
    blobs, snapshot = external(tmp_path, "model.onnx_data"), tmp_path / "snapshot"
    snapshot.mkdir()
    (snapshot / "model.onnx").symlink_to(blobs / "model.onnx")
    (snapshot / "model.onnx_data").symlink_to(blobs / "weights")
    assert relative_error(residual_cnn(), to_proto(load(snapshot / "model.onnx")), noise(residual_cnn(), 1)) == 0


def test_missing_or_short_external_data(tmp_path):
    folder = external(tmp_path, "weights")
    os.truncate(folder / "weights", 5000)
    with pytest.raises(OnnxhoneError, match="weights is truncated"):
        load(folder / "model.onnx")
    (folder / "weights").unlink()
    with pytest.raises(OnnxhoneError, match="'weights', which is missing"):
        load(folder / "model.onnx")


def test_unsorted_nodes_are_sorted_and_broken_graphs_refused():
    proto = residual_cnn()
    proto.graph.node.reverse()
    assert checker_complaint(load(proto)) is None
    proto.graph.node[-1].input[0] = "inner"
    with pytest.raises(OnnxhoneError, match="cycle"):
        load(proto)
    proto.graph.node[-1].input[0] = "nowhere"
    with pytest.raises(OnnxhoneError, match="nothing computes the tensor 'nowhere'"):
        load(proto)


@pytest.mark.parametrize("seed", range(4))
def test_damaged_files_are_read_as_protobuf_reads_them(tmp_path, seed):
    whole, rng = weights_everywhere().SerializeToString(), np.random.default_rng(seed)
    headers = [
        at + step for name in (b"w0", b"listed", b"inner") for at in [whole.rfind(name)] for step in range(-16, 16)
    ]
    places = [at for at in (*range(300), *headers, *range(len(whole) - 200, len(whole))) if at < len(whole)]
    compared = 0
    for _ in range(150):
        damaged = bytearray(whole)
        damaged[rng.choice(places)] = rng.integers(256)
        (tmp_path / "model.onnx").write_bytes(damaged)
        try:
            ours = to_proto(load(tmp_path / "model.onnx"))
        except OnnxhoneError:
            continue
        theirs = to_proto(load(onnx.ModelProto.FromString(bytes(damaged))))
        assert [t.raw_data for t in ours.graph.initializer] == [t.raw_data for t in theirs.graph.initializer]
        compared += 1
    assert compared > 10


def test_deep_nesting_is_refused():
    message = b""
    for number in [1, 6, 5] * 60 + [1, 7]:
        message = wire.header(number, len(message)) + message
    with pytest.raises(wire.WireError, match="nested"):
        wire.swap_tensors(io.BytesIO(message), len(message), lambda *_: True, lambda *_: [])


def test_an_upgrade_keeps_local_functions_and_the_contract():
    proto = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 11, "local" : 1], doc_string: "kept">
        g (float[-1,2,3] x) => (float[?,?,?] y) { t = local.Twice(x)  y = Softmax<axis = 1>(t) }
        <domain: "local", opset_import: ["" : 11]>
        Twice (p) => (q) { q = Add(p, p) }""")
    helper.set_model_props(proto, {"stride": "32"})
    upgraded = with_opset(load(proto), 21)
    assert (upgraded.opset_imports[""], upgraded.ir_version) == (21, 10)
    assert Contract.of(load(proto)).breaks(upgraded) == []
    assert relative_error(proto, to_proto(upgraded), [{"x": Net().random(4, 2, 3)}]) < 1e-6


def test_the_contract_names_each_break():
    changed = residual_cnn()
    changed.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    changed.doc_string = ""
    del changed.metadata_props[:]
    assert Contract.of(load(residual_cnn())).breaks(load(changed)) == [
        "the inputs were (x: FLOAT[n,32,16,16]) and are (x: FLOAT[batch,32,16,16])",
        "metadata is lost or changed: names",
        "the doc string is lost or changed",
    ]


@pytest.mark.parametrize(("listed", "frozen"), [(["w1"], 0), (["w0", "w1"], 2)])
def test_initializers_are_frozen_only_where_weights_are_listed(listed, frozen):
    proto = residual_cnn()
    proto.graph.input.extend(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in listed)
    assert freeze_weight_inputs(load(proto)) == frozen
