"""Routes wires across the gap between two layers. A wire goes sideways on a track."""

from collections.abc import Iterable
from itertools import count
from typing import NamedTuple


class Jog(NamedTuple):
    """One wire's columns: those that come down to it, and those that go down from it."""

    net: int
    above: tuple[int, ...]
    below: tuple[int, ...]
    joint: int | None = None
    """A column that only joins this jog to the other half of a wire that had to be split."""

    @property
    def columns(self) -> tuple[int, ...]:
        return self.above + self.below + (() if self.joint is None else (self.joint,))


def assign_tracks(jogs: Iterable[Jog]) -> list[tuple[Jog, int]]:
    """Each jog with its track, counted from the top; -1 for a wire that goes straight down.

    Where one wire comes down a column and another leaves by it, the first must turn off above
    the second. If several wires demand that of each other, one wire is split at a free column.
    """
    jogs = list(jogs)
    placed = [(jog, -1) for jog in jogs if len(set(jog.columns)) == 1]
    waiting = sorted((jog for jog in jogs if len(set(jog.columns)) > 1), key=_fewest_crossings)
    used = {x for jog in jogs for x in jog.columns}
    blocked = {x: jog.net for jog in waiting for x in jog.above}
    depth: dict[int, int] = {}
    while waiting:
        free = (r for r in waiting if all(blocked.get(x, r.net) == r.net for x in r.below))
        jog = next(free, None)
        if jog is None:
            index, whole = next((i, r) for i, r in enumerate(waiting) if r.above)
            column = _free_column(whole.above[0], used)
            used.add(column)
            jog = Jog(whole.net, whole.above, (), column)
            waiting[index] = Jog(whole.net, (), whole.below, column)
        else:
            waiting.remove(jog)
        span = range(min(jog.columns), max(jog.columns) + 1)
        track = 1 + max(depth.get(x, -1) for x in span)
        depth.update(dict.fromkeys(span, track))
        for x in jog.above:
            del blocked[x]
        placed.append((jog, track))
    return placed


def _fewest_crossings(jog: Jog) -> tuple[int, int]:
    """Of two wires that go the same way, the one further that way takes the higher track."""
    rightward = sum(jog.below) * len(jog.above) > sum(jog.above) * len(jog.below)
    return (1, -max(jog.above)) if rightward else (0, min(jog.above))


def _free_column(near: int, used: set[int]) -> int:
    return next(x for x in count(near + 1) if x not in used)
