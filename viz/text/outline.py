"""A run's loops and branches as plain data: what `gradwalk show --json` prints."""

from typing import Any

import numpy as np

from ...tracer import query
from ...tracer.recording import Recording
from ...tracer.store import NONE, Scope, ScopeKind


def outline_data(recording: Recording) -> dict[str, Any]:
    run, summary = recording.run, recording.tables.training_steps
    columns = summary.number, summary.loss, summary.gradient_norm, summary.scope
    rows = zip(*(column.tolist() for column in columns), strict=True)
    return {
        "steps": len(recording),
        "exit_code": run.ending.exit_code,
        "loops": [_loop(recording, row) for row in executions(recording, ScopeKind.LOOP)],
        "branches": [
            _branch(recording, row) for row in executions(recording, ScopeKind.CONDITIONAL)
        ],
        "ending": {
            "kind": run.ending.kind,
            "error_type": run.ending.error_type or None,
            "message": run.ending.message or None,
            "step": None if run.ending.step == NONE else run.ending.step,
        },
        "training_steps": [
            {"number": number, "loss": loss, "gradient_norm": norm, "kept": scope != NONE}
            for number, loss, norm, scope in rows
        ],
        "notices": run.notices,
    }


def executions(recording: Recording, *kinds: ScopeKind) -> list[int]:
    """The first row of each scope of these kinds, in the order in which they started."""
    scopes = recording.tables.scopes
    first = scopes.original == np.arange(len(scopes))
    return np.flatnonzero(first & np.isin(scopes.kind, [kind.value for kind in kinds])).tolist()


def trip_count(recording: Recording, loop: int) -> int:
    """A generator's loop may have gone on in a later row."""
    return max(0, int(recording.tables.scopes.index[recording.visits(loop)].max()))


def taken(recording: Recording, conditional: int) -> bool | int | None:
    """The predicate, or switch's index. None if the call failed before it chose."""
    scopes = recording.tables.scopes
    for row in recording.children(conditional).tolist():
        if scopes.kind[row] == ScopeKind.BRANCH:
            index = int(scopes.index[row])
            return index if recording.text(scopes.name[conditional]) == "switch" else bool(index)
    return None


def _loop(recording: Recording, row: int) -> dict[str, Any]:
    carries = query.carries(recording, row)
    return {
        **_execution(recording, recording.scope(row)),
        "iterations": trip_count(recording, row),
        "carries": [{"name": carry.name, "grad_norms": carry.grad_norms} for carry in carries],
    }


def _branch(recording: Recording, row: int) -> dict[str, Any]:
    return {**_execution(recording, recording.scope(row)), "taken": taken(recording, row)}


def _execution(recording: Recording, scope: Scope) -> dict[str, Any]:
    calls = map(recording.operator_call, reversed(recording.path(scope.id)))
    # A Python loop in an operator's body is differentiated along with that body.
    call = next(filter(None, calls), None)
    return {
        "kind": scope.name,
        "file": scope.site.file if scope.site else None,
        "line": scope.site.line if scope.site else None,
        "within": [iteration._asdict() for iteration in recording.within(scope.id)],
        "step": scope.first,
        "differentiated_by": call.differentiated_by if call else "autograd",
        "reason": (call.reason or None) if call else None,
    }
