import re

import numpy as np
import pytest
from graphs import parse

from onnxhone.model.contract import checker_complaint
from onnxhone.model.io.load import load
from onnxhone.targets.ort import RuntimeFailure
from onnxhone.targets.table import TARGETS

MISFIT = parse("(float[2,3] x) => (float[2,3] y)", "[head] y = MatMul(x, w)", "float[4,3] w")


@pytest.mark.parametrize(
    "runtime", [TARGETS["opencv"].runtime, TARGETS["openvino"].runtime], ids=["opencv", "openvino"]
)
def test_a_runtimes_error_gives_the_cause_and_no_cpp(runtime):
    with pytest.raises(RuntimeFailure) as raised, runtime.load(load(MISFIT)) as run:
        run({"x": np.ones((2, 3), np.float32)})
    assert not re.search(r"::|\.[ch]pp|%s", raised.value.cause)
    assert re.search(r"\b3\b.*\b4\b", raised.value.cause)


def test_the_checkers_error_names_the_node():
    assert checker_complaint(load(MISFIT)).startswith("in MatMul node 'head': Incompatible dimensions")
