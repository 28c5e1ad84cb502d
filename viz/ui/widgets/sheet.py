"""A widget that draws just its visible lines, and repaints just those that changed."""

from functools import lru_cache
from itertools import zip_longest

from rich.segment import Segment
from textual.geometry import Region, Size
from textual.strip import Strip
from textual.widget import Widget

from ...text import plain
from ..theme import ink_style
from .lines import Line


class Sheet(Widget):
    ALLOW_SELECT = False

    _lines: list[Line] | None = None
    _drawn_at = Size()

    def draw(self, width: int, height: int) -> list[Line]:
        raise NotImplementedError

    def redraw(self) -> None:
        before, size = self._lines, self.size
        if before is None or size != self._drawn_at or not size.area:
            self._lines = None
            self.refresh()
            return
        self._lines = self.draw(*size)
        for y, (old, new) in enumerate(zip_longest(before, self._lines)):
            if old != new:
                self.refresh(Region(0, y, size.width, 1))

    def render_line(self, y: int) -> Strip:
        size = self.size
        if self._lines is None or size != self._drawn_at:
            self._lines, self._drawn_at = self.draw(*size), size
        return _strip(self._lines[y] if y < len(self._lines) else (), size.width, self.app.theme)


@lru_cache(maxsize=2048)
def _strip(line: Line, width: int, theme: str) -> Strip:
    segments = [Segment(plain(text), ink_style(theme, inks)) for text, inks in line if text]
    return Strip(segments).adjust_cell_length(width, ink_style(theme, ""))
