import numpy as np
import pytest
from graphs import parse, session

import onnxhone
from onnxhone import OnnxhoneError


def declared(value):
    return [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]


def answer(model, x):
    return session(model).run(None, {"x": x})[0]


@pytest.mark.parametrize(
    ("before", "asked", "after"),
    [("N,M", "-1,4", ["N", 4]), ("1,4", "-1,4", ["x_0", 4]), ("N,M", "2,0", [2, "M"]), ("1,4", "0,0", [1, 4])],
)
def test_minus_one_frees_an_axis_and_zero_leaves_it(before, asked, after):
    result = onnxhone.slim(
        parse(f"(float[{before}] x) => (float[{before}] y)", "y = Sin(x)"), input_shapes=f"x:{asked}"
    )
    assert declared(result.graph.input[0]) == declared(result.graph.output[0]) == after


def test_a_sample_has_no_dynamic_axis():
    with pytest.raises(OnnxhoneError, match="negative"):
        onnxhone.inspect(parse("(float[N] x) => (float[N] y)", "y = Sin(x)"), sample_shapes="x:-1")


HARD_CODED = {
    "flat": ("1,8", "y = Reshape(x, s)", "int64[2] s = {1,8}"),
    "wildcard": ("1,8", "a = Reshape(x, s) y = Softmax(a)", "int64[2] s = {1,-1}"),
    "in a node": ("1,8", "s = Constant<value_ints=[1,8]>() y = Reshape(x, s)", ""),
    "heads": ("1,8", "a = Reshape(x, s) b = Softmax(a) y = Reshape(b, t)", "int64[2] s = {2,4}, int64[2] t = {1,8}"),
}


@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize("batch", [3, -1])
@pytest.mark.parametrize("case", HARD_CODED)
def test_a_hard_coded_batch_is_mended(case, batch, check):
    output, body, constants = HARD_CODED[case]
    model = parse(f"(float[1,2,2,2] x) => (float[{output}] y)", body, constants)
    result = onnxhone.slim(model, None, check, input_shapes={"x": [batch, 2, 2, 2]})
    x = np.random.default_rng(0).normal(size=(3, 2, 2, 2)).astype(np.float32)
    np.testing.assert_allclose(answer(result, x), np.concatenate([answer(model, row[None]) for row in x]), 1e-5)


@pytest.mark.parametrize(("old", "new"), [("1", 3), ("4", 1), ("2", 3), ("N", 3)])
def test_any_batch_becomes_any_other(old, new):
    rows = 1 if old == "N" else old
    constants = f"int64[4] sizes = {{{rows},1,4,4}}, int64[2] s = {{{rows},16}}"
    model = parse(
        f"(float[{old},1,2,2] x) => (float[{old},16] y)", "a = Resize(x,,,sizes) y = Reshape(a, s)", constants
    )
    if old == "N":
        model = parse("(float[N,1,2,2] x) => (float[N,4] y)", "y = Reshape(x, s)", "int64[2] s = {1,4}")
    x = np.random.default_rng(0).normal(size=(new, 1, 2, 2)).astype(np.float32)
    expected = x if old == "N" else x.repeat(2, 2).repeat(2, 3)
    assert (answer(onnxhone.slim(model, input_shapes={"x": x.shape}), x) == expected.reshape(new, -1)).all()


@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize(
    ("shape", "body", "constants"),
    [
        ("1,6", "y = Reshape(x, s)", "int64[2] s = {2,2}"),
        ("1,-1", "y = Add(x, places)", "float[4] places"),
        ("3,4", "y = Concat<axis=1>(x, token)", "float[1,1] token"),
        ("3,4", "a = Reshape(x, s) y = CumSum(a, first)", "int64[2] s = {1,4}, int64 first = {0}"),
    ],
)
def test_what_cannot_be_mended_is_refused(shape, body, constants, check):
    model = parse("(float[1,4] x) => (float[?,?] y)", body, constants)
    with pytest.raises(OnnxhoneError, match="written for its old"):
        onnxhone.slim(model, None, check, input_shapes=f"x:{shape}")


def test_a_first_axis_that_is_no_batch_is_left_to_the_graph():
    model = parse("(float[8] x) => (float[1,8] y)", "a = Reshape(x, s) y = Softmax(a)", "int64[2] s = {1,-1}")
    assert declared(onnxhone.slim(model, input_shapes="x:16").graph.output[0]) == [1, 16]


def test_a_head_that_is_cut_off_need_not_fit():
    model = parse("(float[1,4] x) => (float[2,2] y)", "a = Sin(x) y = Reshape(a, s)", "int64[2] s = {2,2}")
    assert declared(onnxhone.slim(model, input_shapes="x:1,6", outputs="a").graph.output[0]) == [1, 6]
