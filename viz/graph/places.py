"""Which scope, pass and rows to draw."""

import numpy as np

from ...tracer.recording import NONE, Recording, ScopeFlag, ScopeKind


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
    scopes = recording.tables.scopes
    passes: set[int] = set()
    for row in recording.visits(scope).tolist():
        if is_backward(recording, row):
            passes.add(pass_around(recording, row))
        else:
            stop = scopes.first.searchsorted(scopes.stop[row])
            inside = np.flatnonzero(scopes.kind[row:stop] == ScopeKind.PASS.value)
            inside = inside + row
            # A reentrant checkpoint's pass is a part of the pass that it runs in.
            ended = np.maximum.accumulate(scopes.stop[inside])
            passes.update(
                inside[:1].tolist(), inside[1:][scopes.first[inside[1:]] >= ended[:-1]].tolist()
            )
    return sorted(passes - {NONE})


def choose_pass(recording: Recording, scope: int, step: int) -> int:
    """The pass that `scope` or `step` lies in, or else the next to reach the scope, or the last."""
    if is_backward(recording, scope):
        return pass_around(recording, scope)
    passes = passes_through(recording, scope)
    if step != NONE:
        around = pass_around(recording, recording.tables.steps.scope[step])
        if around in passes:
            return around
    stops = recording.tables.scopes.stop
    return next((row for row in passes if stops[row] > step), passes[-1] if passes else NONE)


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
