"""Whatever is claimed of symbolic sizes must hold for every size, zero included."""

import itertools
import math
import random

import pytest

from onnxhone.model.shapes.dims import Symbols, at_least, quotient, symbol, vanishes_with

SIZES = [dict(zip("ab", pair, strict=True)) for pair in itertools.product(range(5), repeat=2)]


def value(dim, sizes):
    if isinstance(dim, int):
        return dim
    return sum(factor * math.prod(map(sizes.__getitem__, names)) for names, factor in dim.terms.items())


def drawn(rng):
    """A polynomial, and the same arithmetic on plain numbers."""
    p, q, r, s = (rng.choice((0, 0, 1, 2, 4)) for _ in range(4))

    def formula(a, b):
        return (a * p + q) * (b * r + 1) + s

    return formula(symbol("a"), symbol("b")), formula


@pytest.mark.parametrize("seed", range(5))
def test_claims_hold_at_every_size(seed):
    rng, claims = random.Random(seed), set()
    for _ in range(100):
        (x, x_at), (y, y_at) = drawn(rng), drawn(rng)
        pairs = [(x_at(**sizes), y_at(**sizes)) for sizes in SIZES]
        assert [value(x * y - y, sizes) for sizes in SIZES] == [a * b - b for a, b in pairs]
        assert (x == y) == all(a == b for a, b in pairs)
        if at_least(x, y):
            claims.add("at least")
            assert all(a >= b for a, b in pairs)
        if vanishes_with(x, y):
            claims.add("vanishes")
            assert all(a == 0 for a, b in pairs if b == 0)
        if (share := quotient(x, y)) is not None:
            claims.add("divides")
            assert share * y == x
    assert claims == {"at least", "vanishes", "divides"}


def test_what_no_polynomial_describes_gets_one_new_name():
    symbols, a = Symbols(["dim_0"]), symbol("a")
    assert symbols.floor_divide(a * 4 + 3, 2) == a * 2 + 1
    assert symbols.floor_divide(a, 2) == symbols.floor_divide(a, 2) != symbols.floor_divide(a, 3)
    assert symbols.floor_divide(a, 2) not in (a, symbol("dim_0"))
    assert (symbols.minimum(a, a + 1), symbols.broadcast(1, a)) == (a, a)
