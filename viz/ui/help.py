"""The help screen and the command palette's list."""

from functools import partial
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.command import DiscoveryHit, Hit, Hits, Provider
from textual.containers import Vertical
from textual.content import Content
from textual.screen import ModalScreen

from .canvas import LEGEND
from .keys import ALL_COMMANDS, COMMANDS
from .state.debug_session import DebugSession
from .widgets.lines import Line, beside, fit, wrap
from .widgets.pane import Listing, ListRow

_COLUMN = 50
_INTRODUCTION = (
    "The whole run is recorded, so you can move through it both ways. Capital letters rewind. "
    "“Backward” always means autograd's pass. Press a pane's number again for its next tab; "
    "the arrows, Enter and the mouse work inside a pane."
)


class _HelpText(Listing):
    def build(self, width: int) -> list[ListRow]:
        blocks = [
            _block(title, [(" ".join(c.keys), c.title) for c in group if c.keys])
            for title, group in COMMANDS.items()
        ]
        blocks.insert(2, _block("Signs", list(LEGEND)))
        columns: list[list[Line]] = [[] for _ in range(max(width // _COLUMN, 1))]
        for block in blocks:
            min(columns, key=len).extend(block)
        lines = [*wrap(_INTRODUCTION, width, "muted"), (), *beside(columns, width // len(columns))]
        return [ListRow(line) for line in lines]

    def action_travel(self, rows: int) -> None:
        self.wheel(rows)


def _block(title: str, rows: list[tuple[str, str]]) -> list[Line]:
    indent = max(len(keys) for keys, _ in rows) + 2
    listed = [
        line
        for keys, text in rows
        for line in wrap(text, _COLUMN - 1, "", (fit(keys, indent), "accent bold"))
    ]
    return [((title, "name bold"),), *listed, ()]


class HelpScreen(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,q,question_mark", "dismiss")]
    AUTO_FOCUS = "*"

    def __init__(self, session: DebugSession) -> None:
        super().__init__()
        self._session = session

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog") as box:
            box.border_title = "Help"
            box.border_subtitle = "↑↓ scroll  esc close"
            yield _HelpText(self._session)


class Palette(Provider):
    async def discover(self) -> Hits:
        for command in ALL_COMMANDS:
            run = partial(self.app.run_action, command.action)
            yield DiscoveryHit(_with_keys(Content(command.title), command.keys), run, command.title)

    async def search(self, query: str) -> Hits:
        matcher = self.matcher(query)
        for command in ALL_COMMANDS:
            if score := matcher.match(command.title):
                shown = _with_keys(matcher.highlight(command.title), command.keys)
                yield Hit(score, shown, partial(self.app.run_action, command.action), command.title)


def _with_keys(title: Content, keys: tuple[str, ...]) -> Content:
    return Content.assemble((fit(" ".join(keys), 10), "bold $accent"), title)
