"""Works out what a file of format 1 does not hold, as well as its steps and scopes allow."""

import numpy as np

from ..store import Store
from ..tables import NONE, Column, ScopeKind, StepFlag

ABSENT = frozenset(f"training_steps/{name}.npy" for name in ("first", "stop", "updates"))


def migrate(recording: Store) -> None:
    _bound_training_steps(recording)
    _count_updates(recording)


def _bound_training_steps(recording: Store) -> None:
    """By the recorder's rule. A dropped training step is empty, and lies before the next."""
    table, scopes = recording.tables.training_steps, recording.tables.scopes
    flags = recording.tables.steps.flags
    differentiable = np.flatnonzero(flags & StepFlag.DIFFERENTIABLE.value)
    update_stops = np.sort(scopes.stop[scopes.kind == ScopeKind.OPTIMIZER])
    kept = np.flatnonzero(table.scope != NONE).tolist()
    passes = table.scope[kept].tolist()
    ends = {}
    for row, pass_, following in zip(kept, passes, [*passes[1:], NONE], strict=False):
        after = int(scopes.stop[pass_])
        limit = len(recording) if following == NONE else int(scopes.first[following])
        end = _next_iteration(recording, pass_)
        if end == NONE or end > limit:
            updated = max([after, *_between(update_stops, after, limit + 1)[-1:].tolist()])
            forward = _between(differentiable, updated, limit)
            end = int(forward[0]) if len(forward) and following != NONE else limit
        ends[row] = end
    start = 0
    for row in range(len(table)):
        table.first[row] = start
        table.stop[row] = start = max(ends.get(row, start), start)


def _next_iteration(recording: Store, pass_: int) -> int:
    """The first step of the next iteration of a loop around a pass."""
    scopes = recording.tables.scopes
    for row in reversed(recording.path(pass_)):
        if scopes.kind[row] == ScopeKind.ITERATION:
            siblings = recording.children(int(scopes.parent[row]))
            for later in siblings[siblings.searchsorted(row) + 1 :][:1]:
                return int(scopes.first[later])
    return NONE


def _count_updates(recording: Store) -> None:
    """Unknown from the first training step on that follows one that is missing."""
    table, scopes = recording.tables.training_steps, recording.tables.scopes
    whole = np.logical_and.accumulate(
        (table.scope != NONE) & (table.number == np.arange(len(table)))
    )
    known_until = table.stop[whole].max(initial=0) if not whole.all() else len(recording)
    rows = np.flatnonzero(scopes.kind == ScopeKind.OPTIMIZER)
    is_outermost = scopes.kind[scopes.parent[rows]] != ScopeKind.OPTIMIZER
    numbers = is_outermost.cumsum() - 1
    scopes.index = scopes.index.copy()  # The file's own columns are read-only.
    scopes.index[rows] = np.where(scopes.stop[rows] <= known_until, numbers, NONE)
    ended = scopes.stop[rows[is_outermost]].searchsorted(scopes.first[table.scope], "right")
    table.updates[:] = np.where(whole, ended, NONE)


def _between(steps: Column, first: int, stop: int) -> Column:
    return steps[steps.searchsorted(first) : steps.searchsorted(stop)]
