"""onnxruntime-web's WebGPU backend."""

from dataclasses import replace

from onnxhone.model.graph import attribute
from onnxhone.targets.costs import GPU
from onnxhone.targets.known import web
from onnxhone.targets.rules import FALLS_BACK, Caveat, has_packed_bias, one_of
from onnxhone.targets.runtimes import Runtime, node_runner
from onnxhone.targets.target import Feature, Hardware, Lowering, Target

# From docs/webgpu-operators.md in onnxruntime-web 1.31.
_on_webgpu = one_of(
    """Abs Acos Acosh Add ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization BiasAdd BiasSplitGelu Cast
    Ceil Clip Concat Constant Conv ConvTranspose Cos Cosh CumSum DFT DepthToSpace DequantizeLinear Div Einsum Elu Equal
    Erf Exp Expand FastGelu Flatten Floor FusedConv Gather GatherBlockQuantized GatherElements GatherND Gelu Gemm
    GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual GridSample GroupQueryAttention HardSigmoid HardSwish If
    InstanceNormalization LayerNormalization LeakyRelu Less LessOrEqual Log MatMul MatMulNBits MaxPool Mul
    MultiHeadAttention Neg Not Pad Pow QuickGelu Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp
    ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize RotaryEmbedding ScatterND
    Shape Sigmoid SimplifiedLayerNormalization Sin Sinh SkipLayerNormalization SkipSimplifiedLayerNormalization Slice
    Softmax Split Sqrt Squeeze Sub Tan Tanh ThresholdedRelu Tile Transpose Unsqueeze Where Attention"""
)
_LONGEST_BLOCK = 32
_NODES = (
    Caveat(
        "wrong",
        "the shader reads only 2-bit and 4-bit weights",
        lambda node: node.op_type == "MatMulNBits" and attribute(node, "bits", 4) not in (2, 4),
    ),
    Caveat(
        "wrong",
        f"the shader reads the wrong weights in blocks longer than {_LONGEST_BLOCK}",
        lambda node: node.op_type == "MatMulNBits" and attribute(node, "block_size", 0) > _LONGEST_BLOCK,
    ),
    Caveat("rejected", "the default build takes no bias in it", has_packed_bias),
    Caveat("slow", FALLS_BACK, lambda node: not _on_webgpu(node)),
)
_BROWSER = Runtime(
    "onnxruntime-web's WebGPU backend",
    node_runner("on_webgpu"),
    f"install Chromium or Chrome, or name one in CHROME_PATH; and {web.NODE.install}",
)
_WEBGPU = Target(
    "webgpu",
    replace(web.RULES, nodes=_NODES),
    (GPU,),
    kernels=frozenset(),
    packed_bits=frozenset({4}),
    longest_packed_block=_LONGEST_BLOCK,
    lacks=frozenset({Feature.PACKED_BIAS}),
    # Narrow rows would be looked up on the CPU, and beside those copies the GPU's own lookups can come out wrong.
    lowerings=frozenset({Lowering.WIDEN_TABLES}),
    hardware=Hardware("WebGPU", device=_BROWSER),
    follows_ort=True,
)
TARGETS = (_WEBGPU,)
