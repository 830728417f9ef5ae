"""onnxruntime-web's WASM backend, under Node.js."""

from dataclasses import replace

from onnxhone.targets.costs import Costs
from onnxhone.targets.known.ort import ORT, SHORTCUTS, SIGNED, UNFUSED
from onnxhone.targets.rules import UNKNOWN, Caveats
from onnxhone.targets.runtimes import Runtime, node_runner

NODE = Runtime(
    "onnxruntime-web",
    # The flag adds seconds to each start, but without it the first runs would time unoptimized code.
    node_runner("on_web", "--no-liftoff"),
    "with Node.js installed, run `npm install onnxruntime-web` here, or put its node_modules in NODE_PATH",
)
RULES = Caveats((UNKNOWN, UNFUSED, SIGNED), opset=26, ir_version=13)
_WASM = Costs(
    float_mac=0.11,
    integer_mac=0.048,
    integer_product_mac=0.048,
    packed_mac={4: 0.14, 8: 0.14},
    float_output=0.2,
    integer_output=0.8,
    float_depthwise_tap=0.4,
    integer_depthwise_tap=2.0,
    border=2.2,
    elementwise=0.4,
)
TARGETS = (replace(ORT, name="web", rules=RULES, costs=(_WASM,), lowerings=SHORTCUTS, child=NODE),)
