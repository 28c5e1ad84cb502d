"""Compares two backward passes, by the gradients that enter and leave each paired operator."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ...store import NONE, Port, Role, ScopeFlag, ScopeKind, Store, rows_of
from .distance import Comparer, Gap


class GradientGap(NamedTuple):
    gap: Gap
    a: Port | None
    """None where the run has no such gradient."""
    b: Port | None


@dataclass
class Partners:
    """The forward steps that are paired so far."""

    of_a: dict[int, int] = field(default_factory=dict)
    of_b: dict[int, int] = field(default_factory=dict)

    def add(self, in_a: int, in_b: int) -> None:
        self.of_a[in_a], self.of_b[in_b] = in_b, in_a


def first_operator_gap(
    comparer: Comparer, pass_a: int, pass_b: int, partners: Partners
) -> GradientGap | None:
    """The gap at the latest forward step, which the backward reaches first."""
    a, b = comparer.a, comparer.b
    in_a = {step: scope for step, scope in _backwards(a, pass_a) if step in partners.of_a}
    in_b = {partners.of_b[s]: scope for s, scope in _backwards(b, pass_b) if s in partners.of_b}
    for step in sorted(in_a.keys() | in_b.keys(), reverse=True):
        scope_a, scope_b = in_a.get(step, NONE), in_b.get(step, NONE)
        received_a, received_b = (
            _ports(a, scope_a, Role.RECEIVED),
            _ports(b, scope_b, Role.RECEIVED),
        )
        for slot in sorted(received_a.keys() | received_b.keys()):
            if found := _gap(comparer, received_a.get(slot), received_b.get(slot)):
                return found
        handed_a, handed_b = _ports(a, scope_a, Role.HANDED), _ports(b, scope_b, Role.HANDED)
        for slot in sorted(handed_a.keys() & handed_b.keys()):
            x, y = handed_a[slot], handed_b[slot]
            # An edit may have swapped the operands.
            same_operand = NONE in (x.primal, y.primal) or not comparer.gap(x.primal, y.primal)
            if same_operand and (found := _gap(comparer, x, y)):
                return found
    return None


def leaf_gaps(comparer: Comparer, pass_a: int, pass_b: int) -> list[GradientGap]:
    """Of each `.grad` that the passes fill, the largest first. Leaves are paired by name, and
    those that are left over by their order."""
    in_a, in_b = _leaves(comparer.a, pass_a), _leaves(comparer.b, pass_b)
    pairs: list[tuple[Port | None, Port | None]] = [(in_a[k], in_b[k]) for k in in_a if k in in_b]
    only_a = [port for key, port in in_a.items() if key not in in_b]
    only_b = [port for key, port in in_b.items() if key not in in_a]
    if len(only_a) == len(only_b):
        pairs += zip(only_a, only_b, strict=True)
    else:
        pairs += [*((port, None) for port in only_a), *((None, port) for port in only_b)]
    gaps = [found for x, y in pairs if (found := _gap(comparer, x, y))]
    return sorted(gaps, key=lambda found: -found.gap.relative)


def _gap(comparer: Comparer, x: Port | None, y: Port | None) -> GradientGap | None:
    gap = comparer.gap_to_none(x.value if x else NONE, y.value if y else NONE)
    return GradientGap(gap, x, y) if gap else None


def _ports(recording: Store, scope: int, role: Role) -> dict[int, Port]:
    return {port.slot: port for port in recording.ports(scope, role)} if scope != NONE else {}


def _inside(recording: Store, pass_: int) -> range:
    """Scopes are in the order of entry, so those of a pass follow it."""
    scopes = recording.tables.scopes
    return range(pass_ + 1, rows_of(scopes.first, 0, int(scopes.stop[pass_])).stop)


def _backwards(recording: Store, pass_: int) -> Iterator[tuple[int, int]]:
    """Each forward step with the scope of its backward. A custom Function goes by its last step."""
    scopes = recording.tables.scopes
    for scope in _inside(recording, pass_):
        if scopes.kind[scope] == ScopeKind.OPERATOR and scopes.origin[scope] != NONE:
            yield int(scopes.origin[scope]), scope
        elif scopes.kind[scope] == ScopeKind.FUNCTION and scopes.flags[scope] & ScopeFlag.BACKWARD:
            yield int(scopes.stop[scopes.original[scope]]) - 1, scope


def _leaves(recording: Store, pass_: int) -> dict[tuple[str, int], Port]:
    scopes = recording.tables.scopes
    ports = {
        port.primal: port
        for scope in _inside(recording, pass_)
        if scopes.origin[scope] == NONE and recording.text(scopes.name[scope]) == "AccumulateGrad"
        for port in recording.ports(scope, Role.HANDED)
        if port.primal != NONE
    }
    counts: Counter[str] = Counter()
    leaves = {}
    for primal in sorted(ports):
        name = recording.value(primal).name
        leaves[name, counts[name]] = ports[primal]
        counts[name] += 1
    return leaves
