"""The application: where it opens, and the actions that belong to no other part."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar

from textual.binding import BindingType

from ...tracer.recording import Recording
from ...tracer.store import NONE
from ..cursor import Position, Stuck
from ..tours.tour import Tour
from .background import build_indexes, in_thread, is_short
from .help import HelpScreen, Palette
from .keys import bindings
from .moving import Moving
from .probes.faults import analyse
from .theme import DARK, LIGHT
from .tools import Tools
from .workbench import VIEWS

_CAUSES_OF_A_RAISE = ("exception", "inplace", "freed_graph")


class Debugger(Moving, Tools):
    TITLE = "gradwalk"
    CSS_PATH = "app.tcss"
    BINDINGS: ClassVar[list[BindingType]] = bindings()
    COMMANDS: ClassVar = {Palette}

    def __init__(
        self,
        recording: Recording,
        *,
        at: int | None = None,
        tour: Tour | None = None,
        rerun: Callable[[bool], Recording] | None = None,
    ) -> None:
        super().__init__(recording, tour, rerun)
        self._at = at

    async def on_load(self) -> None:
        await in_thread(partial(build_indexes, self.session.recording))

    def on_mount(self) -> None:
        session, recording = self.session, self.session.recording
        session.cursor.move(
            Position(max(recording.run.ending.step, 0) if self._at is None else self._at)
        )
        if is_short(recording):
            session.findings, session.faults = analyse(recording)
            self._open_on_finding()
        else:
            self.run_worker(self._analyse())
        self.bring_forward(self.view)
        if self.tour_panel and self._at is None:
            self._show_stop()
        else:
            self.follow()

    async def _analyse(self) -> None:
        session, recording, position = (
            self.session,
            self.session.recording,
            self.session.cursor.position,
        )
        analysis = await in_thread(partial(analyse, recording))
        if session.recording is recording:
            session.findings, session.faults = analysis
            if session.cursor.position == position:
                self._open_on_finding()
            self.follow()

    def _open_on_finding(self) -> None:
        """After a raise it is the raise's own cause, and undoing the jump leads to the raise."""
        problems = self.session.problems
        if not problems or self.tour_panel:
            return
        if self.decks["lists"].tab == "overview" and self.active is not self.decks["lists"]:
            self.decks["lists"].show("findings")
        ending = self.session.recording.run.ending
        if ending.kind == "raised":
            problems = [finding for finding in problems if finding.kind in _CAUSES_OF_A_RAISE]
        if self._at is None and problems and problems[0].step != NONE:
            cursor = self.session.cursor
            (cursor.move if ending.step == NONE else cursor.jump)(Position(problems[0].step))
            self.session.frame = self.session.blamed_frame

    async def run_action(
        self,
        action: Any,
        default_namespace: Any = None,
        namespaces: Mapping[str, Any] | None = None,
    ) -> bool:
        """Any action stops the playing, and one that is stuck says why."""
        if action != "play":
            self.pause()
        try:
            return await super().run_action(action, default_namespace, namespaces)
        except Stuck as stuck:
            self.say(str(stuck), "accent")
            return True

    def action_tour(self, direction: int) -> None:
        if self.tour_panel is None:
            raise Stuck("No tour is playing. `gradwalk demo` lists some.")
        self.tour_panel.advance(direction)
        self._show_stop()

    def _show_stop(self) -> None:
        assert self.tour_panel
        stop, last = self.tour_panel.stop, len(self.session.recording) - 1
        self.go(Position(min(self.tour_panel.step, last)))
        self.decks["source"].show("source")
        self.bring_forward(stop.view or self.session.cursor.step.phase, focus=False)
        if stop.pane != "graph":
            self.bring_forward(stop.pane, focus=False)
        self.follow()
        self.screen.set_focus(self.tour_panel)

    def action_next_view(self) -> None:
        shown = self.decks["graph"].display and self.decks["graph"].pane is self.canvas
        self.action_show(VIEWS[(VIEWS.index(self.view) + shown) % len(VIEWS)])

    async def action_graph(self, action: str) -> None:
        self.bring_forward(self.view, focus=False)
        self.follow()
        await self.canvas.run_action(action)

    def action_switch_theme(self) -> None:
        self.theme = (LIGHT if self.current_theme.dark else DARK).name

    async def action_help(self) -> None:
        await self.push_screen(HelpScreen(self.session))

    def action_help_quit(self) -> None:
        """Textual calls this for Ctrl-C."""
        self.say("Press q to quit, or ctrl+q while typing.")
