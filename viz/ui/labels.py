"""What the panes call steps, scopes and values."""

import json
from itertools import pairwise
from pathlib import PurePath
from typing import Any

import numpy as np

from ...tracer.analysis import Finding
from ...tracer.query import result_name, value_name
from ...tracer.recording import Recording
from ...tracer.store import NONE, Event, Role, Scope, ScopeKind, Site, Step, StepFlag, Value
from ..cursor.caching import per_recording
from ..text.words import number, operator_label
from .widgets.lines import Span

_MOST_NAMED = 12
_HOUSEKEEPING = ("layout", "pin_memory", "memory_format")
SEVERITY_MARKS: dict[str, Span] = {
    "error": ("✗ ", "fault"),
    "warning": ("! ", "accent bold"),
    "note": ("· ", "muted"),
}


def run_title(recording: Recording) -> str:
    target = recording.run.target
    return PurePath(target[0]).name if len(target) == 1 else " ".join(target) or "recording"


def site_label(site: Site | None) -> str:
    return f"{PurePath(site.file).name}:{site.line}" if site else ""


def operator_name(recording: Recording, step: int) -> str:
    return operator_label(recording.text(recording.tables.steps.op[step]))


@per_recording(1024)
def name_at(recording: Recording, step: int, value: int) -> str:
    """A value's name as the graph has it at a step, where it may be a carry or a gradient."""
    return value_name(recording, value, step)


def step_label(recording: Recording, step: Step) -> str:
    """`speed = sqrt`."""
    if step.op == Event.RAISE:
        return f"raise {step.arguments.get('type', '')}"
    if step.op == Event.DROPPED:
        return "… steps not kept"
    name = operator_label(step.op)
    if not step.outputs:
        return name
    result = step.outputs[0].value
    if step.flags & StepFlag.ACCUMULATES and len(step.outputs) == 1:
        made = value_name(recording, result)
    else:
        made = recording.text(recording.tables.values.name[result])
    return f"{made} = {name}" if made not in ("", name) else name


@per_recording(1024)
def scope_label(recording: Recording, row: int) -> str:
    scope = recording.scope(row)
    line = f" :{scope.site.line}" if scope.site else ""
    match scope.kind:
        case ScopeKind.LOOP | ScopeKind.CONDITIONAL:
            return scope.name + line
        case ScopeKind.ITERATION:
            return f"iteration {scope.index}"
        case ScopeKind.BRANCH:
            return f"{branch_name(recording, scope)}: {scope.name}"
        case ScopeKind.PASS:
            return scope.name + line
        case ScopeKind.OPERATOR:
            return _backward_label(recording, scope)
        case _:
            return scope.name or scope.detail or scope.kind.name.lower()


def branch_name(recording: Recording, branch: Scope) -> str:
    if recording.scope(branch.parent).name == "cond":
        return "true" if branch.index else "false"
    return str(branch.index)


def _backward_label(recording: Recording, scope: Scope) -> str:
    if scope.origin != NONE:
        made = result_name(recording, scope.origin)
        return " · ".join(filter(None, [f"∇{operator_name(recording, scope.origin)}", made]))
    leaves = [port.primal for port in recording.ports(scope.id, Role.HANDED)]
    if scope.name.endswith("AccumulateGrad") and leaves and leaves[0] != NONE:
        return f"{value_name(recording, leaves[0])}.grad"
    return scope.name


def breadcrumbs(recording: Recording, step: Step) -> list[str]:
    """`backward`, `scan :16`, `iteration 2 of 0–4`, `∇sqrt · speed`."""
    scopes = [recording.scope(row) for row in recording.path(step.scope)]
    crumbs = [] if len(scopes) > 1 and scopes[1].kind == ScopeKind.PASS else [step.phase]
    for parent, scope in pairwise(scopes):
        crumbs.append(scope_label(recording, scope.id))
        trips = recording.scope(parent.original).index
        if scope.kind == ScopeKind.ITERATION and trips > scope.index:
            crumbs[-1] += f" of 0–{trips - 1}"
    return crumbs


def place_label(finding: Finding) -> str:
    """`drag.py:12, iteration 2`."""
    numbers = " › ".join(str(within.iteration) for within in finding.within)
    return ", ".join(filter(None, [site_label(finding.site), numbers and f"iteration {numbers}"]))


def magnitude(value: Value) -> Span:
    """A scalar's own value, or else its norm; NaN and inf before either."""
    statistics = value.statistics
    if statistics is None:
        return "not measured", "muted"
    single = value.type.size == 1
    if not statistics.finite:
        kind, count = ("NaN", statistics.nans) if statistics.nans else ("inf", statistics.infs)
        return f"✗ {kind}" if single else f"✗ {count:,} {kind}", "fault"
    if single and value.type.dtype == "bool":
        return str(bool(statistics.mean)), ""
    if value.type.dtype == "bool":
        return f"{round(statistics.mean * value.type.size):,} true" if value.type.size else "", ""
    if single and "int" in value.type.dtype and abs(statistics.mean) < 1e9:
        return str(int(statistics.mean)), ""
    if single and not value.type.dtype.startswith("complex"):
        return number(statistics.mean, 4), ""
    return f"‖{number(statistics.norm)}‖", ""


def element_label(element: np.generic, digits: int = 4) -> str:
    item = element.item()
    if isinstance(item, complex):
        return f"{item:.{digits - 1}g}"
    return number(item, digits) if isinstance(item, float) else str(item)


def call_label(recording: Recording, step: Step) -> str:
    """`sum(h, dim=[1])`: the call with its operands' names."""
    names = [name_at(recording, step.id, operand.value) for operand in step.inputs[:_MOST_NAMED]]
    parts = []
    for key, argument in step.arguments.items():
        if key in _HOUSEKEEPING:
            continue
        text = _argument_label(argument, names)
        positional = key in ("self", "other", "tensors") or (
            isinstance(argument, dict) and "tensor" in argument
        )
        parts.append(text if positional else f"{key}={text}")
    return f"{operator_label(step.op)}({', '.join(parts or names)})"


def _argument_label(argument: Any, names: list[str]) -> str:
    match argument:
        case {"tensor": int(index)}:
            return names[index] if index < len(names) else "…"
        case {"rank": rank}:
            return f"rank {rank}"
        case dict() if len(argument) == 1:
            return str(*argument.values())
        case list():
            items = (_argument_label(item, names) for item in argument[: _MOST_NAMED + 1])
            return f"[{', '.join(items)}{', …' * (len(argument) > _MOST_NAMED + 1)}]"
        case float():
            return number(argument, 6)
        case str():
            return json.dumps(argument, ensure_ascii=False)
    return str(argument)
