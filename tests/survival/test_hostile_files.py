import numpy as np
import pytest
from graphs import parse
from survival import forked, hostile

import onnxhone
from onnxhone import OnnxhoneError
from onnxhone.model.io.load import load
from onnxhone.targets.ort import OnnxRuntime, RuntimeFailure, Session

MEMORY = forked.capped("DATA", 2 * 2**30)
TOO_LARGE_TO_RUN = {
    hostile.huge_fill: "takes more than 4 GiB",
    hostile.huge_input: "takes more than 4 GiB",
    hostile.huge_window: "takes more than 4 GiB",
    hostile.doubling: "takes more than 4 GiB",
    hostile.endless_loop: "more than 10,000,000 turns",
    hostile.costly_pool: "steps",
}
UNREADABLE = {
    hostile.exploding_functions: "more than 250,000 nodes",
    hostile.deep_functions: "more than 32 deep",
    hostile.recursive_function: "more than 32 deep",
    hostile.deep_branches: "more than 32 deep",
    hostile.weight_without_its_bytes: "has 8 bytes",
    hostile.short_weight: "has 4 bytes, not 8",
    hostile.short_typed_weight: "has 4 bytes, not 8",
    hostile.negative_weight: "damaged",
    hostile.strings_without_their_bytes: "has 1 strings",
    hostile.unknown_element_type: "not a valid DataType",
    hostile.huge_sparse_constant: "[Ss]parse",
    hostile.negative_offset: "offset '-8'",
    hostile.default_from_another_file: "stored outside it",
    hostile.future_opset: "opset 99",
}


def write(make, folder):
    (folder / "model.onnx").write_bytes(make().SerializeToString())
    return folder / "model.onnx"


@pytest.mark.parametrize("make", TOO_LARGE_TO_RUN)
def test_what_could_not_finish_is_never_run(make, tmp_path):
    size = write(make, tmp_path).stat().st_size
    for command in ("slim model.onnx out.onnx", "build model.onnx"):
        outcome = forked.run(command, tmp_path, MEMORY)
        assert outcome.status == 2 and TOO_LARGE_TO_RUN[make] in outcome.stderr
    assert forked.run("inspect model.onnx", tmp_path, MEMORY).status == 0
    assert forked.run("slim model.onnx out.onnx --no-model-check", tmp_path, MEMORY).status == 0
    assert (tmp_path / "out.onnx").stat().st_size < size + 20_000


@pytest.mark.parametrize("make", UNREADABLE)
def test_the_loader_names_the_fault(make, tmp_path):
    with pytest.raises(OnnxhoneError, match=UNREADABLE[make]):
        load(write(make, tmp_path))


@pytest.mark.parametrize("make", [hostile.huge_only_in_a_run, hostile.costly_einsum])
def test_what_the_runtime_gives_up_on_is_called_unchecked(make, tmp_path):
    write(make, tmp_path)
    outcome = forked.run("slim model.onnx out.onnx", tmp_path, MEMORY)
    assert outcome.status == 0 and "unchecked" in outcome.stderr


def test_a_malformed_node_is_blamed_rather_than_a_rule():
    with pytest.raises(OnnxhoneError, match=r"the model is invalid.*Conv"):
        onnxhone.slim(hostile.node_without_inputs())


def test_a_run_that_does_not_end_is_stopped(monkeypatch):
    monkeypatch.setattr("onnxhone.targets.ort.PATIENCE_SECONDS", 0.1)
    with pytest.raises(RuntimeFailure, match="no answer"):
        Session(load(hostile.endless_loop()), OnnxRuntime()).run({"x": np.ones(2, np.float32)})


def test_folding_has_a_time_limit(monkeypatch):
    monkeypatch.setattr("onnxhone.simplify.rewriter.FOLDING_SECONDS", 0)
    model = parse(hostile.X, "a = Neg(w) b = Sin(a) y = Add(x, b)", "float[2] w")
    with pytest.raises(OnnxhoneError, match="constants takes more than 0 s"):
        onnxhone.slim(model)
    assert len(onnxhone.slim(model, skip_optimizations="constant_folding").graph.node) == 3
