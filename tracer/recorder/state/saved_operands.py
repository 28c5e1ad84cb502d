"""Flags the operands that autograd saved for a step's backward."""

from contextlib import ExitStack
from typing import Any

from ....core.torch_private import saved_tensors_hooks
from ...patches import Patch
from ...store import OperandFlag
from ...torch_private import saved_tensors
from ..journal.steps import PendingStep, StepLog
from ..tensors.ledger import Ledger

_SAVED = OperandFlag.SAVED.value
_MOST_CALLS = 1 << 12


class SavedOperands:
    """Asking a node is slow. What it saves follows from its type, the operator, the arguments and
    which of them require a gradient, so it is asked once for each such call."""

    def __init__(self, steps: StepLog, ledger: Ledger) -> None:
        self._steps, self._ledger = steps, ledger
        self._known: dict[tuple[Any, ...], tuple[int, ...]] = {}
        """The positions of the saved operands, for each kind of call."""
        self._learns = True

    def install(self, undo: ExitStack) -> None:
        self._learns = not saved_tensors_hooks()
        Patch.SAVING_HOOKS.precede(undo, self._stop_learning)

    def _stop_learning(self, *_: object) -> None:
        self._learns = False
        self._known.clear()

    def mark(self, node: Any, step: PendingStep, is_only_node: bool) -> None:
        kind = (type(node), step.op, step.arguments, step.requiring, len(step.outputs))
        if (positions := self._known.get(kind)) is None:
            values = [*step.inputs, *step.outputs]
            saved = set(map(self._ledger.last_value, saved_tensors(node)))
            positions = tuple(at for at, value in enumerate(values) if value in saved)
            is_clear = is_only_node and len(set(values)) == len(values)
            can_learn = self._learns and not self._ledger.saw_complex
            if can_learn and is_clear and len(self._known) < _MOST_CALLS:
                self._known[kind] = positions
        self._steps.flag_operands(step.id, positions, _SAVED)
