"""How a carry's gradient comes through the backward of one iteration, operator by operator."""

from collections import defaultdict
from typing import NamedTuple

from ... import query
from ...store import NONE, Carry, Role, Scope, ScopeKind, Store, rows_of


class Gain(NamedTuple):
    scope: int
    """The backward of an operator or custom Function, or -1 where gradients were added."""
    factor: float


class Passage(NamedTuple):
    gains: list[Gain]
    """Along the heaviest path. They multiply to the iteration's whole factor."""
    fed: float
    """The largest share of a gradient on that path that did not come from the next iteration."""


def passage(recording: Store, iteration: int, carry: Carry, moving: list[Carry]) -> Passage:
    """`iteration` is a forward scope, and not the loop's last. `moving` are the carries whose
    gradients count as coming from the next iteration."""
    number = recording.scope(iteration).index
    arriving = {c.values[number + 1]: c.grad_norms[number + 1] or 0.0 for c in moving}
    # By operator: the norm and the value of its heaviest output that leads to the next iteration.
    outputs: dict[int, tuple[float, int]] = {}
    # By value: the shares of its gradient that came from there, and the size of all the others.
    carried: dict[int, list[tuple[float, int]]] = defaultdict(list)
    foreign: dict[int, float] = defaultdict(float)
    for scope, role, primal, norm in _ports(recording, iteration):
        if role == Role.RECEIVED and (primal in arriving or primal in carried):
            outputs[scope] = max(outputs.get(scope, (0.0, NONE)), (norm, primal))
        elif role == Role.HANDED and scope in outputs:
            carried[primal].append((norm, scope))
        elif role == Role.HANDED:
            foreign[primal] += norm
    # From the carry, follow the largest share of each gradient to the next iteration.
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


def first_backward(recording: Store, iteration: int) -> Scope:
    visits = map(recording.scope, recording.visits(iteration).tolist())
    return next(visit for visit in visits if visit.phase == "backward")


def _ports(recording: Store, iteration: int) -> list[tuple[int, int, int, float]]:
    """Of the nodes in an iteration's first backward, in order: scope, role, primal and norm."""
    (*_, values, scopes), ports = query.arrays_of(recording), query.all_ports(recording)
    backward = first_backward(recording, iteration)
    after = rows_of(scopes.first, 0, backward.stop).stop
    ports = ports.where(rows_of(ports.scope, backward.id + 1, after))
    is_node = (scopes.origin[ports.scope] != NONE) | (
        scopes.kind[ports.scope] == ScopeKind.FUNCTION
    )
    ports = ports.where(is_node & (ports.value != NONE) & (ports.primal != NONE))
    columns = ports.scope, ports.role, ports.primal, values.norm[ports.value]
    return list(zip(*(column.tolist() for column in columns), strict=True))
