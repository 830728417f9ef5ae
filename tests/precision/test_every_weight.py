"""No weight stays wide without a word: not in a fused operator, an Einsum, a tied table or another float type."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from graphs import assert_same_outputs, parse
from networks import Net, kernels, noise, operators, relative_error, session

import onnxhone
from onnxhone.model.io.load import load
from onnxhone.model.io.save import to_proto
from onnxhone.precision.graph.preparing import unfused
from onnxhone.precision.variants import VARIANTS
from onnxhone.simplify import simplify

RUNTIME = ', "com.microsoft" : 1'
pytestmark = pytest.mark.usefixtures("brief_timing")


def build(signature, body, opset=17, dtype=np.float32, **weights):
    """A weight that is given as a shape gets seeded values."""
    model, rng = parse(signature, body, opset=opset, more=RUNTIME), np.random.default_rng(0)
    for name, given in weights.items():
        array = (rng.standard_normal(given) / 8).astype(dtype) if isinstance(given, tuple) else given
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def taken_apart(model):
    graph = load(model)
    simplify(graph)
    result = to_proto(unfused(graph, VARIANTS["int8"]))
    onnx.checker.check_model(result, full_check=True)
    assert_same_outputs(model, result)
    return [node.op_type for node in result.graph.node]


@pytest.mark.parametrize(
    ("equation", "data", "weight", "result", "stays"),
    [
        ("bsd,dhk->bshk", "N,4,6", (6, 2, 3), "N,4,2,3", False),
        ("bshk,hkd->bsd", "N,4,2,3", (2, 3, 5), "N,4,5", False),
        ("bkhs,dhk->dsb", "N,3,2,4", (5, 2, 3), "5,4,N", False),
        ("...d,ed->...e", "N,4,6", (5, 6), "N,4,5", False),
        ("...d,ad", "N,4,6", (5, 6), "N,4,5", False),
        ("zd,ad", "N,6", (5, 6), "5,N", False),
        ("bhd,hde->bhe", "N,2,6", (2, 6, 3), "N,2,3", True),
        ("bsd,de->be", "N,4,6", (6, 3), "N,3", True),
        ("bd,de->be", "N,1", (6, 3), "N,3", True),
    ],
)
@pytest.mark.parametrize("weight_first", [False, True])
def test_an_einsum_becomes_a_product(equation, data, weight, result, stays, weight_first):
    if weight_first:
        terms, arrow, end = equation.partition("->")
        equation = ",".join(terms.split(",")[::-1]) + arrow + end
    body = f'y = Einsum<equation="{equation}">({"w, x" if weight_first else "x, w"})'
    assert ("Einsum" in taken_apart(build(f"(float[{data}] x) => (float[{result}] y)", body, w=weight))) == stays


@pytest.mark.parametrize(
    ("node", "shape", "weight"),
    [
        ('FusedConv<activation="Clip", activation_params=[-0.2, 0.3]>(x, w, b, x)', "N,4,3,3", (4, 4, 1, 1)),
        ('FusedConv<activation="HardSigmoid", activation_params=[0.3, 0.4]>(x, w)', "N,4,3,3", (4, 4, 1, 1)),
        ('FusedGemm<activation="LeakyRelu", activation_alpha=0.3, transB=1>(x, w, b)', "N,4", (4, 4)),
        ("FusedMatMul<alpha=0.5, transB=1>(x, w)", "N,3,4", (4, 4)),
    ],
)
def test_a_fused_layer_becomes_a_plain_one(node, shape, weight):
    model = build(f"(float[{shape}] x) => (float[{shape}] y)", f"y = com.microsoft.{node}", w=weight, b=(4,))
    assert not any(op.startswith("Fused") for op in taken_apart(model))


@pytest.mark.parametrize(
    "node",
    [
        "Attention<num_heads=2>(x, w, b, mask)",
        "Attention<num_heads=2, unidirectional=1, scale=0.7>(x, w, b)",
        "Attention<num_heads=2, qkv_hidden_sizes=[4,4,16], mask_filter_value=-3.0>(x, w, b, mask)",
        "Attention<num_heads=2>(x, w, b, lengths)",
        "Attention<num_heads=2>(x, w, b, , , bias)",
    ],
)
def test_attention_gives_up_its_projection(node):
    masks = "m = Max(given, first) mask = Cast<to=6>(m) lengths = ReduceSum<keepdims=0>(mask, one)"
    body = f"{masks} y = com.microsoft.{node}"
    weights = {"w": (8, 24), "b": (24,), "bias": (1, 2, 5, 5), "one": np.int64([1]), "first": np.int64([1, 0, 0, 0, 0])}
    model = build("(float[N,5,8] x, int64[N,5] given) => (float[N,5,?] y)", body, **weights)
    assert "MultiHeadAttention" in taken_apart(model)


ENCODER = """e, mask = com.microsoft.EmbedLayerNormalization(ids, , words, places, , gain, shift)
    a, present = com.microsoft.Attention<num_heads=4>(e, kept, bias)
    b = com.microsoft.Attention<num_heads=4>(a, parted, bias, mask)
    n = com.microsoft.SkipLayerNormalization(b, e, gain, shift) y = MatMul(n, out)"""


@pytest.mark.parametrize(("to", "size"), [("int8", 0.35), ("int8-weights", 0.35), ("fp16", 0.55)])
def test_a_fused_encoder_shrinks_and_replays(tmp_path, to, size):
    weights = {"words": (300, 64), "places": (8, 64), "kept": (64, 192), "parted": (64, 192), "out": (64, 64)}
    vectors = {"gain": np.ones(64, np.float32), "shift": (64,), "bias": (192,)}
    model = build("(int32[N,8] ids) => (float[N,8,64] y)", ENCODER, **weights, **vectors)
    feeds = [{"ids": ids} for ids in np.random.default_rng(0).integers(0, 300, (24, 1, 8), np.int32)]
    result = onnxhone.convert(model, tmp_path / "a.onnx", to=to, data=feeds, check=False)
    assert result.size < size and relative_error(model, result.path, feeds) < 0.05
    again = onnxhone.convert(model, tmp_path / "b.onnx", to=to, data=feeds, check=False, plan=result.plan_path)
    assert again.path.read_bytes() == result.path.read_bytes()


def test_an_excluded_operator_stays_whole(tmp_path):
    body = 'a = Einsum<equation="bd,de->be">(x, w) y = MatMul(a, v)'
    model = build("(float[N,64] x) => (float[N,64] y)", body, w=(64, 64), v=(64, 512))
    result = onnxhone.convert(model, tmp_path / "a.onnx", to="int8-dynamic", exclude="Einsum", check=False)
    assert operators(result.path)["Einsum"]
    assert "11% of the weights stay wide: 11% in 'w' (excluded by 'Einsum')" in result.notes


TABLE = np.random.default_rng(1).standard_normal((512, 64), np.float32)
TIED = {
    "stored again": ("y = MatMul(h, head)", {"head": TABLE.T}),
    "reshaped": ("k = Reshape(table, s) t = Transpose<perm=[0,2,1]>(h) y = Conv(t, k)", {"s": np.int64([512, 64, 1])}),
    "in an Einsum": ('y = Einsum<equation="bsd,vd->bsv">(h, table)', {}),
    "in arithmetic": (
        "u = Unsqueeze(h, s) d = Sub(u, table) y = ReduceL2<axes=[3], keepdims=0>(d)",
        {"s": np.int64([2])},
    ),
}


@pytest.mark.parametrize(("to", "most"), [("int8", 0.32), ("int4-weights", 0.25), ("fp16", 0.55)])
@pytest.mark.parametrize("how", TIED)
def test_a_tied_table_is_stored_once(tmp_path, how, to, most):
    body, weights = f"e = Gather(table, ids) h = Tanh(e) {TIED[how][0]}", {"table": TABLE, **TIED[how][1]}
    model = build("(int64[N,4] ids) => (float[N,?,?] y)", body, **weights)
    result = onnxhone.convert(model, tmp_path / "a.onnx", to=to, check=False)
    assert result.size_bytes < most * TABLE.nbytes
    assert relative_error(model, result.path, [{"ids": np.arange(8).reshape(2, 4)}]) < (0.15 if "4" in to else 0.03)


def test_a_copy_that_differs_in_one_weight_is_not_tied():
    head = TABLE.T.copy()
    head[3, 400] += 1
    model = build(
        "(int64[N] i) => (float[N,512] y)", "e = Gather(table, i) y = MatMul(e, head)", table=TABLE, head=head
    )
    assert "tie_transposed_weights" not in simplify(load(model)).rewrites


def test_what_stays_wide_is_named(tmp_path):
    net = Net()
    net.op("Add", net.op("Relu", net.linear(net.input("x", ["n", 32, 64]), 64, 64)), net.random(32, 64), name="y")
    result = onnxhone.convert(net.model(y=["n", 32, 64]), tmp_path / "a.onnx", to="int8-weights", check=False)
    reasons = "33% in 'w2' (Add has no narrower form), 1% in 'w1' (biases and other vectors keep their bits)"
    assert result.notes == [f"34% of the weights stay wide: {reasons}"]


def test_a_pole_near_the_output_does_not_keep_the_weights_in_fp32(tmp_path):
    net = Net()
    x = net.op("Relu", net.conv(net.op("Relu", net.conv(net.input("x", ["n", 16, 8, 8]), 16, 64)), 64, 64))
    net.op("Atan", net.op("Div", net.conv(x, 64, 8), net.conv(x, 64, 8)), name="y")
    model = net.model(y=["n", 8, 8, 8])
    result = onnxhone.convert(model, tmp_path / "a.onnx", to="fp16", data=noise(model, 64))
    assert result.ok and result.size < 0.55


@pytest.mark.parametrize("kind", ["bfloat16", "double"])
@pytest.mark.parametrize(("to", "size"), [("fp32", 4.2), ("fp16", 2.2), ("int8", 1.3)])
def test_other_float_types_are_widened(tmp_path, kind, to, size):
    dtype = {"bfloat16": ml_dtypes.bfloat16, "double": np.float64}[kind]
    model = build(f"({kind}[N,64,2] x) => ({kind}[N,256,2] y)", "y = Conv(x, w)", dtype=dtype, w=(256, 64, 1))
    result = onnxhone.convert(model, tmp_path / "a.onnx", to=to, io_types="fp32", check=False)
    x, w = np.ones((1, 64, 2), np.float32), onnx.numpy_helper.to_array(model.graph.initializer[0]).astype(np.float32)
    np.testing.assert_allclose(session(result.path).run(None, {"x": x})[0], w[..., 0] @ x, atol=0.1)
    assert result.size_bytes < size * w.size


def test_a_few_steps_in_float64_keep_their_digits(tmp_path):
    body = "d = Cast<to=11>(x) a = Add(d, big) b = Sub(a, big) f = Cast<to=1>(b) y = MatMul(f, w)"
    model = build("(float[N,64] x) => (float[N,64] y)", body, w=(64, 64), big=np.array(1e9))
    result = onnxhone.convert(model, tmp_path / "a.onnx", to="int8-weights", check=False)
    assert relative_error(model, result.path, noise(model)) < 0.02


@pytest.mark.parametrize(("to", "kernel"), [("int4-weights", "MatMulNBits"), ("int8-dynamic", "DynamicQuantizeLSTM")])
def test_a_domain_that_only_a_branch_uses_is_imported(tmp_path, to, kernel):
    node = "MatMul(x, w)" if to == "int4-weights" else "LSTM<hidden_size=64>(x, g, g)"
    branch = f"() => (float[?] p) {{ r = {node} p = Reshape(r, flat) }}"
    body = f"y = If(c) <then_branch = a {branch}, else_branch = b () => (float[?] q) {{ q = Reshape(x, flat) }}>"
    model = build("(float[2,1,64] x, bool c) => (float[?] y)", body, w=(64, 64), g=(1, 256, 64), flat=np.int64([-1]))
    del model.opset_import[1]
    result = onnxhone.convert(model, tmp_path / "a.onnx", to=to, check=False)
    onnx.checker.check_model(result.path)
    assert kernel.encode() in result.path.read_bytes() and kernels(result.path)["If"]
