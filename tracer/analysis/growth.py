"""Finds carries whose gradient vanishes or explodes from one iteration to the next."""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ..recording import NONE, Carry, Column, Role, ScopeKind
from .arithmetic import spell
from .finding import Finding, Place
from .flow import Flow
from .places import blame, context, line_of, operator_name

_FEWEST_FACTORS = 3
_SAMPLES = 8
_SUM = (NONE, NONE)
_REMEDIES = {
    "vanishing": "Early iterations learn nothing from the loss. Use a gated or residual update, "
    "larger (orthogonal) weights, or a loss at each iteration. In a solver that converges, it is "
    "harmless: the first guess does not matter.",
    "exploding": "Clip the gradient's norm, scale the recurrent weights down, normalise the carry, "
    "or backpropagate through fewer iterations.",
}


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
        carries = flow.recording.carries(loop)
        for kind, sign in (("exploding", 1), ("vanishing", -1)):
            if (key := (int(flow.scopes.stack[loop]), kind)) in findings:
                continue
            trends = [t for carry in carries if (t := _trend(carry, sign, math.log10(threshold)))]
            trends.sort(key=lambda trend: -abs(trend.decades))
            if trends and not (sign > 0 and _is_fed_from_outside(flow, carries, trends[0])):
                findings[key] = _finding(flow, loop, kind, trends, carries)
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


class _Passage:
    """How the gradient of a carry came through one iteration's backward."""

    def __init__(self, flow: Flow, carries: list[Carry], carry: Carry, iteration: int) -> None:
        self.flow = flow
        self.handed = carry.gradients[iteration]
        # An accumulator's gradient is the same in every iteration: it feeds the others.
        moving = [c for c in carries if c.grad_norms[iteration] != c.grad_norms[iteration + 1]]
        self.received = {c.gradients[iteration + 1] for c in moving} - {NONE}
        self.carried = set(self.received)
        first = min((flow.producer(value) for value in self.received), default=NONE)
        for step in range(first + 1, flow.producer(self.handed) + 1) if first != NONE else ():
            if not self.carried.isdisjoint(flow.inputs(step)):
                self.carried.update(flow.outputs(step))

    def gains(self) -> list[tuple[int, float, float]]:
        """Along the heaviest path: each step, the norm that it read, and the norm that it made."""
        path, value, norms = [], self.handed, self.flow.norms
        while value in self.carried and value not in self.received:
            step = self.flow.producer(value)
            source = max(
                (v for v in self.flow.inputs(step) if v in self.carried), key=lambda v: norms[v]
            )
            path.append((step, float(norms[source]), float(norms[value])))
            value = source
        return path

    def fed(self) -> float:
        """The largest share of a sum that did not come from the next iteration."""
        shares = [
            self.flow.norms[value] / made
            for step, _, made in self.gains()
            if self.flow.family(step) == "add" and made > 0
            for value in self.flow.inputs(step)
            if value not in self.carried
        ]
        return max(shares, default=0.0) if self.handed in self.carried else 1.0


def _is_fed_from_outside(flow: Flow, carries: list[Carry], trend: _Trend) -> bool:
    """A discounted sum of losses also grows against time, though no iteration amplifies anything."""
    rate = 1 - 10 ** (-trend.decades / (trend.late - trend.early))
    return _Passage(flow, carries, trend.carry, trend.early).fed() > rate / 4


def _contributions(flow: Flow, carries: list[Carry], trend: _Trend) -> list[tuple[int, float]]:
    """A step of each operator on the carry's path, with the mean log10 of its factor."""
    sampled = np.unique(np.linspace(trend.early, trend.late - 1, _SAMPLES).round().astype(int))
    decades: dict[tuple[int, int], float] = defaultdict(float)
    examples = {}
    for iteration in sampled.tolist():
        for step, read, made in _Passage(flow, carries, trend.carry, iteration).gains():
            origin = int(flow.steps.origin[step])
            key = (
                _SUM
                if origin == NONE
                else (int(flow.steps.op[origin]), int(flow.steps.stack[origin]))
            )
            if 0 < read < math.inf and 0 < made < math.inf:
                decades[key] += (math.log10(made) - math.log10(read)) / len(sampled)
                examples[key] = step
    sign = math.copysign(1, trend.decades)
    ranked = sorted(decades, key=lambda key: -sign * decades[key])
    return [(examples[key], decades[key]) for key in ranked if abs(decades[key]) > 0.002]


def _finding(
    flow: Flow, loop: int, kind: str, trends: list[_Trend], carries: list[Carry]
) -> Finding:
    trend, row = trends[0], flow.recording.scope(loop)
    count = trend.late - trend.early
    message = (
        f"the gradient of `{trend.carry.name}` {'grows' if trend.decades > 0 else 'shrinks'} by a "
        f"factor of {_factor(trend)} in each iteration, {_power(trend.decades)} over {count}"
    )
    evidence = []
    for each in trends:
        ends = (
            f"{spell(each.carry.grad_norms[i])} in iteration {i}" for i in (each.late, each.early)
        )
        evidence.append((f"‖∇{each.carry.name}‖", f"{' → '.join(ends)} (× {_factor(each)} each)"))
    related: list[Place] = []
    for step, decades in _contributions(flow, carries, trend)[:4]:
        blamed = blame(flow, step)
        factor = f"× {10**decades:.3g}"
        if blamed.forward == step:
            evidence.append((factor, "adding the gradients of several paths"))
            continue
        name = operator_name(flow, blamed.forward)
        evidence.append((factor, f"{name}, {line_of(blamed.site, row.site)}"))
        if not related:
            label = f"{name} contributes most: {factor} in each iteration"
            related.append(blamed.place(label)._replace(within=()))
    step = flow.producer(trend.carry.gradients[trend.early])
    return Finding(
        kind,
        "warning",
        message,
        "backward",
        row.name,
        row.site,
        step,
        tuple(flow.recording.within(loop)),
        _REMEDIES[kind],
        (*evidence, *context(flow, row.first)),
        tuple(related),
    )


def _factor(trend: _Trend) -> str:
    return f"{10 ** (trend.decades / (trend.late - trend.early)):.3g}"


def _power(decades: float) -> str:
    return f"{10**decades:.2g}" if abs(decades) < 300 else f"1e{decades:+.0f}"
