"""Finds writes to a tensor that a backward still needed, and names both ends."""

import re
from typing import NamedTuple

import numpy as np

from ... import query
from ...store import NONE, Column, Event, OperandFlag, Role, ScopeKind, StepFlag, Store
from ...store.elements import unrepeated
from ..blame import blame, blame_scope, line_of, name_of
from ..finding import Finding
from .failures import Failure, backward_failures
from .messages import TorchError

_SHAPE = re.compile(r"\[[\w.]+ \[([\d, ]*)\]\]")


class _Clash(NamedTuple):
    saver: int
    """The step that saved the tensor."""
    value: int
    writer: int
    written: int
    """What that step overwrote: the saved value, or another in the same memory."""


def find_inplace(recording: Store) -> list[tuple[Finding, str | None]]:
    """Each finding, with the message of the exception that it explains, if PyTorch raised one."""
    raised = [
        (_finding(recording, clash, failure), failure.message)
        for failure in backward_failures(recording, TorchError.SAVED_OVERWRITTEN)
        if (clash := _clash_behind(recording, failure))
    ]
    return [*raised, *((_finding(recording, clash, None), None) for clash in _silent(recording))]


def _clashes(recording: Store, saved: Column, savers: Column, until: Column | int) -> list[_Clash]:
    """The first write to the memory of each saved value, after its saver and before `until`."""
    steps, operands, values, _ = query.arrays_of(recording)
    rows = operands.has(OperandFlag.WRITTEN)
    written, writers = operands.value[rows], operands.step[rows]
    if not len(written):
        return []
    # One key orders the writes by storage and then by step, so that all are searched at once.
    storages = np.unique(values.storage[written])
    keys, wanted = (
        storages.searchsorted(values.storage[value]) * np.int64(len(steps)) + step
        for value, step in ((written, writers), (saved, savers))
    )
    order = keys.argsort(stable=True)
    found = order[np.minimum(keys[order].searchsorted(wanted, "right"), len(keys) - 1)]
    written, writers = written[found], writers[found]
    hit = values.storage[written] == values.storage[saved]
    hit &= (savers < writers) & (writers < until)
    return list(map(_Clash, *(each[hit].tolist() for each in (savers, saved, writers, written))))


def _clash_behind(recording: Store, failure: Failure) -> _Clash | None:
    match = _SHAPE.search(failure.message)
    shape = tuple(int(size) for size in re.findall(r"\d+", match[1])) if match else None
    for saved, savers in _saved_by(recording, failure):
        if clashes := _clashes(recording, saved, savers, failure.step):
            named = [clash for clash in clashes if recording.type(clash.value).shape == shape]
            # The backward meets the last use first.
            return max(named or clashes, key=lambda clash: clash.saver)
    return None


def _saved_by(recording: Store, failure: Failure) -> list[tuple[Column, Column]]:
    """Values and the steps that saved them: those known to be saved, then all that may be."""
    operands, forward = query.arrays_of(recording).operands, failure.forward
    if failure.owner.kind == ScopeKind.FUNCTION:
        saved = [port.value for port in recording.ports(failure.owner.id, Role.SAVED)]
        return [(np.array(saved, int), np.full(len(saved), forward.stop - 1))]
    inside = (operands.step >= forward.start) & (operands.step < forward.stop)
    inside &= ~operands.has(OperandFlag.WRITTEN)
    choices = (inside & operands.has(OperandFlag.SAVED), inside)
    return [(operands.value[rows], operands.step[rows]) for rows in choices]


def _silent(recording: Store) -> list[_Clash]:
    """Writes that PyTorch cannot see, as those through `.data`: the backward reads new numbers."""
    steps, operands, _, scopes = query.arrays_of(recording)
    last_backward, ran = np.full(len(steps), NONE), np.flatnonzero(scopes.origin != NONE)
    last_backward[scopes.origin[ran]] = ran
    rows = operands.has(OperandFlag.SAVED) & (last_backward != NONE)[operands.step]
    saved, savers = operands.value[rows], operands.step[rows]
    by_lines: dict[tuple[int, int], _Clash] = {}
    for clash in _clashes(recording, saved, savers, scopes.first[last_backward[savers]]):
        by_lines.setdefault((steps.line.item(clash.saver), steps.line.item(clash.writer)), clash)
    return [c for c in by_lines.values() if _read_changed(recording, c, last_backward[c.saver])]


def _read_changed(recording: Store, clash: _Clash, backward: int) -> bool:
    # Batch norm saves its running statistics, but reads them back only in eval mode.
    is_training = recording.arguments(clash.saver).get("training")
    is_statistic = is_training or "batch_norm" in recording.op(clash.writer)
    if is_statistic or recording.has(clash.writer, StepFlag.BACKWARD):
        return False
    before, node = recording.elements(clash.value), recording.scope(backward)
    storage = query.arrays_of(recording).values.storage
    for step in (s for s in range(node.first, node.stop) if recording.op(s) != Event.REFRESH):
        for value in query.operands(recording, step).inputs:
            if storage[value] == storage[clash.value] and recording.producer(value) >= clash.writer:
                now = recording.elements(value)
                if before is not None and now is not None and now.shape == before.shape:
                    before, now = unrepeated(before, now)
                    return not np.array_equal(before, now, equal_nan=True)
    return False


def _finding(recording: Store, clash: _Clash, failure: Failure | None) -> Finding:
    write, saver = blame(recording, clash.writer), blame(recording, clash.saver)
    if failure and failure.owner.kind == ScopeKind.FUNCTION:
        saver = blame_scope(recording, failure.owner.id)
    name, type_ = name_of(recording, clash.value), recording.type(clash.value)
    deed = f"overwrites {name}, which"
    remedy = "Write out of place (x = x + y, not x += y), or clone the tensor before the write."
    made = recording.producer(clash.value)
    if made != NONE and recording.has(made, StepFlag.VIEW):
        deed = f"writes to {_base_name(recording, clash.value)}, a view of which"
        remedy = (
            "Views share one version counter, so a write to any part counts. Collect the results "
            "in a list and stack them, or clone the view that is read."
        )
    elif recording.type(clash.written).size != type_.size:
        deed = f"overwrites part of {name}, which"
    if query.enclosing(recording, clash.writer, ScopeKind.OPTIMIZER):
        write = write._replace(label="the optimizer's step")
        remedy = (
            "Call backward before the optimizer's step, or run the forward again after it. If a "
            "state carries this graph from an earlier training step, detach that state."
        )
    where = line_of(saver.site, write.site)
    message = f"{write.label} {deed} {saver.label} ({where}) saved for its backward"
    related = [saver._replace(label=f"{saver.label} saves it here")]
    if failure:
        raising = query.enclosing(recording, failure.step, ScopeKind.PASS)[0]
        related.append(blame_scope(recording, raising, "this backward raises"))
    else:
        message += "; PyTorch does not notice, and the gradient is wrong"
        remedy = "A write through .data is not checked. Move it after the backward, or clone first."
    evidence = [("saved", f"{name}: {type_.dtype}{list(type_.shape)}")]
    return write.finding("inplace", "error", message, remedy, evidence, related)


def _base_name(recording: Store, value: int) -> str:
    """The first name of any value in the same memory."""
    values = query.arrays_of(recording).values
    same = (values.storage == values.storage[value]) & (values.name != NONE)
    return name_of(recording, int(same.argmax())) if same.any() else "a tensor"
