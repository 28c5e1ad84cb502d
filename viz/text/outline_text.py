"""A run's outline as text. Executions of the same code share a line, so a long run stays short."""

from collections import Counter
from dataclasses import dataclass, field

from ...tracer import query
from ...tracer.plain import count
from ...tracer.recording import Recording
from ...tracer.store import NONE, Carry, Scope, ScopeFlag, ScopeKind
from .outline import taken, trip_count
from .words import number, plain

_NORMS_SHOWN = 8
_CALLS = (ScopeKind.LOOP, ScopeKind.CONDITIONAL)
_ALWAYS_SHOWN = (*_CALLS, ScopeKind.PASS, ScopeKind.FUNCTION, ScopeKind.OPTIMIZER)


@dataclass
class _Group:
    """The rows of one kind, name and place that lie in the rows of one parent group."""

    in_module: bool = False
    rows: list[int] = field(default_factory=list)
    children: dict[tuple[int, int, int], "_Group"] = field(default_factory=dict)


def outline_text(recording: Recording) -> str:
    lines = [_headline(recording)]
    pending = [(group, 0) for group in reversed(_group(recording).children.values())]
    lines += [""] if pending else []
    while pending:
        group, depth = pending.pop()
        lines += ["  " * depth + line for line in _describe(recording, group.rows)]
        pending += [(child, depth + 1) for child in reversed(group.children.values())]
    notes = [f"note: {notice}" for notice in recording.run.notices]
    if closing := [*_training(recording), *_ending(recording), *notes]:
        lines += ["", *closing]
    return "\n".join(map(plain, lines))


def place(scope: Scope) -> str:
    return f"{scope.site.file}:{scope.site.line}" if scope.site else ""


def _group(recording: Recording) -> _Group:
    scopes, root = recording.tables.scopes, _Group()
    groups = [root]
    columns = scopes.kind, scopes.parent, scopes.name, scopes.stack, scopes.flags
    for kind, parent, name, stack, flags in zip(*(c[1:].tolist() for c in columns), strict=True):
        group = groups[parent]
        outermost_module = kind == ScopeKind.MODULE and not group.in_module
        if kind in _ALWAYS_SHOWN or (outermost_module and not flags & ScopeFlag.BACKWARD.value):
            group = group.children.setdefault(
                (kind, name, stack), _Group(group.in_module or outermost_module)
            )
            group.rows.append(len(groups))
        groups.append(group)
    return root


def _headline(recording: Recording) -> str:
    run = recording.run
    passes = int((recording.tables.scopes.kind == ScopeKind.PASS.value).sum())
    return (
        f"{' '.join([*run.target, *run.arguments]) or 'with record()'}: "
        f"{count(len(recording), 'step')}, {count(passes, 'backward pass', 'backward passes')}"
    )


def _describe(recording: Recording, rows: list[int]) -> list[str]:
    scopes, first = recording.tables.scopes, recording.scope(rows[0])
    originals = list(dict.fromkeys(scopes.original[rows].tolist()))
    mirrored = first.original != first.id and first.phase == "backward"
    title = first.name
    if first.kind == ScopeKind.MODULE and first.detail != first.name:
        title = f"{first.name} ({first.detail})".strip()
    facts = [count(len(originals), "time")] if len(originals) > 1 else []
    if first.kind == ScopeKind.LOOP:
        trips = [trip_count(recording, row) for row in originals]
        spread = f"{min(trips):,} to " if min(trips) < max(trips) else ""
        facts.append(spread + count(max(trips), "iteration"))
    if first.kind == ScopeKind.CONDITIONAL:
        facts.append(_choices(recording, originals))
    facts.append(count(int((scopes.stop[rows] - scopes.first[rows]).sum()), "step"))
    if not mirrored:
        facts += _differentiation(recording, originals) if first.kind in _CALLS else []
    if (scopes.flags[rows] & ScopeFlag.FAILED.value).any():
        facts.append("failed")
    heading = "  ".join(filter(None, [f"∇{title}" if mirrored else title, place(first)]))
    carries = (
        query.carries(recording, first.id) if first.kind == ScopeKind.LOOP and not mirrored else []
    )
    which = ", first time" if len(originals) > 1 else ""
    reached = [carry for carry in carries if any(norm is not None for norm in carry.grad_norms)]
    return [f"{heading}  {', '.join(facts)}", *(_norms(carry, which) for carry in reached)]


def _choices(recording: Recording, rows: list[int]) -> str:
    chosen = Counter(str(taken(recording, row)).lower() for row in rows)
    each = [f"{name} ×{times:,}" if len(rows) > 1 else name for name, times in chosen.items()]
    return f"took {' and '.join(each)}"


def _differentiation(recording: Recording, rows: list[int]) -> list[str]:
    calls = filter(None, map(recording.operator_call, rows))
    ways = dict.fromkeys((call.differentiated_by, call.reason) for call in calls)
    return [f"differentiated by {by}" + (f" ({reason})" if reason else "") for by, reason in ways]


def _norms(carry: Carry, which: str) -> str:
    shown = ["·" if norm is None else number(norm) for norm in carry.grad_norms]
    if len(shown) > _NORMS_SHOWN:
        shown[_NORMS_SHOWN // 2 : -_NORMS_SHOWN // 2] = ["…"]
    return f"  ‖∇{carry.name}‖ by iteration{which}:  {'  '.join(shown)}"


def _training(recording: Recording) -> list[str]:
    summary = recording.tables.training_steps
    if len(summary) < 2:
        return []
    kept = int((summary.scope != NONE).sum())
    loss, norm = (
        f"{number(column[0])} → {number(column[-1])}"
        for column in (summary.loss, summary.gradient_norm)
    )
    dropped = f" ({kept:,} kept)" if kept < len(summary) else ""
    return [f"{count(len(summary), 'training step')}{dropped}: loss {loss}, gradient norm {norm}"]


def _ending(recording: Recording) -> list[str]:
    ending = recording.run.ending
    message = ending.message.partition("\n")[0]
    match ending.kind:
        case "raised":
            step = recording.step(ending.step) if 0 <= ending.step < len(recording) else None
            how = "in the backward of" if step and step.origin != NONE else "at"
            where = f" {how} {step.site.file}:{step.site.line}" if step and step.site else ""
            return [f"raised{where}: {ending.error_type}: {message}".removesuffix(": ")]
        case "exited":
            return [f"exited with status {ending.exit_code}"]
        case "interrupted":
            return [f"interrupted by {message or 'Ctrl-C'}"]
        case "stopped":
            return [f"stopped: {message}"]
    return []
