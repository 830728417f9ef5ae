"""Drawing pairs of texts so that those which share their first, a query's candidates, stay together."""

import hashlib
import heapq
import random
from collections.abc import Iterable
from typing import TypeVar

from onnxhone.samples.text.tables import Texts

Where = TypeVar("Where")

_LARGEST_SHARE = 24  # One query may fill one part in so many of the draw.


def _lot(query: str, seed: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(query.encode(errors="replace"), digest_size=8, key=seed).digest())


def draw_queries(
    rows: Iterable[tuple[Where, Texts]], limit: int, rng: random.Random
) -> tuple[list[list[tuple[Where, Texts]]], int]:
    """Whole queries with up to `limit` rows in all, in one pass and whatever the rows' order; and the rows' count."""
    seed, total, kept, ceiling = rng.randbytes(8), 0, 0, float("inf")
    most = max(limit // _LARGEST_SHARE, 1)
    drawn: dict[str, list[tuple[Where, Texts]]] = {}
    counts: dict[str, int] = {}
    last: list[tuple[float, str]] = []  # A heap, with the query that is first to go on top.
    for where, texts in rows:
        total, query = total + 1, texts[0]
        if (lot := _lot(query, seed)) >= ceiling:
            continue
        if query not in drawn:
            drawn[query], counts[query] = [], 0
            heapq.heappush(last, (-lot, query))
        counts[query] += 1
        slot = counts[query] - 1 if counts[query] <= most else rng.randrange(counts[query])
        if slot < most:
            kept += slot == len(drawn[query])
            drawn[query][slot : slot + 1] = [(where, texts)]
        while kept > limit and len(last) > 1:
            negated, gone = heapq.heappop(last)
            kept, ceiling = kept - len(drawn.pop(gone)), -negated
            del counts[gone]
    return [drawn[query] for _, query in sorted(last)], total
