"""Makes a step of every ATen call. This is the hot path."""

import dis
from collections.abc import Sequence
from sys import _getframe
from threading import get_ident
from types import FrameType
from typing import Any

from torch import Tensor, is_grad_enabled

from .. import torch_private
from ..recording import NONE, OperandFlag, StepFlag
from ..torch_private import count_dispatch_modes, next_sequence_number
from .links import Link, new_link
from .memory import Entry
from .operators import Operator, tensors_in
from .parts import Parts, Watcher
from .scopes import Frame

_OUTPUT = OperandFlag.OUTPUT.value
_REQUIRES_GRAD = OperandFlag.REQUIRES_GRAD.value
_WRITTEN = OperandFlag.WRITTEN.value
_BACKWARD = StepFlag.BACKWARD.value
_GRAD_ENABLED = StepFlag.GRAD_ENABLED.value
_VIEW = StepFlag.VIEW.value
_FAILED = StepFlag.FAILED.value
_LOAD_ATTR = dis.opmap["LOAD_ATTR"]
_NO_KEYWORDS: dict[str, Any] = {}


class Dispatch(Watcher, torch_private.QuietDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.operators: dict[int, Operator] = {}
        """By id, since an operator's own hash is Python code."""
        self._sequence_number = 0
        self._steps, self._operands = parts.journal.steps, parts.journal.operands.hot
        self._last: tuple[int, Frame, int, list[int]] = (NONE, parts.scopes.root, NONE, [])
        """The last step, its frame and stack, and its rows of `Operands`."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        operator = self.operators.get(id(func)) or self._learn(func)
        if (
            get_ident() != self._gate.recording
            or operator.ignored
            or (count_dispatch_modes() and torch_private.is_tracing())
        ):
            return self._pass_through(operator, args, kwargs or _NO_KEYWORDS)
        caller, tracker, steps = _getframe(1), self._tracker, self._steps
        # Autograd may still be saving the last step's output, so this comes before settling it.
        if operator.is_detach and self._is_autograds_own(args[0], caller):
            result = operator.call(*args)
            tracker.alias(result, args[0])
            return result
        if self._links.waiting is not None:
            self._links.settle()
        if steps.count >= self._journal.due:
            self._journal.tidy()
        stack, origin, flags = self._scopes.place(caller)
        tensors, arguments = operator.split(args, kwargs)
        if operator.spares:
            self._measure_sources(operator, args, kwargs, tensors)

        step, computes, entry = steps.count, operator.computes, None
        rows: list[int] = []
        needing: tuple[int, ...] = ()
        for tensor in tensors:
            entry = tracker.read(tensor, computes)
            if tensor.requires_grad:
                if not entry.requires_grad:
                    tracker.note_requires_grad(entry, tensor)
                needing += (entry.value,)
                rows += (step, entry.value, _REQUIRES_GRAD)
            else:
                rows += (step, entry.value, 0)
        if step != steps.count:  # Reading has added steps of its own.
            step = steps.count
            rows[::3] = [step] * len(tensors)
        written = None if operator.plain else self._before_writes(operator, args, kwargs)
        flags |= operator.flags | _GRAD_ENABLED if is_grad_enabled() else operator.flags

        try:
            if operator.per_tensor or tracker.saw_complex:
                result = _call_as_eager(operator, args, kwargs or _NO_KEYWORDS)
            else:
                result = operator.call(*args, **kwargs) if kwargs else operator.call(*args)
        except Exception as error:
            row = self._scopes.row()
            steps.count = step + 1
            steps.hot += (operator.text, arguments, stack, row, origin, flags & ~_VIEW | _FAILED)
            self._operands += rows
            self._scopes.failed_at(step, error)
            raise

        first_output = len(rows)
        results = [result] if type(result) is Tensor else tensors_in(result)
        if written is None:
            source = entry if operator.reshapes else None
            for tensor in results:
                rows += (step, tracker.made(tensor, step, source).value, _OUTPUT)
        else:
            self._after_writes(operator, step, tensors, written, results, rows)
        frame = self._scopes.current
        row = frame.row if frame.row != NONE else self._scopes.row()
        steps.count = step + 1
        steps.hot += (operator.text, arguments, stack, row, origin, flags)
        self._operands += rows
        self._last = (step, frame, stack, rows)

        if flags & _GRAD_ENABLED:
            number, before = next_sequence_number(), self._sequence_number
            self._sequence_number = number
            # PyTorch may have swapped a conjugated view for a copy, which requires no gradient.
            if needing or (tracker.saw_complex and not torch_private.in_func_grad()):
                link = new_link((step, frame, stack, needing, tuple(rows[first_output + 1 :: 3])))
                through = (
                    written[0][0] if written and len(written) == 1 and operator.in_place else None
                )
                self._links.waiting = (link, results, len(self._operands) - len(rows), through)
                if self._training.next_start == NONE and needing:
                    self._training.next_start = step
            elif number != before and torch_private.in_func_grad():
                self._links.attach_by_number(number - 1, self.last_link())
        return result

    def last_link(self) -> Link:
        """With all of the step's inputs."""
        step, frame, stack, rows = self._last
        inputs = sum(not flags & _OUTPUT for flags in rows[2::3])
        return Link(step, frame, stack, rows[1::3][:inputs], rows[1::3][inputs:])

    def _learn(self, func: Any) -> Operator:
        operator = self.operators[id(func)] = Operator(func, self._journal.texts)
        return operator

    def _pass_through(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        if operator.writes:
            for tensor in operator.written(args, kwargs):
                self._tracker.written_unseen(tensor)
        result = _call_as_eager(operator, args, kwargs)
        if operator.moves:
            self._tracker.let_go()
        if operator.is_detach and self._gate.is_owner() and type(result) is Tensor:
            self._tracker.alias(result, args[0])
        return result

    def _is_autograds_own(self, tensor: Tensor, caller: FrameType) -> bool:
        """Whether a `detach` only saves, unpacks or stores a tensor, and cuts nothing."""
        code = caller.f_code
        if code is torch_private.ENGINE_CODE:
            return True
        by_a_mode = code.co_name == "__torch_dispatch__"
        asked_for = torch_private.came_through_autograd()
        if not (by_a_mode or asked_for or code.co_code[caller.f_lasti] == _LOAD_ATTR):
            return True
        (stack, _, flags), last = self._scopes.place(caller), self.last_link()
        if (
            stack == last.stack
            and not tensor.requires_grad
            and self._tracker.last_value(tensor) in last.outputs
        ):
            return True  # A factory function's way of finishing its result.
        if not by_a_mode:
            return not (asked_for or flags & _BACKWARD == 0 or tensor.requires_grad)
        # Another mode lies in between. Autograd saves an output before the script moves on.
        if not tensor.requires_grad:
            return True
        waiting = self._links.waiting
        return bool(waiting and waiting[0].stack == stack and any(tensor is t for t in waiting[1]))

    def _measure_sources(
        self, operator: Operator, args: Any, kwargs: Any, tensors: Sequence[Tensor]
    ) -> None:
        targets = set(map(id, operator.written(args, kwargs)))
        for tensor in tensors:
            self._tracker.read(tensor, id(tensor) not in targets)

    def _before_writes(
        self, operator: Operator, args: Any, kwargs: Any
    ) -> list[tuple[Tensor, Entry]]:
        """The tensors that the operator will change, each with its present value."""
        tracker, written = self._tracker, []
        for tensor in operator.written(args, kwargs):
            written.append((tensor, tracker.label(tensor)))
            if operator.writes:
                tracker.before_write(tensor)
        return written

    def _after_writes(
        self,
        operator: Operator,
        step: int,
        tensors: Sequence[Tensor],
        written: list[tuple[Tensor, Entry]],
        results: list[Tensor],
        rows: list[int],
    ) -> None:
        """Adds what was written to the results, and all of them to the rows."""
        tracker = self._tracker
        if operator.updates and len(results) == 1 and results[0] is tensors[0]:
            rows[2] |= _WRITTEN
            entry = tracker.written(results[0], step, written[0][1], operator.overwrites, True)
            rows += (step, entry.value, _OUTPUT)
            return
        old = {id(tensor): entry for tensor, entry in written}
        unmarked, returned = set(old), set(map(id, results))
        for position, tensor in enumerate(tensors):
            if id(tensor) in unmarked:
                unmarked.remove(id(tensor))
                rows[3 * position + 2] |= _WRITTEN
        results += [tensor for tensor, _ in written if id(tensor) not in returned]
        for tensor in results:
            before = old.get(id(tensor))
            if operator.unfilled or (operator.pending and before is None):
                entry = tracker.made_unread(tensor, step, operator.unfilled and before is None)
            elif before is None or operator.moves:
                entry = tracker.made(tensor, step)
            else:
                entry = tracker.written(
                    tensor, step, before, operator.overwrites, not operator.pending
                )
            if before is not None and (operator.moves or operator.unfilled):
                tracker.version_bumped(tensor)
            if before is not None and entry.name != before.name:
                tracker.rename(entry, before.name)
            rows += (step, entry.value, _OUTPUT)


def _call_as_eager(operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    """Turns back on what a mode turns off, and a kernel may need."""
    with torch_private.lazy_signs_resolved():
        if not operator.per_tensor:
            return operator.call(*args, **kwargs)
        with torch_private.versions_counted():
            return operator.call(*args, **kwargs)
