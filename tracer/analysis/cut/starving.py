"""Finds the leaves that are owed a gradient, and never got one."""

import re
from collections import defaultdict
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from ...store import NONE, OperandFlag, Role, ScopeKind, ValueFlag
from ..flow import Flow, has
from .zeros import filled_in

_LONGEST_UPDATE = 24


def starving_leaves(flow: Flow) -> list[list[int]]:
    """The values of each: an update gives a leaf a new value in the same memory."""
    storage, names, ports = flow.values.storage, flow.values.name, flow.ports
    is_leaf = has(flow.values.flags, ValueFlag.LEAF)
    is_parameter = has(flow.values.flags, ValueFlag.PARAMETER)
    gradients = np.isin(ports.role, [Role.RECEIVED, Role.HANDED]) & (ports.value != NONE)
    gradients &= (ports.primal != NONE) & is_leaf[ports.primal]
    are_zeros = gradients & filled_in(flow)[ports.value]
    fed = ports.primal[gradients & ~are_zeros]
    starving = is_leaf & ~np.isin(storage, storage[fed])
    # `w = (w - step).detach().requires_grad_()` is one leaf to the user.
    starving &= ~np.isin(names, names[fed]) | (names == NONE) | is_parameter
    held = in_optimizer(flow)
    # One that an optimizer changed had its `.grad` assigned by hand, or filled with zeros.
    updating = flow.scopes.kind[flow.steps.scope] == ScopeKind.OPTIMIZER
    written = updating[flow.operands.step] & has(flow.operands.flags, OperandFlag.WRITTEN)
    read = flow.operands.value[updating[flow.operands.step] & ~flow.is_output]
    applied = are_zeros & np.isin(storage[ports.value], storage[read[~(flow.norms[read] > 0)]])
    by_hand = np.setdiff1d(storage[flow.operands.value[written]], storage[ports.primal[applied]])
    starving &= ~np.isin(storage, by_hand)
    if held.any():
        # A module that no optimizer holds is frozen, as a teacher is.
        starving &= held | ~is_parameter
    groups = defaultdict(list)
    for leaf in np.flatnonzero(starving).tolist():
        groups[int(storage[leaf])].append(leaf)
    trained = set(storage[fed].tolist())
    return [
        values
        for values in groups.values()
        if held[values[0]] or not _follows(flow, values[-1], trained)
    ]


def awaited(flow: Flow, starving: list[list[int]]) -> int:
    """A bit for each leaf that an optimizer holds, or whose `.grad` the script reads."""
    held = in_optimizer(flow)
    text = "\n".join(flow.recording.run.sources.values())
    read = set(re.findall(r"(\w+)\.grad\b", text))
    # After `w.data = f(w)`, the name means the new leaf.
    read -= set(re.findall(r"(\w+)\.data\s*=[^=]", text))
    return sum(
        1 << n
        for n, (first, *_) in enumerate(starving)
        if held[first]
        or (flow.name(first) in read and not has(flow.values.flags[first], ValueFlag.PARAMETER))
    )


def in_optimizer(flow: Flow) -> NDArray[np.bool_]:
    """For each value, whether an optimizer holds it."""
    optimized = flow.ports.value[flow.ports_of(ScopeKind.OPTIMIZER, Role.ARGUMENT)]
    return np.isin(flow.values.storage, flow.values.storage[optimized])


def _follows(flow: Flow, leaf: int, trained: set[int]) -> bool:
    """Whether it comes from a trained leaf: a target network, or an update by `x.data = ...`."""
    is_parameter = has(flow.values.flags[leaf], ValueFlag.PARAMETER)
    pending = [leaf] if is_parameter or not flow.name(leaf) else []
    for value in islice(pending, _LONGEST_UPDATE):
        if flow.values.storage[value] in trained:
            return True
        if flow.producer(value) != NONE:
            pending += flow.inputs(flow.producer(value))
    return False
