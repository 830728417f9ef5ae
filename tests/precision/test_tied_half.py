import json

import numpy as np
import onnx
from graphs import parse

import onnxhone


def test_a_tied_table_in_fp16_is_stored_once(tmp_path):
    body = "x = Gather(table, ids) columns = Transpose(table) logits = MatMul(x, columns)"
    model = parse("(int64[batch,n] ids) => (float[batch,n,200] logits)", body, "float[200,32] table")
    data = [{"ids": ids} for ids in np.random.default_rng(0).integers(0, 200, (8, 1, 5))]
    plan = onnxhone.convert(model, tmp_path / "a.onnx", "int8", data, check=False, search=False).plan.to_dict()
    plan["layers"] = {key: {"op": layer["op"], "form": "fp16-weights"} for key, layer in plan["layers"].items()}
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    result = onnxhone.convert(model, tmp_path / "b.onnx", "int8", data, plan=tmp_path / "plan.json", task="tensor")
    tables = [each.data_type for each in onnx.load(result.path).graph.initializer if len(each.dims) == 2]
    assert result.ok and tables == [onnx.TensorProto.FLOAT16]
