"""What each operator is, in the families that more than one part of onnxhone asks about."""

SHAPE_READERS = ("Shape", "Size")  # They read no value.
VIEWS = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")  # The same values in the same order.
REARRANGING = (*VIEWS, "Transpose")  # The same values.
PASSING = (*REARRANGING, "Identity", "Cast")  # The same values, in any type.
SELECTING = ("MaxPool", "Resize", "Split", "Slice", "DepthToSpace")  # Some values of the first input.
LINEAR = ("Conv", "ConvTranspose", "MatMul", "Gemm")
RECURRENT = ("LSTM", "GRU", "RNN")
HEAVY = (*LINEAR, *RECURRENT, "Einsum", "Attention")
INTEGER_KERNELS = (
    *("QLinearConv", "QLinearMatMul", "QGemm", "ConvInteger", "MatMulInteger", "MatMulIntegerToFloat"),
    *("DynamicQuantizeMatMul", "DynamicQuantizeLSTM", "MatMulNBits"),
)
