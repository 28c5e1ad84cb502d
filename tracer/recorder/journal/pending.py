"""The newest step. Only this file adds rows to `Steps` and `Operands`."""

from collections.abc import Sequence

from ...store import OperandFlag
from .journal import Journal
from .live_scope import LiveScope

Placement = tuple[int, int, int]
"""A step's stack, origin and flags. A named tuple would take too long to make."""

_OUTPUT = OperandFlag.OUTPUT.value
_REQUIRES_GRAD = OperandFlag.REQUIRES_GRAD.value


class PendingStep:
    """Making one writes its rows. Their flags are still pending, since autograd makes a node only
    after the operator has returned. They can be set until the journal is next flushed."""

    __slots__ = (
        "_first_cell", "_journal", "arguments", "id", "inputs", "op", "outputs", "requiring",
        "scope", "stack",
    )  # fmt: skip

    def __init__(
        self,
        journal: Journal,
        scope: LiveScope,
        op: int,
        arguments: int,
        place: Placement,
        flags: int,
        inputs: Sequence[int],
        requiring: tuple[int, ...],
        outputs: Sequence[int],
    ) -> None:
        """`requiring` has the positions of the inputs that require a gradient."""
        self._journal, self.scope, self.op = journal, scope, op
        self.inputs, self.requiring, self.outputs = inputs, requiring, outputs
        self.arguments, steps, cells = arguments, journal.steps, journal.operands.hot
        self.stack, origin, place_flags = place
        self.id = step = steps.count
        steps.count = step + 1
        steps.hot += (op, arguments, self.stack, scope.row, origin, flags | place_flags)
        self._first_cell = len(cells)
        for value in inputs:
            cells += (step, value, 0)
        for value in outputs:
            cells += (step, value, _OUTPUT)
        if requiring:
            self.flag_operands(requiring, _REQUIRES_GRAD)

    def flag(self, flag: int) -> None:
        steps = self._journal.steps  # In both tables, the flags are the last cell of a row.
        steps.hot[(self.id - steps.base + 1) * steps.width - 1] |= flag

    def flag_operands(self, positions: Sequence[int], flag: int) -> None:
        """The outputs are counted after the inputs."""
        operands = self._journal.operands
        for position in positions:
            operands.hot[self._first_cell + (position + 1) * operands.width - 1] |= flag
