"""Flags the operands that autograd saved for a step's backward."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ..recording import OperandFlag
from ..torch_private import SAVING_HOOKS_ENTRY, has_saving_hooks, saved_tensors
from .gate import patch
from .tracker import Tracker

_SAVED = OperandFlag.SAVED.value
_MOST_CALLS = 1 << 12


class Saved:
    """Asking a node is slow. What it saves follows from its type, the call's arguments and which of
    them require a gradient, so it is asked once for each such call."""

    def __init__(self, operands: list[int], tracker: Tracker) -> None:
        self._operands, self._tracker = operands, tracker
        self._known: dict[tuple[Any, ...], list[int]] = {}
        """Where the saved values are in a call's rows of `Operands`."""
        self._learns = True

    def install(self, undo: ExitStack) -> None:
        """With hooks, as under a checkpoint, a node may save something else or nothing."""
        push: Callable[..., None] = getattr(*SAVING_HOOKS_ENTRY)

        def push_hooks(*args: Any) -> None:
            self._learns = False
            self._known.clear()
            push(*args)

        self._learns = not has_saving_hooks()
        patch(undo, *SAVING_HOOKS_ENTRY, push_hooks)

    def mark(self, node: Any, arguments: int, rows: list[int], first: int) -> None:
        """`rows` are the step's, as they stand in the journal from `first` on."""
        call, values = (type(node), arguments, *rows[2::3]), rows[1::3]
        if (positions := self._known.get(call)) is not None:
            saved = [values[position] for position in positions]
        else:
            saved = list(map(self._tracker.last_value, saved_tensors(node)))
            is_clear = len(set(values)) == len(values) and not self._tracker.saw_complex
            if self._learns and is_clear and len(self._known) < _MOST_CALLS:
                self._known[call] = [at for at, value in enumerate(values) if value in saved]
        for value in values:
            if value in saved:
                self._operands[first + 2] |= _SAVED
            first += 3
