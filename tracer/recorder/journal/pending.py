"""A step on its way into the journal. Only this file writes new rows of `Steps` and `Operands`."""

from collections.abc import Sequence

from ...store import NONE, OperandFlag
from .journal import Journal

Placement = tuple[int, int, int]
"""A step's stack, origin and flags. A named tuple would take too long to make."""

_OUTPUT = OperandFlag.OUTPUT.value
_REQUIRES_GRAD = OperandFlag.REQUIRES_GRAD.value


class PendingStep:
    """Its flags can change after `write`, since autograd makes a node only after the operator has
    returned, but not once the journal has been flushed."""

    __slots__ = (
        "_journal", "_operands_cell", "arguments", "flags", "id", "inputs", "op",
        "origin", "outputs", "requiring", "stack",
    )  # fmt: skip

    def __init__(
        self,
        op: int,
        arguments: int,
        place: Placement,
        inputs: Sequence[int],
        requiring: tuple[int, ...] = (),
    ) -> None:
        self.op, self.arguments, self.inputs = op, arguments, inputs
        self.stack, self.origin, self.flags = place
        self.requiring = requiring
        """The positions of the inputs that require a gradient."""
        self.outputs: Sequence[int] = ()
        self.id = NONE

    def write(self, journal: Journal, scope: int) -> None:
        self._journal, steps, cells = journal, journal.steps, journal.operands.hot
        self.id = step = steps.count
        steps.count = step + 1
        steps.hot += (self.op, self.arguments, self.stack, scope, self.origin, self.flags)
        self._operands_cell = len(cells)
        for value in self.inputs:
            cells += (step, value, 0)
        for value in self.outputs:
            cells += (step, value, _OUTPUT)
        if self.requiring:
            self.flag_operands(self.requiring, _REQUIRES_GRAD)

    def flag(self, flag: int) -> None:
        steps = self._journal.steps
        steps.hot[(self.id - steps.base + 1) * steps.width - 1] |= flag

    def flag_operands(self, positions: Sequence[int], flag: int) -> None:
        """The outputs are counted after the inputs."""
        operands = self._journal.operands
        for position in positions:  # The flags are the last cell of a row.
            operands.hot[self._operands_cell + (position + 1) * operands.width - 1] |= flag
