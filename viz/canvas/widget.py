"""The widget that shows the graph around the cursor."""

from dataclasses import dataclass

from textual.message import Message
from textual.widget import Widget

from ...tracer.recording import NONE, Recording
from ..graph import Drawing, Opened, View


class GraphCanvas(Widget, can_focus=True):
    @dataclass
    class Selected(Message):
        """A node was clicked or chosen. `value` is the tag or outlet under the pointer, or -1."""

        step: int
        value: int = NONE

    drawing: Drawing | None = None
    opened = Opened()

    def show(self, recording: Recording, step: int, view: View, scope: int = NONE) -> None:
        """Marks `step` as current and brings it into sight, in `scope` or else the step's own."""

    def action_pan(self, right: int, down: int) -> None: ...
    def action_centre(self) -> None: ...
    def action_open(self) -> None: ...
    def action_close(self) -> None: ...
    def action_toggle_open(self) -> None: ...
    def action_toggle_views(self) -> None: ...
    def action_toggle_operators(self) -> None: ...
