"""Which backward pass, and the way between a forward step and its backward."""

import numpy as np

from ..store import NONE, Column, ScopeFlag, ScopeKind, StepFlag, Store
from .cache import cached
from .structure import enclosing, scopes_of_kind
from .training import training_step_of


@cached
def passes(recording: Store) -> Column:
    """The backward passes that no other holds, in order. A reentrant checkpoint's is held."""
    scopes, rows = recording.tables.scopes, scopes_of_kind(recording, ScopeKind.PASS)
    return rows[~scopes.has(ScopeFlag.BACKWARD, scopes.parent[rows])]


def passes_at(recording: Store, steps: Column) -> Column:
    """For each of some backward steps, the outermost pass that holds it."""
    rows = passes(recording)
    return rows[recording.tables.scopes.first[rows].searchsorted(steps, "right") - 1]


def passes_around(recording: Store, scope: int) -> list[int]:
    """The passes that hold a scope, itself too, outermost first."""
    return [row for row in recording.path(scope) if recording.kind(row) == ScopeKind.PASS]


def pass_of(recording: Store, scope: int) -> int:
    """The innermost pass that holds a scope, or else -1."""
    return next(reversed(passes_around(recording, scope)), NONE)


def passes_through(recording: Store, scope: int) -> list[int]:
    """The passes that ran a scope's backward or were called inside it, in order."""
    return _passes_through(recording, recording.scope(scope).original).tolist()


@cached
def _passes_through(recording: Store, scope: int) -> Column:
    scopes, outermost = recording.tables.scopes, passes(recording)
    found: list[Column] = []
    for visit in map(recording.scope, recording.visits(scope).tolist()):
        if visit.phase == "backward":
            found.append(np.array([pass_of(recording, visit.id)]))
        else:
            later = outermost[outermost.searchsorted(visit.id) :]
            found.append(later[: scopes.first[later].searchsorted(visit.stop)])
    return np.unique(np.concatenate(found))


def pass_for(recording: Store, step: int, scope: int = 0) -> int:
    """Of the passes through a scope, the one to show at a step; -1 if there is none.

    That is the pass that is running. Else it is the next, unless only an earlier one belongs to the
    step's own training step, as in its update. After the last pass, it is the last.
    """
    if recording.scope(scope).phase == "backward":
        return pass_of(recording, scope)
    rows = _passes_through(recording, recording.scope(scope).original)
    if not len(rows):
        return NONE
    if 0 <= step < len(recording):
        for running in reversed(passes_around(recording, recording.scope_of(step))):
            if running in rows:
                return running
    scopes, training = recording.tables.scopes, training_step_of(recording, step)
    later = int(scopes.stop[rows].searchsorted(step, "right"))
    before, after = int(rows[max(later - 1, 0)]), int(rows[min(later, len(rows) - 1)])
    if training and scopes.first[after] >= training.stop and scopes.first[before] >= training.first:
        return before
    return after


def forward_of(recording: Store, step: int) -> int:
    """The step whose backward this is part of, or the first of a custom Function's forward.

    It is -1 for a sum of gradients, which belongs to no one operator.
    """
    origin = recording.tables.steps.origin.item(step)
    if origin != NONE or recording.has(step, StepFlag.ACCUMULATES):
        return origin
    for visit in map(recording.scope, enclosing(recording, step, ScopeKind.FUNCTION)):
        forward = recording.scope(visit.original)
        if visit.phase == "backward" and forward.id != visit.id and forward.first < forward.stop:
            return forward.first
    return NONE


def operator_of(recording: Store, step: int) -> int:
    """The forward operator that answers for a step, also through a second derivative.

    What a custom Function's backward runs is the user's own code, and answers for itself.
    """
    while (origin := recording.tables.steps.origin.item(step)) != NONE:
        step = origin
    return step


def nodes_of(recording: Store, pass_: int) -> dict[int, int]:
    """`backwards_of` for all that one pass differentiated: the scope, by its forward step."""
    scopes = recording.tables.scopes
    rows = np.arange(pass_ + 1, recording.after(pass_))
    originals = scopes.original[rows]
    is_function = (scopes.kind[rows] == ScopeKind.FUNCTION.value) & (originals != rows)
    is_function &= scopes.first[originals] < scopes.stop[originals]
    steps = np.where(is_function, scopes.first[originals], scopes.origin[rows])
    return dict(zip(steps[steps != NONE].tolist(), rows[steps != NONE].tolist(), strict=True))


def backwards_of(recording: Store, step: int, pass_: int = NONE) -> list[int]:
    """The scopes that differentiate a step, or the custom Function around it: one in each pass."""
    rows = recording.backward_scopes(step).tolist()
    for function in [] if rows else enclosing(recording, step, ScopeKind.FUNCTION)[:1]:
        if recording.scope(function).original == function:
            rows = recording.visits(function)[1:].tolist()
    ran = [scope for scope in map(recording.scope, rows) if scope.first < scope.stop]
    return [s.id for s in ran if pass_ == NONE or pass_ in passes_around(recording, s.id)]


def mirror(recording: Store, step: int, pass_: int = NONE) -> int:
    """A backward step's forward, or the first step of a forward step's backward; else -1."""
    if recording.has(step, StepFlag.BACKWARD) and not recording.has(step, StepFlag.RECOMPUTED):
        return forward_of(recording, step)
    return next((recording.scope(s).first for s in backwards_of(recording, step, pass_)), NONE)


def recomputed(recording: Store, values: Column) -> Column:
    """For each value, whether a checkpoint's second run made it."""
    steps = recording.tables.values.producer[values]
    return recording.tables.steps.has(StepFlag.RECOMPUTED, steps) & (steps != NONE)


def is_forward_work(recording: Store, step: int) -> bool:
    """A checkpoint's recomputation is too, though it runs inside a backward pass."""
    return not recording.has(step, StepFlag.BACKWARD) or recording.has(step, StepFlag.RECOMPUTED)
