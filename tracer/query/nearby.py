"""What lies near a step: the next one of some kind, a loop, a loop's other iterations."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..store import NONE, Column, ScopeFlag, ScopeKind, Store
from ..store.rows import PYTHON_LOOPS
from .cache import cached
from .scanning import has_text
from .structure import enclosing

Direction = Literal[1, -1]
"""With time, or rewinding."""

_FIRST_WINDOW, _LARGEST_WINDOW = 256, 1 << 16
_CALLS = (ScopeKind.MODULE, ScopeKind.FUNCTION, ScopeKind.CONDITIONAL, ScopeKind.OPTIMIZER)
_CONTROL_FLOW = (ScopeKind.LOOP, ScopeKind.CONDITIONAL)


class Iterations(NamedTuple):
    """Sorted by number."""

    numbers: list[int]
    scopes: list[int]


def find_step(
    recording: Store, test: Callable[[int, int], ArrayLike], start: int, direction: Direction
) -> int | None:
    """The nearest step that passes, from `start` on. `test` judges the steps first..stop-1."""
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


def call_depths(recording: Store, first: int, stop: int) -> Column:
    """How many calls of modules, Functions and control-flow operators are open at each step."""
    scopes, rows = recording.tables.scopes, recording.tables.steps.scope[first:stop]
    depths = np.zeros(len(rows), int)
    while rows.any():
        by_python = has_text(recording, scopes.name[rows], PYTHON_LOOPS.__contains__)
        kinds = scopes.kind[rows]
        depths += np.isin(kinds, _CALLS) | ((kinds == ScopeKind.LOOP) & ~by_python)
        rows = np.maximum(scopes.parent[rows], 0)
    return depths


@cached
def starts_of(recording: Store, kind: ScopeKind) -> list[int]:
    """The first step of each scope of a kind that has any, in the forward and in the backward."""
    scopes = recording.tables.scopes
    return scopes.first[(scopes.kind == kind.value) & (scopes.first < scopes.stop)].tolist()


@cached
def iterations_beside(recording: Store, loop: int) -> Iterations:
    """A loop's iterations that hold steps: those of its forward, or of this one backward."""
    scopes, visits = recording.tables.scopes, recording.visits(loop)
    if recording.scope(loop).phase == "forward":
        visits = visits[~scopes.has(ScopeFlag.BACKWARD, visits)]
    else:
        # Autograd may leave a loop and come back to it within a pass.
        visits = visits[scopes.parent[visits] == scopes.parent[loop]]
    rows = np.concatenate([recording.children(visit) for visit in visits])
    rows = rows[
        (scopes.kind[rows] == ScopeKind.ITERATION) & (scopes.first[rows] < scopes.stop[rows])
    ]
    numbers, firsts = np.unique(scopes.index[rows], return_index=True)
    return Iterations(numbers.tolist(), rows[firsts].tolist())


def nearest_operator_call(recording: Store, step: int) -> int:
    """The innermost control-flow operator around a step that has graphs, or else any around it, or
    else the one that begins nearest; -1 if the run has none."""
    calls = {s: recording.operator_call(s) for s in enclosing(recording, step, *_CONTROL_FLOW)}
    around = [(call.graphs != NONE, scope) for scope, call in calls.items() if call]
    if around:
        return max(around)[1]
    rows = _operator_calls(recording)
    distances = np.abs(recording.tables.scopes.first[rows] - step)
    return int(rows[distances.argmin()]) if len(rows) else NONE


@cached
def _operator_calls(recording: Store) -> Column:
    scopes = recording.tables.scopes
    return np.flatnonzero(np.isin(scopes.kind, _CONTROL_FLOW) & (scopes.detail != NONE))
