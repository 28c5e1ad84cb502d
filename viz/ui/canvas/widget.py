"""The widget that shows the graph around the cursor."""

import asyncio
from dataclasses import dataclass
from itertools import compress, groupby
from typing import ClassVar

from rich.segment import Segment
from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import Offset, Region, Size, clamp
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget

from ....tracer.plain import plain
from ....tracer.recording import Recording
from ....tracer.store import NONE
from ...graph import Drawing, NodeKind, Opened, View
from ..widgets.inks import ink_style
from ..widgets.surface import filtered
from . import glyphs
from .follow import Request
from .paint import Painter, Scene

_PAN = Offset(12, 4)
_WHEEL = Offset(6, 3)
_AROUND = Offset(4, 5)
"""How much is kept in sight around the current node."""
_INKS: dict[str, str] = {
    "title": "bold", "faint": "muted", "saved": "good",
    "current": "accent bold", "twin": "accent italic",
}  # fmt: skip
"""The theme's inks for those of the painter's that go by another name."""


class GraphCanvas(Widget, can_focus=True):
    """Drawings are made in a worker. Until one is ready, the last stays on the screen."""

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
    ALLOW_SELECT = False

    @dataclass
    class Selected(Message):
        """A node was clicked or chosen. `value` is the tag or outlet under the pointer, or -1."""

        step: int
        value: int = NONE

    @dataclass
    class Drawn(Message):
        """There is a new picture, so many cells wide."""

        width: int

    drawing: Drawing | None = None
    opened = Opened()
    conceal = False
    """Keeps back the numbers that are still to come, from the next `show` on."""
    widest: int | None = None
    """How wide the pane may grow for a picture that needs it. None if it cannot grow."""
    corner = Offset(0, 0)
    """The cell of the picture that is at the top left."""

    _wanted: Request | None = None
    _made: tuple[Request, Scene] | None = None
    _painter: Painter | None = None
    _room: Size | None = None
    _focus = NONE
    _note = ""
    _working = False
    _grip: Offset | None = None
    _dragged = False

    def show(self, recording: Recording, step: int, view: View, scope: int = NONE) -> None:
        """Marks `step` as current and brings it into sight, in `scope` or else the step's own."""
        if self._wanted and self._wanted.recording is not recording:
            self.opened = self.opened._replace(opened=frozenset(), closed=frozenset())
        room = self._room and (self.widest or self._room.width, self._room.height)
        self._wanted = Request(recording, step, view, scope, self.opened, room)
        if self._is_ready():
            self._mark()
        elif room and not self._working:
            self._working = True
            self.run_worker(self._catch_up(), name="graph")

    def action_pan(self, right: int, down: int) -> None:
        self._move(self.corner + Offset(right * _PAN.x, down * _PAN.y))

    def action_centre(self) -> None:
        self._reveal(Offset(*self.size))

    def action_open(self) -> None:
        if self.drawing and self._focus != NONE:
            self._set_open(self._focus, True)

    def action_close(self) -> None:
        """Closes the innermost box around the current node."""
        if self.drawing and self._focus != NONE:
            nodes, marks = self.drawing.structure.nodes, self.drawing.marks
            box = nodes[self._focus].parent
            while box != NONE and not marks[box].key:
                box = nodes[box].parent
            if box != NONE:
                self._set_open(box, False)

    def action_toggle_open(self) -> None:
        if self.drawing and self._focus != NONE and self.drawing.marks[self._focus].key:
            self.action_open()
        else:
            self.action_close()

    def action_toggle_views(self) -> None:
        self._reopen(self.opened._replace(views=not self.opened.views))

    def action_toggle_operators(self) -> None:
        self._reopen(self.opened._replace(operators=not self.opened.operators))

    def render_lines(self, crop: Region) -> list[Strip]:
        return filtered(self, [self.render_line(y) for y in crop.line_range], crop)

    def render_line(self, y: int) -> Strip:
        width, theme = self.size.width, self.app.theme
        base = ink_style(theme, "")
        if self._has_footer() and y == self.size.height - 1:
            more = self._more()
            note = Strip([Segment(f" {self._note}")]).adjust_cell_length(max(width - len(more), 0))
            footer = Strip.join([note, Strip([Segment(more)])]).adjust_cell_length(width)
            return footer.apply_style(ink_style(theme, "muted"))
        if self._painter is None:
            return Strip.blank(width, base)
        try:
            cells = self._painter.cells(self.corner.y + y, self.corner.x, width)
        except Exception as error:
            self._fail(error)
            return Strip.blank(width, base)
        segments = [
            Segment("".join(sign for sign, _ in run), ink_style(theme, _INKS.get(ink, ink)))
            for ink, run in groupby(cells, key=lambda cell: cell[1])
        ]
        return Strip(segments, width)

    def on_resize(self) -> None:
        if self.size:
            self._room = self.size
            self._reopen(self.opened)
            self._reveal(_AROUND)

    def on_mouse_down(self, event: events.MouseDown) -> None:
        self._grip, self._dragged = self.corner + event.screen_offset, False

    def on_mouse_move(self, event: events.MouseMove) -> None:
        if not event.button:
            self._grip = None
        elif self._grip is not None and self._grip - event.screen_offset != self.corner:
            self._dragged = True
            self._move(self._grip - event.screen_offset)

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        self._wheel(event, 1, event.shift or event.ctrl)

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        self._wheel(event, -1, event.shift or event.ctrl)

    def on_mouse_scroll_right(self, event: events.MouseScrollRight) -> None:
        self._wheel(event, 1, True)

    def on_mouse_scroll_left(self, event: events.MouseScrollLeft) -> None:
        self._wheel(event, -1, True)

    def on_click(self, event: events.Click) -> None:
        offset = event.get_content_offset(self)
        if (
            offset is None
            or offset.y >= self._rows()
            or self._dragged
            or not (self._made and self._painter)
        ):
            return
        scene, (x, y) = self._made[1], self.corner + offset
        index = scene.layout.node_at(x, y)
        if index == NONE:
            return
        node, marks = scene.drawing.structure.nodes[index], scene.drawing.marks[index]
        shape = scene.layout.shapes[index]
        sign = self._painter.cells(y, x - 1, 3)
        on_sign = any(cell == glyphs.CLOSED for cell, _ in sign)
        if node.open:
            if y == shape.y and event.chain == 1:
                self._set_open(index, False)
        elif marks.key and (event.chain == 2 or on_sign):
            self._set_open(index, True)
        elif node.kind != NodeKind.UNTAKEN and event.chain == 1:
            self.post_message(self.Selected(marks.first, self._painter.value_at(x, y)))

    def _is_ready(self) -> bool:
        if self._wanted is None or self._made is None:
            return False
        return self._wanted.fits(self._made[0], self._made[1].drawing)

    async def _catch_up(self) -> None:
        try:
            while self._wanted and not self._is_ready():
                request = self._wanted
                try:
                    scene = await asyncio.to_thread(request.make)
                except Exception as error:
                    self._fail(error)
                    if request == self._wanted:
                        break
                else:
                    self._replace(request, scene)
        finally:
            self._working = False

    def _fail(self, error: Exception) -> None:
        """Shows the error in place of the last picture, which was of another step."""
        self._made = self._painter = self.drawing = None
        self._focus = NONE
        self._note = plain(f"This graph could not be drawn: {type(error).__name__}: {error}")
        self.refresh()

    def _replace(self, request: Request, scene: Scene) -> None:
        """Shows a new picture, panned so that the current node stays on the same screen row."""
        earlier, focus = self._made, self._focus
        self._made, self.drawing = (request, scene), scene.drawing
        if earlier is None or earlier[1].layout is not scene.layout:
            node, top = scene.drawing.node_at(request.shown_step(scene.drawing)), 0
            if earlier and NONE not in (focus, node):
                row = earlier[1].layout.shapes[focus].y - self.corner.y
                top = scene.layout.shapes[node].y - row
            self.corner = Offset(0, top)
            self.post_message(self.Drawn(scene.layout.width))
        self._mark(request)

    def _mark(self, fallback: Request | None = None) -> None:
        """Shows the cursor's step; or, while its picture is still being made, `fallback`."""
        request = self._wanted if fallback is None or self._is_ready() else fallback
        if request is None or self._made is None:
            return
        scene = self._made[1]
        shown = request.shown_step(scene.drawing)
        span = scene.drawing.span_at(shown)
        self._focus = span.node if span else NONE
        twin = NONE if shown == request.step else self._focus
        self._painter = Painter(scene, request.step, twin, self.conceal)
        notes = list(scene.drawing.notes)
        if span and span.folded and shown == request.step:
            op = plain(request.recording.step(request.step).op)
            notes.insert(0, f"The step is {op}, folded into the marked node.")
        self._note = " ".join(notes)
        self._reveal(_AROUND)

    def _reveal(self, around: Offset) -> None:
        """Pans just far enough to show the current node, with `around` cells on each side."""
        x, y = self.corner
        if self._made and self._focus != NONE:
            scene = self._made[1]
            shape = scene.layout.shapes[self._focus]
            partner = scene.drawing.structure.nodes[self._focus].partner
            if partner != NONE:
                left, right = sorted((shape, scene.layout.shapes[partner]), key=lambda s: s.x)
                x = _into_sight(
                    x, self.size.width, left.x, right.x + right.width - left.x, around.x
                )
            x = _into_sight(x, self.size.width, shape.x, shape.width, around.x * (partner == NONE))
            y = _into_sight(y, self._rows(), shape.y, shape.height, around.y)
        self._move(Offset(x, y))

    def _move(self, corner: Offset) -> None:
        if self._made:
            layout = self._made[1].layout
            self.corner = Offset(
                _within(corner.x, self.size.width, layout.width),
                _within(corner.y, self._rows(), layout.height),
            )
        self.refresh()

    def _rows(self) -> int:
        return self.size.height - self._has_footer()

    def _has_footer(self) -> bool:
        if self._made is None:
            return bool(self._note)
        layout = self._made[1].layout
        return (
            bool(self._note) or layout.width > self.size.width or layout.height > self.size.height
        )

    def _more(self) -> str:
        """The ways in which the picture goes on beyond the pane."""
        if self._made is None:
            return ""
        layout, (x, y) = self._made[1].layout, self.corner
        beyond = x > 0, y > 0, y + self._rows() < layout.height, x + self.size.width < layout.width
        arrows = "".join(compress("←↑↓→", beyond))
        return f" more {arrows} " if arrows else ""

    def _wheel(self, event: events.MouseEvent, way: int, sideways: bool) -> None:
        event.stop()
        step = Offset(way * _WHEEL.x, 0) if sideways else Offset(0, way * _WHEEL.y)
        self._move(self.corner + step)

    def _set_open(self, node: int, open_: bool) -> None:
        if self.drawing and (key := self.drawing.marks[node].key):
            self._reopen(self.opened.setting(key, open_))

    def _reopen(self, opened: Opened) -> None:
        self.opened = opened
        if wanted := self._wanted:
            self.show(wanted.recording, wanted.step, wanted.view, wanted.scope)


def _into_sight(corner: int, room: int, start: int, size: int, around: int) -> int:
    around = clamp(around, 0, max(room - size, 0) // 2)
    return min(max(corner, start + size + around - room), start - around)


def _within(corner: int, room: int, size: int) -> int:
    """A picture that fits stands in the middle."""
    return (size - room) // 2 if size <= room else clamp(corner, 0, size - room)
