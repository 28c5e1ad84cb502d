"""How a carry's gradient comes through the backward of one iteration, operator by operator."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ...store import NONE, Carry, Role, ScopeFlag, ScopeKind, rows_of
from ..flow import Flow, has


class Gain(NamedTuple):
    scope: int
    """The backward of an operator or custom Function, or -1 where gradients were added."""
    factor: float


class Passage(NamedTuple):
    gains: list[Gain]
    """Along the heaviest path. They multiply to the iteration's whole factor."""
    fed: float
    """The largest share of a gradient on that path that did not come from the next iteration."""


def passage(flow: Flow, iteration: int, carry: Carry, moving: list[Carry]) -> Passage:
    """`iteration` is a forward scope, and not the loop's last. `moving` are the carries whose
    gradients count as coming from the next iteration."""
    number = int(flow.scopes.index[iteration])
    arriving = {c.values[number + 1]: c.grad_norms[number + 1] or 0.0 for c in moving}
    # For each operator, its heaviest output that leads to the next iteration; for each value,
    # the shares of its gradient.
    outputs: dict[int, tuple[float, int]] = {}
    carried: dict[int, list[tuple[float, int]]] = defaultdict(list)
    foreign: dict[int, float] = defaultdict(float)
    for scope, role, primal, norm in _ports(flow, iteration):
        if role == Role.RECEIVED and (primal in arriving or primal in carried):
            outputs[scope] = max(outputs.get(scope, (0.0, NONE)), (norm, primal))
        elif role == Role.HANDED and scope in outputs:
            carried[primal].append((norm, scope))
        elif role == Role.HANDED:
            foreign[primal] += norm
    gains, fed, seen = [], 0.0, set()
    primal, whole = carry.values[number], carry.grad_norms[number] or 0.0
    while whole > 0 and primal not in seen and (primal in carried or primal in arriving):
        seen.add(primal)
        share, scope = max(carried[primal]) if primal in carried else (0.0, NONE)
        if primal in arriving and arriving[primal] >= share:
            share, scope = arriving[primal], NONE
            foreign[primal] = max(
                foreign[primal], whole - share - sum(n for n, _ in carried[primal])
            )
        fed = max(fed, foreign[primal] / whole)
        if not share > 0:
            break
        gains.append(Gain(NONE, whole / share))
        if scope == NONE or not outputs[scope][0] > 0:
            break
        whole, primal = outputs[scope]
        gains.append(Gain(scope, share / whole))
    return Passage(gains, fed)


def first_backward(flow: Flow, iteration: int) -> int:
    visits = flow.recording.visits(iteration)
    return int(visits[has(flow.scopes.flags[visits], ScopeFlag.BACKWARD)][0])


def _ports(flow: Flow, iteration: int) -> list[tuple[int, int, int, float]]:
    """Of the nodes in an iteration's first backward, in order: scope, role, primal and norm."""
    scopes, ports = flow.scopes, flow.ports
    mirror = first_backward(flow, iteration)
    stop = int(scopes.first.searchsorted(scopes.stop[mirror]))
    span = rows_of(ports.scope, mirror + 1, stop)
    rows = np.arange(span.start, span.stop)
    owners = ports.scope[rows]
    rows = rows[(scopes.origin[owners] != NONE) | (scopes.kind[owners] == ScopeKind.FUNCTION)]
    rows = rows[(ports.value[rows] != NONE) & (ports.primal[rows] != NONE)]
    columns = (
        ports.scope[rows],
        ports.role[rows],
        ports.primal[rows],
        flow.norms[ports.value[rows]],
    )
    return list(zip(*(column.tolist() for column in columns), strict=True))
