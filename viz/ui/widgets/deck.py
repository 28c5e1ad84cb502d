"""A border that holds several panes, with their tabs in its top edge."""

from rich.cells import cell_len
from textual import events
from textual.content import Content
from textual.widget import Widget

from ....tracer.plain import plain

_TABS_START = len("╭─ 1 ")


class Deck(Widget):
    def __init__(self, id: str, key: str, tabs: dict[str, Widget]) -> None:
        """Several tabs may share a widget."""
        super().__init__(*dict.fromkeys(tabs.values()), id=id)
        self.key, self.tabs = key, tabs
        self.titles = {tab: tab.capitalize() for tab in tabs}
        self.tab = next(iter(tabs))
        self._labelled: object = None
        self.show(self.tab)

    @property
    def pane(self) -> Widget:
        return self.tabs[self.tab]

    @property
    def next_tab(self) -> str:
        tabs = list(self.tabs)
        return tabs[(tabs.index(self.tab) + 1) % len(tabs)]

    def show(self, tab: str) -> None:
        self.tab = tab
        for widget in self.tabs.values():
            if widget.display != (widget is self.pane):
                widget.display = widget is self.pane
        self._label()

    def retitle(self, tab: str, title: str) -> None:
        self.titles[tab] = plain(title)
        self._label()

    def on_click(self, event: events.Click) -> None:
        if event.screen_offset in self.content_region:
            return
        x, clicked = event.screen_x - self.region.x - _TABS_START, self.tab
        for tab, title in self.titles.items():
            width = cell_len(title) + 2
            if event.screen_y == self.region.y and 0 <= x < width:
                clicked = tab
            x -= width
        self.app.call_later(self.app.run_action, f"workbench.show('{clicked}')")

    def on_descendant_focus(self) -> None:
        hints = "  ".join(" ".join(hint) for hint in getattr(self.pane, "HINTS", ()))
        self.border_subtitle = Content(hints)

    def on_descendant_blur(self) -> None:
        if not self.has_focus_within:
            self.border_subtitle = ""

    def _label(self) -> None:
        state = (self.tab, *self.titles.values())
        if state == self._labelled:
            return
        self._labelled = state
        parts = [Content.styled(f"{self.key} ", "$accent")]
        for tab, title in self.titles.items():
            chosen = tab == self.tab
            text = f"[{title}]" if chosen and len(self.tabs) > 1 else f" {title} "
            look = "bold $primary" if chosen else "$foreground 62%"
            parts.append(Content.styled(text, look))
        self.border_title = Content("").join(parts)
