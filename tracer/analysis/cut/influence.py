"""Which values influence a loss, and which still carry a leaf's gradient."""

import re

import numpy as np

from ... import query
from ...store import (
    NONE,
    Column,
    Event,
    OperandFlag,
    Role,
    ScopeFlag,
    ScopeKind,
    StepFlag,
    Store,
    ValueFlag,
)
from ..explain import families

_SETS_A_LEAF = re.compile(r"\bParameter\(|\.data\s*=[^=]")


def influencing(recording: Store, losses: list[int], barred: Column) -> Column:
    """Which values' elements flow into a loss, with or without a gradient, by no barred step."""
    steps, operands, *_ = query.arrays_of(recording)
    is_first = np.diff(operands.step, prepend=NONE) != 0
    ignored = is_first & steps.of(families.SHAPE_ONLY | {"copy", "fill"})[operands.step]
    return operands.ancestors(losses, ~ignored & ~barred[operands.step])


@query.cached
def starts_afresh(recording: Store) -> Column:
    """Which steps give a leaf its starting value or its update. No gradient is owed there."""
    steps, operands, values, _ = query.arrays_of(recording)
    is_leaf, copies = values.has(ValueFlag.LEAF), steps.of(families.COPIES | {"_to_copy"})
    makes_leaf = steps.making(is_leaf)
    writes = steps.having(operands.has(OperandFlag.WRITTEN)) | steps.of({Event.REFRESH})
    afresh = makes_leaf & writes | steps.making(values.has(ValueFlag.PARAMETER))
    is_copy = (values.producer != NONE) & copies[values.producer]
    for step in np.flatnonzero(makes_leaf & copies & ~afresh).tolist():
        source = query.operands(recording, step).inputs[0]
        while is_copy[source] and not is_leaf[source]:
            source = query.inputs_of(recording, source)[0]
        afresh[step] = is_leaf[source]
    # A parameter outside any module looks like any leaf: only the text tells them apart.
    detaching = makes_leaf & steps.of({"detach"})
    for step in steps.first_on_each_line(np.flatnonzero(detaching)):
        if _SETS_A_LEAF.search(query.source_line(recording, query.site_of(recording, step))):
            afresh |= detaching & (steps.line == steps.line[step])
    return afresh


def tracked_inputs(recording: Store) -> Column:
    """Which operands are inputs to which a gradient can pass from their step's outputs."""
    steps, operands, values, _ = query.arrays_of(recording)
    tracked = operands.has(OperandFlag.REQUIRES_GRAD)
    tracked &= steps.has(StepFlag.DIFFERENTIABLE)[operands.step]
    tracked |= steps.of({Event.REFRESH})[operands.step]
    # Autograd sees nothing of a custom Function's forward: its backward decides what passes.
    for call in map(recording.scope, _differentiable_functions(recording)):
        arguments, stop = {p.value for p in recording.ports(call.id, Role.ARGUMENT)}, call.stop
        # Once the forward has ended, autograd makes a view of each argument that it returned.
        for port in recording.ports(call.id, Role.RESULT):
            if port.value in arguments and stop < len(steps):
                is_view = query.family(recording.op(stop)) == "view"
                stop += is_view and query.operands(recording, stop).inputs == [port.value]
        visits = map(recording.scope, recording.visits(call.id).tolist())
        ran = [v.id for v in visits if v.phase == "backward" and not v.flags & ScopeFlag.FAILED]
        served = {port.primal for visit in ran for port in recording.ports(visit, Role.HANDED)}
        rows = operands.within(call.first, stop)
        read = operands.value[rows]
        passing = [value in (served if ran else arguments) for value in read.tolist()]
        tracked[rows] = (values.producer[read] >= call.first) | np.array(passing, bool)
    return tracked & operands.is_input


def _differentiable_functions(recording: Store) -> list[int]:
    """The calls of custom Functions with a result that went on to need or get a gradient."""
    operands = query.arrays_of(recording).operands
    results = query.ports_of(recording, ScopeKind.FUNCTION, Role.RESULT)
    needing = operands.value[operands.has(OperandFlag.REQUIRES_GRAD)]
    wanted = np.isin(results.value, np.concatenate([needing, query.all_ports(recording).primal]))
    return np.unique(results.scope[wanted]).tolist()
