"""A node while a drawing is being made, and how each kind of step and scope becomes one."""

from dataclasses import dataclass, field

from ...tracer import query
from ...tracer.query.names import why_zero
from ...tracer.store import NONE, Event, Role, ScopeFlag, ScopeKind, StepFlag
from ..text.words import plain
from .entries import Range
from .facts import Facts
from .model import NodeKind

# The backward of these views adds elements up, so it is no mere change of shape.
_OVERLAPPING_VIEWS = ("expand", "unfold", "as_strided")


@dataclass(eq=False)
class Part:
    kind: NodeKind
    ranges: list[Range]
    backward: bool
    label: str = ""
    name: str = ""
    line: int = 0
    caption: str = ""
    key: str = ""
    row: int = NONE
    """Its scope's first row in this drawing."""
    parent: "Part | None" = None
    children: "list[Part]" = field(default_factory=list)
    partner: "Part | None" = None
    module: str = ""
    """The path of the module that it is or lies in, which its names need not repeat."""
    open: bool = False
    folded: bool = False
    """A view or its backward. It is not drawn, and values pass through it."""
    wired: bool = True
    settled: bool = True
    carry: bool = False

    @property
    def first(self) -> int:
        return self.ranges[0][0]

    @property
    def stop(self) -> int:
        return self.ranges[-1][1]


def pair(forward: Part, backward: Part) -> None:
    if not (forward.folded or backward.folded or forward.partner or backward.partner):
        forward.partner, backward.partner = backward, forward


def step_part(facts: Facts, step: int, backward: bool) -> Part:
    part = Part(NodeKind.STEP, [(step, step + 1)], backward, facts.label(step))
    part.line = facts.step_line(step)
    if facts.op(step) == Event.DROPPED:
        part.kind, part.label = NodeKind.GAP, "steps not kept"
    elif why := why_zero(facts.recording, step):
        part.label, part.name, part.line = why, _gradient_name(facts, step), 0
    elif facts.has(step, StepFlag.ACCUMULATES) and part.label in ("add", "add_"):
        part.kind, part.label, part.line = NodeKind.SUM, "+", 0
    else:
        part.name = facts.result_name(step) or _seed_name(facts, step)
        part.folded = facts.is_view(step)
        again = "again" if facts.has(step, StepFlag.RECOMPUTED) else ""
        part.caption = f"{facts.constant(step)} {again}".strip()
    return part


def _seed_name(facts: Facts, step: int) -> str:
    """`∇loss`, for the step with which `backward()` makes its first gradient."""
    return _gradient_name(facts, step) if facts.label(step) == "ones_like" else ""


def _gradient_name(facts: Facts, step: int) -> str:
    primals = (query.primal_of(facts.recording, v) for v in facts.operands(step).outputs)
    return next(("∇" + facts.name(primal) for primal in primals if primal != NONE), "")


def operator_part(facts: Facts, row: int, backward: bool) -> Part:
    scopes, steps = facts.tables.scopes, facts.tables.steps
    first, stop, origin = scopes.first.item(row), scopes.stop.item(row), scopes.origin.item(row)
    part = Part(NodeKind.OPERATOR, [(first, stop)], backward, row=row)
    if origin != NONE:
        part.label, part.name = "∇" + facts.label(origin), facts.result_name(origin)
        part.line = facts.step_line(origin)
        place = origin - scopes.first.item(steps.scope.item(origin))
        part.key = f"{scope_key(facts, steps.scope.item(origin))} {part.label} {place}"
        part.folded = facts.is_view(origin) and _only_reshapes(facts, part, origin)
    elif facts.names_leaf(scopes.name.item(row)):
        leaves = [primal for _, primal in facts.gradients(row, Role.RECEIVED) if primal != NONE]
        # Never the name of the carry that the leaf starts: `.grad` is read from the leaf's own.
        name = Facts(facts.recording).name(leaves[0]) if leaves else ""
        part.kind, part.name = NodeKind.LEAF, f"{name}.grad"
    else:
        part.label = part.key = plain(facts.recording.text(scopes.name.item(row))) or "∇"
    return part


def _only_reshapes(facts: Facts, part: Part, view: int) -> bool:
    """Whether a view's backward hands on the one gradient that it received, and no other size."""
    if any(len(facts.gradients(part.row, role)) != 1 for role in (Role.RECEIVED, Role.HANDED)):
        return False
    return facts.label(view) not in _OVERLAPPING_VIEWS or all(
        facts.op(step) == Event.PASS_ON or facts.is_view(step)
        for step in range(part.first, part.stop)
    )


def box_part(facts: Facts, rows: list[int], backward: bool) -> Part:
    scopes = facts.tables.scopes
    scope = facts.recording.scope(scopes.original.item(rows[0]))
    ranges = [(scopes.first.item(row), scopes.stop.item(row)) for row in rows]
    part = Part(NodeKind.BOX, ranges, backward, plain(scope.name), row=rows[0])
    part.key, part.line = scope_key(facts, scope.id), scope.site.line if scope.site else 0
    if scope.kind == ScopeKind.MODULE:
        part.label, part.module = plain(scope.detail), plain(scope.name)
        part.name = part.module if part.module != part.label else ""
    elif scope.kind == ScopeKind.LOOP:
        part.caption = f"×{scope.index:,}"
    elif scope.kind == ScopeKind.ITERATION:
        part.label, part.caption, part.line = "iteration", str(scope.index), 0
        part.key += f" {scope.index}"
    elif scope.kind == ScopeKind.BRANCH:
        part.caption, part.line = "taken", 0
    mirrored = scopes.flags.item(rows[0]) & ScopeFlag.BACKWARD.value and scope.id != rows[0]
    part.label = ("∇" if mirrored else "") + (part.label or scope.kind.name.lower())
    return part


def scope_key(facts: Facts, row: int) -> str:
    """Names a scope by its place in the source, so that all iterations agree."""
    scopes = facts.tables.scopes
    row = scopes.original.item(row)
    return f"{scopes.kind.item(row)}:{scopes.name.item(row)}:{scopes.stack.item(row)}"
