import subprocess
import sys

import onnx
from networks import encoder

PROGRAM = """
import gc, sys, onnxhone
onnxhone.slim(sys.argv[1])
onnxhone.inspect(sys.argv[1])
assert "sympy" not in sys.modules and gc.isenabled()
import onnx_ir
print((onnx_ir.SymbolicDim("max(n, 3)") + 1).evaluate({"n": 7}), sys.modules["sympy"].Max(1, 2))
"""


def test_sympy_is_not_imported_until_another_user_of_onnx_ir_needs_it(tmp_path):
    onnx.save(encoder(), tmp_path / "m.onnx")
    done = subprocess.run([sys.executable, "-c", PROGRAM, tmp_path / "m.onnx"], capture_output=True, text=True)
    assert (done.stderr, done.stdout) == ("", "8 2\n")
