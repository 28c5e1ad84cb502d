"""Makes a step of every ATen call. This is the hot path."""

import dis
import sys
from collections.abc import Sequence
from threading import get_ident
from types import FrameType
from typing import Any

from torch import Tensor, is_grad_enabled

from .. import torch_private
from ..recording import NONE, OperandFlag, StepFlag
from ..torch_private import count_dispatch_modes, next_sequence_number
from .links import Link
from .memory import Entry
from .operators import Operator, tensors_in
from .parts import Parts, Watcher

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
        self.last: tuple[Any, ...] = (NONE, parts.scopes.root, NONE, (), ())
        """The last step, its frame and stack, and the entries of its inputs and outputs."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        operator = self.operators.get(id(func)) or self._learn(func)
        kwargs = kwargs or _NO_KEYWORDS
        if (
            get_ident() != self._gate.recording
            or operator.ignored
            or (count_dispatch_modes() and torch_private.is_tracing())
        ):
            return self._pass_through(operator, args, kwargs)
        # Autograd may still be saving the last step's output, so a detach must not settle it.
        if not operator.is_detach:
            self._catch_up()
        caller = sys._getframe().f_back
        place = self._scopes.place(caller)
        if operator.is_detach and self._is_autograds_own(args[0], caller, place):
            result = operator.call(*args)
            self._tracker.alias(result, args[0])
            return result
        return self._record(operator, args, kwargs, place)

    def _record(
        self,
        operator: Operator,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        place: tuple[int, int, int],
    ) -> Any:
        journal, tracker, scopes, links = self._journal, self._tracker, self._scopes, self._links
        steps, operands = journal.steps, journal.operands.hot
        if links.waiting is not None:
            links.settle()
        stack, origin, flags = place
        tensors, arguments = operator.split(args, kwargs)
        written: list[Tensor] = []
        if operator.plain:
            read, computes = tracker.read, operator.computes
            inputs = [read(tensor, computes) for tensor in tensors]
        elif operator.is_literal:
            tensors, inputs, arguments = [], [], NONE
        else:
            written = operator.written(args, kwargs)
            inputs = self._read_for_write(operator, tensors, written)

        step = steps.count
        rows: list[int] = []
        needing = []
        for tensor, entry in zip(tensors, inputs):  # noqa: B905 - `strict` doubles the cost
            if tensor.requires_grad:
                if not entry.requires_grad:
                    tracker.note_requires_grad(entry, tensor)
                needing.append(entry.value)
                rows += (step, entry.value, _REQUIRES_GRAD)
            else:
                rows += (step, entry.value, 0)
        grad_enabled = is_grad_enabled()
        if grad_enabled:
            flags |= _GRAD_ENABLED

        try:
            if operator.per_tensor or tracker.saw_complex:
                result = _call_as_eager(operator, args, kwargs)
            else:
                result = operator.call(*args, **kwargs)
        except Exception as error:
            row = scopes.row()
            steps.count = step + 1
            steps.hot += (operator.text, arguments, stack, row, origin, flags | _FAILED)
            operands += rows
            scopes.failed_at(step, error)
            raise

        results = [result] if type(result) is Tensor else tensors_in(result)
        if operator.plain and not operator.unfilled:
            source = inputs[0] if operator.reshapes else None
            outputs = [tracker.made(tensor, step, source) for tensor in results]
        else:
            results += [t for t in written if not any(t is other for other in results)]
            outputs = self._take_outputs(operator, step, results, written, tensors, inputs, rows)
        if operator.views:
            flags |= _VIEW
        for entry in outputs:
            rows += (step, entry.value, _OUTPUT)
        frame = scopes.current
        row = frame.row if frame.row != NONE else scopes.row()
        steps.count = step + 1
        steps.hot += (operator.text, arguments, stack, row, origin, flags)
        first_operand = len(operands)
        operands += rows
        self.last = (step, frame, stack, inputs, outputs)

        if grad_enabled:
            number, before = next_sequence_number(), self._sequence_number
            self._sequence_number = number
            # PyTorch may have swapped a conjugated view for a copy, which requires no gradient.
            if needing or (tracker.saw_complex and not torch_private.in_func_grad()):
                link = Link(step, frame, stack, needing, [entry.value for entry in outputs])
                through = written[0] if len(written) == 1 and operator.in_place else None
                links.waiting = (link, results, first_operand, through)
                if self._training.next_start == NONE and needing:
                    self._training.next_start = step
            elif number != before and torch_private.in_func_grad():
                links.attach_by_number(number - 1, self.last_link())
        return result

    def last_link(self) -> Link:
        """With all of the step's inputs."""
        step, frame, stack, inputs, outputs = self.last
        return Link(step, frame, stack, [e.value for e in inputs], [e.value for e in outputs])

    def _learn(self, func: Any) -> Operator:
        operator = self.operators[id(func)] = Operator(func, self._journal.texts)
        return operator

    def _pass_through(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        if operator.writes:
            for tensor in operator.written(args, kwargs):
                self._tracker.written_unseen(tensor)
        result = _call_as_eager(operator, args, kwargs)
        if operator.is_detach and self._gate.is_owner() and type(result) is Tensor:
            self._tracker.alias(result, args[0])
        return result

    def _is_autograds_own(
        self, tensor: Tensor, caller: FrameType | None, place: tuple[int, int, int]
    ) -> bool:
        """Whether a `detach` only saves, unpacks or stores a tensor, and cuts nothing."""
        if caller is None or caller.f_code is torch_private.ENGINE_CODE:
            return True
        _, _, stack, _, outputs = self.last
        if stack == place[0] and not tensor.requires_grad and self._tracker.peek(tensor) in outputs:
            return True  # A factory function's way of finishing its result.
        if caller.f_code.co_name != "__torch_dispatch__":
            reads_data = caller.f_code.co_code[caller.f_lasti] == _LOAD_ATTR and (
                place[2] & _BACKWARD == 0 or tensor.requires_grad
            )
            return not (torch_private.came_through_autograd() or reads_data)
        # Another mode lies in between. Autograd saves an output before the script moves on.
        if not tensor.requires_grad:
            return True
        waiting = self._links.waiting
        return bool(
            waiting and waiting[0].stack == place[0] and any(tensor is t for t in waiting[1])
        )

    def _read_for_write(
        self, operator: Operator, tensors: Sequence[Tensor], written: list[Tensor]
    ) -> list[Entry]:
        tracker, targets = self._tracker, set(map(id, written))
        # A write to part of a buffer from `empty` is no reason to measure the rest.
        spared = operator.overwrites or operator.scatters or operator.unfilled or operator.moves
        inputs = [tracker.read(t, not (spared and id(t) in targets)) for t in tensors]
        if operator.writes:
            for tensor in written:
                tracker.before_write(tensor)
        return inputs

    def _take_outputs(
        self,
        operator: Operator,
        step: int,
        results: list[Tensor],
        written: list[Tensor],
        tensors: Sequence[Tensor],
        inputs: list[Entry],
        rows: list[int],
    ) -> list[Entry]:
        tracker, old = self._tracker, {}
        targets = set(map(id, written))
        for position, (tensor, entry) in enumerate(zip(tensors, inputs, strict=True)):
            if id(tensor) in targets and id(tensor) not in old:
                old[id(tensor)] = entry
                rows[3 * position + 2] |= _WRITTEN
        outputs = []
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
            outputs.append(entry)
        return outputs


def _call_as_eager(operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    """Turns back on what a mode turns off, and a kernel may need."""
    with torch_private.lazy_signs_resolved():
        if not operator.per_tensor:
            return operator.call(*args, **kwargs)
        with torch_private.versions_counted():
            return operator.call(*args, **kwargs)
