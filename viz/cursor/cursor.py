"""The current step and value, with the history of jumps."""

from typing import NamedTuple

from ...tracer.query import Direction, fault_of
from ...tracer.recording import Recording
from ...tracer.store import NONE, Operand, Step


class Stuck(Exception):
    """A move that cannot be made, or text that cannot be understood. It reads as a sentence."""


class Position(NamedTuple):
    step: int
    value: int = NONE
    """The selected value. -1 asks for the step's most telling one."""


class Cursor:
    def __init__(self, recording: Recording, step: int = 0) -> None:
        self.recording = recording
        self._history: dict[Direction, list[Position]] = {-1: [], 1: []}
        self.step: Step
        self.value: int
        self.move(Position(step))

    @property
    def position(self) -> Position:
        return Position(self.step.id, self.value)

    def move(self, position: Position) -> None:
        """Goes there without leaving a trace, as stepping does."""
        if not 0 <= position.step < len(self.recording):
            last = len(self.recording) - 1
            raise Stuck(f"There is no step {position.step}: the steps are 0 to {last}.")
        self.step = self.recording.step(position.step)
        self.value = position.value
        if self.value == NONE:
            self.value = self.most_telling(self.step.outputs or self.step.inputs)

    def jump(self, position: Position) -> None:
        """Goes there, and remembers where it came from."""
        before = self.position
        self.move(position)
        if before.step != position.step:
            self._history[-1].append(before)
            self._history[1].clear()

    def retrace(self, direction: Direction) -> None:
        """Undoes a jump, or makes it again."""
        if not self._history[direction]:
            raise Stuck(f"There is no {'later' if direction == 1 else 'earlier'} jump.")
        self._history[-1 if direction == 1 else 1].append(self.position)
        self.move(self._history[direction].pop())

    def select_operand(self, offset: int) -> None:
        """Selects another of the step's values, going round at the ends."""
        operands = (*self.step.inputs, *self.step.outputs)
        values = list(dict.fromkeys(operand.value for operand in operands))
        if values:
            index = values.index(self.value) + offset if self.value in values else 0
            self.value = values[index % len(values)]

    def most_telling(self, operands: tuple[Operand, ...]) -> int:
        """The first that is not finite, or else the first."""
        values = [operand.value for operand in operands]
        if values and fault_of(self.recording, values):
            return next(value for value in values if fault_of(self.recording, [value]))
        return next(iter(values), NONE)
