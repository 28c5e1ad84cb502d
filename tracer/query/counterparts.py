"""Finds "the same step" in another iteration, or in another run of an edited script."""

from typing import NamedTuple

import numpy as np

from ..store import NONE, Column, ScopeKind, Store, decode_stack
from .code import source_line
from .scanning import has_text


class _Siblings(NamedTuple):
    """Steps or scopes that do the same thing, told apart by their code and then by their order."""

    recording: Store
    ids: Column
    stacks: Column

    def at(self, code: tuple[str, int]) -> Column:
        recording = self.recording
        return self.ids[has_text(recording, self.stacks, lambda s: _code(recording, s) == code)]


def counterpart(old: Store, step: int, old_root: int, new: Store, new_root: int) -> int:
    """The step below `new_root` that stands where `step` does below `old_root`.

    Where there is none, it is the start of the innermost scope that both have.
    """
    path, scope, found = old.path(old.scope_of(step)), new_root, NONE
    for wanted in path[path.index(old_root) + 1 :]:
        before = _scopes_like(old, wanted, old, old.scope(wanted).parent)
        inner = _pick(wanted, before, _scopes_like(old, wanted, new, scope))
        if inner == NONE:
            break
        scope = inner
    else:
        op = old.op(step)
        found = _pick(step, _steps_of(old, path[-1], op), _steps_of(new, scope, op))
    return found if found != NONE else min(new.scope(scope).first, len(new) - 1)


def _code(recording: Store, stack: str) -> tuple[str, int]:
    """A line's text and the column, which stay when an edit moves the line."""
    for site in decode_stack(stack):
        return source_line(recording, site), site.column
    return "", NONE


def _pick(wanted: int, old: _Siblings, new: _Siblings) -> int:
    code = _code(old.recording, old.recording.text(old.stacks[old.ids == wanted][0]))
    before, after = old.at(code), new.at(code)
    if not len(after):
        before, after = old.ids, new.ids
    if not len(after):
        return NONE
    return int(after[min(int(before.searchsorted(wanted)), len(after) - 1)])


def _steps_of(recording: Store, scope: int, op: str) -> _Siblings:
    steps, row = recording.tables.steps, recording.scope(scope)
    ids = row.first + np.flatnonzero(steps.scope[row.first : row.stop] == scope)
    ids = ids[has_text(recording, steps.op[ids], op.__eq__)]
    return _Siblings(recording, ids, steps.stack[ids])


def _scopes_like(old: Store, wanted: int, recording: Store, parent: int) -> _Siblings:
    model = old.scope(wanted)
    scopes, steps = recording.tables.scopes, recording.tables.steps
    ids = recording.children(parent)
    ids = ids[scopes.kind[ids] == model.kind]
    if model.kind == ScopeKind.ITERATION and len(ids):
        distances = np.abs(scopes.index[ids] - model.index)
        ids = ids[distances == distances.min()]
    ids = ids[has_text(recording, scopes.name[ids], model.name.__eq__)]
    if model.origin == NONE:
        return _Siblings(recording, ids, scopes.stack[ids])
    ids = ids[scopes.origin[ids] != NONE]
    ids = ids[has_text(recording, steps.op[scopes.origin[ids]], old.op(model.origin).__eq__)]
    return _Siblings(recording, ids, steps.stack[scopes.origin[ids]])
