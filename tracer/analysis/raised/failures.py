"""The exceptions of a run: those that a backward node raised, and the one that ended it."""

import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...store import NONE, Event, ScopeKind, Site, StepFlag
from ..blame import blame, context, name_of
from ..finding import Finding
from ..flow import Flow, has

_REMEDIES = {
    "leaf Variable that requires grad": "Update a leaf under torch.no_grad(), or work on a clone.",
    "does not require grad": "Nothing in this loss requires a gradient. Look for no_grad, detach, "
    ".item(), a grad() without create_graph=True or a missing requires_grad=True on the way to it.",
    "implicitly created only for scalar": "Reduce the loss to one number first, with mean or sum.",
    "have been used in the graph": "An input does not reach the output through autograd. Pass "
    "allow_unused=True if that is meant.",
    "on Tensor that requires grad": "Call .detach() first, if no gradient should pass through.",
    "modified by an inplace": "The write or the saving operator is not in the recording. Record "
    "the whole run to have both named.",
    "not positive-definite": "Add a small multiple of the identity, or compute in float64.",
    "Half without overflow": "For a mask, use torch.finfo(dtype).min, which always fits.",
    "is a view and": "Clone the view before writing to it.",
}


class Failure(NamedTuple):
    """An exception in a backward pass."""

    step: int
    message: str
    owner: int
    """The backward scope that raised."""
    forward: range
    """The forward steps that it differentiates."""


def backward_failures(flow: Flow, phrase: str) -> list[Failure]:
    """The first at each line whose message holds `phrase`, even if the script caught it."""
    found: dict[int, Failure] = {}
    raises = flow.steps_of({Event.RAISE}) & has(flow.steps.flags, StepFlag.BACKWARD)
    for step in np.flatnonzero(raises).tolist():
        message = flow.recording.step(step).arguments.get("message", "")
        if phrase in message and (line := int(flow.steps.stack[step])) not in found:
            found[line] = Failure(step, message, *_forward_of(flow, step))
    return list(found.values())


def _forward_of(flow: Flow, step: int) -> tuple[int, range]:
    scopes = flow.scopes
    owner = int(flow.steps.scope[step])
    if (origin := int(scopes.origin[owner])) != NONE:
        return owner, range(origin, origin + 1)
    if scopes.kind[owner] == ScopeKind.OPERATOR:
        owner = int(scopes.parent[owner])
    original = scopes.original[owner]
    whole = (ScopeKind.FUNCTION, ScopeKind.LOOP, ScopeKind.CONDITIONAL)
    if original != owner and scopes.kind[owner] in whole:
        return owner, range(scopes.first[original], scopes.stop[original])
    return owner, range(0)


def find_exception(flow: Flow) -> list[Finding]:
    ending = flow.recording.run.ending
    if ending.kind != "raised":
        return []
    first_line, _, rest = ending.message.strip().partition("\n")
    message = f"{ending.error_type}: {first_line}" if first_line else ending.error_type
    remedy = next((text for phrase, text in _REMEDIES.items() if phrase in ending.message), "")
    finding = Finding("exception", "error", message, site=_last_user_frame(flow), remedy=remedy)
    evidence = [("", line) for line in rest.splitlines()[:6] if line.strip()]
    if ending.step != NONE:
        blamed = blame(flow, ending.step)
        op = "" if blamed.op == Event.RAISE else blamed.op
        found = blamed.finding("exception", "error", message)
        finding = replace(found, op=op, site=blamed.site or finding.site, remedy=remedy)
        evidence += _operands(flow, ending.step) + context(flow, ending.step)
    return [replace(finding, evidence=tuple(evidence))]


def _operands(flow: Flow, step: int) -> list[tuple[str, str]]:
    inputs = flow.inputs(step)
    if flow.family(step) == "_linalg_check_errors" and flow.producer(inputs[0]) != NONE:
        # Its own operand is only the status of the operator that failed.
        inputs = flow.inputs(flow.producer(inputs[0]))
    types = [(value, flow.type(value)) for value in inputs[:6]]
    return [
        ("operand", f"{name_of(flow, value)}: {type_.dtype}{list(type_.shape)} on {type_.device}")
        for value, type_ in types
    ]


def _last_user_frame(flow: Flow) -> Site | None:
    """From the traceback, for an exception that came before any step, as a SyntaxError does."""
    run = flow.recording.run
    for file, line in reversed(re.findall(r'File "(.+?)", line (\d+)', run.ending.traceback)):
        for known in run.sources:
            if file == known or file.replace("\\", "/").endswith("/" + known):
                return Site(known, int(line))
    return None
