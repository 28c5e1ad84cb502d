"""Finds the leaves that are owed a gradient, and never got one."""

from collections import defaultdict
from itertools import islice

import numpy as np

from ..recording import NONE, Role, ScopeKind, ValueFlag
from .flow import Flow, has

_LONGEST_UPDATE = 24


def starving_leaves(flow: Flow) -> list[list[int]]:
    """The values of each: an update gives a leaf a new value in the same memory."""
    storage, names, ports = flow.values.storage, flow.values.name, flow.ports
    is_leaf = has(flow.values.flags, ValueFlag.LEAF)
    is_parameter = has(flow.values.flags, ValueFlag.PARAMETER)
    gradients = np.isin(ports.role, [Role.RECEIVED, Role.HANDED]) & (ports.value != NONE)
    fed = ports.primal[gradients & (ports.primal != NONE)]
    fed = fed[is_leaf[fed]]
    starving = is_leaf & ~np.isin(storage, storage[fed])
    # `w = (w - step).detach().requires_grad_()` is one leaf to the user.
    starving &= ~np.isin(names, names[fed]) | (names == NONE) | is_parameter
    optimized = ports.value[flow.ports_of(ScopeKind.OPTIMIZER, Role.ARGUMENT)]
    in_optimizer = np.isin(storage, storage[optimized])
    if len(optimized):
        # A module that no optimizer holds is frozen, as a teacher is.
        starving &= in_optimizer | ~is_parameter
    groups = defaultdict(list)
    for leaf in np.flatnonzero(starving).tolist():
        groups[int(storage[leaf])].append(leaf)
    trained = set(storage[fed].tolist())
    return [
        values
        for values in groups.values()
        if in_optimizer[values[0]] or not _follows(flow, values[-1], trained)
    ]


def _follows(flow: Flow, leaf: int, trained: set[int]) -> bool:
    """Whether a parameter is a copy or an average of a trained one, as a target network's is."""
    pending = [leaf] if has(flow.values.flags[leaf], ValueFlag.PARAMETER) else []
    for value in islice(pending, _LONGEST_UPDATE):
        if flow.values.storage[value] in trained:
            return True
        if flow.producer(value) != NONE:
            pending += flow.inputs(flow.producer(value))
    return False
