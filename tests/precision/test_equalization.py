from functools import partial

import numpy as np
import pytest
from networks import Net, noise, relative_error

from onnxhone.model.io.load import load
from onnxhone.model.io.save import to_proto
from onnxhone.model.shapes import infer_shapes
from onnxhone.precision.calibrate.equalization import equalized
from onnxhone.precision.calibrate.gathering import Watchlist, gather
from onnxhone.precision.graph.layers import find_layers
from onnxhone.samples.feeds import Sample
from onnxhone.targets.ort import OnnxRuntime


def uneven(activation):
    """The first layer's channels span three orders of magnitude, which the second layer's weights undo."""
    net, gains = Net(), np.logspace(-1.5, 1.5, 32, dtype=np.float32)
    between = net.op(activation, net.conv(net.input("x", [1, 16, 8, 8]), 16, 32, gains=gains, name="a"), name="between")
    net.op("Conv", between, net.random(8, 32, 1, 1) / gains[:, None, None], name="y")
    return net.model(y=[1, 8, 8, 8])


def measured(model, feeds):
    infer_shapes(model)
    watch = Watchlist({"between": 1, "x": 1}, list(find_layers(model).values()), 768)
    return gather(model, OnnxRuntime(), watch, [Sample("", partial(dict, feed)) for feed in feeds], False)[0]


def spread(statistics):
    return statistics.ranges["between"].reach.max() / statistics.ranges["between"].reach.min()


@pytest.mark.parametrize(
    ("activation", "fixed", "evens"), [("Relu", (), True), ("Tanh", (), False), ("Relu", ["y"], False)]
)
def test_channels_are_evened_out_only_where_the_function_stays(activation, fixed, evens):
    original = uneven(activation)
    model, feeds = load(original), noise(original)
    before = measured(model, feeds)
    result, predicted = equalized(model, before, fixed, activations=True)
    after = measured(result, feeds)
    assert relative_error(original, to_proto(result), noise(original, seed=2)) < 1e-5
    assert spread(after) < spread(before) / 30 if evens else spread(after) == spread(before)
    np.testing.assert_allclose(predicted.ranges["between"].high, after.ranges["between"].high, rtol=1e-4)
