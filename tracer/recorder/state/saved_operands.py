"""Flags the operands that autograd saved for a step's backward."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ...patches import patch
from ...store import OperandFlag
from ...torch_private import SAVING_HOOKS_ENTRY, has_saving_hooks, saved_tensors
from ..tensors.tracker import Tracker

Call = tuple[int, int, int, list[int], int]
"""The texts of a step's operator and arguments, which of its inputs require a gradient, its rows of
`Operands`, and where they begin in the journal."""

_SAVED = OperandFlag.SAVED.value
_MOST_CALLS = 1 << 12


class Saved:
    """Asking a node is slow. What it saves follows from its type, the operator, the arguments and
    which of them require a gradient, so it is asked once for each such call."""

    def __init__(self, operands: list[int], tracker: Tracker) -> None:
        self._operands, self._tracker = operands, tracker
        self._known: dict[tuple[Any, ...], list[int]] = {}
        """Where the saved values' flags are in a call's rows of `Operands`."""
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

    def mark(self, node: Any, call: Call, is_only_node: bool) -> None:
        op, arguments, which, rows, first = call
        kind = (type(node), op, arguments, which, len(rows))
        if (cells := self._known.get(kind)) is None:
            values = rows[1::3]
            saved = set(map(self._tracker.last_value, saved_tensors(node)))
            cells = [3 * at + 2 for at, value in enumerate(values) if value in saved]
            is_clear = is_only_node and len(set(values)) == len(values)
            can_learn = self._learns and not self._tracker.saw_complex
            if can_learn and is_clear and len(self._known) < _MOST_CALLS:
                self._known[kind] = cells
        for cell in cells:
            self._operands[first + cell] |= _SAVED
