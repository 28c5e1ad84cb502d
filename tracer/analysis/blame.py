"""Where a step lies in the user's program, and which forward operator answers for it."""

import re
from typing import NamedTuple

import numpy as np

from ..query import primal_of
from ..query.names import short_op, value_name
from ..store import NONE, Phase, ScopeKind, Site, StepFlag, Store, Within, decode_stack
from .explain.arithmetic import title
from .finding import Finding, Place, Severity
from .flow import Flow, has


class Blame(NamedTuple):
    """The forward operator that answers for `step`."""

    step: int
    forward: int
    """The forward step: `step` itself unless that is part of an operator's backward."""
    phase: Phase
    op: str
    site: Site | None
    within: tuple[Within, ...]
    subject: str
    """For a message: `sqrt`, or `the backward of sqrt`."""

    def place(self, label: str) -> Place:
        return Place(label, self.step, self.site, self.within)

    def finding(self, kind: str, severity: Severity, message: str) -> Finding:
        return Finding(
            kind, severity, message, self.phase, self.op, self.site, self.step, self.within
        )


def blame(flow: Flow, step: int) -> Blame:
    step = forward = int(step)
    # A second derivative's origin is itself a backward step.
    while flow.steps.origin[forward] != NONE:
        forward = int(flow.steps.origin[forward])
    flags = flow.steps.flags[step]
    backward = has(flags, StepFlag.BACKWARD) and not has(flags, StepFlag.RECOMPUTED)
    stack = decode_stack(flow.recording.text(flow.steps.stack[step]))
    subject = operator_name(flow, forward)
    if forward != step and backward:
        subject = f"the backward of {subject}"
    elif has(flags, StepFlag.ACCUMULATES):
        subject = "the sum of a gradient's parts"
    elif backward and (functions := flow.enclosing(step, ScopeKind.FUNCTION)):
        subject += f" in {flow.recording.text(flow.scopes.name[functions[-1]])}.backward"
    within = tuple(flow.recording.within(flow.steps.scope[step]))
    phase = "backward" if backward else "forward"
    return Blame(
        step, forward, phase, flow.op(forward), stack[0] if stack else None, within, subject
    )


def operator_name(flow: Flow, step: int) -> str:
    return title(short_op(flow.op(step)).removeprefix("_foreach_"))


def scope_place(flow: Flow, scope: int, label: str) -> Place:
    row = flow.recording.scope(scope)
    return Place(label, row.first, row.site, tuple(flow.recording.within(scope)))


def name_of(flow: Flow, value: int) -> str:
    """The user's name for a value in backticks, or else a description."""
    name = value_name(flow.recording, value)
    primal = primal_of(flow.recording, value)
    if flow.values.name[value] != NONE or (primal != NONE and flow.values.name[primal] != NONE):
        return f"`{name}`"
    step = flow.producer(value)
    return "a tensor" if step == NONE else f"the result of {operator_name(flow, step)}"


def line_of(site: Site | None, seen_from: Site | None) -> str:
    """`line 9`, with the file too if that is another."""
    if site is None:
        return "an unknown line"
    same_file = seen_from is not None and seen_from.file == site.file
    return f"line {site.line}" if same_file else f"{site.file}:{site.line}"


def source_line(flow: Flow, site: Site | None) -> str:
    if site is None:
        return ""
    lines = re.split(r"\r\n?|\n", flow.recording.run.sources.get(site.file, ""))
    return "".join(lines[site.line - 1 : site.line])


def context(flow: Flow, step: int, around: int = NONE) -> list[tuple[str, str]]:
    """Rows of evidence for the module, the branches and the training step of a step.

    With `around`, a scope that holds the step, what lies inside that scope is left out.
    """
    rows = []
    text = flow.recording.text
    path = flow.recording.path(flow.steps.scope[step] if around == NONE else around)
    if modules := [scope for scope in path if flow.scopes.kind[scope] == ScopeKind.MODULE]:
        module = flow.recording.scope(flow.scopes.original[modules[-1]])
        rows.append(
            ("module", f"{module.name} ({module.detail})" if module.name else module.detail)
        )
    for branch in (scope for scope in path if flow.scopes.kind[scope] == ScopeKind.BRANCH):
        taken = flow.recording.scope(flow.scopes.original[branch])
        operator = text(flow.scopes.name[taken.parent])
        choice = str(bool(taken.index)) if operator == "cond" else taken.index
        rows.append(("branch", f"{taken.name} ({operator} took {choice})"))
    if len(flow.recording.tables.training_steps) > 1 and (row := training_row(flow, step)) != NONE:
        rows.append(("training step", str(flow.recording.tables.training_steps.number[row])))
    return rows


def training_row(flow: Flow, step: int) -> int:
    """The row of `training_steps` to which a step belongs, or -1 after the last."""
    scopes = flow.recording.tables.training_steps.scope
    rows = np.flatnonzero(scopes != NONE)
    position = int(flow.scopes.stop[scopes[rows]].searchsorted(step, side="right"))
    if position and flow.enclosing(step, ScopeKind.OPTIMIZER):
        position -= 1
    return int(rows[position]) if position < len(rows) else NONE


def describe(recording: Store, step: int) -> tuple[str, Site | None]:
    """A step as `sqrt`, or `∇sqrt` if it is part of that operator's backward, and its line."""
    flow = Flow(recording)
    blamed = blame(flow, step)
    if has(flow.steps.flags[step], StepFlag.ACCUMULATES):
        return "∇ sum", blamed.site
    return "∇" * (blamed.phase == "backward") + operator_name(flow, blamed.forward), blamed.site
