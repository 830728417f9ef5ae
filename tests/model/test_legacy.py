"""Old exports give ONNX Runtime's answers at a new opset."""

import onnx
import pytest
from graphs import assert_same_outputs, operators, parse, simplified

from onnxhone.model.io.load import load
from onnxhone.model.io.save import to_proto
from onnxhone.model.opsets import with_opset
from onnxhone.simplify import simplify_checked

IMAGES = "(float[N,3,5,6] x) => (float[N,3,?,?] y)"
STATISTICS = "float[{0}] g, float[{0}] b, float[{0}] m, float[{0}] v"


@pytest.mark.parametrize("opset", [6, 7, 8])
@pytest.mark.parametrize(
    "node",
    [
        "Affine<alpha=2.0, beta=-0.5>",
        "Crop<border=[1,2,0,1]>",
        "Crop<border=[1,2,0,1], scale=[2,3]>",
        "ImageScaler<scale=0.5, bias=[0.1,0.2,0.3]>",
        "MeanVarianceNormalization<across_channels=0, normalize_variance=1>",
        "MeanVarianceNormalization<across_channels=1, normalize_variance=0>",
        "ParametricSoftplus<alpha=2.0, beta=0.5>",
        "Scale<scale=3.0>",
        "ScaledTanh<alpha=2.0, beta=0.5>",
        "ThresholdedRelu<alpha=0.5>",
        "ThresholdedRelu<alpha=-0.5>",
    ],
)
def test_a_dropped_operator(node, opset):
    model = parse(IMAGES, f"y = {node}(x)", opset=opset)
    raised = to_proto(with_opset(load(model), 13))
    onnx.checker.check_model(raised, full_check=True)
    assert_same_outputs(model, raised)


def test_a_batch_norm_for_each_position():
    model = parse(IMAGES, "y = BatchNormalization<spatial=0>(x, g, b, m, v)", STATISTICS.format("3,5,6"), opset=8)
    assert list(operators(simplified(model)[0].graph)) == ["Mul", "Add"]
    assert_same_outputs(model, to_proto(with_opset(load(model), 13)))


def test_mxnets_batch_norm_is_checked_though_it_runs_only_fused():
    nodes = "c = Conv(x, w) n = BatchNormalization<spatial=0>(c, g, b, m, v) y = Relu(n)"
    result, stats = simplify_checked(load(parse(IMAGES, nodes, STATISTICS.format(3) + ", float[3,3,1,1] w", opset=7)))
    assert (stats.checked, stats.left_out) == (True, ())
    assert [node.op_type for node in result.graph] == ["Conv", "Relu"]


@pytest.mark.parametrize("operator", ["LayerNormalization", "SimplifiedLayerNormalization"])
def test_the_runtimes_own_operators_in_the_standard_domain(operator):
    nodes = f"n = {operator}(x, g) u = Unsqueeze<axes=[0]>(n) y = Squeeze<axes=[0]>(u)"
    model = parse(IMAGES, nodes, "float[6] g", opset=11)
    assert_same_outputs(model, to_proto(with_opset(load(model), 13)))
