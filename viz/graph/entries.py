"""Walks what lies directly in a scope, at a cost that depends only on how much is taken."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import islice, takewhile
from typing import NamedTuple

from ...tracer.recording import Recording
from ...tracer.store import NONE, ScopeKind

Range = tuple[int, int]
"""The steps first..stop-1."""


class Entry(NamedTuple):
    """A child scope, or one step if `row` is -1."""

    first: int
    stop: int
    row: int


def holds(ranges: Iterable[Range], step: int) -> bool:
    return any(first <= step < stop for first, stop in ranges)


class Contents:
    """The entries of some rows of one scope, in the order in which they ran."""

    def __init__(self, recording: Recording, rows: Iterable[int]) -> None:
        self._steps, self._scopes = recording.tables.steps, recording.tables.scopes
        self.rows = set(rows)
        self.ranges: list[Range] = sorted(
            (self._scopes.first.item(row), self._scopes.stop.item(row)) for row in self.rows
        )

    def at(self, step: int) -> Entry:
        child, row = NONE, self._steps.scope.item(step)
        while row not in self.rows and row != NONE:
            child, row = row, self._scopes.parent.item(row)
        if child == NONE or row == NONE:
            return Entry(step, step + 1, NONE)
        return Entry(self._scopes.first.item(child), self._scopes.stop.item(child), child)

    def onward(self, step: int = 0) -> Iterator[Entry]:
        """From the entry that holds `step`, or else the next one."""
        start = bisect_right(self.ranges, step, key=lambda range_: range_[1])
        for first, stop in islice(self.ranges, start, None):
            step = max(step, first)
            while step < stop:
                entry = self.at(step)
                yield entry
                step = entry.stop

    def before(self, step: int) -> Iterator[Entry]:
        """The entries that end by `step`, latest first."""
        for first, stop in reversed(self.ranges):
            step = min(step, stop)
            while step > first:
                entry = self.at(step - 1)
                yield entry
                step = entry.first

    def window(self, focus: int, size: int) -> list[Entry]:
        """All the entries if there are at most `size`, or else that many around `focus`."""
        head = list(islice(self.onward(), size + 1))
        if len(head) <= size or not holds(self.ranges, focus):
            return head[:size]
        after = list(islice(self.onward(focus), size))
        room = max(size // 2, size - len(after))
        earlier = list(islice(self.before(after[0].first), room))
        return earlier[::-1] + after[: size - len(earlier)]

    def rolled(self, rows: Iterable[int], size: int, ends: bool) -> list[Entry]:
        """A loop's iteration `rows`, and the steps that lead up to them or finish the loop.

        With `ends`, also the steps before the first iteration and after the last.
        """

        def steps(walk: Iterator[Entry]) -> list[Entry]:
            return list(islice(takewhile(lambda entry: not self.is_iteration(entry), walk), size))

        if not self.ranges:
            return []
        head, tail = steps(self.onward()), steps(self.before(self.ranges[-1][1]))
        kept = {*head, *tail} if ends else set()
        for row in rows:
            if self._scopes.parent.item(row) in self.rows:
                entry = Entry(self._scopes.first.item(row), self._scopes.stop.item(row), row)
                kept.update([entry], steps(self.before(entry.first)))
                if tail and tail[-1].first == entry.stop:
                    kept.update(tail)
        return sorted(kept)

    def left_out(self, entries: list[Entry]) -> list[list[Range]]:
        """The steps before each of `entries`, and after the last, that are in none of them."""
        bounds = zip(
            [0, *(entry.stop for entry in entries)],
            [*(entry.first for entry in entries), len(self._steps)],
            strict=True,
        )
        return [self._between(low, high) if low < high else [] for low, high in bounds]

    def is_iteration(self, entry: Entry) -> bool:
        return entry.row != NONE and self._scopes.kind.item(entry.row) == ScopeKind.ITERATION

    def _between(self, low: int, high: int) -> list[Range]:
        clipped = ((max(first, low), min(stop, high)) for first, stop in self.ranges)
        return [(first, stop) for first, stop in clipped if first < stop]
