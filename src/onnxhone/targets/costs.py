"""What the parts of a layer cost on each runtime and kind of processor."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Costs:
    """Nanoseconds on one core; by default, of a CPU with AVX2. Only their ratios matter."""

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
