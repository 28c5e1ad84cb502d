"""A Python prompt over copies of the current step's tensors."""

from functools import partial
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.widget import Widget
from textual.widgets import Input

from ..state.debug_session import DebugSession
from ..state.evaluate import Evaluator, Reply
from ..state.jobs import Stopped
from ..widgets.lines import wrap
from ..widgets.pane import Listing, ListRow

_GREETING = (
    "Python over copies of this step's tensors: your own names (h, h.grad, cell.weight), "
    "inputs, outputs, and _ for the selected value."
)


class _Transcript(Listing, can_focus=False):
    def __init__(self, session: DebugSession) -> None:
        super().__init__(session)
        self.entries: list[tuple[str, Reply]] = []

    def build(self, width: int) -> list[ListRow]:
        lines = wrap(_GREETING, width, "muted", (" ", ""))
        for code, reply in self.entries:
            lines += wrap(code, width, "bold", (" › ", "accent"))
            if reply.text:
                lines += wrap(reply.text, width, "fault" if reply.failed else "", ("   ", ""))
            if reply.note:
                lines += wrap(reply.note, width, "muted", ("   ", ""))
        return [ListRow(line) for line in lines]

    def show_end(self) -> None:
        self.top = 10**9
        self.redraw()


class ConsolePane(Widget):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up", "recall(-1)"),
        Binding("down", "recall(1)"),
        Binding("pageup", "scroll_transcript(-5)"),
        Binding("pagedown", "scroll_transcript(5)"),
        Binding("escape", "workbench.show('values')"),
    ]
    HINTS = (("↑↓", "history"), ("esc", "leave"))

    def __init__(self, session: DebugSession) -> None:
        self.transcript = _Transcript(session)
        self.input = Input(
            placeholder="outputs[0].abs().max()", compact=True, select_on_focus=False
        )
        self.input.cursor_blink = False
        super().__init__(self.transcript, self.input)
        self._session = session
        self._evaluator = Evaluator()
        self._recalled = 0

    def on_input_submitted(self, event: Input.Submitted) -> None:
        event.stop()
        if event.value.strip():
            self.input.clear()
            self.transcript.entries.append((event.value, Reply("", note="running…")))
            self._recalled = len(self.transcript.entries)
            self.transcript.show_end()
            self.run_worker(self._evaluate(self._recalled - 1, event.value))

    async def _evaluate(self, index: int, code: str) -> None:
        recording, position = self._session.recording, self._session.cursor.position
        evaluate = partial(self._evaluator.evaluate, recording, position, code)
        try:
            reply = await self._session.jobs.run("Evaluating", evaluate, holds_keys=False)
        except Stopped as stopped:
            reply = Reply(str(stopped), failed=True)
        self.transcript.entries[index] = (code, reply)
        self.transcript.show_end()

    def action_recall(self, direction: int) -> None:
        history = [*(code for code, _ in self.transcript.entries), ""]
        self._recalled = min(max(self._recalled + direction, 0), len(history) - 1)
        self.input.value = history[self._recalled]
        self.input.action_end()

    def action_scroll_transcript(self, rows: int) -> None:
        self.transcript.wheel(rows)
