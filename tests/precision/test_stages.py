import numpy as np
from networks import Net, noise, session

from onnxhone.model.io.load import load
from onnxhone.model.shapes import infer_shapes
from onnxhone.precision.graph.layers import find_layers
from onnxhone.precision.graph.stages import split
from onnxhone.targets.ort import OnnxRuntime, Session


def test_the_stages_in_turn_give_the_whole_models_answers():
    """A skip connection crosses every cut, and one output comes early."""
    net = Net()
    x = skip = net.linear(net.input("x", ["n", 16]), 16, 16, name="early")
    for number in range(13):
        x = net.op("Tanh", net.linear(x, 16, 16), name=f"h{number}")
    net.op("Add", x, skip, name="y")
    original = net.model(y=["n", 16], early=["n", 16])
    model, (feed,) = load(original), noise(original, 1)
    infer_shapes(model)
    layers, tensors, seen = find_layers(model), feed, {}
    stages = split(model, layers, watched={"h6"})
    for stage in stages:
        results = stage.named(Session(stage.model, OnnxRuntime()).run(stage.feed(tensors)))
        tensors, seen = stage.carry(tensors, results), seen | results
    assert len(stages) == 4
    assert all(sum(key in stage.keys for stage in stages) == 1 for key in layers)
    assert ("h6" in seen, sorted(tensors)) == (True, ["early", "y"])
    np.testing.assert_allclose([tensors["y"], tensors["early"]], session(original).run(None, feed), atol=1e-5)
