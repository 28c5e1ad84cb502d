"""Finds "the same step" in another iteration, or in another run of an edited script."""

from typing import NamedTuple

import numpy as np

from ...tracer.query import source_lines
from ...tracer.recording import Recording
from ...tracer.store import NONE, Column, ScopeKind, decode_stack
from .scanning import has_text, own_steps


class _Candidates(NamedTuple):
    """Sibling steps or scopes that do the same thing, told apart by place and then by order."""

    recording: Recording
    ids: Column
    stacks: Column

    def at(self, code: tuple[str, int]) -> Column:
        recording = self.recording
        return self.ids[has_text(recording, self.stacks, lambda s: _code(recording, s) == code)]


def counterpart(old: Recording, step: int, old_root: int, new: Recording, new_root: int) -> int:
    """The step below `new_root` that stands where `step` does below `old_root`.

    Where there is none, it is the start of the innermost scope that both have.
    """
    path = old.path(old.tables.steps.scope[step])
    scope = new_root
    for wanted in path[path.index(old_root) + 1 :]:
        found = _pick(
            wanted,
            _scopes_like(old, wanted, old, int(old.tables.scopes.parent[wanted])),
            _scopes_like(old, wanted, new, scope),
        )
        if found == NONE:
            return _start(new, scope)
        scope = found
    op = old.text(old.tables.steps.op[step])
    found = _pick(step, _steps_of(old, path[-1], op), _steps_of(new, scope, op))
    return found if found != NONE else _start(new, scope)


def _start(recording: Recording, scope: int) -> int:
    return min(int(recording.tables.scopes.first[scope]), len(recording) - 1)


def _code(recording: Recording, stack: str) -> tuple[str, int]:
    """A place by its line's text, which stays when an edit moves the line."""
    sites = decode_stack(stack)
    if not sites:
        return "", -1
    return "".join(
        source_lines(recording, sites[0].file)[sites[0].line - 1 : sites[0].line]
    ), sites[0].column


def _pick(wanted: int, old: _Candidates, new: _Candidates) -> int:
    code = _code(old.recording, old.recording.text(old.stacks[old.ids == wanted][0]))
    before, after = old.at(code), new.at(code)
    if not len(after):
        before, after = old.ids, new.ids
    if not len(after):
        return NONE
    return int(after[min(int(before.searchsorted(wanted)), len(after) - 1)])


def _steps_of(recording: Recording, scope: int, op: str) -> _Candidates:
    steps = recording.tables.steps
    ids = own_steps(recording, scope)
    ids = ids[has_text(recording, steps.op[ids], op.__eq__)]
    return _Candidates(recording, ids, steps.stack[ids])


def _scopes_like(old: Recording, wanted: int, recording: Recording, parent: int) -> _Candidates:
    model = old.scope(wanted)
    scopes, steps = recording.tables.scopes, recording.tables.steps
    ids = recording.children(parent)
    ids = ids[scopes.kind[ids] == model.kind]
    if model.kind == ScopeKind.ITERATION and len(ids):
        distances = np.abs(scopes.index[ids] - model.index)
        ids = ids[distances == distances.min()]
    ids = ids[has_text(recording, scopes.name[ids], model.name.__eq__)]
    if model.origin == NONE:
        return _Candidates(recording, ids, scopes.stack[ids])
    ids = ids[scopes.origin[ids] != NONE]
    op = old.text(old.tables.steps.op[model.origin])
    ids = ids[has_text(recording, steps.op[scopes.origin[ids]], op.__eq__)]
    return _Candidates(recording, ids, steps.stack[scopes.origin[ids]])
