"""A run's loops and branches as plain data: what `gradwalk show --json` prints."""

from typing import Any

from ...tracer import query
from ...tracer.recording import Recording
from ...tracer.store import NONE, Scope, ScopeKind


def outline_data(recording: Recording) -> dict[str, Any]:
    run, loops = recording.run, query.scopes_of_kind(recording, ScopeKind.LOOP)
    conditionals = query.scopes_of_kind(recording, ScopeKind.CONDITIONAL)
    return {
        "steps": len(recording),
        "exit_code": run.ending.exit_code,
        "loops": [_loop(recording, row) for row in loops.tolist()],
        "branches": [_branch(recording, row) for row in conditionals.tolist()],
        "ending": {
            "kind": run.ending.kind,
            "error_type": run.ending.error_type or None,
            "message": run.ending.message or None,
            "step": None if run.ending.step == NONE else run.ending.step,
        },
        "training_steps": [
            {
                "number": training.number,
                "loss": training.loss,
                "gradient_norm": training.gradient_norm,
                "kept": training.pass_ != NONE,
            }
            for training in query.training_steps(recording)
        ],
        "notices": run.notices,
    }


def taken(recording: Recording, conditional: int) -> bool | int | None:
    """The predicate, or switch's index. None if the call failed before it chose."""
    choice = query.choice(recording, conditional)
    return choice.taken if choice else None


def curve_source(recording: Recording, loop: int) -> str:
    """Which pass a loop's carries show. Empty if only one went through it."""
    if (passes := len(query.passes_through(recording, loop))) < 2:
        return ""
    if (shown := query.curve_pass(recording, loop)) == NONE:
        return f"across {passes:,} passes"
    return f"in pass {recording.scope(shown).index:,}"


def _loop(recording: Recording, row: int) -> dict[str, Any]:
    carries = query.carries(recording, row)
    return {
        **_execution(recording, recording.scope(row)),
        "iterations": query.trip_count(recording, row),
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
