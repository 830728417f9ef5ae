import subprocess
import sys

import onnx
from networks import encoder

COMMAND = """
import gc, sys, onnxhone.cli
onnxhone.cli.main(["slim", sys.argv[1], sys.argv[1] + ".slim.onnx"])
assert "sympy" not in sys.modules and gc.isenabled()
import onnx_ir
print((onnx_ir.SymbolicDim("max(n, 3)") + 1).evaluate({"n": 7}), sys.modules["sympy"].Max(1, 2))
"""
LIBRARY = """
import sys, onnxhone
onnxhone.slim(sys.argv[1])
assert "onnxhone.cli.startup" not in sys.modules
print(sys.modules["onnx_ir._core"].sympy is sys.modules["sympy"])
"""


def last_line(program, tmp_path):
    onnx.save(encoder(), tmp_path / "m.onnx")
    done = subprocess.run([sys.executable, "-c", program, tmp_path / "m.onnx"], capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return done.stdout.splitlines()[-1]


def test_the_command_line_does_not_import_sympy_until_it_is_needed(tmp_path):
    assert last_line(COMMAND, tmp_path) == "8 2"


def test_the_library_leaves_its_hosts_imports_alone(tmp_path):
    assert last_line(LIBRARY, tmp_path) == "True"
