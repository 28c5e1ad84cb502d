"""The newest step. Only this file adds rows to `Steps` and `Operands`."""

from collections.abc import Sequence
from functools import lru_cache

from ...store import OperandFlag
from .journal import Journal
from .live_scope import LiveScope

Placement = tuple[int, int, int]
"""A step's stack, origin and flags. A named tuple would take too long to make."""

_OUTPUT = OperandFlag.OUTPUT.value
_REQUIRES_GRAD = OperandFlag.REQUIRES_GRAD.value
_MOST_PATTERNS = 256


class PendingStep:
    """Making one writes its rows. Their flags are still pending, since autograd makes a node only
    after the operator has returned. They can be set until the journal is next flushed."""

    __slots__ = (
        "_journal", "arguments", "id", "inputs", "op", "outputs", "requiring", "scope", "stack",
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
        self.arguments, steps, operands = arguments, journal.steps, journal.operands
        self.stack, origin, place_flags = place
        operand_flags = _first_flags(len(inputs), len(outputs), requiring)
        # No call from here on, so that no signal's handler can run between the tables.
        self.id = steps.count
        steps.count += 1
        steps.hot += (op, arguments, self.stack, scope.row, origin, flags | place_flags)
        operands.hot += inputs
        operands.hot += outputs
        operands.flags += (operand_flags,)

    def flag(self, flag: int) -> None:
        steps = self._journal.steps  # The flags are the last cell of a row.
        steps.hot[(self.id - steps.base + 1) * steps.width - 1] |= flag

    def flag_operands(self, positions: tuple[int, ...], flag: int) -> None:
        """The outputs are counted after the inputs."""
        flags, at = self._journal.operands.flags, self.id - self._journal.steps.base
        flags[at] = _flagged(flags[at], positions, flag)


@lru_cache(_MOST_PATTERNS)
def _first_flags(inputs: int, outputs: int, requiring: tuple[int, ...]) -> bytes:
    return _flagged(bytes([0] * inputs + [_OUTPUT] * outputs), requiring, _REQUIRES_GRAD)


@lru_cache(_MOST_PATTERNS)
def _flagged(flags: bytes, positions: tuple[int, ...], flag: int) -> bytes:
    changed = bytearray(flags)
    for position in positions:
        changed[position] |= flag
    return bytes(changed)
