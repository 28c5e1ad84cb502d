"""Puts the nodes of an acyclic graph into layers."""

from collections.abc import Iterable


def ranks(count: int, edges: Iterable[tuple[int, int]]) -> list[int]:
    """A layer for each of `count` nodes, so that every edge leads to a later one, and not far."""
    after: list[set[int]] = [set() for _ in range(count)]
    before: list[set[int]] = [set() for _ in range(count)]
    for source, target in edges:
        after[source].add(target)
        before[target].add(source)
    rank = [0] * count
    waiting = [len(sources) for sources in before]
    order = [node for node in range(count) if not waiting[node]]
    for node in order:
        for target in after[node]:
            rank[target] = max(rank[target], rank[node] + 1)
            waiting[target] -= 1
            if not waiting[target]:
                order.append(target)
    for node in reversed(order):
        if after[node] and len(after[node]) >= len(before[node]):
            rank[node] = min(rank[target] for target in after[node]) - 1
    return rank
