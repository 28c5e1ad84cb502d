"""A widget that draws just its visible lines, and repaints just those that changed."""

from functools import lru_cache
from itertools import zip_longest

from rich.segment import Segment
from textual.color import Color
from textual.geometry import Region, Size
from textual.strip import Strip
from textual.widget import Widget

from ....tracer.plain import plain
from .inks import ink_style
from .lines import Line


class Surface(Widget):
    ALLOW_SELECT = False

    _lines: list[Line] | None = None
    drawn_size = Size()
    """`size` as it was at the last drawing. Textual's own is slow to read."""

    def draw(self, width: int, height: int) -> list[Line]:
        raise NotImplementedError

    def ask(self, action: str) -> None:
        """Runs one of the app's actions, in turn with the keys."""
        self.app.call_later(self.app.run_action, action)

    def redraw(self) -> None:
        before, size = self._lines, self.size
        if before is None or size != self.drawn_size or not size.area:
            self._lines = None
            self.refresh()
            return
        self._lines = self.draw(*size)
        pairs = enumerate(zip_longest(before, self._lines))
        if changed := [Region(0, y, size.width, 1) for y, (old, new) in pairs if old != new]:
            self.refresh(*changed)

    def render_lines(self, crop: Region) -> list[Strip]:
        size, theme = self.size, self.app.theme
        if self._lines is None or size != self.drawn_size:
            self.drawn_size = size
            self._lines = self.draw(*size)
        if size != self.outer_size:
            return super().render_lines(crop)
        # With no border, Textual's styling can be skipped, but for NO_COLOR and the like.
        strips = [self._strip(y, theme) for y in crop.line_range]
        background = Color.parse(str(self.app.current_theme.background))
        for line_filter in self.get_line_filters():
            strips = [strip.apply_filter(line_filter, background) for strip in strips]
        return [strip.crop(crop.x, crop.right) for strip in strips]

    def render_line(self, y: int) -> Strip:
        return self._strip(y, self.app.theme)

    def _strip(self, y: int, theme: str) -> Strip:
        lines = self._lines or []
        return _strip_of(lines[y] if y < len(lines) else (), self.drawn_size.width, theme)


@lru_cache(maxsize=2048)
def _strip_of(line: Line, width: int, theme: str) -> Strip:
    segments = [Segment(plain(text), ink_style(theme, inks)) for text, inks in line if text]
    return Strip(segments).adjust_cell_length(width, ink_style(theme, ""))
