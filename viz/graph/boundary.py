"""What a closed part reads from outside, and which gradients it hands on.

A gradient is known by its value together with its primal, because add's backward hands one
tensor to two inputs and runs nothing.
"""

from typing import NamedTuple

import numpy as np

from ...tracer.store import NONE, Column, OperandFlag, Role, ScopeKind, StepFlag, rows_of
from .entries import Range
from .facts import Facts
from .model import NodeKind
from .part import Part

_MANY = 64
_FEW = 6
_OWNS_PORTS = (ScopeKind.OPERATOR.value, ScopeKind.FUNCTION.value)


class Item(NamedTuple):
    """A value, or with `bundle` many of which it is the first."""

    value: int
    primal: int = NONE
    bundle: Column | None = None

    @property
    def key(self) -> tuple[int, int]:
        return self.value, self.primal


class Boundary(NamedTuple):
    reads: list[Item]
    hands: list[Item]
    grads: Column | None = None
    """What the leaves' `.grad` became inside a box."""


def boundary(facts: Facts, part: Part, starts: Column) -> Boundary:
    """`starts` are the steps at which the drawing's parts begin and end, in order."""
    if not part.wired:
        return Boundary([], [])
    if part.kind in (NodeKind.STEP, NodeKind.SUM, NodeKind.GAP):
        inputs = facts.operands(part.first).inputs
        if part.label == "tensor":  # it reads the very numbers that it returns
            return Boundary([], [])
        if len(inputs) > _MANY:
            return Boundary(_bundled(facts, np.array(inputs), None, starts), [])
        primals = dict(received_around(facts, part))
        return Boundary([Item(value, primals.get(value, NONE)) for value in inputs], [])
    is_operator = part.kind in (NodeKind.OPERATOR, NodeKind.LEAF)
    if is_operator and max(part.stop - part.first, facts.port_count(part.row)) <= _MANY:
        return _of_operator(facts, part)
    return _of_box(facts, part, starts)


def received_around(facts: Facts, part: Part) -> list[tuple[int, int]]:
    """The gradients that the open operator or custom Function around a step received."""
    row = facts.tables.steps.scope.item(part.first)
    if facts.tables.scopes.kind.item(row) in _OWNS_PORTS:
        return facts.gradients(row, Role.RECEIVED)
    return []


def inside(steps: Column, ranges: list[Range]) -> Column:
    return np.searchsorted(np.ravel(ranges), steps, side="right") % 2 == 1


def _of_operator(facts: Facts, part: Part) -> Boundary:
    reads = [Item(*pair) for pair in facts.gradients(part.row, Role.RECEIVED)]
    if part.kind == NodeKind.LEAF:
        return Boundary(reads, [])
    seen = {item.value for item in reads}
    for step in range(part.first, part.stop):
        for value in facts.operands(step).inputs:
            if value not in seen and facts.producer(value) < part.first:
                seen.add(value)
                reads.append(Item(value))
    return Boundary(reads, [Item(*pair) for pair in facts.gradients(part.row, Role.HANDED)])


def _of_box(facts: Facts, part: Part, starts: Column) -> Boundary:
    tables = facts.tables
    operands, producers = tables.operands, tables.values.producer
    rows = [rows_of(operands.step, first, stop) for first, stop in part.ranges]
    values, flags, steps = (
        np.concatenate([column[r] for r in rows])
        for column in (operands.value, operands.flags, operands.step)
    )
    read = flags & OperandFlag.OUTPUT.value == 0
    outer = distinct(values[read & ~inside(producers[values], part.ranges)])
    if not facts.has(part.first, StepFlag.BACKWARD):
        return Boundary(_bundled(facts, outer, None, starts), [])

    received, handed, grads = ports_within(facts, part.ranges)
    entering = distinct(received[~_among(received, handed)])
    entering = entering[~inside(producers[entering >> 32], part.ranges)]
    summing = tables.steps.flags[steps] & StepFlag.ACCUMULATES.value != 0
    leaving = distinct(handed[~_among(handed, received)])
    leaving = leaving[~_among(leaving >> 32, values[read & summing])]
    sums = values[~read & summing]
    sums = sums[~_among(sums, values[read]) & ~_among(sums, received >> 32)]
    outer = outer[~_among(outer, received >> 32)]
    return Boundary(
        _bundled(facts, *unpack(entering), starts) + _bundled(facts, outer, None, starts),
        _bundled(facts, *unpack(leaving), starts) + _bundled(facts, sums, None, starts),
        grads if len(grads) and part.kind != NodeKind.LEAF else None,
    )


def ports_within(facts: Facts, ranges: list[Range]) -> tuple[Column, Column, Column]:
    """What the operators in some steps received and handed, packed with primals, and `.grad`s."""
    scopes, ports = facts.tables.scopes, facts.tables.ports
    rows = []
    for first, stop in ranges:
        owners = rows_of(scopes.first, first, stop)
        found = rows_of(ports.scope, owners.start, owners.stop)
        rows.append(np.arange(found.start, found.stop))
    row = np.concatenate(rows)
    scope = ports.scope[row]
    kind, role = scopes.kind[scope], ports.role[row]
    owned = (kind == _OWNS_PORTS[0]) | (kind == _OWNS_PORTS[1])
    # What a leaf's AccumulateGrad hands is its `.grad`, which flows no further.
    names = np.unique(scopes.name[scope[scopes.origin[scope] == NONE]]).tolist()
    leaf = np.isin(scopes.name[scope], [name for name in names if facts.names_leaf(name)])
    packed = ports.value[row].astype(np.int64) << 32 | ports.primal[row].astype(np.int64) + 1
    return (
        packed[owned & (role == Role.RECEIVED.value)],
        packed[owned & ~leaf & (role == Role.HANDED.value)],
        ports.value[row[owned & leaf & (role == Role.HANDED.value)]],
    )


def unpack(packed: Column) -> tuple[Column, Column]:
    return packed >> 32, (packed & 0xFFFFFFFF) - 1


def _among(values: Column, others: Column) -> Column:
    """`np.isin`, which takes ten times as long over large ids."""
    if not len(others):
        return np.zeros(len(values), bool)
    others = np.sort(others)
    return others[np.minimum(others.searchsorted(values), len(others) - 1)] == values


def distinct(values: Column) -> Column:
    return values[np.sort(np.unique(values, return_index=True)[1])]


def _bundled(facts: Facts, values: Column, primals: Column | None, starts: Column) -> list[Item]:
    """One item for each value; or, where there are many, for all that one part made."""
    if primals is None:
        primals = np.full(len(values), NONE)
    if len(values) <= _MANY:
        return list(map(Item, values.tolist(), primals.tolist()))
    makers = np.searchsorted(starts, facts.tables.values.producer[values], side="right")
    order = np.argsort(makers, kind="stable")
    items: list[Item] = []
    for group in np.split(order, np.flatnonzero(np.diff(makers[order])) + 1):
        if len(group) > _FEW:
            items.append(Item(int(values[group[0]]), int(primals[group[0]]), values[group]))
        else:
            items += map(Item, values[group].tolist(), primals[group].tolist())
    return items
