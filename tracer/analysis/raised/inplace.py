"""Finds writes to a tensor that a backward still needed, and names both ends."""

import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...store import NONE, Column, Event, OperandFlag, Role, ScopeKind, StepFlag
from ..blame import blame, context, line_of, name_of, operator_name, scope_place
from ..finding import Finding
from ..flow import Flow, has
from .failures import Failure, backward_failures

PHRASE = "modified by an inplace operation"
_SHAPE = re.compile(r"\[[\w.]+ \[([\d, ]*)\]\]")


class _Clash(NamedTuple):
    saver: int
    """The step that saved the tensor."""
    value: int
    write: int
    """The operand row that overwrote it."""


def find_inplace(flow: Flow) -> list[tuple[Finding, int]]:
    """Each finding, with the step that raised because of it, or -1."""
    writes = _Writes(flow)
    found = [
        (_finding(flow, clash, failure.step, failure.owner), failure.step)
        for failure in backward_failures(flow, PHRASE)
        if (clash := _clash_behind(flow, writes, failure))
    ]
    silent = _silent_clashes(flow, writes)
    return found + [(_finding(flow, clash, NONE, NONE), NONE) for clash in silent]


class _Writes:
    """The operand rows that were overwritten, sorted by storage and then by step."""

    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        rows = np.flatnonzero(has(flow.operands.flags, OperandFlag.WRITTEN))
        self._storages = np.unique(flow.values.storage[flow.operands.value[rows]])
        keys = self._keys(flow.operands.value[rows], flow.operands.step[rows])
        order = np.argsort(keys, kind="stable")
        self._rows, self._sorted = rows[order], keys[order]

    def first_between(self, values: Column, after: Column, before: Column | int) -> Column:
        """For each value, the first write to its storage between two steps, or -1."""
        if not len(self._rows):
            return np.full(len(values), NONE)
        places = self._sorted.searchsorted(self._keys(values, after), side="right")
        rows = self._rows[np.minimum(places, len(self._rows) - 1)]
        storage, steps = self.flow.values.storage, self.flow.operands.step[rows]
        same = storage[self.flow.operands.value[rows]] == storage[values]
        return np.where(same & (after < steps) & (steps < before), rows, NONE)

    def _keys(self, values: Column, steps: Column) -> Column:
        rank = self._storages.searchsorted(self.flow.values.storage[values]).astype(np.int64)
        return rank * (len(self.flow.steps) + 1) + steps


def _clash_behind(flow: Flow, writes: _Writes, failure: Failure) -> _Clash | None:
    match = _SHAPE.search(failure.message)
    shape = tuple(int(size) for size in re.findall(r"\d+", match[1])) if match else None
    for values, savers in _saved_by(flow, failure):
        rows = writes.first_between(values, savers, failure.step)
        hit = np.flatnonzero(rows != NONE)
        clashes = [_Clash(int(savers[n]), int(values[n]), int(rows[n])) for n in hit]
        named = [clash for clash in clashes if flow.type(clash.value).shape == shape]
        if clashes:
            # The backward meets the last use first.
            return max(named or clashes, key=lambda clash: clash.saver)
    return None


def _saved_by(flow: Flow, failure: Failure) -> list[tuple[Column, Column]]:
    """Values and the steps that saved them: those known to be saved, then all that may be."""
    operands = flow.operands
    original = int(flow.scopes.original[failure.owner])
    if flow.scopes.kind[original] == ScopeKind.FUNCTION:
        values = np.array([port.value for port in flow.recording.ports(original, Role.SAVED)], int)
        return [(values, np.full(len(values), failure.forward.stop - 1))]
    inside = (operands.step >= failure.forward.start) & (operands.step < failure.forward.stop)
    inside &= ~has(operands.flags, OperandFlag.WRITTEN)
    choices = (inside & has(operands.flags, OperandFlag.SAVED), inside)
    return [(operands.value[rows], operands.step[rows]) for rows in choices]


def _silent_clashes(flow: Flow, writes: _Writes) -> list[_Clash]:
    """Writes that PyTorch cannot see, as those through `.data`: the backward reads new numbers."""
    operands, scopes = flow.operands, flow.scopes
    backward_at = np.full(len(flow.steps), NONE)
    ran = np.flatnonzero(scopes.origin != NONE)
    backward_at[scopes.origin[ran]] = ran
    rows = np.flatnonzero(has(operands.flags, OperandFlag.SAVED))
    rows = rows[backward_at[operands.step[rows]] != NONE]
    values, savers = operands.value[rows], operands.step[rows]
    written = writes.first_between(values, savers, scopes.first[backward_at[savers]])
    clashes: dict[tuple[int, int], _Clash | None] = {}
    for n in np.flatnonzero(written != NONE).tolist():
        clash = _Clash(int(savers[n]), int(values[n]), int(written[n]))
        lines = (
            int(flow.steps.stack[clash.saver]),
            int(flow.steps.stack[operands.step[clash.write]]),
        )
        if lines not in clashes:
            clashes[lines] = clash if _read_changed(flow, clash, backward_at[clash.saver]) else None
    return [clash for clash in clashes.values() if clash]


def _read_changed(flow: Flow, clash: _Clash, backward: int) -> bool:
    write = int(flow.operands.step[clash.write])
    # Batch norm saves its running statistics, but reads them back only in eval mode.
    if "batch_norm" in flow.op(write) or flow.recording.step(clash.saver).arguments.get("training"):
        return False
    if has(flow.steps.flags[write], StepFlag.BACKWARD):
        return False
    before = flow.array(clash.value)
    for step in range(flow.scopes.first[backward], flow.scopes.stop[backward]):
        for value in flow.inputs(step) if flow.op(step) != Event.REFRESH else ():
            same = flow.values.storage[value] == flow.values.storage[clash.value]
            now = flow.array(value) if same and flow.producer(value) >= write else None
            if before is not None and now is not None and now.shape == before.shape:
                return not np.array_equal(before, now, equal_nan=True)
    return False


def _finding(flow: Flow, clash: _Clash, raised: int, owner: int) -> Finding:
    step = int(flow.operands.step[clash.write])
    written = int(flow.operands.value[clash.write])
    write, saver = blame(flow, step), blame(flow, clash.saver)
    who, place = operator_name(flow, clash.saver), saver.place("")
    if owner != NONE and flow.scopes.kind[owner] == ScopeKind.FUNCTION:
        original = int(flow.scopes.original[owner])
        who, place = (
            flow.recording.text(flow.scopes.name[original]),
            scope_place(flow, original, ""),
        )
    name = name_of(flow, clash.value)
    optimizers = flow.enclosing(step, ScopeKind.OPTIMIZER)
    writer = "the optimizer's step" if optimizers else write.subject
    needed = f"{who} ({line_of(place.site, write.site)}) saved for its backward"
    message = f"{writer} overwrites {name}, which {needed}"
    remedy = "Write out of place (x = x + y, not x += y), or clone the tensor before the write."
    if _is_view(flow, clash.value):
        shared = _base_name(flow, clash.value)
        message = f"{writer} writes to {shared}, a view of which {needed}"
        remedy = (
            "Views share one version counter, so a write to any part counts. Collect the results "
            "in a list and stack them, or clone the view that is read."
        )
    elif flow.type(written).size != flow.type(clash.value).size:
        message = f"{writer} overwrites part of {name}, which {needed}"
    if optimizers:
        remedy = (
            "Call backward before the optimizer's step, or run the forward again after it. If a "
            "state carries this graph from an earlier training step, detach that state."
        )
    related = [place._replace(label=f"{who} saves it here")]
    if raised == NONE:
        message += "; PyTorch does not notice, and the gradient is wrong"
        remedy = "A write through .data is not checked. Move it after the backward, or clone first."
    else:
        related.append(
            scope_place(flow, flow.enclosing(raised, ScopeKind.PASS)[0], "this backward raises")
        )
    type_ = flow.type(clash.value)
    return replace(
        write.finding("inplace", "error", message),
        remedy=remedy,
        evidence=(("saved", f"{name}: {type_.dtype}{list(type_.shape)}"), *context(flow, step)),
        related=tuple(related),
    )


def _is_view(flow: Flow, value: int) -> bool:
    step = flow.producer(value)
    return step != NONE and has(flow.steps.flags[step], StepFlag.VIEW)


def _base_name(flow: Flow, value: int) -> str:
    """The first name of any value in the same memory."""
    same = (flow.values.storage == flow.values.storage[value]) & (flow.values.name != NONE)
    return name_of(flow, int(same.argmax())) if same.any() else "a tensor"
