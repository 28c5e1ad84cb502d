"""Finds where two runs part."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from ...query.names import short_op, value_name
from ...store import NONE, Event, Phase, Port, Role, Site, StepFlag, Store, ValueFlag, Within
from .alignment import Match, align
from .backwards import GradientGap, Partners, first_operator_gap, leaf_gaps
from .distance import Comparer, Gap, default_rtol

ATOL = 1e-7


class Spot(NamedTuple):
    """A place in one run. For a gradient, all but `step` are those of the forward operator."""

    step: int
    op: str
    site: Site | None
    within: tuple[Within, ...]


class Parting(NamedTuple):
    kind: Literal["value", "gradient", "branch", "iterations", "pass", "ending", "unrelated"]
    message: str
    a: Spot | None = None
    b: Spot | None = None
    gap: Gap | None = None
    phase: Phase = "forward"


@dataclass
class Difference:
    rtol: float
    atol: float
    parting: Parting | None = None
    """The first difference; None if the runs agree."""
    parameters: list[tuple[str, Gap]] = field(default_factory=list)
    """The `.grad`s that differ, most first, after the first backward pass in which any does."""
    parameters_pass: int = NONE
    paired: int = 0
    only_in_a: int = 0
    """This, like `paired`, counts forward steps."""
    only_in_b: int = 0
    caveats: list[str] = field(default_factory=list)
    """What could not be compared in full."""


def diff(a: Store, b: Store, rtol: float | None = None, atol: float = ATOL) -> Difference:
    """Two values differ if some element does by over `atol + rtol ×` their largest magnitude."""
    result = Difference(default_rtol(a, b) if rtol is None else rtol, atol)
    walk = _Walk(Comparer(a, b, result.rtol, atol))
    for match in align(a, b):
        if match.kind == "step":
            walk.partners.add(match.a, match.b)
        result.parting = result.parting or walk.parting_at(match)
        if match.kind == "pass" and NONE not in match and not result.parameters:
            leaves = leaf_gaps(walk.comparer, match.a, match.b)
            result.parameters = [(walk.primal_name(found), found.gap) for found in leaves]
            if leaves:
                result.parameters_pass = a.scope(match.a).index
                result.parting = result.parting or walk.leaf_parting(leaves[0], match)
    result.paired = len(walk.partners.of_a)
    result.only_in_a, result.only_in_b = (_forward_steps(run) - result.paired for run in (a, b))
    if not result.paired and (result.only_in_a or result.only_in_b):
        result.parting = Parting("unrelated", "the runs have no step in common")
    result.parting = result.parting or _ending_parting(a, b)
    result.caveats = _caveats(walk.comparer)
    return result


class _Walk:
    def __init__(self, comparer: Comparer) -> None:
        self.comparer = comparer
        self.partners = Partners()
        self._a, self._b = comparer.a, comparer.b
        self._incomplete = _has_gaps(self._a) or _has_gaps(self._b)

    def parting_at(self, match: Match) -> Parting | None:
        compare = {
            "step": self._steps,
            "branch": self._branches,
            "loop": self._loops,
            "pass": self._passes,
        }
        return compare[match.kind](match.a, match.b)

    def primal_name(self, found: GradientGap) -> str:
        for recording, port in ((self._a, found.a), (self._b, found.b)):
            if port and port.primal != NONE:
                return value_name(recording, port.primal)
        return "tensor"

    def leaf_parting(self, found: GradientGap, passes: Match) -> Parting:
        """Summing into `.grad` has no line of its own, so it takes that of the pass."""
        parting = self._gradient_parting(found)
        a, b = (
            spot and _spot_of_scope(run, pass_)._replace(step=spot.step)
            for run, pass_, spot in ((self._a, passes.a, parting.a), (self._b, passes.b, parting.b))
        )
        return parting._replace(message=f"{self.primal_name(found)}.grad differs", a=a, b=b)

    def _gradient_parting(self, found: GradientGap) -> Parting:
        what = f"the gradient of {self.primal_name(found)}"
        if found.a and found.b:
            message = f"{what} differs"
        else:
            message = f"{what} exists only in {'A' if found.a else 'B'}"
        spots = _spot_of_port(self._a, found.a), _spot_of_port(self._b, found.b)
        return Parting("gradient", message, *spots, found.gap, "backward")

    def _steps(self, in_a: int, in_b: int) -> Parting | None:
        x, y = self._a.step(in_a), self._b.step(in_b)
        inputs = [(i.value, j.value) for i, j in zip(x.inputs, y.inputs, strict=False)]
        outputs = [(i.value, j.value) for i, j in zip(x.outputs, y.outputs, strict=False)]
        found = self._first_gap(outputs or inputs)
        if not found:
            return None
        # An input that differs comes from an operator that one run lacks, or from outside.
        if x.op == y.op and (earlier := self._first_gap(inputs)):
            found = earlier
        return self._value_parting(*found, in_a, in_b)

    def _first_gap(self, pairs: list[tuple[int, int]]) -> tuple[int, int, Gap] | None:
        return next(((x, y, gap) for x, y in pairs if (gap := self.comparer.gap(x, y))), None)

    def _value_parting(self, x: int, y: int, gap: Gap, reader_a: int, reader_b: int) -> Parting:
        made_a, made_b = _maker(self._a, x), _maker(self._b, y)
        a = _spot_of_step(self._a, reader_a if made_a == NONE else made_a)
        b = _spot_of_step(self._b, reader_b if made_b == NONE else made_b)
        if made_a == made_b == NONE:
            message = f"the input {value_name(self._a, x)} of {short_op(a.op)} differs"
        elif made_a != NONE and self.partners.of_a.get(made_a) == made_b and a.op == b.op:
            message = f"{short_op(a.op)} gives another result"
            inputs = (self._a.value(operand.value) for operand in self._a.step(made_a).inputs)
            if unread := next((v for v in inputs if ValueFlag.UNREAD in v.flags), None):
                name = value_name(self._a, unread.id)
                message = f"what {short_op(a.op)} takes from {name} differs"
        else:
            sources = [
                value_name(run, value) if made == NONE else f"the result of {short_op(spot.op)}"
                for run, value, made, spot in ((self._a, x, made_a, a), (self._b, y, made_b, b))
            ]
            message = f"A goes on with {sources[0]}, B with {sources[1]}"
        return Parting("value", message, a, b, gap)

    def _branches(self, in_a: int, in_b: int) -> Parting | None:
        x, y = self._a.scope(in_a), self._b.scope(in_b)
        if x.index == y.index:
            return None
        a, b = _spot_of_scope(self._a, x.parent), _spot_of_scope(self._b, y.parent)
        taken = [bool(row.index) if a.op == "cond" else row.index for row in (x, y)]
        return Parting("branch", f"{a.op} takes another branch", a, b, Gap(np.inf, "taken", *taken))

    def _loops(self, in_a: int, in_b: int) -> Parting | None:
        x, y = self._a.scope(in_a), self._b.scope(in_b)
        if x.index == y.index:
            return None
        a, b = _spot_of_scope(self._a, in_a), _spot_of_scope(self._b, in_b)
        gap = Gap(np.inf, "iterations", x.index, y.index)
        loop = f"{a.op} loop" if a.op in ("for", "while") else a.op
        return Parting("iterations", f"the {loop} runs another number of iterations", a, b, gap)

    def _passes(self, in_a: int, in_b: int) -> Parting | None:
        if NONE in (in_a, in_b):
            if self._incomplete:
                return None
            a = _spot_of_scope(self._a, in_a) if in_a != NONE else None
            b = _spot_of_scope(self._b, in_b) if in_b != NONE else None
            message = f"only {'A' if a else 'B'} runs this backward pass"
            return Parting("pass", message, a, b, phase="backward")
        roots = zip(
            self._a.ports(in_a, Role.RECEIVED), self._b.ports(in_b, Role.RECEIVED), strict=False
        )
        losses = [(x.primal, y.primal) for x, y in roots if NONE not in (x.primal, y.primal)]
        if loss := self._first_gap(losses):
            return self._value_parting(*loss, self._a.scope(in_a).first, self._b.scope(in_b).first)
        found = first_operator_gap(self.comparer, in_a, in_b, self.partners)
        return self._gradient_parting(found) if found else None


def _maker(recording: Store, value: int) -> int:
    """The step that made a value; after a write through another view, that write."""
    step = recording.value(value).producer
    if step != NONE and recording.step(step).op == Event.REFRESH:
        writes = [
            recording.value(operand.value).producer for operand in recording.step(step).inputs
        ]
        return max(writes, default=step)
    return step


def _spot_of_step(recording: Store, id_: int) -> Spot:
    step = recording.step(id_)
    return Spot(id_, step.op, step.site, tuple(recording.within(step.scope)))


def _spot_of_scope(recording: Store, id_: int) -> Spot:
    scope = recording.scope(id_)
    first = min(scope.first, len(recording) - 1)
    return Spot(first, scope.name, scope.site, tuple(recording.within(id_)))


def _spot_of_port(recording: Store, port: Port | None) -> Spot | None:
    if port is None:
        return None
    scope = recording.scope(port.scope)
    step = scope.stop - 1 if port.role == Role.HANDED else scope.first
    if scope.origin == NONE:
        return _spot_of_scope(recording, scope.id)._replace(step=step)
    return _spot_of_step(recording, scope.origin)._replace(step=step)


def _forward_steps(recording: Store) -> int:
    return int(np.count_nonzero(recording.tables.steps.flags & StepFlag.BACKWARD.value == 0))


def _has_gaps(recording: Store) -> bool:
    return any(recording.texts[op] == Event.DROPPED for op in np.unique(recording.tables.steps.op))


def _ending_parting(a: Store, b: Store) -> Parting | None:
    endings = [
        run.run.ending.error_type or f"exit status {run.run.ending.exit_code}" for run in (a, b)
    ]
    if endings[0] == endings[1]:
        return None
    spots = [
        _spot_of_step(run, run.run.ending.step) if run.run.ending.step != NONE else None
        for run in (a, b)
    ]
    gap = Gap(np.inf, "ending", *endings)
    return Parting("ending", "the runs end differently", spots[0], spots[1], gap)


def _caveats(comparer: Comparer) -> list[str]:
    caveats = [
        f"some steps of {label} were not kept, and so not compared"
        for label, run in (("A", comparer.a), ("B", comparer.b))
        if _has_gaps(run)
    ]
    if comparer.by_statistics:
        caveats.append(f"{comparer.by_statistics} values were compared by their statistics alone")
    if comparer.unmeasured:
        caveats.append(f"{comparer.unmeasured} values had neither elements nor statistics")
    return caveats
