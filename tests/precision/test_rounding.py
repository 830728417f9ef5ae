import numpy as np
import pytest

from onnxhone.precision.calibrate.statistics import Moments
from onnxhone.precision.weights import rounding

DEPTH = 96


def moments_of(rows, span=DEPTH):
    moments = Moments.empty(1, DEPTH, span)
    moments.add(rows.copy(), 1)
    moments.finish()
    return moments


def restored(codes, scales, block):
    return codes * (np.repeat(scales, block, 1)[:, :DEPTH] if block else scales)


@pytest.mark.parametrize(("block", "bounds"), [(0, (-64, 64)), (32, (-8, 7))])
@pytest.mark.parametrize("span", [DEPTH, 40])
def test_gptq_beats_plain_rounding_on_rows_that_it_never_saw(block, bounds, span):
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(8, DEPTH))
    seen, unseen = np.float32(rng.normal(size=(2, 1000, 8)) @ mixing + rng.normal(size=(2, 1000, DEPTH)) / 2)
    matrix = rng.standard_normal((24, DEPTH), np.float32)
    scales = rounding.block_scales(matrix, 4, block, None) if block else rounding.channel_scales(matrix, bounds[1])
    plain = rounding.round_nearest(matrix, scales, block, bounds)
    fitted = rounding.round_gptq(matrix, scales, block, bounds, moments_of(seen, span), centred=False)
    errors = [np.square(unseen @ (matrix - restored(codes, scales, block)).T).mean() for codes in (plain, fitted)]
    assert errors[1] < errors[0] / 2
    assert bounds[0] <= fitted.min() < fitted.max() <= bounds[1]


def test_with_independent_inputs_gptq_is_plain_rounding():
    matrix = np.random.default_rng(0).standard_normal((24, DEPTH), np.float32)
    scales, moments = rounding.channel_scales(matrix, 127), moments_of(np.eye(DEPTH, dtype=np.float32))
    plain = rounding.round_nearest(matrix, scales, 0, (-127, 127))
    np.testing.assert_array_equal(plain, np.rint(matrix / scales))
    np.testing.assert_array_equal(rounding.round_gptq(matrix, scales, 0, (-127, 127), moments, centred=False), plain)


def test_the_bias_can_make_up_for_the_error_on_the_mean_input():
    rng = np.random.default_rng(0)
    matrix, mean = rng.standard_normal((24, DEPTH), np.float32), rng.standard_normal((1, DEPTH), np.float32)
    scales = rounding.channel_scales(matrix, 7)
    codes = rounding.round_nearest(matrix, scales, 0, (-7, 7))
    corrected = (codes * scales) @ mean[0] + rounding.mean_error(matrix, codes, scales, 0, mean)
    np.testing.assert_allclose(corrected, matrix @ mean[0], atol=1e-4)
