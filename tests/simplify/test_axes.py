"""Random chains of operators before a pick. All sizes are equal, so only the values show an axis that was mistaken."""

import numpy as np
import pytest
from attending import Transformer
from graphs import simplified

from onnxhone.simplify.driver import UNREAD_POSITIONS

SIZE = 3


def step(net, x, rank):
    """One more node or two, and the rank of the result."""
    rng = net.rng
    axis = int(rng.integers(-rank, rank))
    other = net.random(*rng.choice([1, SIZE], rng.integers(1, rank + 1)))
    same_rank = [
        lambda: net.op("Transpose", x, perm=rng.permutation(rank).tolist()),
        lambda: net.op("Add", other, x),
        lambda: net.op("Softmax", x, axis=axis),
        lambda: net.op("LpNormalization", x, axis=axis),
        lambda: net.op("Sub", x, net.along("ReduceMean", x, [axis])),
        lambda: net.op("MatMul", x, net.op("Tanh", x)),
        lambda: net.op("MatMul", net.random(SIZE, SIZE), x),
        lambda: net.op("Gather", x, np.array([2, 0, 1]), axis=axis),
        lambda: net.op("Slice", net.op("Concat", x, net.op("Sin", x), axis=axis), *np.array([[1], [4], [axis]])),
        lambda: net.op("Reshape", net.op("Sin", net.op("Reshape", x, np.array([SIZE, -1]))), np.full(rank, SIZE)),
        lambda: net.along("Squeeze", net.op("Softsign", net.along("Unsqueeze", x, [axis])), [axis]),
    ]
    choices = [(make, rank) for make in same_rank]
    if rank > 2:
        choices.append((lambda: net.along("ReduceMax", x, [axis], keepdims=0), rank - 1))
    if rank < 4:
        choices.append((lambda: net.op("Gather", x, rng.integers(0, SIZE, (SIZE, SIZE)), axis=axis), rank + 1))
    make, rank = choices[rng.integers(len(choices))]
    return make(), rank


@pytest.mark.parametrize("opset", [11, 18])
def test_a_pick_moves_only_along_an_axis_that_survives(opset):
    moved = 0
    for seed in range(80):
        net, rank = Transformer(seed, opset), 3
        x = net.op("Tanh", net.linear(net.input("x", [SIZE] * rank), SIZE, SIZE))
        for _ in range(net.rng.integers(1, 4)):
            x, rank = step(net, x, rank)
        net.op("Gather", x, np.int64(net.rng.integers(-SIZE, SIZE)), axis=int(net.rng.integers(rank)), name="y")
        moved += UNREAD_POSITIONS in simplified(net.model(y=[SIZE] * (rank - 1)))[1].rewrites
    assert 20 < moved < 70
