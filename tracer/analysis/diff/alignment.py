"""Pairs the forward steps, loops, branches and backward passes of two runs.

Loops and conditionals are paired first and their contents within them, so a longer loop shifts
nothing after it. Modules and functions are looked through: code may move into one.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import islice
from operator import itemgetter
from typing import Literal, NamedTuple

import numpy as np

from ... import query
from ...store import NONE, Column, Event, ScopeFlag, ScopeKind, StepFlag, Store

_STRUCTURE = {
    ScopeKind.LOOP,
    ScopeKind.ITERATION,
    ScopeKind.CONDITIONAL,
    ScopeKind.BRANCH,
    ScopeKind.PASS,
}

Item = int
"""A step, or `~scope` for a scope."""
Keys = tuple[Callable[[Item], Hashable], Callable[[Item], Hashable]]
Pairs = list[tuple[Item | None, Item | None]]


class Match(NamedTuple):
    kind: Literal["step", "branch", "loop", "pass"]
    """A loop comes after its contents. A pass may have NONE for a partner."""
    a: int
    b: int


def align(a: Store, b: Store) -> Iterator[Match]:
    """In the order in which they ran."""
    left, right = _Outline(a), _Outline(b)
    tiers: list[Keys] = [
        (left.by_line, right.by_line),
        (left.by_value, right.by_value),
        (left.by_kind, right.by_kind),
    ]
    pending: list[Match | tuple[Item | None, Item | None]] = [(~0, ~0)]
    while pending:
        entry = pending.pop()
        if isinstance(entry, Match):
            yield entry
            continue
        x, y = entry
        if x is None or y is None:
            if left.is_pass(x) or right.is_pass(y):
                yield Match("pass", NONE if x is None else ~x, NONE if y is None else ~y)
        elif x >= 0:
            yield Match("step", x, y)
        elif left.is_pass(x):
            yield Match("pass", ~x, ~y)
        else:
            kind = left.kinds[~x]
            if kind == ScopeKind.LOOP and ~x in left.last_visits:
                pending.append(Match("loop", ~x, ~y))
            if kind == ScopeKind.BRANCH:
                yield Match("branch", ~x, ~y)
                if left.indices[~x] != right.indices[~y]:
                    continue
            pairs = _pair(left.items[~x], right.items[~y], tiers)
            pending.extend(reversed(_with_dead_ends(pairs, left, right)))


def forward_steps(recording: Store) -> Column:
    """Those that can be paired: what the script ran, without the recorder's own notes."""
    steps = query.arrays_of(recording).steps
    notes = steps.of({Event.DROPPED, Event.REFRESH, Event.RAISE})
    return np.flatnonzero(~steps.has(StepFlag.BACKWARD) & ~notes)


def _pair(xs: Sequence[Item], ys: Sequence[Item], tiers: list[Keys]) -> Pairs:
    """Pairs by the first kind of key, and what lies between those pairs by the next."""
    if not (tiers and xs and ys):
        return [*((x, None) for x in xs), *((None, y) for y in ys)]
    key_of_x, key_of_y = tiers[0]
    pairs: Pairs = []
    i = j = 0
    for next_i, next_j in common_keys(list(map(key_of_x, xs)), list(map(key_of_y, ys))):
        if next_i > i or next_j > j:
            pairs += _pair(xs[i:next_i], ys[j:next_j], tiers[1:])
        pairs.append((xs[next_i], ys[next_j]))
        i, j = next_i + 1, next_j + 1
    return pairs + _pair(xs[i:], ys[j:], tiers[1:])


def common_keys(xs: Sequence[Hashable], ys: Sequence[Hashable]) -> Iterator[tuple[int, int]]:
    """Rising pairs of positions with equal keys, each the nearest after the one before.

    Each search looks only at keys that it then skips, so this is linear; difflib can be quadratic.
    """
    i = j = reach = 0
    seen_x: dict[Hashable, int] = {}
    seen_y: dict[Hashable, int] = {}
    while i < len(xs) and j < len(ys) and (i + reach < len(xs) or j + reach < len(ys)):
        found = []
        for keys, start, seen in ((xs, i, seen_x), (ys, j, seen_y)):
            if start + reach < len(keys):
                key = keys[start + reach]
                seen.setdefault(key, start + reach)
                if key in seen_x and key in seen_y:
                    found.append((seen_x[key], seen_y[key]))
        reach += 1
        if found:
            nearest = min(found, key=sum)
            yield nearest
            i, j, reach = nearest[0] + 1, nearest[1] + 1, 0
            seen_x, seen_y = {}, {}


def _with_dead_ends(pairs: Pairs, left: "_Outline", right: "_Outline") -> Pairs:
    """Pairs an operator with its replacement where no later step would show the difference."""
    result: Pairs = []
    last_x = last_y = None
    for x, y in [*pairs, (None, None)]:
        if (x is None) == (y is None):
            if left.is_dead_end(last_x) and right.is_dead_end(last_y):
                result.append((last_x, last_y))
            last_x = last_y = None
        elif y is None:
            last_x = x
        else:
            last_y = y
        result.append((x, y))
    return result[:-1]


class _Outline:
    """What each loop, iteration and branch directly holds, and the keys to pair these by."""

    def __init__(self, recording: Store) -> None:
        steps, operands, values, scopes = query.arrays_of(recording)
        self._recording, self._steps, self._scopes = recording, steps, scopes
        self.kinds: list[int] = scopes.kind.tolist()
        self.indices: list[int] = scopes.index.tolist()
        self.items = self._collect_items()
        self._texts: dict[int, str] = {}
        forward = np.flatnonzero(~scopes.has(ScopeFlag.BACKWARD))
        # A generator's loop comes back as another row at each resumption.
        by_original = dict(zip(scopes.original[forward].tolist(), forward.tolist(), strict=True))
        self.last_visits = set(by_original.values())
        # A step goes by its first output: by its norm, and by whether any step reads it.
        makers, made = (c[operands.is_output][::-1] for c in (operands.step, operands.value))
        self._norms, self._is_read = np.zeros(len(steps)), np.ones(len(steps), bool)
        self._norms[makers] = np.nan_to_num(values.norm[made], nan=-1)
        self._is_read[makers] = np.isin(made, operands.value[operands.is_input])

    def by_line(self, item: Item) -> Hashable:
        if item < 0 and self.kinds[~item] == ScopeKind.ITERATION:
            return self.by_kind(item), ""
        line = self._steps.line.item(item) if item >= 0 else self._scopes.stack.item(~item)
        if line not in self._texts:
            recording = self._recording
            site = query.site_of(recording, item) if item >= 0 else recording.scope(~item).site
            self._texts[line] = "".join(query.source_line(recording, site).split())
        return self.by_kind(item), self._texts[line]

    def by_value(self, item: Item) -> Hashable:
        return self.by_kind(item), self._norms.item(item) if item >= 0 else None

    def by_kind(self, item: Item) -> Hashable:
        if item >= 0:
            return self._recording.op(item)
        kind = self.kinds[~item]
        return kind, self.indices[~item] if kind == ScopeKind.ITERATION else None

    def is_pass(self, item: Item | None) -> bool:
        return item is not None and item < 0 and self.kinds[~item] == ScopeKind.PASS

    def is_dead_end(self, item: Item | None) -> bool:
        return item is not None and item >= 0 and not self._is_read[item]

    def _collect_items(self) -> dict[int, list[Item]]:
        steps, scopes = self._steps, self._scopes
        placed: list[tuple[int, int, Item]] = []
        holders = [0] * len(scopes)
        rows = zip(self.kinds, scopes.parent.tolist(), scopes.first.tolist(), strict=True)
        for scope, (kind, parent, first) in islice(enumerate(rows), 1, None):
            holders[scope] = outer = holders[parent]
            if kind in _STRUCTURE and self.kinds[outer] != ScopeKind.PASS:
                holders[scope] = scope
                placed.append((first, outer, ~scope))
        forward = forward_steps(self._recording).tolist()
        placed += [(step, holders[steps.scope.item(step)], step) for step in forward]
        items: defaultdict[int, list[Item]] = defaultdict(list)
        for _, holder, item in sorted(placed, key=itemgetter(0)):
            items[holder].append(item)
        return items
