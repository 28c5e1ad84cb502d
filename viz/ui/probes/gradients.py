"""Pairs values with their gradients."""

from typing import NamedTuple

import numpy as np

from ....tracer.recording import Recording
from ....tracer.store import (
    NONE,
    Column,
    OperandFlag,
    Role,
    ScopeKind,
    StepFlag,
    ValueFlag,
    rows_of,
)
from ...cursor.scanning import operand_rows, scopes_around


class Parameter(NamedTuple):
    value: int
    gradient: int
    """-1 if the pass gave it none, or gave it only `shares` that nothing added up."""
    shares: int
    step: int


def pass_at_hand(recording: Recording, step: int) -> int:
    """The outermost pass around a step; in an optimizer the last, elsewhere the next to run."""
    around = scopes_around(recording, step, ScopeKind.PASS)
    if around:
        return around[0]
    scopes = recording.tables.scopes
    passes = np.flatnonzero(scopes.kind == ScopeKind.PASS)
    if not len(passes):
        return NONE
    index = int(scopes.first[passes].searchsorted(step, "right"))
    if scopes_around(recording, step, ScopeKind.OPTIMIZER):
        index -= 1
    row = int(passes[min(max(index, 0), len(passes) - 1)])
    return next(r for r in recording.path(row) if scopes.kind[r] == ScopeKind.PASS)


def parameters(recording: Recording, pass_: int) -> list[Parameter]:
    """The leaves that a pass reached, and those that its forward read but it did not reach."""
    tables = recording.tables
    ports, scopes, operands = tables.ports, tables.scopes, tables.operands
    first, stop = int(scopes.first[pass_]), int(scopes.stop[pass_])
    span = rows_of(ports.scope, pass_, int(scopes.first.searchsorted(scopes.stop[pass_])))
    rows = np.arange(span.start, span.stop)
    rows = rows[(ports.primal[rows] != NONE) & _is_leaf(recording, ports.primal[rows])]
    rows = rows[scopes.kind[ports.scope[rows]] != ScopeKind.ITERATION]

    earlier = scopes.stop[(scopes.kind == ScopeKind.PASS) & (scopes.stop <= first)]
    reads = operand_rows(recording, int(earlier.max(initial=0)), first, OperandFlag.REQUIRES_GRAD)
    tracked = tables.steps.flags[operands.step[reads]] & StepFlag.GRAD_ENABLED.value != 0
    reads = reads[tracked & _is_leaf(recording, operands.value[reads])]
    leaves, firsts = np.unique(operands.value[reads], return_index=True)
    found = {
        int(leaf): Parameter(int(leaf), NONE, 0, int(step))
        for leaf, step in zip(leaves, operands.step[reads[firsts]], strict=True)
    }
    for leaf in np.unique(ports.primal[rows]).tolist():
        own = rows[ports.primal[rows] == leaf]
        whole = own[ports.role[own] == Role.RECEIVED]
        chosen = whole if len(whole) else own
        gradient = int(ports.value[chosen[0]]) if len(chosen) == 1 else NONE
        step = min(int(scopes.first[ports.scope[chosen[-1]]]), stop - 1)
        found[leaf] = Parameter(leaf, gradient, len(chosen), step)
    return [found[leaf] for leaf in sorted(found)]


def _is_leaf(recording: Recording, values: Column) -> Column:
    return recording.tables.values.flags[values] & ValueFlag.LEAF.value != 0
