"""The check catches a wrong rule, and only a wrong one. Also what the driver promises its callers."""

from collections.abc import Iterator

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from graphs import parse, simplified

from onnxhone.model.graph import origins
from onnxhone.model.io.load import load
from onnxhone.simplify import Rewriter, rule, simplify, simplify_checked
from onnxhone.simplify.registry import RULES


@pytest.fixture(autouse=True)
def forget_new_rules() -> Iterator[None]:
    before = dict(RULES)
    yield
    RULES.clear()
    RULES.update(before)


def test_a_rule_that_is_wrong_at_one_size_is_found_and_left_out() -> None:
    @rule("ReduceSum")
    def forget_to_sum(node: ir.Node, build: Rewriter) -> ir.Value:
        return build.op("ReduceMax", node.inputs[0])

    model = load(parse("(float[N] x) => (float[1] y)", "a = Neg(x) b = Neg(a) c = Identity(b) y = ReduceSum(c)"))
    result, stats = simplify_checked(model)
    assert (stats.checked, stats.left_out) == (True, ("forget_to_sum",))
    assert [node.op_type for node in result.graph] == ["ReduceSum"]
    assert len(model.graph) == 4


def test_an_error_after_a_decision_is_not_taken_for_a_tie() -> None:
    @rule("Neg")
    def forget_the_sign(node: ir.Node, build: Rewriter) -> ir.Value | None:
        return node.inputs[0]

    model = parse("(float[N,9] x) => (int64[N,1] y)", "a = ArgMax<axis=1>(x) y = Neg(a)")
    assert simplify_checked(load(model))[1].left_out == ("forget_the_sign",)


@pytest.mark.parametrize(
    ("output", "nodes"),
    [
        ("float[N,64]", "y = Log(b)"),
        ("float[N,64]", "r = RandomNormalLike(b) y = Add(b, r)"),
        ("int64[N,5]", "q = Div(b, x) top, y = TopK(q, five)"),
        ("float[N,64]", "q = Mul(b, big) y = Sin(q)"),
    ],
    ids=["NaN", "random", "ties", "amplified rounding"],
)
def test_no_false_alarm(output: str, nodes: str) -> None:
    constants = "float p = {0.3}, float s = {0.7}, float big = {1e5}, int64[1] five = {5}"
    model = parse(f"(float[N,64] x) => ({output} y)", f"a = Mul(x, p) b = Div(a, s) {nodes}", constants)
    _, stats = simplify_checked(load(model))
    assert stats.checked and not stats.left_out and stats.rewrites["merge_scales"]


def test_a_model_that_cannot_run_is_simplified_and_called_unchecked() -> None:
    model = parse("(float[N] x) => (float[N] y)", "a = Identity(x) y = my.Op(a)", more=', "my" : 1')
    result, stats = simplify_checked(load(model))
    assert not stats.checked and "cannot load" in stats.why_unchecked
    assert len(result.graph) == 1


def test_rules_that_undo_each_other_still_end() -> None:
    @rule("Add")
    def swap_operands(node: ir.Node, build: Rewriter) -> ir.Value:
        return build.op("Add", *node.inputs[::-1])

    model = load(parse("(float[N] x, float[N] u) => (float[N] y)", "y = Add(x, u)"))
    assert simplify(model).rewrites["swap_operands"] and len(model.graph) == 1


def test_a_fused_node_remembers_its_parts() -> None:
    nodes = "[conv] c = Conv(x, w) [scale] y = Mul(c, k)"
    model = load(parse("(float[N,1,3] x) => (float[N,1,3] y)", nodes, "float[1,1,1] w, float[1] k"))
    simplify(model)
    assert [(node.name, origins(node)) for node in model.graph] == [("conv", {"conv", "scale"})]


def test_what_feeds_a_running_phase_keeps_its_rounding() -> None:
    nodes = "a = Mul(x, k) b = Mul(a, k) p = CumSum(b, axis) s = Sin(p) c = Mul(s, k) y = Mul(c, k)"
    result, _ = simplified(parse("(float[N] x) => (float[N] y)", nodes, "float[1] k, int64 axis = {0}"))
    assert [node.op_type for node in result.graph.node] == ["Mul", "Mul", "CumSum", "Sin", "Mul"]


def test_a_wrong_declared_shape_is_not_believed() -> None:
    model = parse("(float[N] x) => (int64[1] y)", "r = Relu(x) y = Shape(r)")
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("r", onnx.TensorProto.FLOAT, [1]))
    graph = load(model)
    simplify(graph)
    assert graph.graph[-1].op_type == "Shape"


def test_many_small_folds_do_not_add_up_to_bloat() -> None:
    nodes = " ".join(f"c{n} = ConstantOfShape<value=float[1] {{{n + 2}}}>(shape)" for n in range(100))
    parts = ", ".join(f"c{n}" for n in range(100))
    graph = load(parse("(float[500] x) => (float[500] y)", f"{nodes} y = Sum(x, {parts})", "int64[1] shape = {500}"))
    simplify(graph)
    assert np.sum([value.const_value.nbytes for value in graph.graph.initializers.values()]) < 20_000


def test_a_small_file_does_not_grow_by_folding() -> None:
    graph = load(parse("(float[9,9] x) => (float[9,9] y)", "t = Mul(a, b) y = Add(x, t)", "float[9,1] a, float[1,9] b"))
    assert "fold_constants" not in simplify(graph).rewrites


def test_the_check_takes_both_branches() -> None:
    @rule("Abs")
    def forget_abs(node: ir.Node, build: Rewriter) -> ir.Value | None:
        return node.inputs[0]

    for first, second in (("Abs", "Neg"), ("Neg", "Abs")):
        branches = f"then_branch = a () => (float[99] p) {{ p = {first}(x) }}"
        branches += f", else_branch = b () => (float[99] q) {{ q = {second}(x) }}"
        model = parse("(float[99] x, bool c) => (float[99] y)", f"y = If(c) <{branches}>")
        assert simplify_checked(load(model))[1].left_out == ("forget_abs",)
