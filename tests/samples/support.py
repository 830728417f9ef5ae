"""Small models to read samples for."""

import onnx
import onnx_ir as ir

from onnxhone import progress
from onnxhone.options import Options
from onnxhone.samples.dataset import read_dataset


def model_with(inputs, outputs="float[1] y", initializers="", **metadata):
    """Only the interface matters, since no test here runs a model."""
    text = f'<ir_version: 9, opset_import: ["": 17]> g ({inputs}) => ({outputs}) <{initializers}> {{}}'
    model = ir.from_proto(onnx.parser.parse_model(text))
    model.metadata_props.update(metadata)
    return model


def read(model, data, location=None, **options):
    return read_dataset(model_with(model) if isinstance(model, str) else model, location, Options(data, **options))


def feeds(dataset):
    return [sample.read() for sample in (*dataset.calibration, *dataset.held_out)]


def firsts(samples):
    """The first number of each sample, by which tests tell them apart."""
    return [int(sample.read()["x"].flat[0]) for sample in samples]


class Recorder(progress.Listener):
    def __init__(self):
        self.text = ""

    def say(self, message):
        self.text += message + "\n"
