"""The cases that ship with ONNX keep their outputs. ONNXHONE_ALL_NODE_CASES=1 runs all of them, not a sample."""

import os
import warnings
from typing import Any

import numpy as np
import onnx
import pytest
from graphs import session

import onnxhone

EVERYTHING = bool(os.environ.get("ONNXHONE_ALL_NODE_CASES"))


def plain(value: Any) -> Any:
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def matches(expected: Any, got: Any, case: Any) -> bool:
    expected = plain(expected)
    if isinstance(expected, list):
        return len(expected) == len(got) and all(matches(a, b, case) for a, b in zip(expected, got, strict=True))
    expected, got = np.asarray(expected), np.asarray(got)
    if expected.shape != got.shape or expected.dtype.kind != "f":
        return np.array_equal(expected, got)
    return np.allclose(got, expected, case.rtol, max(case.atol, 1e-6), equal_nan=True)


def passes(model: onnx.ModelProto, feed: dict[str, Any], case: Any) -> bool:
    try:
        return matches(list(case.data_sets[0][1]), session(model).run(None, feed), case)
    except Exception:  # The runtime lacks some operators and types.
        return False


def with_constant_inputs(model: onnx.ModelProto, feed: dict[str, Any]) -> tuple[onnx.ModelProto, dict[str, Any]]:
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    copy.ir_version = max(copy.ir_version, 4)
    for value in list(copy.graph.input):
        if value.type.HasField("tensor_type"):
            copy.graph.input.remove(value)
            copy.graph.initializer.append(onnx.numpy_helper.from_array(feed[value.name], value.name))
    return copy, {value.name: feed[value.name] for value in copy.graph.input}


@pytest.fixture(scope="module")
def cases() -> list[Any]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from onnx.backend.test.case.node import collect_testcases

        return sorted(collect_testcases(None), key=lambda case: case.name)[:: 1 if EVERYTHING else 9]


@pytest.mark.parametrize("constant", [False, True], ids=["as it is", "constant inputs"])
def test_node_cases_keep_their_outputs(cases: list[Any], constant: bool) -> None:
    ran, broken = 0, []
    for case in cases:
        given = (np.asarray(item) if isinstance(item, np.generic) else plain(item) for item in case.data_sets[0][0])
        model, feed = case.model, dict(zip((value.name for value in case.model.graph.input), given, strict=False))
        if not passes(model, feed, case):
            continue
        if constant:
            model, feed = with_constant_inputs(model, feed)
            if not passes(model, feed, case):
                continue
        ran += 1
        try:
            if not passes(onnxhone.slim(model, model_check=False), feed, case):
                broken.append(case.name)
        except Exception as error:
            broken.append(f"{case.name}: {error!r}")
    print(f"{ran} of {len(cases)} cases run on ONNX Runtime")
    assert ran > 50
    assert not broken, "\n".join(broken)
