"""Finds where two runs part."""

from dataclasses import dataclass, field
from math import inf
from typing import Literal, NamedTuple

from ... import query
from ...store import NONE, Event, Phase, Role, Store, ValueFlag
from ..blame import blame, blame_scope
from ..finding import Spot
from .alignment import align, forward_steps
from .backwards import GradientGap, first_operator_gap, leaf_gaps
from .distance import Comparer, Distance, default_rtol


class Parting(NamedTuple):
    kind: Literal["value", "gradient", "branch", "iterations", "pass", "ending", "unrelated"]
    message: str
    a: Spot | None = None
    b: Spot | None = None
    gap: Distance | None = None
    phase: Phase = "forward"


@dataclass
class Difference:
    rtol: float
    atol: float
    parting: Parting | None = None
    """The first difference; None if the runs agree."""
    parameters: list[tuple[str, Distance]] = field(default_factory=list)
    """The `.grad`s that differ, most first, after the first backward pass in which any does."""
    parameters_pass: int = NONE
    paired: int = 0
    only_in_a: int = 0
    """This, like `paired`, counts forward steps."""
    only_in_b: int = 0
    caveats: list[str] = field(default_factory=list)
    """What could not be compared in full."""


def diff(a: Store, b: Store, rtol: float | None = None, atol: float | None = None) -> Difference:
    """Two values differ if some element does by over `atol + rtol ×` their largest magnitude.

    Without `atol`, a gradient is allowed only the rounding of the terms that cancelled in it.
    """
    comparer = Comparer(a, b, default_rtol(a, b) if rtol is None else rtol, atol)
    result, walk = Difference(comparer.rtol, comparer.atol), _Comparison(comparer)
    compare = {"step": walk.steps, "branch": walk.branches, "loop": walk.loops, "pass": walk.passes}
    for kind, in_a, in_b in align(a, b):
        if kind == "step":
            walk.of_a[in_a], walk.of_b[in_b] = in_b, in_a
        result.parting = result.parting or compare[kind](in_a, in_b)
        is_due = kind == "pass" and NONE not in (in_a, in_b) and not result.parameters
        if is_due and (leaves := leaf_gaps(walk.comparer, in_a, in_b)):
            result.parameters = [(leaf.name, leaf.distance) for leaf in leaves]
            result.parameters_pass = a.scope(in_a).index
            first = _gradient_parting(leaves[0], f"{leaves[0].name}.grad differs")
            result.parting = result.parting or first
    result.paired = len(walk.of_a)
    result.only_in_a, result.only_in_b = (len(forward_steps(run)) - result.paired for run in (a, b))
    if not result.paired and (result.only_in_a or result.only_in_b):
        result.parting = Parting("unrelated", "the runs have no step in common")
    result.parting = result.parting or _ending_parting(a, b)
    result.caveats = _caveats(walk.comparer)
    return result


class _Comparison:
    """Each method takes a pair of its kind, and says how the two differ, if they do."""

    def __init__(self, comparer: Comparer) -> None:
        self.comparer, self._a, self._b = comparer, comparer.a, comparer.b
        self.of_a: dict[int, int] = {}
        """The partner of each forward step that is paired so far."""
        self.of_b: dict[int, int] = {}
        self._incomplete = bool(query.gaps(self._a) or query.gaps(self._b))

    def steps(self, in_a: int, in_b: int) -> Parting | None:
        x, y = query.operands(self._a, in_a), query.operands(self._b, in_b)
        inputs = list(zip(x.inputs, y.inputs, strict=False))
        outputs = list(zip(x.outputs, y.outputs, strict=False))
        found = self._first_gap(outputs or inputs)
        if not found:
            return None
        # An input that differs comes from an operator that one run lacks, or from outside.
        if self._a.op(in_a) == self._b.op(in_b):
            found = self._first_gap(inputs) or found
        return self._value_parting(*found, in_a, in_b)

    def branches(self, in_a: int, in_b: int) -> Parting | None:
        x, y = query.choice(self._a, in_a), query.choice(self._b, in_b)
        if not x or not y or x.taken == y.taken:
            return None
        a, b = (
            blame_scope(r, r.scope(row).parent) for r, row in ((self._a, in_a), (self._b, in_b))
        )
        gap = Distance(inf, "taken", x.taken, y.taken)
        return Parting("branch", f"{a.op} takes another branch", a, b, gap)

    def loops(self, in_a: int, in_b: int) -> Parting | None:
        x, y = self._a.scope(in_a), self._b.scope(in_b)
        trips = query.trip_count(self._a, x.original), query.trip_count(self._b, y.original)
        if trips[0] == trips[1]:
            return None
        message = f"the {x.name}{' loop' * x.is_python_loop} runs another number of iterations"
        a, b = blame_scope(self._a, in_a), blame_scope(self._b, in_b)
        return Parting("iterations", message, a, b, Distance(inf, "iterations", *trips))

    def passes(self, in_a: int, in_b: int) -> Parting | None:
        if NONE in (in_a, in_b):
            a = blame_scope(self._a, in_a) if in_a != NONE else None
            b = blame_scope(self._b, in_b) if in_b != NONE else None
            message = f"only {'A' if a else 'B'} runs this backward pass"
            return None if self._incomplete else Parting("pass", message, a, b, phase="backward")
        xs, ys = self._a.ports(in_a, Role.RECEIVED), self._b.ports(in_b, Role.RECEIVED)
        losses = [(x.primal, y.primal) for x, y in zip(xs, ys, strict=False)]
        if loss := self._first_gap([pair for pair in losses if NONE not in pair]):
            return self._value_parting(*loss, self._a.scope(in_a).first, self._b.scope(in_b).first)
        if not (found := first_operator_gap(self.comparer, in_a, in_b, self.of_a, self.of_b)):
            return None
        how = "differs" if found.a and found.b else f"exists only in {'A' if found.a else 'B'}"
        return _gradient_parting(found, f"the gradient of {found.name} {how}")

    def _first_gap(self, pairs: list[tuple[int, int]]) -> tuple[int, int, Distance] | None:
        return next(((x, y, gap) for x, y in pairs if (gap := self.comparer.gap(x, y))), None)

    def _value_parting(self, x: int, y: int, gap: Distance, read_a: int, read_b: int) -> Parting:
        made_a, made_b = _maker(self._a, x), _maker(self._b, y)
        a = blame(self._a, read_a if made_a == NONE else made_a)
        b = blame(self._b, read_b if made_b == NONE else made_b)
        if made_a == made_b == NONE:
            message = f"the input {query.value_name(self._a, x)} of {a.label} differs"
        elif made_a != NONE and self.of_a.get(made_a) == made_b and a.op == b.op:
            message = f"{a.label} gives another result"
            for value in reversed(query.operands(self._a, made_a).inputs):
                if self._a.is_flagged(value, ValueFlag.UNREAD):
                    name = query.value_name(self._a, value)
                    message = f"what {a.label} takes from {name} differs"
        else:
            in_a = query.value_name(self._a, x) if made_a == NONE else f"the result of {a.label}"
            in_b = query.value_name(self._b, y) if made_b == NONE else f"the result of {b.label}"
            message = f"A goes on with {in_a}, B with {in_b}"
        return Parting("value", message, a, b, gap)


def _gradient_parting(found: GradientGap, message: str) -> Parting:
    return Parting("gradient", message, found.a, found.b, found.distance, "backward")


def _maker(recording: Store, value: int) -> int:
    """The step that made a value; after a write through another view, that write."""
    step = recording.producer(value)
    if step != NONE and recording.op(step) == Event.REFRESH:
        return max(map(recording.producer, query.inputs_of(recording, value)), default=step)
    return step


def _ending_parting(a: Store, b: Store) -> Parting | None:
    x, y = a.run.ending, b.run.ending
    endings = [ending.error_type or f"exit status {ending.exit_code}" for ending in (x, y)]
    if endings[0] == endings[1]:
        return None
    at_a, at_b = (blame(run, e.step) if e.step != NONE else None for run, e in ((a, x), (b, y)))
    gap = Distance(inf, "ending", *endings)
    return Parting("ending", "the runs end differently", at_a, at_b, gap)


def _caveats(comparer: Comparer) -> list[str]:
    caveats = [
        f"some steps of {label} were not kept, and so not compared"
        for label, run in (("A", comparer.a), ("B", comparer.b))
        if query.gaps(run)
    ]
    if comparer.a.run.ending.exit_code and comparer.b.run.ending.exit_code:
        caveats.append("both scripts failed, so they were compared only as far as they ran")
    if comparer.by_statistics:
        caveats.append(f"{comparer.by_statistics} values were compared by their statistics alone")
    if comparer.unmeasured:
        caveats.append(f"{comparer.unmeasured} values had neither elements nor statistics")
    return caveats
