"""Decides which nodes a drawing has: what is open, closed, rolled, folded or left out."""

from collections import deque
from itertools import groupby, islice

from ...tracer.store import NONE, ScopeFlag, ScopeKind, StepFlag, ValueFlag
from ..text.words import plain
from .entries import Contents, Entry, Range, holds
from .facts import Facts
from .model import NodeKind, Opened, View
from .part import Part, box_part, operator_part, pair, step_part
from .places import is_backward, mirror, pass_around
from .skips import take_out_sums

WINDOW = 240
"""The most steps and scopes that one box shows of its forward, and of its backward."""
_ITERATIONS = 24
_MOST_PARTS = 800
_FEW_PARTS = 80
_SMALL = 40
"""A loop or conditional opens by itself if one iteration has at most this many steps."""

Halves = tuple[list[int], list[int]]
"""The rows of one scope: forward, then backward."""


class Plan:
    """`root.children` is the tree of parts."""

    def __init__(
        self, facts: Facts, scope: int, view: View, pass_: int, opened: Opened, step: int
    ) -> None:
        self._facts, self._recording = facts, facts.recording
        self._scopes = facts.tables.scopes
        self._view, self._pass, self._opened = view, pass_, opened
        self._focus = [] if step == NONE else [step, mirror(facts.recording, step, pass_)]
        self._pass_step = self._scopes.first.item(pass_) if pass_ != NONE else NONE
        self._count = 0
        self._visited: list[list[Range]] = []
        """The boxes that are open only while the step is in them."""
        self.windowed = False
        self.root = Part(NodeKind.BOX, [], False, row=scope, open=True)
        if self._scopes.kind[scope] == ScopeKind.MODULE:
            self.root.module = plain(self._recording.scope(scope).name)
        self.halves = self._halves(scope)
        # Breadth first, so that the outer boxes have the first claim on the room.
        self._waiting = deque([(self.root, self.halves, 0)])
        while self._waiting:
            self._fill(*self._waiting.popleft())
        for part in self.parts() if self._visited else ():
            part.settled &= all(holds(ranges, part.first) for ranges in self._visited)

    def parts(self) -> list[Part]:
        """Every part, each open one followed by what it holds."""
        parts, stack = [], self.root.children[::-1]
        while stack:
            parts.append(stack.pop())
            stack += parts[-1].children[::-1]
        return parts

    def _halves(self, scope: int) -> Halves:
        forward: list[int] = []
        backward: list[int] = []
        for row in self._recording.visits(scope).tolist():
            if not is_backward(self._recording, row):
                forward.append(row)
            elif pass_around(self._recording, row) == self._pass:
                backward.append(row)
        if self._view == "forward":
            return forward, []
        if self._view == "joint":
            return forward, backward
        called_here = holds(Contents(self._recording, forward).ranges, self._pass_step)
        return [], [self._pass] if called_here and not backward else backward

    def _fill(self, frame: Part, halves: Halves, depth: int) -> None:
        forward, backward = halves
        joins = self._view == "joint" and self._pass != NONE
        if joins and self._scopes.parent.item(self._pass) in forward:
            backward = [*backward, self._pass]
        both = Contents(self._recording, forward), Contents(self._recording, backward)
        kind = self._scopes.kind.item(frame.row)
        rolled = self._iteration(both) if kind == ScopeKind.LOOP and frame is not self.root else []
        boxes: dict[int, Halves] = {}
        places: dict[int, int] = {}
        made: list[Part | None] = []
        for half, contents in enumerate(both):
            if rolled:
                # A while's test is the same each time, so it is drawn once.
                entries = contents.rolled(rolled, _SMALL, ends="while" not in frame.label)
            else:
                entries = self._window(contents, kind)
            for entry, skipped in zip([*entries, None], contents.left_out(entries), strict=True):
                if skipped:
                    made.append(self._fold(contents, skipped, bool(half), kind == ScopeKind.LOOP))
                if entry is None or self._is_other_pass(entry):
                    continue
                if entry.row == NONE:
                    made.append(step_part(self._facts, entry.first, bool(half or frame.backward)))
                elif self._is_operator(entry.row):
                    made.append(operator_part(self._facts, entry.row, bool(half)))
                else:
                    original = self._scopes.original.item(entry.row)
                    if original not in boxes:
                        places[original] = len(made)
                        made.append(None)
                    boxes.setdefault(original, ([], []))[half].append(entry.row)
        self._count += len(made)
        content = sum(self._scopes.kind.item(row) != ScopeKind.OPTIMIZER for row in boxes)
        placed = {
            places[original]: self._box(frame, rows, depth, bool(rolled), content == 1)
            for original, rows in boxes.items()
        }
        parts = [p for i, part in enumerate(made) for p in ([part] if part else placed[i])]
        frame.children = self._fold_setup(parts) + self._untaken(frame)
        for part in frame.children:
            self._adopt(frame, part, depth)
        self._pair(frame.children)

    def _window(self, contents: Contents, kind: int) -> list[Entry]:
        focus = next((step for step in self._focus if holds(contents.ranges, step)), NONE)
        if focus == NONE and self._view == "joint" and self._pass not in contents.rows:
            focus = self._pass_step
        entries = contents.window(focus, WINDOW)
        if kind == ScopeKind.LOOP and (many := sum(map(contents.is_iteration, entries))):
            return contents.window(focus, min(WINDOW, len(entries) * _ITERATIONS // many))
        return entries

    def _iteration(self, both: tuple[Contents, Contents]) -> list[int]:
        """The rows of the one iteration that stands for a rolled loop."""
        called = [self._pass_step] if holds(both[0].ranges, self._pass_step) else []
        for step in [*self._focus, *called, 0]:
            for contents in both:
                if step == 0 or holds(contents.ranges, step):
                    entries = islice(contents.onward(step), WINDOW)
                    if entry := next(filter(contents.is_iteration, entries), None):
                        return self._recording.visits(entry.row).tolist()
                    for entry in islice(contents.before(contents.at(step).first), WINDOW):
                        if contents.is_iteration(entry):
                            return self._recording.visits(entry.row).tolist()
        return []

    def _fold(self, contents: Contents, ranges: list[Range], backward: bool, loop: bool) -> Part:
        part = Part(NodeKind.FOLD, ranges, backward, settled=False)
        walks = contents.onward(part.first), contents.before(part.stop)
        ends = [next(filter(contents.is_iteration, islice(walk, WINDOW)), None) for walk in walks]
        inside = [end.row for end in ends if end and holds(ranges, end.first)]
        if loop and len(inside) == 2:
            low, high = sorted(self._scopes.index[inside].tolist())
            part.label = "∇" * backward + ("iterations" if low < high else "iteration")
            part.caption = f"{low}–{high}" if low < high else str(low)
        else:
            part.label = "earlier steps" if part.first == contents.ranges[0][0] else "later steps"
            part.caption = f"{sum(stop - first for first, stop in ranges):,}"
            part.wired, self.windowed = False, True
        return part

    def _box(self, frame: Part, rows: Halves, depth: int, rolled: bool, alone: bool) -> list[Part]:
        parts = [box_part(self._facts, half, bool(i)) for i, half in enumerate(rows) if half]
        box = parts[0]
        kind = self._scopes.kind.item(box.row)
        if rolled and kind == ScopeKind.ITERATION:
            box.key = ""
        # A loop and its iteration, or a conditional and its branch, are one level.
        inner = not box.key or kind == ScopeKind.BRANCH
        if box.key in self._opened.closed:
            open_ = False
        elif inner or box.key in self._opened.opened:
            open_ = True
        elif self._opened.depth is not None:
            open_ = depth < self._opened.depth and self._count < _MOST_PARTS
        elif self._stays_closed(box, frame):
            open_ = False
        else:
            ranges = [range_ for part in parts for range_ in part.ranges]
            open_ = self._opens(box, alone)
            if not open_ and any(holds(ranges, step) for step in self._focus):
                open_ = True
                self._visited.append(ranges)
            for part in parts:
                part.settled = False
        if not open_:
            if len(parts) == 2:
                pair(*parts)
            if kind == ScopeKind.MODULE:
                parts += take_out_sums(self._facts, parts[-1])
            return parts
        box.open, box.ranges = True, sorted(range_ for part in parts for range_ in part.ranges)
        self._waiting.append((box, rows, depth + (not inner)))
        return [box]

    def _stays_closed(self, box: Part, frame: Part) -> bool:
        """An iteration among its fellows, or a module whose name says all about its one step."""
        scope = self._recording.scope(self._scopes.original.item(box.row))
        if scope.kind == ScopeKind.ITERATION:
            return self._scopes.kind.item(frame.row) == ScopeKind.LOOP
        if scope.kind != ScopeKind.MODULE or scope.stop - scope.first > _SMALL:
            return False
        steps = range(scope.first, scope.stop)
        return sum(not self._facts.is_view(step) for step in steps) <= 1

    def _opens(self, box: Part, alone: bool) -> bool:
        scope = self._recording.scope(self._scopes.original.item(box.row))
        if self._view == "joint" and scope.first <= self._pass_step < scope.stop:
            return True
        if self._count > _FEW_PARTS:
            return False
        if scope.kind in (ScopeKind.LOOP, ScopeKind.CONDITIONAL):
            trips = max(scope.index, 1) if scope.kind == ScopeKind.LOOP else 1
            return alone or scope.stop - scope.first <= _SMALL * trips
        return alone and scope.kind == ScopeKind.MODULE

    def _adopt(self, frame: Part, part: Part, depth: int) -> None:
        part.parent = frame
        if frame.module:
            part.name = part.name.removeprefix(frame.module + ".")
        part.module = part.module or frame.module
        if self._opened.views or frame.kind == NodeKind.OPERATOR:
            part.folded = False
        if part.kind != NodeKind.OPERATOR or part.folded or part.key in self._opened.closed:
            return
        if part.key in self._opened.opened or self._opened.operators:
            part.open = True
            rows: Halves = ([], [part.row]) if part.backward else ([part.row], [])
            self._waiting.append((part, rows, depth))

    def _pair(self, parts: list[Part]) -> None:
        steps = {p.first: p for p in parts if p.kind == NodeKind.STEP and not p.backward}
        folds = {("∇" + p.label, p.caption): p for p in parts if p.kind == NodeKind.FOLD}
        for part in parts:
            if part.backward and part.kind == NodeKind.OPERATOR:
                forward = steps.get(self._scopes.origin.item(part.row))
            else:
                forward = (
                    folds.get((part.label, part.caption)) if part.kind == NodeKind.FOLD else None
                )
            if forward:
                pair(forward, part)

    def _untaken(self, frame: Part) -> list[Part]:
        if self._scopes.kind.item(frame.row) != ScopeKind.CONDITIONAL:
            return []
        original = self._scopes.original.item(frame.row)
        call = self._recording.operator_call(original)
        scopes = map(self._recording.scope, self._recording.children(original).tolist())
        branch = next((scope for scope in scopes if scope.kind == ScopeKind.BRANCH), None)
        if call is None or branch is None:
            return []
        is_cond = self._recording.scope(original).name == "cond"
        taken = 1 - branch.index if is_cond else branch.index
        nowhere = [(branch.first, branch.first)]
        backward = self._view == "backward"
        return [
            Part(NodeKind.UNTAKEN, nowhere, backward, plain(name), caption="not taken", wired=False)
            for index, name in enumerate(call.branches)
            if index != taken
        ]

    def _fold_setup(self, parts: list[Part]) -> list[Part]:
        """One node stands for the steps with which one line makes a module's parameters."""
        facts = self._facts

        def setup_stack(part: Part) -> int:
            if part.kind != NodeKind.STEP or part.backward:
                return NONE
            differentiable = facts.has(part.first, StepFlag.DIFFERENTIABLE)
            return NONE if differentiable else facts.tables.steps.stack.item(part.first)

        kept: list[Part] = []
        for stack, group in groupby(parts, setup_stack):
            steps, key = list(group), f"setup {stack}"
            if stack != NONE and len(steps) > 2 and key not in self._opened.opened:
                made = [value for part in steps for value in facts.operands(part.first).outputs]
                if (facts.tables.values.flags[made] & ValueFlag.PARAMETER.value).any():
                    ranges = [(steps[0].first, steps[-1].stop)]
                    fold = Part(NodeKind.FOLD, ranges, False, "parameters", line=steps[0].line)
                    fold.key, fold.wired = key, False
                    steps = [fold]
            kept += steps
        return kept

    def _is_operator(self, row: int) -> bool:
        scopes = self._scopes
        return scopes.kind.item(row) == ScopeKind.OPERATOR and scopes.original.item(row) == row

    def _is_other_pass(self, entry: Entry) -> bool:
        """A pass is part of the forward only if it builds a graph for a later one."""
        row = entry.row
        if row == NONE or self._scopes.kind.item(row) != ScopeKind.PASS:
            return False
        if (
            self._pass != NONE
            and row > self._pass
            and holds([self._range(self._pass)], entry.first)
        ):
            return False
        drawn_apart = self._view == "joint" and row == self._pass
        return drawn_apart or not self._scopes.flags.item(row) & ScopeFlag.CREATE_GRAPH.value

    def _range(self, row: int) -> Range:
        return self._scopes.first.item(row), self._scopes.stop.item(row)
