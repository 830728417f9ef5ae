"""The cheapest way to part a network's nodes into two sides: a minimum cut."""

from collections import deque
from collections.abc import Hashable, Iterable
from itertools import pairwise

SOURCE, SINK = "source", "sink"
UNCUTTABLE = 1e30

Edge = tuple[Hashable, Hashable, float]


def source_side(edges: Iterable[Edge]) -> set[Hashable]:
    """The nodes that stay with the source. An edge is paid for if it leads from that side to the other."""
    index: dict[Hashable, int] = {SOURCE: 0, SINK: 1}
    room: list[dict[int, float]] = [{}, {}]
    for tail, head, capacity in edges:
        for node in (tail, head):
            if node not in index:
                index[node] = len(room)
                room.append({})
        start, end = index[tail], index[head]
        room[start][end] = room[start].get(end, 0) + capacity
        room[end].setdefault(start, 0)
    while 1 in (levels := _levels(room)):
        _saturate(room, levels)
    return {node for node, at in index.items() if at in levels}


def _levels(room: list[dict[int, float]]) -> dict[int, int]:
    levels, queue = {0: 0}, deque([0])
    while queue:
        node = queue.popleft()
        for other, capacity in room[node].items():
            if capacity > 0 and other not in levels:
                levels[other] = levels[node] + 1
                queue.append(other)
    return levels


def _saturate(room: list[dict[int, float]], levels: dict[int, int]) -> None:
    """Push flow along shortest paths until none is left (Dinic's algorithm)."""
    onward = {node: [other for other in room[node] if levels.get(other) == level + 1] for node, level in levels.items()}
    path = [0]
    while path:
        node = path[-1]
        if node == 1:
            steps = list(pairwise(path))
            flow = min(room[start][end] for start, end in steps)
            for start, end in steps:
                room[start][end] -= flow
                room[end][start] += flow
            path = [0]
        elif not onward[node]:
            path.pop()
            if path:
                onward[path[-1]].pop()
        elif room[node][onward[node][-1]] > 0:
            path.append(onward[node][-1])
        else:
            onward[node].pop()
