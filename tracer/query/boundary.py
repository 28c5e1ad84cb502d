"""Which gradients enter and leave a stretch of a backward pass.

A gradient is known by its value together with its primal, because the backward of `add` hands one
tensor to two inputs and runs nothing. Both are packed into one number, for NumPy to count.
"""

from typing import NamedTuple

import numpy as np

from ..store import NONE, Column, OperandFlag, Role, ScopeKind, StepFlag, Store, rows_of
from .dataflow import producers
from .gradients import leaf_nodes, primals_of, sum_steps
from .scanning import StepRange, among, distinct, inside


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
        ports, operands, scopes = tables.ports, tables.operands, tables.scopes
        owners = (rows_of(scopes.first, *range_) for range_ in ranges)
        rows = [rows_of(ports.scope, span.start, span.stop) for span in owners]
        scope, role = _cells(ports.scope, rows), _cells(ports.role, rows)
        keys = _pack(_cells(ports.value, rows), _cells(ports.primal, rows))
        kind = scopes.kind[scope]
        is_node = (kind == ScopeKind.OPERATOR.value) | (kind == ScopeKind.FUNCTION.value)
        is_received, at_leaf = is_node & (role == Role.RECEIVED.value), leaf_nodes(recording)[scope]
        received, handed = keys[is_received], keys[is_node & (role == Role.HANDED.value) & ~at_leaf]
        self._stored = keys[is_received & at_leaf]
        self.has_nodes = bool(len(received) or len(handed))

        rows = [rows_of(operands.step, *range_) for range_ in ranges]
        steps, values = _cells(operands.step, rows), _cells(operands.value, rows)
        made = _cells(operands.flags, rows) & OperandFlag.OUTPUT.value != 0
        adds = sum_steps(recording)[steps]
        results, added = values[adds & made], adds & ~made
        # A sum that raised has no result.
        primals = np.append(primals_of(recording)[results], NONE)
        self._sums = _pack(results, primals[:-1])
        self._addends = _pack(values[added], primals[steps[adds & made].searchsorted(steps[added])])
        demand = np.append(received, self._addends)
        leaving, entering = _unmatched(np.append(handed, self._sums), demand)

        # A write or an alias can give the two ends of a gradient different primals.
        arriving = entering >> 32
        is_inner = self._is_made_here(arriving)
        leaving = leaving[~among(leaving >> 32, arriving[is_inner])]
        entering = distinct(entering[~is_inner & ~self._is_made_here(_unpack(entering).primals)])

        # Core slices and stacks gradients in steps that belong to no node.
        moves = tables.steps.has(StepFlag.ACCUMULATES, steps) & ~adds
        moved = values[moves & made]
        moved = moved[~among(moved, values[~made]) & ~among(moved, received >> 32)]
        leaving = leaving[~among(leaving >> 32, values[moves & ~made])]
        moved = _pack(moved, primals_of(recording)[moved])
        leaving = np.concatenate([leaving, moved, self._stored])
        # A reentrant checkpoint makes leaves of its inputs, for its own use.
        self._leaving = distinct(leaving[~self._is_made_here(_unpack(leaving).primals)])

        read = values[~made & ~adds]
        read = read[~self._is_made_here(read)]
        self.others = distinct(read[~among(read, arriving)])
        """What else the steps read from outside: mostly what the forward saved."""
        self.leaving = _unpack(self._leaving)
        is_earlier = among(_unpack(entering).primals, self.leaving.primals)
        is_earlier &= _unpack(entering).primals != NONE
        self.entering = _unpack(entering[~is_earlier])
        """The gradients of the forward's results."""
        self.earlier = _unpack(entering[is_earlier])
        """Others' shares, which enter only to be added to."""

    def handed(self, index: int) -> Handed:
        """More about one of the gradients that leave."""
        key = self._leaving[index : index + 1]
        value, primal = (int(column[0]) for column in _unpack(key))
        is_stored = bool(among(key, self._stored)[0])
        own, earlier = key, _of(_pack(*self.earlier), primal)
        if len(earlier):
            added = np.append(_of(self._addends, primal), key)
            own, _ = _unmatched(added, np.append(_of(self._sums, primal), earlier))
        return Handed(
            value, primal, tuple((own >> 32).tolist()), tuple((earlier >> 32).tolist()), is_stored
        )

    def _is_made_here(self, values: Column) -> Column:
        return inside(producers(self._recording, values), self._ranges) & (values != NONE)


def _cells(column: Column, rows: list[slice]) -> Column:
    return np.concatenate([column[span] for span in rows])


def _pack(values: Column, primals: Column) -> Column:
    return values.astype(np.int64) << 32 | primals.astype(np.int64) + 1


def _unpack(keys: Column) -> Crossings:
    return Crossings(keys >> 32, (keys & 0xFFFFFFFF) - 1)


def _of(keys: Column, primal: int) -> Column:
    return keys[_unpack(keys).primals == primal]


def _unmatched(keys: Column, others: Column) -> tuple[Column, Column]:
    """What is left of each, sorted, when equal keys cancel in pairs."""
    # The lowest bit says where a key came from, which is quicker than sorting indices.
    both = np.sort(np.append(2 * keys + 1, 2 * others))
    # Nearly all come once on each side, and so are neighbours now. Only the rest need counting.
    is_pair = np.append((both[1:] ^ both[:-1]) == 1, False)[: len(both)]
    both = both[~(is_pair | np.roll(is_pair, 1))]
    starts = np.flatnonzero(np.diff(both >> 1, prepend=both[:1] // 2 - 1))
    surplus = np.add.reduceat(2 * (both & 1) - 1, starts)
    left, surplus = both[starts[surplus != 0]] >> 1, surplus[surplus != 0]
    return left.repeat(np.maximum(surplus, 0)), left.repeat(np.maximum(-surplus, 0))
