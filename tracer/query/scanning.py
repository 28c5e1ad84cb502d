"""Tests over whole columns, for the other modules of this layer."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from ..store import NONE, Column, Role, ScopeKind, Store, rows_of

StepRange = tuple[int, int]
"""The steps first..stop-1."""


class PortArrays(NamedTuple):
    """Some ports, in order. `Role` says what their values and primals are."""

    scope: Column
    role: Column
    value: Column
    primal: Column

    def where(self, chosen: Column | slice) -> "PortArrays":
        return PortArrays(*(column[chosen] for column in self))


def has(flags: Column, flag: int) -> Column:
    return flags & int(flag) != 0


def has_text(recording: Store, ids: Column, test: Callable[[str], bool]) -> Column:
    """For each of some ids of texts, whether its text passes. Each distinct one is tried once."""
    return np.isin(ids, [id_ for id_ in np.unique(ids).tolist() if test(recording.text(id_))])


def among(values: Column, others: Column) -> Column:
    """As `np.isin`, which takes ten times as long over large ids."""
    if not (len(values) and len(others)):
        return np.zeros(len(values), bool)
    others = np.sort(others)
    return others[np.minimum(others.searchsorted(values), len(others) - 1)] == values


def distinct(values: Column) -> Column:
    """Each once, in the order in which they first come."""
    return values[np.sort(np.unique(values, return_index=True)[1])]


def inside(steps: Column, ranges: Iterable[StepRange]) -> Column:
    """For each step, whether it lies in one of some ordered ranges."""
    return np.searchsorted(np.ravel(list(ranges)), steps, side="right") % 2 == 1


def innermost(recording: Store, scopes: Column, test: Callable[[Column], Column]) -> Column:
    """For each scope, the innermost one around it (or itself) that passes, or else -1."""
    found = scopes.copy()
    searching = np.flatnonzero(found != NONE)
    while len(searching):
        searching = searching[~test(found[searching])]
        found[searching] = recording.tables.scopes.parent[found[searching]]
        searching = searching[found[searching] != NONE]
    return found


def operand_rows(recording: Store, ranges: Iterable[StepRange]) -> Column:
    return _joined(rows_of(recording.tables.operands.step, *range_) for range_ in ranges)


def port_rows(recording: Store, ranges: Iterable[StepRange], *roles: Role) -> Column:
    """The rows of the ports of all scopes that begin in some ranges of steps."""
    scopes, ports = recording.tables.scopes, recording.tables.ports
    owners = (rows_of(scopes.first, *range_) for range_ in ranges)
    rows = _joined(rows_of(ports.scope, span.start, span.stop) for span in owners)
    return rows[np.isin(ports.role[rows], [role.value for role in roles])]


def all_ports(recording: Store) -> PortArrays:
    ports = recording.tables.ports
    return PortArrays(ports.scope, ports.role, ports.value, ports.primal)


def ports_of(recording: Store, kind: ScopeKind, role: Role) -> PortArrays:
    ports, kinds = all_ports(recording), recording.tables.scopes.kind
    return ports.where((ports.role == role.value) & (kinds[ports.scope] == kind.value))


def _joined(spans: Iterable[slice]) -> Column:
    return np.concatenate([np.arange(0), *(np.arange(span.start, span.stop) for span in spans)])
