"""Routes wires across the gap between two layers. Each sideways run lies on a track."""

from collections.abc import Iterable
from itertools import count
from typing import NamedTuple


class Run(NamedTuple):
    """One wire's columns: those that come down to it, and those that go down from it."""

    net: int
    above: tuple[int, ...]
    below: tuple[int, ...]
    joint: int | None = None
    """A column that only joins this run to the other half of a wire that had to be split."""

    @property
    def columns(self) -> tuple[int, ...]:
        return self.above + self.below + (() if self.joint is None else (self.joint,))


def assign_tracks(runs: Iterable[Run]) -> list[tuple[Run, int]]:
    """Each run with its track, counted from the top; -1 for a wire that goes straight down.

    Where one wire comes down a column and another leaves by it, the first must turn off above
    the second. If that demand goes round in a circle, one wire is split at a free column.
    """
    runs = list(runs)
    placed = [(run, -1) for run in runs if len(set(run.columns)) == 1]
    waiting = sorted((run for run in runs if len(set(run.columns)) > 1), key=_fewest_crossings)
    used = {x for run in runs for x in run.columns}
    blocked = {x: run.net for run in waiting for x in run.above}
    depth: dict[int, int] = {}
    while waiting:
        free = (r for r in waiting if all(blocked.get(x, r.net) == r.net for x in r.below))
        run = next(free, None)
        if run is None:
            index, whole = next((i, r) for i, r in enumerate(waiting) if r.above)
            column = _free_column(whole.above[0], used)
            used.add(column)
            run = Run(whole.net, whole.above, (), column)
            waiting[index] = Run(whole.net, (), whole.below, column)
        else:
            waiting.remove(run)
        span = range(min(run.columns), max(run.columns) + 1)
        track = 1 + max(depth.get(x, -1) for x in span)
        depth.update(dict.fromkeys(span, track))
        for x in run.above:
            del blocked[x]
        placed.append((run, track))
    return placed


def _fewest_crossings(run: Run) -> tuple[int, int]:
    """Of wires that lean the same way, the one that leads turns first."""
    rightward = sum(run.below) * len(run.above) > sum(run.above) * len(run.below)
    return (1, -max(run.above)) if rightward else (0, min(run.above))


def _free_column(near: int, used: set[int]) -> int:
    return next(x for x in count(near + 1) if x not in used)
