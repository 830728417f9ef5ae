import json

import numpy as np
import onnx
import pytest
from PIL import Image

import onnxhone
from onnxhone.measure.roles import Role
from onnxhone.measure.tasks.classify import Classify
from onnxhone.measure.tasks.detect.dense import anchor_head
from onnxhone.measure.tasks.embed import Embed
from onnxhone.measure.tasks.labels import Labels
from onnxhone.measure.tasks.text import Text
from onnxhone.pipeline.judging.previews import confidence

# Its classes are red, green and blue.
COLOURS = """
<ir_version: 9, opset_import: ["": 17]>
g (float[1,3,32,32] x) => (float[1,3] probabilities) <float gain = {5}> {
    mean = ReduceMean<axes=[2,3], keepdims=0>(x)
    logits = Mul(mean, gain)
    probabilities = Softmax(logits)
}"""


@pytest.mark.parametrize(
    ("chain", "said"), [("unit-rgb", "class 0 at 99%"), ("resize=32 bgr scale=1/2550", "class 2 at 45%")]
)
def test_the_report_shows_how_sure_the_original_is(tmp_path, chain, said):
    for number in range(8):
        Image.new("RGB", (40, 40), (255 - number % 2, number // 4, number % 4 // 2)).save(tmp_path / f"{number}.png")
    onnxhone.build(onnx.parser.parse_model(COLOURS), tmp_path / "out", "slim", tmp_path, preprocess=chain)
    page = (tmp_path / "out" / "model.report.html").read_text("utf-8")
    assert page.count("<img") == page.count(said) == 2
    report = json.loads((tmp_path / "out" / "model.report.json").read_bytes())
    assert [preview["confidence"] for preview in report["previews"]] == [said, said]


@pytest.mark.parametrize(
    ("reading", "output", "said"),
    [
        (Classify(), [[0.0, np.log(3) + 1, 1]], "class 1 (dog) at 69%"),
        (Classify(), [[-2.0]], "a score of 12%"),
        (Text(Classify(True)), [[[0.9, 0.1], [0.3, 0.7]]], "80% sure on average"),
        (Labels(), [7], ""),
        (Embed(), [[0.6, 0.8]], ""),
    ],
)
def test_confidence_by_task(reading, output, said):
    assert confidence([Role("y", (0,), reading, (), names={1: "dog"})], [np.array(output)]) == said


def test_a_detector_shows_its_best_score():
    empty = np.zeros((1, 6, 100), np.float32)
    empty[:, :4] = np.arange(100) + 5
    found = empty.copy()
    found[0, 5, 17] = 0.83
    roles = [Role("y", (0,), anchor_head([[found]], [0]))]
    assert [confidence(roles, [array]) for array in (found, empty)] == ["best detection at 83%", "no detection"]
