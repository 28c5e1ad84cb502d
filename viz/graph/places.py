"""Which scope, pass and rows to draw."""

import numpy as np

from ...tracer.recording import Recording
from ...tracer.store import NONE, Column, ScopeFlag, ScopeKind


def scope_for(recording: Recording, step: int) -> int:
    """The scope to draw for a step: the innermost iteration around it, or else the run."""
    if not 0 <= step < len(recording):
        return 0
    scopes = recording.tables.scopes
    for row in reversed(recording.path(recording.tables.steps.scope[step])):
        if scopes.kind[row] == ScopeKind.ITERATION:
            return int(scopes.original[row])
    return 0


def pass_around(recording: Recording, row: int) -> int:
    """The innermost pass that holds a row, itself too."""
    kinds = recording.tables.scopes.kind
    return next((r for r in reversed(recording.path(row)) if kinds[r] == ScopeKind.PASS), NONE)


def is_backward(recording: Recording, row: int) -> bool:
    scopes = recording.tables.scopes
    return scopes.kind[row] == ScopeKind.PASS or bool(scopes.flags[row] & ScopeFlag.BACKWARD.value)


def passes_through(recording: Recording, scope: int) -> list[int]:
    """The rows of the passes that ran a scope's backward or were called inside it, in order."""
    return _passes(recording, scope).tolist()


def choose_pass(recording: Recording, scope: int, step: int) -> int:
    """The pass that `scope` or `step` lies in, or else the next to reach the scope, or the last."""
    if is_backward(recording, scope):
        return pass_around(recording, scope)
    passes = _passes(recording, scope)
    if 0 <= step < len(recording):
        around = pass_around(recording, recording.tables.steps.scope[step])
        if around in passes:
            return around
    later = passes[recording.tables.scopes.stop[passes] > step]
    return int(later[0] if len(later) else passes[-1] if len(passes) else NONE)


def _passes(recording: Recording, scope: int) -> Column:
    scopes = recording.tables.scopes
    found: list[Column] = []
    for row in recording.visits(scope).tolist():
        if is_backward(recording, row):
            found.append(np.array([pass_around(recording, row)]))
            continue
        stop = scopes.first.searchsorted(scopes.stop[row])
        inside = row + np.flatnonzero(scopes.kind[row:stop] == ScopeKind.PASS.value)
        # A reentrant checkpoint's pass is a part of the pass that it runs in.
        ended = np.maximum.accumulate(scopes.stop[inside])
        found += [inside[:1], inside[1:][scopes.first[inside[1:]] >= ended[:-1]]]
    passes = np.sort(np.concatenate(found))
    return passes[np.diff(passes, prepend=NONE) > 0]


def mirror(recording: Recording, step: int, pass_: int) -> int:
    """A backward step's origin, or the first step of a forward step's backward in a pass."""
    steps, scopes = recording.tables.steps, recording.tables.scopes
    row = steps.scope[step]
    if is_backward(recording, row):
        origin = max(steps.origin[step], scopes.origin[row])
        if origin == NONE and scopes.original[row] != row:
            origin = scopes.first[scopes.original[row]]
        return int(origin)
    if pass_ == NONE:
        return NONE
    firsts = scopes.first[recording.backward_scopes(step)].tolist()
    return next((s for s in firsts if scopes.first[pass_] <= s < scopes.stop[pass_]), NONE)
