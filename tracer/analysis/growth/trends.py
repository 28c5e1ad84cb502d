"""Finds carries whose gradient vanishes or explodes from one iteration to the next."""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ...query.carries import find_carries
from ...store import NONE, Carry, Column, Role, ScopeKind
from ..blame import context, line_of, operator_name
from ..explain.arithmetic import spell
from ..finding import Finding, Place
from ..flow import Flow
from .passage import Gain, Passage, first_backward, passage

_FEWEST_FACTORS = 3
_SAMPLES = 32
_SUM = (NONE, NONE)
_REMEDIES = {
    "vanishing": "Early iterations learn nothing from the loss. Use a gated or residual update, "
    "larger (orthogonal) weights, or a loss at each iteration.",
    "exploding": "Clip the gradient's norm, scale the recurrent weights down, normalise the carry, "
    "or backpropagate through fewer iterations.",
}
_SETTLED = 1e-4
_CONVERGED = (
    "The carry has settled at a fixed point. In a solver that is harmless: the first guess does "
    "not matter, and the last iterations give the whole gradient. In a network, use a gated or "
    "residual update."
)


class _Trend(NamedTuple):
    """The backward goes from iteration `late` to iteration `early`."""

    carry: Carry
    early: int
    late: int
    decades: float
    """log10 of the whole change."""


def find_growth(flow: Flow, threshold: float) -> list[Finding]:
    findings: dict[tuple[int, str], Finding] = {}
    for loop in _suspects(flow, threshold).tolist():
        # The gradients of passes that each iteration calls say nothing of what flows between them.
        carries = find_carries(flow.recording, loop, own_passes=False)
        # An accumulator's gradient is the same in every iteration: it feeds the others.
        moving = [carry for carry in carries if len(set(carry.grad_norms) - {None}) > 1]
        for kind, sign in (("exploding", 1), ("vanishing", -1)):
            if (key := (int(flow.scopes.stack[loop]), kind)) in findings:
                continue
            trends = [t for carry in carries if (t := _trend(carry, sign, math.log10(threshold)))]
            trends.sort(key=lambda trend: -abs(trend.decades))
            if trends and not (sign > 0 and _is_fed_from_outside(flow, loop, trends[0], moving)):
                findings[key] = _finding(flow, loop, kind, trends, moving)
    return list(findings.values())


def _suspects(flow: Flow, threshold: float) -> Column:
    """The loops among whose carries' gradients any two differ by the threshold."""
    rows = flow.ports_of(ScopeKind.ITERATION, Role.HANDED)
    rows = rows[flow.ports.value[rows] != NONE]
    norms = flow.norms[flow.ports.value[rows]]
    usable = np.isfinite(norms) & (norms > 0)
    loops = flow.scopes.original[flow.scopes.parent[flow.ports.scope[rows[usable]]]]
    low, high = np.full(len(flow.scopes), np.inf), np.full(len(flow.scopes), -np.inf)
    np.minimum.at(low, loops, np.log10(norms[usable]))
    np.maximum.at(high, loops, np.log10(norms[usable]))
    return np.flatnonzero(high - low > math.log10(threshold))


def _trend(carry: Carry, sign: int, decades: float) -> _Trend | None:
    """The largest change in one direction over iterations in a row, if it is large and steady."""
    norms = np.array([norm or np.nan for norm in carry.grad_norms], float)[::-1]
    levels = sign * np.log10(np.where(np.isfinite(norms), norms, np.nan))
    best, start, stop, lowest = decades, 0, 0, NONE
    for n, level in enumerate(levels.tolist()):
        if math.isnan(level):
            lowest = NONE
        elif lowest == NONE or level <= levels[lowest]:
            lowest = n
        elif level - levels[lowest] > best:
            best, start, stop = level - levels[lowest], lowest, n
    changes = np.diff(levels[start : stop + 1])
    if len(changes) < _FEWEST_FACTORS or not _is_steady(changes):
        return None
    return _Trend(carry, len(norms) - 1 - stop, len(norms) - 1 - start, sign * best)


def _is_steady(changes: Column) -> bool:
    """No one iteration makes half of the change, and most go the same way."""
    return changes.max() < changes.sum() / 2 and np.median(changes) > 0


def _passages(
    flow: Flow, loop: int, trend: _Trend, moving: list[Carry], count: int
) -> list[Passage]:
    """Of iterations spread over the trend, from the one whose backward runs last."""
    rows = flow.recording.iterations(loop)
    numbers = np.linspace(trend.early, trend.late - 1, count).round()
    sampled = rows[np.isin(flow.scopes.index[rows], numbers)].tolist()
    return [passage(flow, row, trend.carry, moving) for row in sampled]


def _is_fed_from_outside(flow: Flow, loop: int, trend: _Trend, moving: list[Carry]) -> bool:
    """A discounted sum of losses also grows against time, though no iteration amplifies it."""
    rate = 1 - 10 ** (-trend.decades / (trend.late - trend.early))
    return any(each.fed > rate / 4 for each in _passages(flow, loop, trend, moving, 1))


def _contributions(flow: Flow, loop: int, trend: _Trend, moving: list[Carry]) -> list[Gain]:
    """For each operator on the carry's path, its mean factor; the most to blame come first."""
    passages = _passages(flow, loop, trend, moving, _SAMPLES)
    decades: dict[tuple[int, int], float] = defaultdict(float)
    examples = {}
    for scope, factor in (gain for each in passages for gain in each.gains):
        key = _SUM
        if scope != NONE:
            origin = flow.scopes.origin[scope]
            name = flow.scopes.name[scope] if origin == NONE else flow.steps.op[origin]
            key = (int(name), int(flow.scopes.stack[scope]))
        if 0 < factor < math.inf:
            decades[key] += math.log10(factor) / len(passages)
            examples[key] = scope
    ranked = sorted(decades, key=lambda key: -trend.decades * decades[key])
    return [Gain(examples[key], 10 ** decades[key]) for key in ranked if abs(decades[key]) > 0.002]


def _finding(
    flow: Flow, loop: int, kind: str, trends: list[_Trend], moving: list[Carry]
) -> Finding:
    trend, row = trends[0], flow.recording.scope(loop)
    count = trend.late - trend.early
    message = (
        f"the gradient of `{trend.carry.name}` {'grows' if trend.decades > 0 else 'shrinks'} by a "
        f"factor of {_factor(trend)} in each iteration (× {_power(trend.decades)} over {count})"
    )
    evidence = []
    for each in trends:
        ends = (
            f"{spell(each.carry.grad_norms[i])} in iteration {i}" for i in (each.late, each.early)
        )
        evidence.append((f"‖∇{each.carry.name}‖", f"{' → '.join(ends)} (× {_factor(each)} each)"))
    related: list[Place] = []
    for scope, gain in _contributions(flow, loop, trend, moving)[:4]:
        factor = f"× {gain:.3g}"
        if scope == NONE:
            evidence.append((factor, "adding the gradients of several paths"))
            continue
        node = flow.recording.scope(scope)
        name = node.name if node.origin == NONE else operator_name(flow, node.origin)
        evidence.append((factor, f"{name}, {line_of(node.site, row.site)}"))
        if not related and (gain > 1) == (trend.decades > 0):
            label = f"{name} contributes most: {factor} in each iteration"
            related.append(Place(label, node.first, node.site, ()))
    iterations = flow.recording.iterations(loop)
    last = iterations[flow.scopes.index[iterations] == trend.early][0]
    step = int(flow.scopes.first[first_backward(flow, last)])
    remedy = _REMEDIES[kind]
    if kind == "vanishing" and _has_settled(flow, trend.carry):
        message, remedy = f"{message}, as the loop converges", _CONVERGED
    return Finding(
        kind,
        "warning",
        message,
        "backward",
        row.name,
        row.site,
        step,
        tuple(flow.recording.within(loop)),
        remedy,
        (*evidence, *context(flow, row.first, loop)),
        tuple(related),
    )


def _has_settled(flow: Flow, carry: Carry) -> bool:
    arrays = [flow.array(value) for value in carry.values[-2:] if value != NONE]
    arrays = [array for array in arrays if array is not None and array.size]
    if len(arrays) < 2 or arrays[0].shape != arrays[1].shape:
        return False
    with np.errstate(all="ignore"):
        return bool(np.abs(arrays[1] - arrays[0]).max() < _SETTLED * np.abs(arrays[1]).max())


def _factor(trend: _Trend) -> str:
    return f"{10 ** (trend.decades / (trend.late - trend.early)):.3g}"


def _power(decades: float) -> str:
    return f"{10**decades:.2g}" if abs(decades) < 300 else f"1e{decades:+.0f}"
