"""Searches over a recording's columns, a window of steps at a time."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from ...tracer.recording import Recording
from ...tracer.store import NONE, Column, ScopeKind, rows_of

Direction = Literal[1, -1]
"""With time, or rewinding."""
StepTest = Callable[[int, int], Column]
"""Tells which of the steps first..stop-1 qualify."""
ScopeTest = Callable[[Column], Column]

_FIRST_WINDOW = 256
_LARGEST_WINDOW = 1 << 16


class Stuck(Exception):
    """A move that cannot be made, or text that cannot be understood. It reads as a sentence."""


def find_step(recording: Recording, test: StepTest, start: int, direction: Direction) -> int | None:
    """The nearest step that qualifies, from `start` on. The cost follows the distance."""
    window = _FIRST_WINDOW
    while 0 <= start < len(recording):
        if direction == 1:
            first, stop = start, min(start + window, len(recording))
        else:
            first, stop = max(start + 1 - window, 0), start + 1
        hits = np.flatnonzero(test(first, stop))
        if len(hits):
            return first + int(hits[0 if direction == 1 else -1])
        start += direction * (stop - first)
        window = min(window * 2, _LARGEST_WINDOW)
    return None


def enclosing(recording: Recording, scopes: Column, test: ScopeTest) -> Column:
    """For each scope, the innermost one around it (or itself) that passes, or else -1."""
    found = scopes.copy()
    searching = np.flatnonzero(found != NONE)
    while len(searching):
        searching = searching[~test(found[searching])]
        found[searching] = recording.tables.scopes.parent[found[searching]]
        searching = searching[found[searching] != NONE]
    return found


def scopes_around(recording: Recording, step: int, *kinds: ScopeKind) -> list[int]:
    """The scopes of these kinds that hold a step, outermost first."""
    path = recording.path(recording.tables.steps.scope[step])
    return [scope for scope in path if recording.tables.scopes.kind[scope] in kinds]


def own_steps(recording: Recording, scope: int) -> Column:
    """The steps of a scope that lie in none of its children."""
    tables = recording.tables
    first, stop = tables.scopes.first[scope], tables.scopes.stop[scope]
    return first + np.flatnonzero(tables.steps.scope[first:stop] == scope)


def operand_rows(recording: Recording, first: int, stop: int, flag: int) -> Column:
    """The rows of the operands of some steps that carry a flag."""
    operands = recording.tables.operands
    rows = rows_of(operands.step, first, stop)
    return rows.start + np.flatnonzero(operands.flags[rows] & int(flag))


def text_ids(recording: Recording, ids: Column, test: Callable[[str], bool]) -> Column:
    """The distinct texts among `ids` that pass."""
    distinct = np.unique(ids).tolist()
    return np.array([id_ for id_ in distinct if test(recording.text(id_))], np.int32)


def has_text(recording: Recording, ids: Column, test: Callable[[str], bool]) -> Column:
    return np.isin(ids, text_ids(recording, ids, test))
