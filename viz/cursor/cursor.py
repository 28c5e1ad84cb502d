"""The current step and value, with the history of jumps."""

from typing import NamedTuple

from ...tracer.recording import NONE, Recording, Step
from .scanning import Direction, Stuck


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
        self.value = position.value if position.value != NONE else self._telling_value()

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

    def _telling_value(self) -> int:
        """An output before an input, and of those a non-finite one first."""
        values = [operand.value for operand in self.step.outputs or self.step.inputs]
        for value in values:
            statistics = self.recording.value(value).statistics
            if statistics and not statistics.finite:
                return value
        return values[0] if values else NONE
