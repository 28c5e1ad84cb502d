"""Says what could not be decided, so that silence is never taken for health."""

import re

import numpy as np

from ..store import NONE, ScopeKind
from .blame import name_of
from .explain.arithmetic import spell
from .finding import Finding
from .flow import Flow
from .nonfinite.symptoms import Scaler, gradient_ports


def find_undecided(flow: Flow) -> list[Finding]:
    return _gaps(flow) + _elements(flow) + _unmeasured(flow) + _unverified(flow) + _cut_short(flow)


def find_dropped_nonfinite(flow: Flow) -> list[Finding]:
    """A training step whose operators are gone still has its loss and its gradients' norm."""
    table = flow.recording.tables.training_steps
    bad = ~np.isfinite(table.loss)
    if not Scaler(flow).present:
        bad |= ~np.isfinite(table.gradient_norm)
    rows = np.flatnonzero(bad)
    if not len(rows) or table.scope[rows[0]] != NONE:
        return []
    row, number = rows[0], int(table.number[rows[0]])
    message = (
        f"training step {number} has a loss of {spell(table.loss[row])} and a gradient norm of "
        f"{spell(table.gradient_norm[row])}, but its operators are not in the recording"
    )
    remedy = f"Record again with --stop-on nonfinite or --passes {max(number - 1, 0)}:{number + 1}."
    return [Finding("nonfinite", "error", message, remedy=remedy)]


def find_stop(flow: Flow) -> list[Finding]:
    """For a run that `--stop-on` ended, where the recording does not show the cause."""
    ending = flow.recording.run.ending
    if ending.kind != "stopped":
        return []
    number = ending.message.rpartition(" ")[2]
    message = f"{ending.message}, but its cause is not in the recording"
    return [Finding("nonfinite", "error", message, remedy=f"Record again with --passes {number}.")]


def _note(message: str, remedy: str, step: int = NONE) -> Finding:
    return Finding("undecided", "note", message, step=step, remedy=remedy)


def _gaps(flow: Flow) -> list[Finding]:
    if not len(flow.gaps):
        return []
    reasons = {flow.recording.step(gap).arguments.get("reason") for gap in flow.gaps.tolist()}
    table = flow.recording.tables.training_steps
    dropped = int((table.scope == NONE).sum())
    what = f"{dropped} of {len(table)} training steps" if dropped else "parts of the run"
    flags = " or ".join(flag for flag in ("--memory", "--passes") if flag[2:] in reasons)
    message = f"{what} are not in the recording, so their operators were not checked"
    return [_note(message, f"Record again with a wider {flags}.", int(flow.gaps[0]))]


def _elements(flow: Flow) -> list[Finding]:
    lost = (flow.contents.blob[flow.values.content] == NONE) & (flow.nans != NONE)
    lost &= ~np.isnan(flow.contents.minimum[flow.values.content]) | flow.nonfinite
    if not lost.any():
        return []
    message = (
        f"the elements of {lost.sum()} of {len(lost)} values were dropped: losses and gradients "
        "were checked by their statistics, but an overflow that ends as a zero or a write through "
        ".data could be missed there"
    )
    return [_note(message, "Record again with a larger --memory, or fewer steps with --passes.")]


def _unmeasured(flow: Flow) -> list[Finding]:
    rows = gradient_ports(flow)
    rows = rows[(flow.nans[flow.ports.value[rows]] == NONE) & (flow.ports.primal[rows] != NONE)]
    losses = flow.ports.primal[flow.loss_ports]
    if (flow.nans[losses] == NONE).any():
        what = "a loss"
    elif len(rows):
        what = f"the gradient of {name_of(flow, int(flow.ports.primal[rows[0]]))}"
    else:
        return []
    message = f"{what} is a kind of tensor that is not measured, so it was not checked for NaN"
    return [_note(message, "")]


def _unverified(flow: Flow) -> list[Finding]:
    run = flow.recording.run
    if run.verified:
        return []
    scopes, text = flow.scopes, flow.recording.text
    own = set(re.findall(r"^\s*class\s+(\w+)", "\n".join(run.sources.values()), re.MULTILINE))
    functions = np.unique(scopes.name[flow.scopes_of(ScopeKind.FUNCTION)]).tolist()
    calls = np.concatenate([flow.scopes_of(ScopeKind.LOOP), flow.scopes_of(ScopeKind.CONDITIONAL)])
    names = {text(name) for name in functions} & own
    names |= {text(name) for name in np.unique(scopes.name[calls]).tolist()} - {"for", "while"}
    if not names:
        return []
    message = (
        f"verification did not run, so the backward of {', '.join(sorted(names))} was not checked"
    )
    remedy = "Run the script without --no-verify, or pass verify=True to record()."
    return [Finding("unverified", "note", message, remedy=remedy)]


def _cut_short(flow: Flow) -> list[Finding]:
    ending = flow.recording.run.ending
    if ending.kind == "interrupted":
        return [_note("the script was interrupted, so only its first part was checked", "")]
    if ending.kind == "exited" and ending.exit_code:
        return [_note(f"the script exited with status {ending.exit_code}", "")]
    return []
