"""Makes a step of every ATen call. This is the hot path."""

from contextlib import ExitStack
from sys import _getframe
from threading import get_ident
from types import FrameType
from typing import Any

from torch import Tensor, is_grad_enabled

from ... import tap_private, torch_private
from ...patches import patch
from ...store import NONE, OperandFlag, StepFlag
from ...tap_private import is_beneath_python
from ...torch_private import ENGINE_CODE, in_any_mode, next_sequence_number
from ..journal.scopes import Frame
from ..state.gate import untraced
from ..state.links import Link
from ..state.state import State, Watcher
from .schema import Operator, tensors_in
from .writes import Writes

_OUTPUT = OperandFlag.OUTPUT.value
_WRITTEN = OperandFlag.WRITTEN.value
_BACKWARD = StepFlag.BACKWARD.value
_GRAD_ENABLED = StepFlag.GRAD_ENABLED.value
_FAILED = StepFlag.FAILED.value


class Dispatch(Watcher):
    def __init__(self, state: State) -> None:
        super().__init__(state)
        self.operators: dict[int, Operator] = {}
        """By id, since an operator's own hash is Python code."""
        self._sequence_number = NONE
        """Autograd's, after the last step that ran with gradients on."""
        self._depth = 2
        """How far out the operator's caller is."""
        self._steps, self._operands = state.journal.steps, state.journal.operands.hot
        self._last: tuple[int, Frame, int, list[int]] = (NONE, state.scopes.root, NONE, [])
        """The last step, its frame and stack, and its rows of `Operands`."""

    def install(self, undo: ExitStack) -> None:
        tap_private.prepare()
        undo.callback(tap_private.listen)
        tap_private.listen(self._handle)
        for owner, name, replacement in tap_private.patches():
            patch(undo, owner, name, replacement)
        self._sequence_number = next_sequence_number()

    def _handle(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        operator = self.operators.get(id(func)) or self._learn(func)
        if (
            get_ident() != self._gate.recording
            or operator.ignored
            or (in_any_mode() and torch_private.is_tracing())
        ):
            return self._pass_through(operator, args, kwargs)
        caller = _getframe(self._depth)
        tracker, steps, scopes = self._tracker, self._steps, self._scopes
        # Autograd may still be saving the last step's output, so this comes before settling it.
        if operator.is_detach and _is_autograds_own(args[0], caller):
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
            return self._pass_through(operator, args, kwargs)

        rows: list[int] = []
        needing, which = tracker.read_inputs(tensors, operator.uses, args, kwargs, rows)
        step, writes = steps.count, None
        if not operator.plain or tracker.copies_unwritten:
            if operator.updates:
                tracker.before_write(args[0])
            else:
                writes = Writes(tracker, operator, args, kwargs)
        if grad_enabled := is_grad_enabled():
            flags |= _GRAD_ENABLED

        try:
            result = operator.call(*args, **kwargs) if kwargs else operator.call(*args)
        except Exception as error:
            self._add_failed(operator, arguments, (stack, origin, flags), rows, error)
            raise

        outputs = result
        if operator.makes_one and type(result) is Tensor and writes is None:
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
            before, self._sequence_number = self._sequence_number, next_sequence_number()
            number = NONE if self._sequence_number == before else self._sequence_number - 1
            # PyTorch may have swapped a conjugated view for a copy, which requires no gradient.
            if needing or (tracker.saw_complex and not torch_private.in_func_grad()):
                values = (
                    tuple(rows[3 * len(tensors) + 1 :: 3]) if type(outputs) is list else (rows[-2],)
                )
                through = writes.in_place if writes else args[0] if operator.updates else None
                call = (operator.text, arguments, which, rows, len(self._operands) - len(rows))
                link = (step, frame, stack, needing, values)
                self._links.wait(link, outputs, through, call, number != NONE)
                if self._training.next_start == NONE and needing:
                    self._training.next_start = step
            elif number != NONE and _has_wrappers(caller):
                self._links.attach_by_number(number, self.last_link())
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
        tap_private.listen(untraced(self._handle))
        self._depth = 3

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
        result = operator.call(*args, **kwargs)
        if operator.is_detach and self._gate.is_owner() and type(result) is Tensor:
            self._tracker.alias(result, args[0])
        return result


def _is_autograds_own(tensor: Tensor, caller: FrameType) -> bool:
    """Whether a `detach` only saves, unpacks or stores a tensor, and cuts nothing."""
    if caller.f_code is ENGINE_CODE:
        return True
    if is_beneath_python():
        return not tensor.requires_grad
    # To save or unpack a tensor under a mode, autograd calls the mode without the dispatcher.
    return in_any_mode() or caller.f_code.co_name == "__torch_dispatch__"


def _has_wrappers(caller: FrameType) -> bool:
    """Whether autograd may be looking at other tensors than the tap: those of a subclass, or of
    `torch.func`. Core's mode passes the same ones on."""
    if is_beneath_python():
        return not caller.f_globals.get("__name__", "").startswith("gradwalk.")
    return torch_private.in_func_grad()
