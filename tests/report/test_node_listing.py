import csv

from networks import residual_cnn

from onnxhone.model.io.load import load
from onnxhone.report.summary import node_listing


def test_a_name_that_looks_like_a_formula_stays_text():
    model = residual_cnn()
    model.graph.node[0].name = "=1+1"
    assert list(csv.reader(node_listing(load(model)).splitlines()))[1][:2] == ["'=1+1", "Conv"]
