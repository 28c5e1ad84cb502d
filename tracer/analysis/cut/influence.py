"""Which values influence a loss, and which still carry a leaf's gradient."""

import re
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from ...store import (
    NONE,
    Event,
    OperandFlag,
    Role,
    ScopeFlag,
    ScopeKind,
    StepFlag,
    ValueFlag,
    rows_of,
)
from ..blame import blame, source_line
from ..explain import families
from ..flow import Flow, has

_SETS_A_LEAF = re.compile(r"\bParameter\(|\.data\s*=[^=]")


def influencing(flow: Flow, losses: list[int], afresh: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """For each value, whether its elements flow into a loss, with or without a gradient."""
    operands = flow.operands
    first_input = np.diff(operands.step, prepend=NONE) != 0
    ignores_self = flow.steps_of(families.SHAPE_ONLY | {"copy", "fill"})
    through = ~(first_input & ignores_self[operands.step]) & ~afresh[operands.step]
    return flow.ancestors(losses, through)


def starts_afresh(flow: Flow) -> NDArray[np.bool_]:
    """The steps that give a leaf its starting value or its update. No gradient is owed there."""
    afresh = np.zeros(len(flow.steps), bool)
    leaves = has(flow.values.flags, ValueFlag.LEAF)
    made = np.flatnonzero(
        (leaves | has(flow.values.flags, ValueFlag.PARAMETER)) & (flow.values.producer != NONE)
    )
    steps = flow.values.producer[made]
    writes = flow.steps_with(has(flow.operands.flags, OperandFlag.WRITTEN)) | flow.steps_of(
        {Event.REFRESH}
    )
    copies = flow.steps_of(families.COPIES | {"_to_copy"})
    afresh[steps[writes[steps] | has(flow.values.flags[made], ValueFlag.PARAMETER)]] = True
    for step in steps[copies[steps] & ~afresh[steps]].tolist():
        source = flow.inputs(step)[0]
        while (
            not leaves[source] and flow.producer(source) != NONE and copies[flow.producer(source)]
        ):
            source = flow.inputs(flow.producer(source))[0]
        afresh[step] = leaves[source]
    # A parameter outside any module looks like any leaf: only the text tells them apart.
    detaching = steps[flow.steps_of({"detach"})[steps]]
    stacks, firsts = np.unique(flow.steps.stack[detaching], return_index=True)
    lines = [source_line(flow, blame(flow, step).site) for step in detaching[firsts].tolist()]
    setting = stacks[np.array([bool(_SETS_A_LEAF.search(line)) for line in lines], bool)]
    afresh[detaching[np.isin(flow.steps.stack[detaching], setting)]] = True
    return afresh


def tracked_rows(flow: Flow) -> NDArray[np.bool_]:
    """For each operand row, whether a gradient can pass from the step's outputs to that input."""
    operands, scopes = flow.operands, flow.scopes
    tracked = has(operands.flags, OperandFlag.REQUIRES_GRAD)
    tracked &= has(flow.steps.flags, StepFlag.DIFFERENTIABLE)[operands.step]
    tracked |= flow.steps_of({Event.REFRESH})[operands.step]
    # Autograd sees nothing of a custom Function's forward: its backward decides what passes.
    for function, served in _differentiable_functions(flow).items():
        arguments = {port.value for port in flow.recording.ports(function, Role.ARGUMENT)}
        # Once the forward has ended, autograd makes a view of each argument that it returned.
        stop = scopes.stop[function]
        for port in flow.recording.ports(function, Role.RESULT):
            if port.value in arguments and stop < len(flow.steps):
                stop += flow.family(stop) == "view" and flow.inputs(stop) == [port.value]
        rows = rows_of(operands.step, scopes.first[function], stop)
        served = arguments if served is None else served
        values = operands.value[rows].tolist()
        inside = flow.values.producer[values] >= scopes.first[function]
        tracked[rows] = inside | np.array([value in served for value in values], bool)
    return tracked & ~flow.is_output


def _differentiable_functions(flow: Flow) -> dict[int, set[int] | None]:
    """For each, the arguments to which its backward gave a gradient; None if that never ran."""
    scopes, ports = flow.scopes, flow.ports
    results = flow.ports_of(ScopeKind.FUNCTION, Role.RESULT)
    if not len(results):
        return {}
    needing = flow.operands.value[has(flow.operands.flags, OperandFlag.REQUIRES_GRAD)]
    results = results[np.isin(ports.value[results], np.concatenate([needing, ports.primal]))]
    found: dict[int, set[int] | None] = dict.fromkeys(ports.scope[results].tolist())
    handed = flow.ports_of(ScopeKind.FUNCTION, Role.HANDED)
    served = defaultdict(set)
    for scope, primal in zip(
        scopes.original[ports.scope[handed]], ports.primal[handed], strict=True
    ):
        served[int(scope)].add(int(primal))
    ran = has(scopes.flags, ScopeFlag.BACKWARD) & ~has(scopes.flags, ScopeFlag.FAILED)
    finished = scopes.original[ran & (scopes.kind == ScopeKind.FUNCTION)].tolist()
    found.update((function, served[function]) for function in finished if function in found)
    return found


def descendants(flow: Flow, groups: dict[int, int], tracked: NDArray[np.bool_]) -> dict[int, int]:
    """Spreads each value's set of leaves, a bit mask, forward along the tracked inputs."""
    masks = dict(groups)
    has_tracked = flow.steps_with(tracked)[flow.operands.step]
    rows = np.flatnonzero(tracked | (flow.is_output & has_tracked))
    columns = (flow.operands.step, flow.operands.value, flow.is_output)
    current, mask = NONE, 0
    for step, value, is_output in zip(*(column[rows].tolist() for column in columns), strict=True):
        if step != current:
            current, mask = step, 0
        if not is_output:
            mask |= masks.get(value, 0)
        elif mask:
            masks[value] = masks.get(value, 0) | mask
    return masks
