import numpy as np
import onnx
import pytest
from networks import Net, kernels

import onnxhone


@pytest.mark.parametrize("computed_target", [True, False])
def test_skip_normalization_is_fused_only_where_it_was_before(tmp_path, computed_target):
    net = Net()
    x = net.op("Tanh", net.input("x", ["batch", "tokens", 32]))
    heads = net.op("Softmax", net.op("Reshape", x, np.array([0, 0, 4, 8])))
    leading = net.op("Mul", net.op("Shape", heads, end=2), np.array([1, 1]))
    target = net.op("Concat", leading, np.array([32]), axis=0) if computed_target else np.array([0, 0, 32])
    residual = net.op("Add", net.linear(net.op("Reshape", heads, target), 32, 32), x)
    net.op("LayerNormalization", residual, net.random(32), net.random(32), name="y")
    original = net.model(y=["batch", "tokens", 32])
    slimmed = onnxhone.slim(original)
    for name, model in (("original", original), ("slimmed", slimmed)):
        onnx.save(model, tmp_path / f"{name}.onnx")
        assert kernels(tmp_path / f"{name}.onnx")["SkipLayerNormalization"] == (not computed_target)
    assert onnxhone.slim(slimmed).SerializeToString() == slimmed.SerializeToString()
