"""The tree of scopes: what lies around a step, how often a loop ran, which branch was taken."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..store import NONE, Column, ScopeFlag, ScopeKind, Store
from .cache import cached
from .scanning import StepRange, innermost_of

_ALWAYS_KEPT = {
    ScopeKind.LOOP, ScopeKind.CONDITIONAL, ScopeKind.PASS, ScopeKind.FUNCTION, ScopeKind.OPTIMIZER,
}  # fmt: skip


@dataclass
class ScopeGroup:
    """The rows of one kind, name and place that lie in the rows of one parent group."""

    in_module: bool = False
    rows: list[int] = field(default_factory=list)
    children: dict[tuple[int, int, int], "ScopeGroup"] = field(default_factory=dict)


class Choice(NamedTuple):
    """What one call of `cond` or `switch` did."""

    branch: int
    """The scope of the branch that ran."""
    taken: bool | int
    """The predicate, or the index."""
    untaken: tuple[str, ...]
    """The function names of the other branches."""


@cached
def scopes_of_kind(recording: Store, *kinds: ScopeKind) -> Column:
    """In order, each once: without their backwards and resumptions."""
    scopes = recording.tables.scopes
    rows = np.flatnonzero(np.isin(scopes.kind, [kind.value for kind in kinds]))
    return rows[scopes.original[rows] == rows]


def scope_names(recording: Store, kind: ScopeKind) -> set[str]:
    names = recording.tables.scopes.name[scopes_of_kind(recording, kind)]
    return set(map(recording.text, np.unique(names).tolist()))


def enclosing(recording: Store, step: int, *kinds: ScopeKind) -> list[int]:
    """The scopes of these kinds that hold a step, outermost first."""
    return [s for s in recording.path(recording.scope_of(step)) if recording.kind(s) in kinds]


def numbered_iterations(recording: Store, loop: int) -> dict[int, int]:
    """The scopes of a loop's iterations, by number. One that ran nothing may be missing."""
    rows = recording.iterations(loop)
    return dict(zip(recording.tables.scopes.index[rows].tolist(), rows.tolist(), strict=True))


def forward_ranges(recording: Store, scope: int) -> list[StepRange]:
    """The steps that a scope first ran, which only a generator's loop does in several stretches."""
    visits = map(recording.scope, recording.visits(scope).tolist())
    original = next(visits)
    resumed = (v for v in visits if v.phase == "forward")
    return [(visit.first, visit.stop) for visit in (original, *resumed)]


@cached
def trip_count(recording: Store, loop: int) -> int:
    """A loop that was cut short has no count of its own, so its iterations are asked too."""
    numbers = recording.tables.scopes.index
    return max(numbers.item(loop), int(numbers[recording.iterations(loop)].max(initial=NONE)) + 1)


def choice(recording: Store, scope: int) -> Choice | None:
    """Of any row of a conditional or of its branch. None if it raised before a branch ran."""
    row = recording.scope(recording.scope(scope).original)
    call = recording.scope(row.parent) if row.kind == ScopeKind.BRANCH else row
    children = map(recording.scope, recording.children(call.id).tolist())
    branch = next((child for child in children if child.kind == ScopeKind.BRANCH), None)
    if branch is None:
        return None
    is_cond, details = call.name == "cond", recording.operator_call(call.id)
    position = 1 - branch.index if is_cond else branch.index
    untaken = (n for i, n in enumerate(details.branches if details else ()) if i != position)
    return Choice(branch.id, bool(branch.index) if is_cond else branch.index, tuple(untaken))


def choices_in(recording: Store, loop: int) -> list[tuple[int, Choice]]:
    """Those that a loop's own iterations made, each with that iteration's number."""
    scopes, rows = recording.tables.scopes, scopes_of_kind(recording, ScopeKind.BRANCH)
    around = innermost_of(recording, rows, ScopeKind.ITERATION)
    own = np.isin(around, recording.iterations(loop))
    made = (choice(recording, branch) for branch in rows[own].tolist())
    return [(n, c) for n, c in zip(scopes.index[around[own]].tolist(), made, strict=True) if c]


def runs_by_site(recording: Store, *kinds: ScopeKind) -> list[tuple[int, int]]:
    """For each place in the code that opens such a scope, the first one and how many, in order."""
    scopes, rows = recording.tables.scopes, scopes_of_kind(recording, *kinds)
    rows = rows[~scopes.has(ScopeFlag.BACKWARD, rows) | (scopes.kind[rows] == ScopeKind.PASS)]
    keys = scopes.stack[rows].astype(np.int64) << 32 | scopes.name[rows] + 1
    _, firsts, counts = np.unique(keys, return_index=True, return_counts=True)
    return sorted(zip(rows[firsts].tolist(), counts.tolist(), strict=True))


def scope_groups(recording: Store) -> ScopeGroup:
    """The run as a short tree. Iterations, branches and operators are left out, and of modules all
    but the outermost calls that ran an operator."""
    scopes, groups = recording.tables.scopes, [ScopeGroup()]
    is_forward = ~scopes.has(ScopeFlag.BACKWARD)
    is_call = (scopes.kind == ScopeKind.MODULE.value) & is_forward & (scopes.first < scopes.stop)
    columns = scopes.kind, scopes.parent, scopes.name, scopes.stack, is_call
    for kind, parent, name, stack, is_module in zip(
        *(c[1:].tolist() for c in columns), strict=True
    ):
        group = groups[parent]
        if kind in _ALWAYS_KEPT or (is_module and not group.in_module):
            child = ScopeGroup(group.in_module or is_module)
            group = group.children.setdefault((kind, name, stack), child)
            group.rows.append(len(groups))
        groups.append(group)
    return groups[0]


def nests_deeper_than(recording: Store, depth: int) -> bool:
    """Whether a scope lies in more than this many others. The run itself counts as one."""
    parents = recording.tables.scopes.parent
    rows = np.arange(len(parents))
    for _ in range(depth):
        rows = np.unique(parents[rows[rows > 0]])
    return bool(rows.any())
