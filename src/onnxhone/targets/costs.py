"""What the parts of a layer cost on each runtime and kind of processor."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Costs:
    """Nanoseconds on one core of a typical CPU. Only their ratios matter."""

    float_mac: float = 0.021
    integer_mac: float = 0.0105
    integer_product_mac: float = 0.0105
    packed_mac: Mapping[int, float] = field(default_factory=lambda: {4: 0.021, 8: 0.030})
    weight_byte: float = 0.05  # Reading weights from memory.
    float_output: float = 0.04
    integer_output: float = 0.17  # Requantizing.
    float_depthwise_tap: float = 0.04
    integer_depthwise_tap: float = 0.065
    thin_penalty: float = 2.0  # On integer layers with too few channels to fill a register.
    border: float = 0.25  # Converting one value's type and layout, into or out of an integer region.
    elementwise: float = 0.15
    node: float = 1000.0


AVX2 = Costs()
DOT_PRODUCT = Costs(
    integer_mac=0.0055,
    integer_product_mac=0.0055,
    packed_mac={4: 0.019, 8: 0.019},
    float_output=0.06,
    integer_output=0.22,
    float_depthwise_tap=0.06,
    integer_depthwise_tap=0.09,
    border=0.33,
)

WASM = Costs(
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
OPENCV_4 = Costs(integer_mac=0.08, integer_product_mac=0.045, float_depthwise_tap=0.1, integer_depthwise_tap=0.2)
OPENCV_AVX2 = replace(OPENCV_4, integer_product_mac=0.017)
OPENCV_VNNI = replace(OPENCV_AVX2, integer_mac=0.011)
OPENVINO_AVX2 = Costs(
    integer_mac=0.0115,
    integer_product_mac=0.045,  # High, since its float products read 8-bit weights too, and are as quick.
    float_output=0.15,
    integer_output=0.15,
    float_depthwise_tap=0.07,
    integer_depthwise_tap=0.07,
    thin_penalty=0.5,
    border=0.1,
)
OPENVINO_VNNI = replace(OPENVINO_AVX2, integer_mac=0.0055, integer_product_mac=0.008)
# Not measured: tensor cores double the rate, and conversions fuse into their neighbours.
GPU = Costs(
    packed_mac={4: 0.021, 8: 0.021},
    integer_output=0.04,
    integer_depthwise_tap=0.04,
    thin_penalty=1,
    border=0.01,
    elementwise=0.01,
    node=100,
)
