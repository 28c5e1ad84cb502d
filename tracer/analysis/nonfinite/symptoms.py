"""The places where a NaN or inf does harm: a loss, a gradient, a parameter, a check that fails."""

import re
from typing import Literal, NamedTuple

import numpy as np

from ...store import NONE, Event, OperandFlag, Role, ScopeKind, StepFlag, ValueFlag
from ..blame import name_of, source_line
from ..flow import Flow, has

_MENTIONS_NONFINITE = re.compile(r"\b(nans?|infs?|(in|non-?)?finite)\b", re.IGNORECASE)
_UNSCALE = "_amp_foreach_non_finite_check_and_unscale"
_LONGEST_TEST = 50
_SEQUELS = {
    "parameter": " in the optimizer's step",
    "raise": ", on which the script raises",
    "result": ", in a run with no backward pass",
}


class Symptom(NamedTuple):
    time: int
    """The step after its backward pass, or else its own step. Those of one pass share it."""
    role: Literal["loss", "gradient", "parameter", "raise", "result"]
    value: int
    owner: int = NONE
    """The value of which it is the gradient."""

    def label(self, flow: Flow) -> str:
        if self.role == "loss":
            return "the loss"
        if self.role != "gradient":
            return name_of(flow, self.value) + _SEQUELS[self.role]
        return (
            "a gradient" if self.owner == NONE else f"the gradient of {name_of(flow, self.owner)}"
        )


def symptoms(flow: Flow) -> list[Symptom]:
    """In the order of time; within a pass, losses come first."""
    found = _losses(flow) + _gradients(flow)
    found += _rewritten_gradients(flow, {symptom.time for symptom in found})
    found += _parameters(flow) + _unused_losses(flow)
    if (value := raised_over(flow)) != NONE:
        found.append(Symptom(flow.recording.run.ending.step + 1, "raise", value))
    if not found and not len(flow.passes):
        found = _last_result(flow)
    return sorted(found, key=lambda symptom: symptom.time)


def _losses(flow: Flow) -> list[Symptom]:
    rows = flow.loss_ports[flow.nonfinite[flow.ports.primal[flow.loss_ports]]]
    pairs = zip(flow.scopes.stop[flow.ports.scope[rows]], flow.ports.primal[rows], strict=True)
    # A root of many elements may hold a mask's -inf where its seed is zero.
    return [
        Symptom(int(time), "loss", int(loss))
        for time, loss in pairs
        if flow.nans[loss] > 0 or flow.type(loss).size == 1
    ]


def gradient_ports(flow: Flow) -> np.ndarray:
    """The port rows of what the user gets: a leaf's `.grad`, and the results of `grad`."""
    ports = flow.ports
    rows = flow.ports_of(ScopeKind.OPERATOR, Role.RECEIVED)
    rows = rows[(ports.primal[rows] != NONE) & (flow.scopes.origin[ports.scope[rows]] == NONE)]
    rows = rows[has(flow.values.flags[ports.primal[rows]], ValueFlag.LEAF)]
    totals = np.flatnonzero((ports.role == Role.HANDED) & np.isin(ports.scope, ports.scope[rows]))
    rows = np.concatenate([totals, rows, flow.ports_of(ScopeKind.PASS, Role.HANDED)])
    return np.sort(rows[ports.value[rows] != NONE])


def _gradients(flow: Flow) -> list[Symptom]:
    ports = flow.ports
    rows = gradient_ports(flow)
    rows = rows[flow.nonfinite[ports.value[rows]]]
    starts = flow.scopes.first[flow.passes]
    passes = flow.passes[starts.searchsorted(flow.scopes.first[ports.scope[rows]], "right") - 1]
    columns = (flow.scopes.stop[passes], ports.value[rows], ports.primal[rows])
    triples = zip(*(column.tolist() for column in columns), strict=True)
    return [Symptom(time, "gradient", value, owner) for time, value, owner in triples]


def _rewritten_gradients(flow: Flow, explained: set[int]) -> list[Symptom]:
    """A `.grad` that went bad after autograd had filled it, as by DDP's mean over the ranks."""
    table, producers = flow.recording.tables.training_steps, flow.values.producer
    passes = table.scope[~np.isfinite(table.gradient_norm) & (table.scope != NONE)]
    passes = passes[~np.isin(flow.scopes.stop[passes], list(explained))]
    bad, found = np.flatnonzero(flow.nonfinite) if len(passes) else np.array([], int), []
    for first, stop in zip(flow.scopes.first[passes], flow.scopes.stop[passes], strict=True):
        time = int(stop)
        # A gradient that is a view of what was written is read again after the pass.
        while stop < len(flow.steps) and flow.op(stop) == Event.REFRESH:
            stop += 1
        made = bad[(first <= producers[bad]) & (producers[bad] < stop)]
        found += [Symptom(time, "gradient", int(value)) for value in made[-1:]]
    return found


def _parameters(flow: Flow) -> list[Symptom]:
    """Leaves that an optimizer made NaN or inf. One that was so before is a mask, or no news."""
    updating = flow.scopes.kind[flow.steps.scope] == ScopeKind.OPTIMIZER
    leaves = np.flatnonzero(has(flow.values.flags, ValueFlag.LEAF))
    healthy = flow.values.storage[leaves[~flow.nonfinite[leaves]]]
    bad = leaves[flow.nonfinite[leaves] & (flow.values.producer[leaves] != NONE)]
    bad = bad[updating[flow.values.producer[bad]] & np.isin(flow.values.storage[bad], healthy)]
    times = flow.scopes.stop[flow.steps.scope[flow.values.producer[bad]]]
    return [Symptom(int(t), "parameter", int(value)) for t, value in zip(times, bad, strict=True)]


def _unused_losses(flow: Flow) -> list[Symptom]:
    """A NaN or inf that the user calls a loss, and did not go on to differentiate."""
    names = flow.values.name
    named = np.flatnonzero(flow.nonfinite & (names != NONE) & (flow.values.producer != NONE))
    called_loss = [n for n in np.unique(names[named]).tolist() if flow.recording.text(n) == "loss"]
    named = named[np.isin(names[named], called_loss)]
    goes_on = has(flow.steps.flags[flow.operands.step], StepFlag.DIFFERENTIABLE) & ~flow.is_output
    # `isfinite` and `isinf` begin with `abs`.
    goes_on &= ~flow.steps_of({"abs"})[flow.operands.step]
    used = np.concatenate([flow.operands.value[goes_on], flow.ports.primal])
    return [
        Symptom(flow.producer(value) + 1, "loss", value)
        for value in named[~np.isin(named, used)].tolist()
        if flow.type(value).size == 1
        and has(flow.steps.flags[flow.producer(value)], StepFlag.DIFFERENTIABLE)
    ]


def _last_result(flow: Flow) -> list[Symptom]:
    """With no loss to go by: the last NaN from which nothing more was computed."""
    computing = flow.steps_with(flow.is_output)[flow.operands.step] & ~flow.is_output
    final = (flow.nans > 0) & (flow.values.producer != NONE)
    final[flow.operands.value[computing]] = False
    return [Symptom(len(flow.steps), "result", int(value)) for value in np.flatnonzero(final)[-1:]]


def raised_over(flow: Flow) -> int:
    """The NaN or inf about which the script's last exception complains, if it does."""
    ending = flow.recording.run.ending
    if ending.kind != "raised" or ending.step == NONE:
        return NONE
    if "modified by an inplace" in ending.message or "a second time" in ending.message:
        return NONE
    tested = _tested_last(flow, ending.step)
    if not _MENTIONS_NONFINITE.search(ending.message):
        # An operator that refuses its operands' numbers has no other way to say so.
        refused = flow.inputs(ending.step) if _is_about_numbers(ending.message) else []
        return next((value for value in refused + tested if flow.nans[value] > 0), NONE)
    direct = flow.inputs(ending.step) + tested
    earlier = np.flatnonzero((flow.nans > 0) & (flow.values.producer <= ending.step))
    return next(
        (value for value in direct if flow.nonfinite[value]),
        int(earlier[-1]) if len(earlier) else NONE,
    )


def _is_about_numbers(message: str) -> bool:
    return bool(re.search(r"between 0 and 1|positive-definite|converge|singular", message))


def _tested_last(flow: Flow, raised: int) -> list[int]:
    """The floats behind the condition that Python read just before it raised, as an assert does."""
    step = raised - 1
    if step < 0 or flow.family(step) not in ("_local_scalar_dense", "is_nonzero"):
        return []
    here, there = (flow.recording.step(s).site for s in (raised, step))
    if not here or not there or here.file != there.file or not 0 <= here.line - there.line <= 3:
        return []
    if not re.search(r"\b(raise|assert)\b", source_line(flow, here)):
        return []
    pending, floats = flow.inputs(step), []
    for value in pending:
        if flow.is_float(value):
            floats.append(value)
        elif flow.producer(value) != NONE and len(pending) < _LONGEST_TEST:
            pending += flow.inputs(flow.producer(value))
    return floats


class Scaler:
    """Which training steps a GradScaler skipped."""

    def __init__(self, flow: Flow) -> None:
        self._checks = np.flatnonzero(flow.steps_of({_UNSCALE}))
        bad = flow.nonfinite[flow.operands.value] & has(flow.operands.flags, OperandFlag.WRITTEN)
        self._found = flow.steps_with(bad)[self._checks] if len(self._checks) else self._checks
        self._passes = flow.scopes.first[flow.passes]

    @property
    def present(self) -> bool:
        return len(self._checks) > 0

    def skipped(self, time: int) -> bool:
        """Whether the check that follows this time found a NaN or inf."""
        first = int(self._checks.searchsorted(time))
        return bool(self._found[first : self._end_of_round(first)].any())

    def recovered(self, time: int) -> bool:
        """Whether a later step was taken."""
        first = self._end_of_round(int(self._checks.searchsorted(time)))
        while first < len(self._checks):
            stop = self._end_of_round(first)
            if not self._found[first:stop].any():
                return True
            first = stop
        return False

    def _end_of_round(self, first: int) -> int:
        """One step is checked in several calls, one for each dtype and device."""
        later = self._passes.searchsorted(self._checks[first : first + 1])
        if not len(later) or later[0] == len(self._passes):
            return len(self._checks)
        return max(first + 1, int(self._checks.searchsorted(self._passes[later[0]])))
