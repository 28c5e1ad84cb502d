"""Makes a step of every ATen call. This is the hot path."""

import dis
from contextlib import ExitStack
from sys import _getframe
from threading import get_ident
from types import FrameType, MethodType
from typing import Any

from torch import Tensor, is_grad_enabled

from .. import torch_private
from ..recording import NONE, OperandFlag, StepFlag
from ..torch_private import ENGINE_CODE, count_dispatch_modes, next_sequence_number
from .gate import patch, untraced
from .links import Link
from .operators import Operator, tensors_in
from .parts import Parts, Watcher
from .scopes import Frame
from .writes import Writes, measure_sources

_OUTPUT = OperandFlag.OUTPUT.value
_WRITTEN = OperandFlag.WRITTEN.value
_BACKWARD = StepFlag.BACKWARD.value
_GRAD_ENABLED = StepFlag.GRAD_ENABLED.value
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
        self._sequence_number: int | None = None
        """Autograd's, after the last step. It is followed from the first use of `torch.func`."""
        self._depth = 1
        """How far out the handler's caller is."""
        self._steps, self._operands = parts.journal.steps, parts.journal.operands.hot
        self._last: tuple[int, Frame, int, list[int]] = (NONE, parts.scopes.root, NONE, [])
        """The last step, its frame and stack, and its rows of `Operands`."""

    def install(self, undo: ExitStack) -> None:
        undo.enter_context(torch_private.without_rules(Dispatch))
        begin = getattr(*torch_private.FUNC_GRAD_ENTRY)

        def begin_func_grad(*args: Any, **kwargs: Any) -> Any:
            if self._gate.is_owner():
                self._sequence_number = next_sequence_number()
            return begin(*args, **kwargs)

        patch(undo, *torch_private.FUNC_GRAD_ENTRY, begin_func_grad)
        if torch_private.in_func_grad():
            self._sequence_number = next_sequence_number()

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
        caller = _getframe(self._depth)
        tracker, steps, scopes = self._tracker, self._steps, self._scopes
        # Autograd may still be saving the last step's output, so this comes before settling it.
        if operator.is_detach and self._is_autograds_own(args[0], caller):
            result = operator.call(*args)
            tracker.alias(result, args[0])
            return result
        if self._links.waiting is not None:
            self._links.settle_in_handler()
        if steps.count >= self._journal.due:
            self._journal.tidy()
        place = scopes.backward if caller.f_code is ENGINE_CODE else None
        stack, origin, flags = place or scopes.place(caller)
        tensors, arguments = operator.split(args, kwargs)
        if not tensors and operator.is_on_constants(args):
            return self._pass_through(operator, args, kwargs or _NO_KEYWORDS)
        if operator.spares:
            measure_sources(tracker, operator, args, kwargs, tensors)

        rows: list[int] = []
        needing, which = tracker.read_inputs(tensors, operator.computes, rows)
        step, writes = steps.count, None
        if not operator.plain:
            if operator.updates:
                tracker.before_write(args[0])
            else:
                writes = Writes(tracker, operator, args, kwargs)
        if grad_enabled := is_grad_enabled():
            flags |= _GRAD_ENABLED

        try:
            if operator.per_tensor or tracker.saw_complex:
                result = _call_as_eager(operator, args, kwargs or _NO_KEYWORDS)
            else:
                result = operator.call(*args, **kwargs) if kwargs else operator.call(*args)
        except Exception as error:
            self._add_failed(operator, arguments, (stack, origin, flags), rows, error)
            raise

        outputs = result
        if operator.makes_one and type(result) is Tensor:
            if place and operator.allocates and not grad_enabled:
                rows += (step, tracker.made_by_engine(result, step), _OUTPUT)
            else:
                rows += (step, tracker.made(result, step).value, _OUTPUT)
        elif operator.reshapes:
            value = tracker.reshaped(result, step, args[0], operator.layouts[arguments])
            rows += (step, value, _OUTPUT)
        elif operator.updates:
            rows[2] |= _WRITTEN
            rows += (step, tracker.updated(outputs := args[0], step).value, _OUTPUT)
        elif writes is not None:
            outputs = writes.finish(step, tensors, result, rows)
        elif operator.cuts:
            outputs = tensors_in(result)
            for value in tracker.cut(outputs, step, args[0], operator.layouts[arguments]):
                rows += (step, value, _OUTPUT)
        else:
            for tensor in (outputs := tensors_in(result)):
                rows += (step, tracker.made(tensor, step).value, _OUTPUT)
        frame = scopes.current
        if (row := frame.row) == NONE:
            row = scopes.row()
        steps.count = step + 1
        steps.hot += (operator.text, arguments, stack, row, origin, flags | operator.flags)
        self._operands += rows
        self._last = (step, frame, stack, rows)

        if grad_enabled:
            number = before = self._sequence_number
            if number is not None:
                number = self._sequence_number = next_sequence_number()
            # PyTorch may have swapped a conjugated view for a copy, which requires no gradient.
            if needing or (tracker.saw_complex and not torch_private.in_func_grad()):
                values = (
                    tuple(rows[3 * len(tensors) + 1 :: 3]) if type(outputs) is list else (rows[-2],)
                )
                through = writes.in_place if writes else args[0] if operator.updates else None
                call = (operator.text, arguments, which, rows, len(self._operands) - len(rows))
                link = (step, frame, stack, needing, values)
                self._links.waiting = (link, outputs, through, call)
                if self._training.next_start == NONE and needing:
                    self._training.next_start = step
            elif number and number != before and torch_private.in_func_grad():
                self._links.attach_by_number(number - 1, self.last_link())
        return result

    def _add_failed(
        self,
        operator: Operator,
        arguments: int,
        place: tuple[int, int, int],
        rows: list[int],
        error: Exception,
    ) -> None:
        (stack, origin, flags), row, steps = place, self._scopes.row(), self._steps
        steps.count += 1
        steps.hot += (operator.text, arguments, stack, row, origin, flags | _FAILED)
        self._operands += rows
        self._scopes.failed_at(steps.count - 1, error)

    def evade_tracing(self) -> None:
        self.__torch_dispatch__ = MethodType(untraced(Dispatch.__torch_dispatch__), self)
        self._depth = 2

    def last_link(self) -> Link:
        """With all of the step's inputs."""
        step, frame, stack, rows = self._last
        inputs = sum(not flags & _OUTPUT for flags in rows[2::3])
        return Link(step, frame, stack, rows[1::3][:inputs], rows[1::3][inputs:])

    def _learn(self, func: Any) -> Operator:
        operator = self.operators[id(func)] = Operator(func, self._journal.texts)
        return operator

    def _pass_through(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        if operator.is_on_constants(args):
            args = operator.with_constant_tensors(args)
        if operator.writes:
            for tensor in operator.written(args, kwargs):
                self._tracker.written_unseen(tensor)
        elif operator.moves:
            self._tracker.let_go()
        result = _call_as_eager(operator, args, kwargs)
        if operator.is_detach and self._gate.is_owner() and type(result) is Tensor:
            self._tracker.alias(result, args[0])
        return result

    def _is_autograds_own(self, tensor: Tensor, caller: FrameType) -> bool:
        """Whether a `detach` only saves, unpacks or stores a tensor, and cuts nothing."""
        code = caller.f_code
        if code is ENGINE_CODE:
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
        return bool(
            waiting and waiting[0][2] == stack and any(tensor is t for t in tensors_in(waiting[1]))
        )


def _call_as_eager(operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    """Turns back on what a mode turns off, and a kernel may need."""
    with torch_private.lazy_signs_resolved():
        if not operator.per_tensor:
            return operator.call(*args, **kwargs)
        with torch_private.versions_counted():
            return operator.call(*args, **kwargs)
