"""The scopes that are open, and the place in them of each new step."""

import json
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

from ...store import NONE, Event, OperandFlag, Role, ScopeFlag, ScopeKind, StepFlag, tables
from ...torch_private import ENGINE_CODE, is_control_signal
from .journal import Journal
from .stacks import Stacks

_OUTPUT = OperandFlag.OUTPUT.value
_BACKWARD = StepFlag.BACKWARD.value
_OPERATOR = ScopeKind.OPERATOR.value
_IN_PASS = ScopeFlag.BACKWARD.value
_STOP = [column.name for column in tables.Scopes.columns()].index("stop")
_RECOMPUTED = StepFlag.RECOMPUTED.value


class Frame:
    """A scope that is open, or that an autograd node remembers. It gets a row with its first step,
    so a Python loop that touches no tensor leaves no trace."""

    __slots__ = (
        "detail", "flags", "forward", "index", "inflow", "kind", "name", "origin", "original",
        "parent", "row", "site", "stack",
    )  # fmt: skip

    def __init__(
        self, kind: int, name: int = NONE, stack: int = NONE, index: int = NONE, detail: int = NONE
    ) -> None:
        self.kind, self.name, self.stack, self.index, self.detail = kind, name, stack, index, detail
        self.parent: Frame | None = None
        self.row = self.original = self.origin = NONE
        self.flags = 0
        self.forward: Frame | None = None
        """For a frame of a backward pass, the forward frame that it stands for or lies in."""
        self.inflow: Any = None
        """For an iteration of a Python loop, its `Inflow`."""
        self.site: Any = None
        """For an iteration, its loop's `Site`."""

    def again(self) -> "Frame":
        """Another visit to the same scope."""
        frame = Frame(self.kind, self.name, self.stack, self.index, self.detail)
        frame.original, frame.inflow, frame.site = self.original, self.inflow, self.site
        return frame

    def lineage(self) -> "list[Frame]":
        """This frame and its ancestors, innermost first."""
        frames, frame = [], self
        while frame is not None:
            frames.append(frame)
            frame = frame.parent
        return frames


class _NodeFrame(Frame):
    """The scope of a backward node. There are many, so it stores only what differs among them."""

    __slots__ = ()
    __init__: Any = object.__init__
    kind, flags, inflow, site = _OPERATOR, _IN_PASS, None, None
    name = detail = index = origin = original = NONE


class Scopes:
    def __init__(self, journal: Journal, stacks: Stacks) -> None:
        self._journal, self._stacks = journal, stacks
        self._steps, self._rows = journal.steps, journal.scopes
        self.root = self.current = Frame(ScopeKind.RUN.value)
        self.row()
        self.backward: tuple[int, int, int] | None = None
        """Inside a backward pass: the stack, origin and flags of the steps that autograd runs."""
        self._failure: tuple[int, str, int] | None = None

    def enter(self, frame: Frame) -> Frame:
        frame.parent = self.current
        if self.backward:
            frame.flags |= _IN_PASS
        self.current = frame
        return frame

    def enter_operator(self, name: int, stack: int, origin: int, forward: Frame | None) -> Frame:
        """The scope of a backward node, with its row. `forward` is where the pass was called."""
        parent, rows = self.current, self._rows
        around = self.row() if parent.row == NONE else parent.row
        self.current = frame = _NodeFrame()  # pyright: ignore[reportCallIssue]
        frame.parent = parent
        frame.forward = parent.forward or forward
        frame.stack = stack
        frame.row = row = rows.count
        rows.count = row + 1
        rows.hot += (
            _OPERATOR, around, self._steps.count, NONE, name, NONE, NONE, stack, row, origin,
            _IN_PASS,
        )  # fmt: skip
        return frame

    def leave_operator(self, frame: Frame) -> None:
        rows = self._rows
        if frame is self.current and (at := frame.row - rows.base) >= 0:
            rows.hot[at * rows.width + _STOP] = self._steps.count
            self.current = frame.parent or frame
        else:
            self.leave(frame)

    def leave(self, frame: Frame, error: BaseException | None = None) -> None:
        """Closes a frame, with any that were left open inside it."""
        if frame is not self.current and frame not in self.current.lineage():
            return
        # A pure-Python helper that raises is no scope of the recording, and must not become one.
        failed = error is not None and self._is_recorded(frame) and self.raised(error) != NONE
        while True:
            closing = self.current
            if closing.row != NONE:
                self._rows.set(closing.row, "stop", self._steps.count)
                if failed:
                    self._rows.set(closing.row, "flags", closing.flags | ScopeFlag.FAILED.value)
            self.current = closing.parent or closing
            if closing is frame:
                return

    def row(self) -> int:
        """The current scope's row, made now if it has none."""
        frame = self.current
        if frame.row == NONE:
            if frame.parent is not None and frame.parent.row == NONE:
                for ancestor in reversed(frame.parent.lineage()):
                    if ancestor.row == NONE:
                        self._add_row(ancestor)
            self._add_row(frame)
        return frame.row

    def place(self, caller: FrameType | None) -> tuple[int, int, int]:
        """The stack, origin and flags of a step that this Python frame runs."""
        backward = self.backward
        if backward is None:
            return self._stacks.at(caller), NONE, 0
        if caller is None or caller.f_code is ENGINE_CODE:
            return backward
        stack, recomputed = self._stacks.in_backward(caller)
        if recomputed:
            return backward[0] if stack == NONE else stack, NONE, _BACKWARD | _RECOMPUTED
        return backward if stack == NONE else (stack, backward[1], _BACKWARD)

    def add_event(
        self,
        op: str,
        inputs: Sequence[int] = (),
        outputs: Sequence[int] = (),
        arguments: dict[str, Any] | None = None,
        place: tuple[int, int, int] | None = None,
        input_flags: int = 0,
    ) -> int:
        """Adds a step that did not come through the dispatcher."""
        stack, origin, flags = place or self.place(sys._getframe())
        texts, steps = self._journal.texts, self._steps
        text = texts[json.dumps(arguments)] if arguments else NONE
        row = (texts[op], text, stack, self.row(), origin, flags)
        step = steps.count
        steps.count = step + 1
        steps.hot += row
        operands = self._journal.operands.hot
        for value in inputs:
            operands += (step, value, input_flags)
        for value in outputs:
            operands += (step, value, _OUTPUT)
        return step

    def add_port(
        self, row: int, role: Role, slot: int, value: int, primal: int = NONE, name: int = NONE
    ) -> None:
        self._journal.ports.hot += (row, role.value, slot, value, primal, name)

    def failed_at(self, step: int, error: BaseException) -> None:
        # Holding the exception would hold every frame of its traceback.
        self._failure = (id(error), _message(error), step)

    def raised(self, error: BaseException, inputs: Sequence[int] = ()) -> int:
        """The step at which this was raised, added now if no step has failed with it."""
        if not isinstance(error, Exception) or is_control_signal(error):
            return NONE
        if self._failure and self._failure[:2] == (id(error), _message(error)):
            return self._failure[2]
        stack = self._stacks.of_traceback(error.__traceback__)
        place = (stack, NONE, 0)
        if self.backward:
            by_user = self._stacks.raised_by_user(error.__traceback__)
            place = (stack, *self.backward[1:]) if by_user else self.backward
        arguments = {"type": type(error).__name__, "message": _message(error)}
        step = self.add_event(Event.RAISE, inputs, (), arguments, place)
        self.failed_at(step, error)
        return step

    def _is_recorded(self, frame: Frame) -> bool:
        return frame.row != NONE or frame.kind not in (ScopeKind.LOOP, ScopeKind.ITERATION)

    def _add_row(self, frame: Frame) -> None:
        rows, parent = self._rows, frame.parent
        row = rows.count
        if frame.original == NONE:
            frame.original = row
        rows.count = row + 1
        rows.hot += (
            frame.kind, NONE if parent is None else parent.row, self._steps.count, NONE, frame.name,
            frame.detail, frame.index, frame.stack, frame.original, frame.origin, frame.flags,
        )  # fmt: skip
        frame.row = row


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<exception str() failed>"
