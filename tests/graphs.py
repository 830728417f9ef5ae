"""Small models written as text, and the checks that every rewrite of one must pass."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnxruntime

from onnxhone.model.io.load import load
from onnxhone.model.io.save import to_proto
from onnxhone.simplify import Stats, simplify


def parse(signature: str, body: str, constants: str = "", opset: int = 17, more: str = "") -> onnx.ModelProto:
    """`constants` is in ONNX's syntax. A float one with no values, as in `float[2,3] w`, gets seeded ones."""
    rng = np.random.default_rng(0)

    def fill(match: re.Match[str]) -> str:
        count = int(np.prod([int(size) for size in match[1].split(",")]))
        return f"{match[0]} = {{{', '.join(f'{number:.3f}' for number in rng.uniform(0.3, 1.5, count))}}}"

    constants = re.sub(r"float\[([\d,]+)\] \w+\b(?! =)", fill, constants)
    version = max(4, onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)]))
    header = f'<ir_version: {version}, opset_import: ["" : {opset}{more}]>'
    return onnx.parser.parse_model(f"{header} g {signature} {f'<{constants}>' if constants else ''} {{ {body} }}")


def operators(graph: onnx.GraphProto) -> Iterator[str]:
    for node in graph.node:
        yield node.op_type
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from operators(attribute.g)


def session(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def feeds(model: onnx.ModelProto) -> Iterator[dict[str, Any]]:
    """Inputs at several sizes. Dimensions of different names differ, and one named E is also 0."""
    for seed, size in enumerate((1, 2, 4, 3)):
        rng, sizes, feed = np.random.default_rng(seed), {"E": seed}, {}
        for value in model.graph.input:
            kind = value.type.tensor_type
            shape = [d.dim_value or sizes.setdefault(d.dim_param, size + 2 * len(sizes) - 2) for d in kind.shape.dim]
            dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
            whole = rng.integers(0, 2, shape) if shape else seed % 2
            feed[value.name] = np.asarray(3 * rng.standard_normal(shape) if dtype.kind == "f" else whole).astype(dtype)
        yield feed


def assert_same_outputs(original: onnx.ModelProto, other: onnx.ModelProto) -> None:
    first, second = session(original), session(other)
    for feed in feeds(original):
        for expected, got in zip(first.run(None, feed), second.run(None, feed), strict=True):
            scale = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=1)
            assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
            np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5 * min(scale, 1e3))


def simplified(model: onnx.ModelProto, **options: Any) -> tuple[onnx.ModelProto, Stats]:
    """The model simplified, after checking that it is valid, has the same interface and outputs, and is final."""
    graph = load(model)
    stats = simplify(graph, **options)
    result = to_proto(graph)
    onnx.checker.check_model(result, full_check=True)
    assert (list(result.graph.input), list(result.graph.output)) == (list(model.graph.input), list(model.graph.output))
    assert_same_outputs(model, result)
    again = load(result)
    assert not simplify(again, **options).rewrites
    assert to_proto(again).SerializeToString() == result.SerializeToString()
    return result, stats
