"""Finds a loop's carries, and the gradient that each iteration's backward hands to them.

An operator declares its carries. Those of a Python loop are found by data flow.
"""

import math
from collections import defaultdict
from typing import TYPE_CHECKING

import numpy as np

from .python_carries import python_carries
from .rows import Carry
from .tables import NONE, Role, ScopeFlag, ScopeKind

if TYPE_CHECKING:
    from .recording import Recording


def find_carries(recording: "Recording", loop: int) -> list[Carry]:
    scope, iterations = recording.scope(loop), recording.iterations(loop)
    numbers = recording.tables.scopes.index[iterations]
    trips = max(scope.index, int(numbers.max(initial=NONE)) + 1)
    by_python = scope.name in ("for", "while")
    entering = python_carries(recording, loop) if by_python else _declared(recording, iterations)
    handed = _handed(recording, iterations, "primal" if by_python else "slot") if entering else {}
    carries = []
    for slot, name, by_iteration in entering:
        carry = Carry(name, [NONE] * trips, [NONE] * trips, [None] * trips)
        for number, value in by_iteration.items():
            carry.values[number] = value
            if shares := handed.get((number, value if by_python else slot)):
                carry.gradients[number] = shares[0] if len(shares) == 1 else NONE
                carry.grad_norms[number] = _norm(recording, shares)
        carries.append(carry)
    return carries


def _declared(
    recording: "Recording", iterations: np.ndarray
) -> list[tuple[int, str, dict[int, int]]]:
    ports, scopes = recording.tables.ports, recording.tables.scopes
    rows = _ports_of(recording, iterations, Role.CARRY)
    columns = (ports.slot, ports.name, ports.value)
    found: dict[tuple[int, int], dict[int, int]] = defaultdict(dict)
    numbers = scopes.index[ports.scope[rows]].tolist()
    for number, slot, name, value in zip(
        numbers, *(c[rows].tolist() for c in columns), strict=True
    ):
        found[slot, name][number] = value
    return [(slot, recording.text(name), values) for (slot, name), values in sorted(found.items())]


def _handed(
    recording: "Recording", iterations: np.ndarray, key: str
) -> dict[tuple[int, int], list[int]]:
    """By iteration and slot or primal, in the first pass to reach the iteration. There are several
    only where that pass left the iteration and came back, as it does with a generator's."""
    scopes, ports = recording.tables.scopes, recording.tables.ports
    mirrors = []
    for iteration in iterations.tolist():
        visits = recording.visits(iteration)[1:]
        backward = visits[scopes.flags[visits] & ScopeFlag.BACKWARD != 0].tolist()
        if len(backward) > 1:
            passes = [_pass_of(recording, visit) for visit in backward]
            backward = [visit for visit, p in zip(backward, passes, strict=True) if p == passes[0]]
        mirrors += backward
    rows = _ports_of(recording, np.sort(np.array(mirrors, np.int32)), Role.HANDED)
    numbers, keys = scopes.index[ports.scope[rows]].tolist(), getattr(ports, key)[rows].tolist()
    handed = defaultdict(list)
    for number, which, value in zip(numbers, keys, ports.value[rows].tolist(), strict=True):
        handed[number, which].append(value)
    return handed


def _ports_of(recording: "Recording", scopes: np.ndarray, role: Role) -> np.ndarray:
    ports = recording.tables.ports
    firsts, stops = ports.scope.searchsorted(
        scopes.astype(ports.scope.dtype) + np.array([[0], [1]], np.int32)
    )
    lengths = stops - firsts
    rows = np.arange(lengths.sum()) + np.repeat(firsts - (lengths.cumsum() - lengths), lengths)
    return rows[ports.role[rows] == role]


def _pass_of(recording: "Recording", scope: int) -> int:
    kinds = recording.tables.scopes.kind
    return next((row for row in recording.path(scope)[::-1] if kinds[row] == ScopeKind.PASS), NONE)


def _norm(recording: "Recording", shares: list[int]) -> float | None:
    if len(shares) == 1:
        contents, row = recording.tables.contents, recording.tables.values.content[shares[0]]
        return None if contents.nans[row] == NONE else float(contents.norm[row])
    arrays = [array for share in shares if (array := recording.array(share)) is not None]
    if len(arrays) < len(shares):
        return None
    with np.errstate(all="ignore"):
        magnitudes = np.abs(np.sum(arrays, axis=0)).astype(np.float64).ravel()
    return math.nan if np.isnan(magnitudes).any() else math.hypot(*magnitudes)
