"""Input axes of one name need not have one size."""

import numpy as np
import pytest
from graphs import parse, session

from onnxhone.model.io.load import load
from onnxhone.model.io.save import to_proto
from onnxhone.model.shapes.forced import forced_axes
from onnxhone.samples.generated import input_shapes
from onnxhone.simplify import rule, simplify, simplify_checked
from onnxhone.simplify.registry import RULES

PAIR = "(float[B,S] a, float[B,S] b) => (float[?,?] y)"
CONSTANTS = "int64[1] zero = {0}, int64[1] one = {1}, int64[1] rest = {-1}"
LENGTHS = "sa = Shape<start=1>(a) sb = Shape<start=1>(b) ba = Shape<end=1>(a)"


@pytest.fixture
def new_rules():
    before = dict(RULES)
    yield
    RULES.clear()
    RULES.update(before)


@pytest.mark.parametrize(
    ("nodes", "first", "second"),
    [
        ("n = Cast<to=1>(sb) m = Cast<to=1>(sa) d = Div(a, n) y = Mul(d, m)", (2, 3), (2, 7)),
        ("c = Slice(b, zero, sa, one) y = Add(a, c)", (2, 3), (2, 7)),  # As in a T5 decoder.
        ("s = Shape(b) e = Expand(a, s) y = Neg(e)", (1, 3), (4, 3)),
        ("c = Concat<axis=1>(a, b) t = Concat<axis=0>(ba, rest) y = Reshape(c, t)", (1, 0), (4, 3)),  # An empty cache.
    ],
)
def test_the_rules_keep_them_apart(nodes, first, second):
    model, rng = parse(PAIR, f"{LENGTHS} {nodes}", CONSTANTS), np.random.default_rng(0)
    graph, feed = load(model), {"a": rng.random(first, np.float32), "b": rng.random(second, np.float32)}
    simplify(graph)
    expected, got = (session(each).run(None, feed)[0] for each in (model, to_proto(graph)))
    assert got.shape == expected.shape and np.allclose(got, expected)


@pytest.mark.parametrize(
    ("nodes", "forced"),
    [
        ("y = Add(a, b)", []),
        ("t = Transpose(b) y = MatMul(a, t)", [1]),
        ("y = Gemm<transA=1>(a, b)", [0]),
        ("s = Shape(a) y = Reshape(b, s)", []),
        ("t = Concat<axis=0>(rest, sb) r = Reshape(a, t) s = Concat<axis=0>(ba, sb) y = Reshape(r, s)", [1]),
    ],
)
def test_what_a_graph_forces(nodes, forced):
    model = load(parse(PAIR, f"{LENGTHS} {nodes}", CONSTANTS))
    simplify(model, skip=RULES)
    assert [(value.name, index) for value, index in forced_axes(model)] == [("b", index) for index in forced]


def test_a_forced_size_is_computed_once():
    nodes = "t = Transpose(b) p = MatMul(a, t) d = Div(sa, sb) f = Cast<to=1>(d) y = Mul(p, f)"
    model = load(parse(PAIR, f"{LENGTHS} {nodes}"))
    simplify(model)
    assert [node.op_type for node in model.graph] == ["Transpose", "MatMul"]


@pytest.mark.parametrize("order", ["a m b n", "a b m n"])
def test_the_check_parts_two_towers(new_rules, order):
    @rule("Shape")
    def trust_the_name(node, build):
        return None if node.inputs[0].name == "a" else build.like(node, node.graph.inputs[0])

    inputs = ", ".join(f"float[1,S] {name}" for name in order.split())
    nodes = "q = Gemm<transB=1>(a, m) p = Gemm<transB=1>(b, n) s = Shape(b) f = Cast<to=1>(s) y = Sum(q, p, f)"
    _, stats = simplify_checked(load(parse(f"({inputs}) => (float[1,2] y)", nodes)))
    assert stats.left_out == ("trust_the_name",)


def test_the_check_tries_a_long_input(new_rules):
    @rule("Slice")
    def forget_the_window(node, build):
        return node.inputs[0]

    constants = f"{CONSTANTS}, int64[1] window = {{256}}"
    model = parse("(float[B,S] x) => (float[B,?] y)", "c = Slice(x, zero, window, one) y = Neg(c)", constants)
    assert simplify_checked(load(model))[1].left_out == ("forget_the_window",)


def test_an_encoders_mask_is_generated_as_long_as_its_states():
    inputs = "int64[B,S] encoder_attention_mask, int64[B,T] input_ids, float[B,S,4] states"
    inputs += ", float[B,2,P,4] past_key_values"
    shapes = input_shapes(load(parse(f"({inputs}) => (float[B,S,4] y)", "y = Neg(states)")), 5)
    assert shapes["encoder_attention_mask"] == shapes["states"][:2]
