"""The one-line bars at the top and bottom of the screen."""

from collections.abc import Callable
from typing import NamedTuple

from textual import events

from .lines import Line, inked, justify, width_of
from .surface import Surface


class Bar(Surface):
    """Shows what `content` gives for a width."""

    def __init__(self, id: str, content: Callable[[int], Line]) -> None:
        super().__init__(id=id)
        self._content = content

    def draw(self, width: int, height: int) -> list[Line]:
        return [self._content(width)]


class Button(NamedTuple):
    key: str
    label: str
    action: str
    ink: str = ""

    @property
    def line(self) -> Line:
        return inked(((f" {self.key}", "accent bold"), (f" {self.label} ", "")), self.ink)


class Buttons(Surface):
    """Keys that can be clicked too. Those on the left give way, from the last, if room is short."""

    def __init__(self, id: str, content: Callable[[], tuple[list[Button], list[Button]]]) -> None:
        super().__init__(id=id)
        self._content = content
        self._actions: list[str] = []

    def draw(self, width: int, height: int) -> list[Line]:
        left, right = self._content()
        while left and sum(width_of(button.line) for button in left + right) > width:
            left = left[:-1]
        starts, ends = (
            [b.action for b in part for _ in range(width_of(b.line))] for part in (left, right)
        )
        self._actions = starts + [""] * (width - len(starts) - len(ends)) + ends
        first, last = (tuple(span for b in part for span in b.line) for part in (left, right))
        line = justify(first, last, width)
        return [tuple((text, f"bar {ink}") for text, ink in line)]

    def on_click(self, event: events.Click) -> None:
        if event.x < len(self._actions) and self._actions[event.x]:
            self.ask(self._actions[event.x])
