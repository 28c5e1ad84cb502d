"""Tells which steps compute a tangent in forward mode, and of which operator.

PyTorch runs an operator's tangent formula right after the operator, as ordinary steps with the same
stack. They differ only in where they lead: to a result's tangent, and not to the result.
"""

import numpy as np

from .. import query
from ..store import NONE, Column, Event, Store


@query.cached
def readouts(recording: Store) -> list[int]:
    """The steps at which a tangent was taken from its result. Each reads the two of them."""
    return np.flatnonzero(query.arrays_of(recording).steps.of({Event.TANGENT})).tolist()


@query.cached
def operator_of_tangent(recording: Store, step: int) -> int:
    """The operator whose tangent formula holds this step; -1 if none does."""
    steps, operands, *_ = query.arrays_of(recording)
    if not (later := [readout for readout in readouts(recording) if readout > step]):
        return NONE
    made = dict.fromkeys(query.operands(recording, step).outputs, 1)
    reached = operands.spread(made, operands.within(step + 1, later[-1]))
    for readout in later:
        result, tangent = query.operands(recording, readout).inputs
        if result in reached:
            break
        if tangent in reached:
            is_primal = _leading_to(recording, result)
            while (step := step - 1) >= 0 and steps.line[step] == steps.line[step + 1]:
                if is_primal[step]:
                    return step
            break
    return NONE


@query.cached
def _leading_to(recording: Store, result: int) -> Column:
    steps, operands, *_ = query.arrays_of(recording)
    return steps.making(operands.ancestors([result], operands.is_input))
