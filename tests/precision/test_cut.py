import itertools

import numpy as np
import pytest

from onnxhone.precision.search.cut import SINK, SOURCE, source_side


@pytest.mark.parametrize("seed", range(20))
def test_the_cut_is_the_cheapest(seed):
    rng, nodes = np.random.default_rng(seed), [SOURCE, SINK, *range(7)]
    edges = [(nodes[a], nodes[b], rng.random()) for a, b in rng.integers(0, 9, (25, 2)) if a != b]

    def price(side):
        return sum(capacity for tail, head, capacity in edges if tail in side and head not in side)

    sides = ({SOURCE, *itertools.compress(range(7), bits)} for bits in itertools.product((0, 1), repeat=7))
    assert price(source_side(edges)) == pytest.approx(min(map(price, sides)))
