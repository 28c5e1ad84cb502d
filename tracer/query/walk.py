"""Walks what lies directly in a scope, at a cost that depends only on how much is taken."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import islice, takewhile
from typing import NamedTuple

from ..store import NONE, ScopeKind, Store
from .scanning import StepRange


class Member(NamedTuple):
    """A child scope, or one step if `row` is -1."""

    first: int
    stop: int
    row: int


def holds(ranges: Iterable[StepRange], step: int) -> bool:
    return any(first <= step < stop for first, stop in ranges)


class Walk:
    """The members of some rows of one scope, in the order in which they ran."""

    def __init__(self, recording: Store, rows: Iterable[int]) -> None:
        self._steps, self._scopes = recording.tables.steps, recording.tables.scopes
        self.rows = set(rows)
        self.ranges: list[StepRange] = sorted(
            (self._scopes.first.item(row), self._scopes.stop.item(row)) for row in self.rows
        )

    def at(self, step: int) -> Member:
        child, row = NONE, self._steps.scope.item(step)
        while row not in self.rows and row != NONE:
            child, row = row, self._scopes.parent.item(row)
        if child == NONE or row == NONE:
            return Member(step, step + 1, NONE)
        return Member(self._scopes.first.item(child), self._scopes.stop.item(child), child)

    def onward(self, step: int = 0) -> Iterator[Member]:
        """From the member that holds `step`, or else the next one."""
        start = bisect_right(self.ranges, step, key=lambda range_: range_[1])
        for first, stop in islice(self.ranges, start, None):
            step = max(step, first)
            while step < stop:
                member = self.at(step)
                yield member
                step = member.stop

    def before(self, step: int) -> Iterator[Member]:
        """The members that end by `step`, latest first."""
        for first, stop in reversed(self.ranges):
            step = min(step, stop)
            while step > first:
                member = self.at(step - 1)
                yield member
                step = member.first

    def window(self, focus: int, size: int) -> list[Member]:
        """All the members if there are at most `size`, or else that many around `focus`."""
        head = list(islice(self.onward(), size + 1))
        if len(head) <= size or not holds(self.ranges, focus):
            return head[:size]
        after = list(islice(self.onward(focus), size))
        room = max(size // 2, size - len(after))
        earlier = list(islice(self.before(after[0].first), room))
        return earlier[::-1] + after[: size - len(earlier)]

    def rolled(self, rows: Iterable[int], size: int, ends: bool) -> list[Member]:
        """A loop's iteration `rows`, and the steps that lead up to them or finish the loop.

        With `ends`, also the steps before the first iteration and after the last.
        """

        def steps(walk: Iterator[Member]) -> list[Member]:
            return list(islice(takewhile(lambda member: not self.is_iteration(member), walk), size))

        if not self.ranges:
            return []
        head, tail = steps(self.onward()), steps(self.before(self.ranges[-1][1]))
        kept = {*head, *tail} if ends else set()
        for row in rows:
            if self._scopes.parent.item(row) in self.rows:
                member = Member(self._scopes.first.item(row), self._scopes.stop.item(row), row)
                kept.update([member], steps(self.before(member.first)))
                if tail and tail[-1].first == member.stop:
                    kept.update(tail)
        return sorted(kept)

    def left_out(self, members: list[Member]) -> list[list[StepRange]]:
        """The steps before each of `members`, and after the last, that are in none of them."""
        bounds = zip(
            [0, *(member.stop for member in members)],
            [*(member.first for member in members), len(self._steps)],
            strict=True,
        )
        return [self._between(low, high) if low < high else [] for low, high in bounds]

    def is_iteration(self, member: Member) -> bool:
        return member.row != NONE and self._scopes.kind.item(member.row) == ScopeKind.ITERATION

    def _between(self, low: int, high: int) -> list[StepRange]:
        clipped = ((max(first, low), min(stop, high)) for first, stop in self.ranges)
        return [(first, stop) for first, stop in clipped if first < stop]
