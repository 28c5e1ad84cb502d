"""The panel that plays a guided tour."""

from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.content import Content

from ....tracer.plain import plain
from ...cursor import Stuck
from ...tours.tour import Stop, Tour
from ..state.debug_session import DebugSession
from ..widgets.lines import Line, wrap
from ..widgets.pane import Pane

_BORDER_WIDTH, _BORDER_HEIGHT = 4, 2


class TourPanel(Pane):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter", "workbench.tour(1)")]

    def __init__(self, session: DebugSession, tour: Tour) -> None:
        super().__init__(session)
        self.id = "tour"
        self.tour = tour
        self.index = 0
        self.answered = False

    @property
    def stop(self) -> Stop:
        return self.tour.stops[self.index]

    @property
    def step(self) -> int:
        moved = self.answered and self.stop.answer_step is not None
        return self.stop.answer_step or 0 if moved else self.stop.step

    @property
    def asking(self) -> bool:
        return bool(self.stop.answer) and not self.answered

    @property
    def predicting(self) -> bool:
        """Whether to hide later numbers: not away from the stop, nor at one on the timeline."""
        there = self.session.cursor.step.id == self.stop.step
        return self.asking and there and self.stop.pane != "timeline"

    def advance(self, direction: int) -> None:
        if direction == 1 and self.asking:
            self.answered = True
        elif 0 <= self.index + direction < len(self.tour.stops):
            self.index, self.answered = self.index + direction, False
        elif direction == 1:
            raise Stuck("That was the last stop. The run is yours to explore; ? lists the keys.")
        else:
            raise Stuck("This is the first stop.")

    def follow(self) -> None:
        title = Content(f"{plain(self.tour.title)} · {self.index + 1} of {len(self.tour.stops)}")
        last = self.index == len(self.tour.stops) - 1
        onward = ". shows the answer" if self.asking else "the end" if last else ". next stop"
        subtitle = Content(f", previous   {onward}")
        if (self.border_title, self.border_subtitle) != (title.markup, subtitle.markup):
            self.border_title, self.border_subtitle = title, subtitle
        self._fit()
        self.redraw()

    def on_resize(self) -> None:
        self._fit()

    def _fit(self) -> None:
        """As tall as the stop will be with its answer, so that answering moves nothing."""
        lines = _text(self.stop, self.app.size.width - _BORDER_WIDTH, answered=True)
        self.styles.height = max(len(lines), 2) + _BORDER_HEIGHT

    def draw(self, width: int, height: int) -> list[Line]:
        return _text(self.stop, width, self.answered)

    def clicked(self, x: int, y: int) -> None:
        self.ask("workbench.tour(1)")


def _text(stop: Stop, width: int, answered: bool) -> list[Line]:
    lines = wrap(stop.text, width)
    if stop.question:
        lines += wrap(stop.question, width, "bold", ("Predict: ", "accent bold"))
    if stop.answer and answered:
        lines += wrap(stop.answer, width, "", ("Answer:  ", "good bold"))
    return lines
