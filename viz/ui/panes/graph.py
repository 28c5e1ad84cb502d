"""The graph, with its keys."""

from typing import ClassVar

from textual.binding import Binding, BindingType

from ...canvas import GraphCanvas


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
