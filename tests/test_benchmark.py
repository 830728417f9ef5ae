import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
from networks import noise, residual_cnn

RUN = Path(__file__).parents[1] / "benchmarks/run.py"


def test_the_benchmark_measures_each_tool_and_judges_its_file(tmp_path):
    onnx.save(residual_cnn(), tmp_path / "net.onnx")
    np.savez(tmp_path / "samples.npz", x=np.concatenate([feed["x"] for feed in noise(residual_cnn(), 32, size=1)]))
    tools = ["onnxhone", "onnxhone, Python", "quantize_static"]
    command = [sys.executable, RUN, "net.onnx", "--samples", "samples.npz", "--jobs", "static", "--tools", *tools]
    table = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    ours, in_python, peer = ([cell.strip() for cell in line.split("|")[3:9]] for line in table.splitlines()[2:])
    assert [row[0] for row in (ours, in_python, peer)] == tools
    assert all(float(row[1]) > 0 and float(row[2]) > 20 for row in (ours, in_python, peer))
    assert all(float(row[3]) > 0.99 and float(row[5]) < 0.35 for row in (ours, peer))
