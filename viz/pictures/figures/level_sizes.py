"""How large each element of an `associative_scan` is as it passes the levels, and its gradient."""

from itertools import takewhile
from typing import NamedTuple

import numpy as np

from ....tracer.recording import Recording
from ....tracer.store import NONE, Column, Role, ScopeKind
from .levels import Level

_MOST_TENSORS = 2

Size = tuple[float | None, ...]
"""For each of an element's first tensors: a scalar's own value, or else its norm. It is None where
there is no gradient, or the elements were not kept."""


class Sizes(NamedTuple):
    """Each maps an element's position to its size."""

    inputs: dict[int, Size]
    joints: list[dict[int, Size]]
    """What each level's combinations give."""
    results: dict[int, Size]


def sizes_of(
    recording: Recording, loop: int, levels: list[Level], shown: int, pass_: int = NONE
) -> Sizes:
    """Of the first elements; with a pass, of their gradients."""

    def read(values: list[int], picks: dict[int, int], role: Role) -> dict[int, Size]:
        arrays = [
            recording.array(value) if pass_ == NONE else gradient(value, role)
            for value in values[:_MOST_TENSORS]
        ]
        return {
            position: tuple(None if array is None else _size(array[row]) for array in arrays)
            for position, row in picks.items()
        }

    def gradient(value: int, role: Role) -> Column | None:
        """What the scan's own operators hand to a value, or what its maker receives."""
        within, shares = recording.scope(pass_), []
        for port in recording.gradients(value):
            row = recording.scope(port.scope)
            own = row.kind == ScopeKind.OPERATOR and first <= row.origin < stop
            if own and port.role == role and within.first <= row.first < within.stop:
                shares.append(recording.array(port.value))
        return np.sum(shares, 0) if shares and all(s is not None for s in shares) else None

    rows = [recording.scope(row) for row in recording.iterations(loop)]
    first, stop, height = rows[0].first, rows[-1].stop, len(levels) // 2
    sliced = [_sliced(recording, row.first, row.stop) for row in rows[:height]]
    filled = [
        _filled(recording, row.first, row.stop, operands)
        for row, operands in zip(rows[height:], reversed(sliced), strict=True)
    ]
    # Nothing slices the top level's one pair: the next level stacks it beside the first element.
    steps = map(recording.step, range(rows[height].first, rows[height].stop))
    top = [step.inputs[-1].value for step in steps if step.op == "aten.stack.default"]
    joints = []
    for level, values in zip(levels, [*sliced[1:], top[-len(sliced[0]) :], *filled], strict=True):
        stride = level.span * (2 if level.direction == "up" else 1)
        targets = takewhile(lambda target: target < shown, level.targets)
        joints.append(read(values, {target: target // stride for target in targets}, Role.RECEIVED))
    every = {element: element for element in range(shown)}
    return Sizes(
        read(sliced[0], every, Role.HANDED), joints, read(filled[-1], every, Role.RECEIVED)
    )


def _sliced(recording: Recording, first: int, stop: int) -> list[int]:
    """The tensors that enter a level on the way up. It begins by taking the even rows of each."""
    steps = map(recording.step, range(first, stop))
    evens = takewhile(lambda step: not step.arguments.get("start"), steps)
    return [step.inputs[0].value for step in evens]


def _filled(recording: Recording, first: int, stop: int, entered: list[int]) -> list[int]:
    """The prefixes that a level on the way down makes: its last results that it does not read."""
    unread: dict[int, None] = {}
    for step in map(recording.step, range(first, stop)):
        for operand in step.inputs:
            unread.pop(operand.value, None)
        unread |= dict.fromkeys(operand.value for operand in step.outputs)
    return list(unread)[-len(entered) :]


def _size(tensor: Column) -> float:
    if tensor.size == 1 and not np.iscomplexobj(tensor):
        return float(tensor.item())
    return float(np.hypot.reduce(np.abs(tensor).astype(float).ravel(), initial=0))
