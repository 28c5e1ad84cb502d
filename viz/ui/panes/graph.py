"""The graph, with its keys."""

from typing import ClassVar

from rich.style import Style
from textual.binding import Binding, BindingType
from textual.geometry import Region
from textual.strip import Strip

from ..canvas import GraphCanvas
from ..widgets.inks import ink_style
from ..widgets.surface import filtered


class GraphPane(GraphCanvas):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "pan(0, -1)"),
        Binding("down,j", "pan(0, 1)"),
        Binding("left,h", "pan(-1, 0)"),
        Binding("right,l", "pan(1, 0)"),
        Binding("pageup", "pan(0, -5)"),
        Binding("pagedown", "pan(0, 5)"),
        Binding("enter", "toggle_open"),
    ]
    HINTS = (("↑↓←→", "pan"), ("+ -", "open, close"), ("v", "view"))

    @property
    def rich_style(self) -> Style:
        """Textual would work it out again for each row."""
        return ink_style(self.app.theme, "")

    def render_lines(self, crop: Region) -> list[Strip]:
        return filtered(self, [self.render_line(y) for y in crop.line_range], crop)
