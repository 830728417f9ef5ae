import numpy as np
from graphs import parse

from onnxhone import Options
from onnxhone.pipeline.subject import Subject
from onnxhone.samples.feeds import Sample
from onnxhone.targets.ort import OnnxRuntime


def test_work_is_counted_past_a_size_that_constant_nodes_compute():
    body = """
        zero = Constant<value=int64[1] {0}>() one = Constant<value=int64[1] {1}>()
        rest = Constant<value=int64[1] {-1}>()
        shape = Shape(x) batch = Slice(shape, zero, one) target = Concat<axis=0>(batch, rest, one)
        column = Reshape(x, target) row = Transpose<perm=[0,2,1]>(column) square = MatMul(column, row)
        y = MatMul(square, square)"""
    subject = Subject(parse("(float[n,m] x) => (float[n,m,m] y)", body), Options(), OnnxRuntime())
    assert subject.affordable(Sample("wide", lambda: {"x": np.zeros((1, 1000), np.float32)}), work=5.5e9) == 5
