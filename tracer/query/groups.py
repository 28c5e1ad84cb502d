"""The scopes of a run as a short tree, in which all executions of the same code are one node."""

from dataclasses import dataclass, field

from ..store import ScopeFlag, ScopeKind, Store

_ALWAYS_KEPT = {
    ScopeKind.LOOP, ScopeKind.CONDITIONAL, ScopeKind.PASS, ScopeKind.FUNCTION, ScopeKind.OPTIMIZER,
}  # fmt: skip


@dataclass
class ScopeGroup:
    """The rows of one kind, name and place that lie in the rows of one parent group."""

    in_module: bool = False
    rows: list[int] = field(default_factory=list)
    children: dict[tuple[int, int, int], "ScopeGroup"] = field(default_factory=dict)


def scope_groups(recording: Store) -> ScopeGroup:
    """Iterations, branches and operators are left out, and of modules all but the outermost calls
    that ran an operator."""
    scopes, groups = recording.tables.scopes, [ScopeGroup()]
    is_forward = scopes.flags & ScopeFlag.BACKWARD.value == 0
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
