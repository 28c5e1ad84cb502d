"""Tells the zeros that a control-flow call filled in from the gradients that came from a loss."""

import numpy as np
from numpy.typing import NDArray

from ...store import NONE, Event, rows_of
from ..flow import Flow


def filled_in(flow: Flow) -> NDArray[np.bool_]:
    """For each value, whether it is such a zero, or a gradient computed from those alone."""
    filled = np.zeros(len(flow.values), bool)
    events = np.flatnonzero(flow.steps_of({Event.ZEROS}))
    if not len(events):
        return filled
    ports, scopes = flow.ports, flow.scopes
    made: set[int] = set()
    for pass_ in flow.passes.tolist():
        first, stop = int(scopes.first[pass_]), int(scopes.stop[pass_])
        if own := events[rows_of(events, first, stop)].tolist():
            seeds = ports.value[flow.loss_ports[ports.scope[flow.loss_ports] == pass_]].tolist()
            zeros = {value for step in own for value in flow.outputs(step)}
            made |= _spread(flow, zeros, own[0], stop) - _spread(flow, {*seeds}, first, stop)
    filled[[*made]] = True
    # A gradient that went through NumPy shows no way from a seed.
    return filled & ~(flow.norms > 0)


def _spread(flow: Flow, values: set[int], first: int, stop: int) -> set[int]:
    """The values, and all that the steps first..stop-1 compute from them."""
    rows = rows_of(flow.operands.step, first, stop)
    columns = (flow.operands.step, flow.operands.value, flow.is_output)
    reader = NONE
    for step, value, is_output in zip(*(column[rows].tolist() for column in columns), strict=True):
        if not is_output:
            if value in values:
                reader = step
        elif step == reader:
            values.add(value)
    return values
