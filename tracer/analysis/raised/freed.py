"""Explains "Trying to backward through the graph a second time"."""

import re
from dataclasses import replace

import numpy as np

from ...store import NONE, OperandFlag, ScopeFlag, ScopeKind, StepFlag, ValueFlag
from ..blame import blame, context, line_of, name_of, scope_place
from ..finding import Finding, Place
from ..flow import Flow, has
from .failures import Failure, backward_failures

PHRASE = "through the graph a second time"


def find_freed_graphs(flow: Flow) -> list[tuple[Finding, int]]:
    """Each finding, with the step that raised because of it."""
    return [(_finding(flow, failure), failure.step) for failure in backward_failures(flow, PHRASE)]


def _finding(flow: Flow, failure: Failure) -> Finding:
    blamed = blame(flow, failure.step)
    subject = blamed.subject.removeprefix("the backward of ")
    finding = blamed.finding("freed_graph", "error", "")
    if len(failure.forward) != 1 or flow.scopes.kind[failure.owner] != ScopeKind.OPERATOR:
        owner = flow.recording.scope(flow.scopes.original[failure.owner])
        subject = owner.name if failure.forward else "an operator that was not recorded"
        finding = replace(finding, op=owner.name, site=owner.site or finding.site)
    failing = flow.enclosing(failure.step, ScopeKind.PASS)[0]
    freeing = _freeing_pass(flow, failure, failing)
    related = [scope_place(flow, failing, "this backward needs them again")]
    culprit = "an earlier backward"
    if freeing != NONE:
        related.insert(0, scope_place(flow, freeing, "this backward freed them"))
        culprit = f"the backward at {line_of(related[0].site, finding.site)}"
    message = f"the tensors that {subject} saved were already freed by {culprit}"
    remedy = (
        "Two backward passes share this part of the graph. Add the losses and call backward once, "
        "or pass retain_graph=True to the first."
    )
    if freeing != NONE and (carried := _carrier(flow, failure, freeing, failing)):
        value, reader = carried
        name = name_of(flow, value)
        message += f"; {name} carries that graph into the next"
        related.insert(1, _reading(flow, reader, f"{name} still holds the old graph here"))
        remedy = (
            "If no gradient should flow back that far, cut it off after each backward: "
            f"{_detaching(name)}. Otherwise compute it anew for each backward."
        )
    return replace(
        finding,
        message=message,
        remedy=remedy,
        evidence=tuple(context(flow, failure.step)),
        related=tuple(related),
    )


def _detaching(name: str) -> str:
    if not name.startswith("`"):
        return "empty the list that holds it, or detach it"
    variable = name.strip("`")
    if part := re.fullmatch(r"(.+)\[\d+\]", variable):
        # It may be a tuple, as an LSTM's state is.
        return f"detach each tensor in {part[1]}"
    return f"{variable} = {variable}.detach()"


def _reading(flow: Flow, step: int, label: str) -> Place:
    return blame(flow, step).place(label)


def _freeing_pass(flow: Flow, failure: Failure, failing: int) -> int:
    scopes = flow.scopes
    if not failure.forward:
        return NONE
    earlier = (scopes.origin >= failure.forward.start) & (scopes.origin < failure.forward.stop)
    if scopes.kind[failure.owner] != ScopeKind.OPERATOR:
        earlier |= (scopes.original == scopes.original[failure.owner]) & has(
            scopes.flags, ScopeFlag.BACKWARD
        )
    starts = scopes.first[earlier & (scopes.first < scopes.first[failing])]
    passes = flow.passes[scopes.first[flow.passes].searchsorted(starts, side="right") - 1]
    passes = passes[~has(scopes.flags[passes], ScopeFlag.RETAIN_GRAPH)]
    return int(passes[0]) if len(passes) else NONE


def _carrier(flow: Flow, failure: Failure, freeing: int, failing: int) -> tuple[int, int] | None:
    """A value from before the freeing pass that a later step read, and that step."""
    operands = flow.operands
    tracked = has(operands.flags, OperandFlag.REQUIRES_GRAD) & ~flow.is_output
    losses = flow.ports.primal[flow.loss_ports[flow.ports.scope[flow.loss_ports] == failing]]
    needed = flow.ancestors(losses.tolist(), tracked)
    freed_at = flow.scopes.first[freeing]
    producers = flow.values.producer[operands.value]
    crossing = tracked & (operands.step >= flow.scopes.stop[freeing]) & (producers < freed_at)
    crossing &= (producers >= failure.forward.start) & needed[operands.value]
    crossing &= flow.steps_with(flow.is_output & needed[operands.value])[operands.step]
    crossing &= ~has(flow.values.flags[operands.value], ValueFlag.LEAF)
    crossing &= ~has(flow.steps.flags[operands.step], StepFlag.BACKWARD)
    rows = np.flatnonzero(crossing)
    # Of several, only those that lead to the operator that failed are to blame.
    for row in rows[np.sort(np.unique(operands.value[rows], return_index=True)[1])][:8].tolist():
        value = int(operands.value[row])
        makers = flow.values.producer[flow.ancestors([value], tracked)]
        if ((makers >= failure.forward.start) & (makers < failure.forward.stop)).any():
            return value, int(operands.step[row])
    return None
