"""Compares two backward passes, by the gradients that enter and leave each paired operator."""

from collections import Counter
from typing import NamedTuple

from ... import query
from ...store import NONE, Port, Role, ScopeKind, Store
from ..blame import blame, blame_scope
from ..finding import Spot
from .distance import Comparer, Distance


class GradientGap(NamedTuple):
    distance: Distance
    name: str
    """Of the value whose gradient it is."""
    a: Spot | None
    """None where the run has no such gradient."""
    b: Spot | None


def first_operator_gap(
    comparer: Comparer, pass_a: int, pass_b: int, of_a: dict[int, int], of_b: dict[int, int]
) -> GradientGap | None:
    """The gap at the latest forward step, which the backward reaches first.

    `of_a` gives the step of B that is paired with one of A, and `of_b` the reverse.
    """
    a, b = comparer.a, comparer.b
    in_a = {step: node for step, node in query.nodes_of(a, pass_a).items() if step in of_a}
    in_b = {of_b[step]: node for step, node in query.nodes_of(b, pass_b).items() if step in of_b}
    for step in sorted(in_a.keys() | in_b.keys(), reverse=True):
        x, y = in_a.get(step), in_b.get(step)
        if not (found := _node_gap(comparer, x, y)):
            continue
        # A custom Function has one node for all its steps, so only another's is its counterpart.
        are_calls = x and y and a.kind(x) == b.kind(y) == ScopeKind.FUNCTION
        if are_calls or not (_shares_a_node(a, step) or _shares_a_node(b, of_a[step])):
            return found
    return None


def _shares_a_node(recording: Store, step: int) -> bool:
    calls = map(recording.scope, query.enclosing(recording, step, ScopeKind.FUNCTION))
    return any(call.stop - call.first > 1 for call in calls)


def _node_gap(comparer: Comparer, in_a: int | None, in_b: int | None) -> GradientGap | None:
    a, b = comparer.a, comparer.b
    for role in (Role.RECEIVED, Role.HANDED):
        xs, ys = _ports(a, in_a, role), _ports(b, in_b, role)
        for x, y in ((xs.get(slot), ys.get(slot)) for slot in sorted(xs.keys() | ys.keys())):
            if role == Role.HANDED and not _are_for_one_operand(comparer, x, y):
                continue
            if gap := comparer.gap_to_none(x.value if x else NONE, y.value if y else NONE):
                named = [(run, p) for run, p in ((a, x), (b, y)) if p and p.primal != NONE]
                name = next((query.value_name(run, p.primal) for run, p in named), "tensor")
                return GradientGap(gap, name, x and _spot(a, x), y and _spot(b, y))
    return None


def _ports(recording: Store, node: int | None, role: Role) -> dict[int, Port]:
    return {} if node is None else {port.slot: port for port in recording.ports(node, role)}


def _are_for_one_operand(comparer: Comparer, x: Port | None, y: Port | None) -> bool:
    """An edit may have swapped the operands."""
    return bool(x and y and (NONE in (x.primal, y.primal) or not comparer.gap(x.primal, y.primal)))


def _spot(recording: Store, port: Port) -> Spot:
    node = recording.scope(port.scope)
    spot = blame_scope(recording, node.id) if node.origin == NONE else blame(recording, node.origin)
    return spot._replace(step=node.stop - 1 if port.role == Role.HANDED else node.first)


def leaf_gaps(comparer: Comparer, pass_a: int, pass_b: int) -> list[GradientGap]:
    """Of each `.grad` that the passes fill, the largest first. Leaves are paired by name, and
    those that are left over by their order."""
    a, b = comparer.a, comparer.b
    in_a, in_b = _by_name(a, pass_a), _by_name(b, pass_b)
    pairs: list[tuple[query.LeafGradient | None, query.LeafGradient | None]] = [
        (in_a.pop(key), in_b.pop(key)) for key in list(in_a) if key in in_b
    ]
    if len(in_a) == len(in_b):
        pairs += zip(in_a.values(), in_b.values(), strict=True)
    else:
        pairs += [*((x, None) for x in in_a.values()), *((None, y) for y in in_b.values())]
    # Summing into `.grad` has no line of its own, so it takes that of the pass.
    call_a, call_b, gaps = blame_scope(a, pass_a), blame_scope(b, pass_b), []
    for x, y in pairs:
        if gap := comparer.gap_to_none(x.stored if x else NONE, y.stored if y else NONE):
            name = next(query.value_name(run, leaf.leaf) for run, leaf in ((a, x), (b, y)) if leaf)
            at_a = x and call_a._replace(step=x.gradient.step)
            gaps.append(GradientGap(gap, name, at_a, y and call_b._replace(step=y.gradient.step)))
    return sorted(gaps, key=lambda found: -found.distance.relative)


def _by_name(recording: Store, pass_: int) -> dict[tuple[str, int], query.LeafGradient]:
    counts, leaves = Counter[str](), {}
    for each in query.leaf_gradients(recording, pass_):
        if each.stored != NONE:
            name = recording.value(each.leaf).name
            leaves[name, counts[name]] = each
            counts[name] += 1
    return leaves
