"""Which gradients enter and leave a stretch of a backward pass.

A gradient is known by its value together with its primal, because the backward of `add` hands one
tensor to two inputs and runs nothing. Both are packed into one number, for NumPy to count.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..store import NONE, Column, OperandFlag, Role, ScopeKind, StepFlag, Store
from .dataflow import producers
from .gradients import is_sum, leaf_ports, primals_of
from .scanning import StepRange, among, distinct, has, inside, operand_rows, port_rows

_NODES = (ScopeKind.OPERATOR.value, ScopeKind.FUNCTION.value)


class Crossings(NamedTuple):
    values: Column
    primals: Column


class Handed(NamedTuple):
    """A gradient that leaves the steps, or that a node among them stores in a leaf."""

    value: int
    primal: int
    own: tuple[int, ...]
    """The values whose sum is the steps' own share. Autograd adds each share to those that came
    before, so `value` may hold others' too."""
    earlier: tuple[int, ...]
    """Those others' shares."""
    is_stored: bool


class Boundary:
    """What is handed on more often than it is taken up leaves, and the reverse enters."""

    def __init__(self, recording: Store, ranges: list[StepRange]) -> None:
        self._recording, self._ranges = recording, ranges
        tables = recording.tables
        ports, operands = tables.ports, tables.operands
        rows = port_rows(recording, ranges, Role.RECEIVED, Role.HANDED)
        rows = rows[np.isin(tables.scopes.kind[ports.scope[rows]], _NODES)]
        self.has_nodes = bool(len(rows))
        keys, at_leaf = _pack(ports.value[rows], ports.primal[rows]), leaf_ports(recording, rows)
        is_received = ports.role[rows] == Role.RECEIVED.value
        received, handed = keys[is_received], keys[~is_received & ~at_leaf]
        self._stored = keys[is_received & at_leaf]

        rows = operand_rows(recording, ranges)
        steps, values = operands.step[rows], operands.value[rows]
        made, adds = has(operands.flags[rows], OperandFlag.OUTPUT), is_sum(recording, steps)
        results, added = values[adds & made], adds & ~made
        # A sum that raised has no result.
        primals = np.append(primals_of(recording)[results], NONE)
        self._sums = _pack(results, primals[:-1])
        self._addends = _pack(values[added], primals[steps[adds & made].searchsorted(steps[added])])
        supply, demand = np.append(handed, self._sums), np.append(received, self._addends)
        entering, leaving = _without(demand, supply), _without(supply, demand)

        # A write or an alias can give the two ends of a gradient different primals.
        is_inner = self._is_made_here(entering >> 32)
        leaving = leaving[~among(leaving >> 32, entering[is_inner] >> 32)]
        self._entering = distinct(
            entering[~is_inner & ~self._is_made_here(_unpack(entering).primals)]
        )

        # Core slices and stacks gradients in steps that belong to no node.
        moves = has(tables.steps.flags[steps], StepFlag.ACCUMULATES) & ~adds
        moved = values[moves & made]
        moved = moved[~among(moved, np.append(values[~made], demand >> 32))]
        leaving = leaving[~among(leaving >> 32, values[moves & ~made])]
        leaving = np.concatenate(
            [leaving, _pack(moved, primals_of(recording)[moved]), self._stored]
        )
        # A reentrant checkpoint makes leaves of its inputs, for its own use.
        self._leaving = distinct(leaving[~self._is_made_here(_unpack(leaving).primals)])

        read = distinct(values[~made & ~self._is_made_here(values)])
        self.others = read[~among(read, demand >> 32)]
        """What else the steps read from outside: mostly what the forward saved."""

    @property
    def entering(self) -> Crossings:
        """The gradients of the forward's results."""
        return _unpack(self._entering[~self._is_summed(self._entering)])

    @property
    def earlier(self) -> Crossings:
        """Others' shares, which enter only to be added to."""
        return _unpack(self._entering[self._is_summed(self._entering)])

    @property
    def leaving(self) -> Crossings:
        return _unpack(self._leaving)

    def handed(self, index: int) -> Handed:
        """More about one of the gradients that leave."""
        key = self._leaving[index : index + 1]
        value, primal = (int(column[0]) for column in _unpack(key))
        is_stored = bool(among(key, self._stored)[0])
        earlier = _of(self._entering, primal) if primal in self._summed else key[:0]
        if not len(earlier):
            return Handed(value, primal, (value,), (), is_stored)
        added = np.append(_of(self._addends, primal), key)
        own = _without(added, np.append(_of(self._sums, primal), earlier))
        return Handed(
            value, primal, tuple((own >> 32).tolist()), tuple((earlier >> 32).tolist()), is_stored
        )

    def has_earlier(self) -> Column:
        """For each gradient that leaves, whether it holds others' shares."""
        return self._is_summed(self._leaving)

    @cached_property
    def _summed(self) -> Column:
        """The primals whose gradients both enter and leave."""
        primals = np.intersect1d(_unpack(self._entering).primals, _unpack(self._leaving).primals)
        return primals[primals != NONE]

    def _is_summed(self, keys: Column) -> Column:
        return among(_unpack(keys).primals, self._summed)

    def _is_made_here(self, values: Column) -> Column:
        return inside(producers(self._recording, values), self._ranges) & (values != NONE)


def _pack(values: Column, primals: Column) -> Column:
    return values.astype(np.int64) << 32 | primals.astype(np.int64) + 1


def _unpack(keys: Column) -> Crossings:
    return Crossings(keys >> 32, (keys & 0xFFFFFFFF) - 1)


def _of(keys: Column, primal: int) -> Column:
    return keys[_unpack(keys).primals == primal]


def _without(keys: Column, others: Column) -> Column:
    """Each of `others` takes away one equal key. The rest keep their order."""
    order, others = np.argsort(keys, kind="stable"), np.sort(others)
    ranked = keys[order]
    turn = np.arange(len(keys)) - ranked.searchsorted(ranked)
    taken = others.searchsorted(ranked, "right") - others.searchsorted(ranked)
    return keys[np.sort(order[turn >= taken])]
