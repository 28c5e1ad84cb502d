"""The panes that show text: the script's output, and core's graphs."""

from bisect import bisect_right
from typing import NamedTuple

from ....tracer.query import nearest_operator_call
from ....tracer.recording import Recording
from ....tracer.store import NONE
from ...cursor import Position
from ..widgets.lines import wrap
from ..widgets.pane import Listing, ListRow, Rows, notice
from .labels import scope_label

_GRAPH_TITLES = {"f": "f", "backward": "df", "forward": "forward", "joint": "joint"}
"""In the order shown: first the two that ran."""


class _OutputLine(NamedTuple):
    step: int
    text: str
    ink: str


class OutputPane(Rows):
    """Lines that were printed after the cursor are dimmed."""

    HINTS = (("⏎", "go to where it was printed"),)

    _printed: list[_OutputLine] | None = None

    def follow(self) -> None:
        quick, step = len(self.session.recording.run.output) < 2000, self.session.cursor.step.id
        self._printed = self.load(_printed_lines, quick=quick)
        self.choose_row(bisect_right(self._printed or [], step + 1, key=lambda line: line.step) - 1)
        self.redraw()

    def row_count(self) -> int:
        return max(len(self._printed or ()), 1)

    def row(self, index: int, width: int) -> ListRow:
        if not self._printed:
            return notice("Reading…" if self._printed is None else "The script printed nothing.")
        step, text, ink = self._printed[index]
        pending = step > self.session.cursor.step.id + 1
        target = Position(min(max(step - 1, 0), len(self.session.recording) - 1))
        gutter = (("┆ " if pending else "│ ", "faint" if pending else "good"),)
        return ListRow(((text.expandtabs(), "muted" if pending else ink),), target, gutter)


def _printed_lines(recording: Recording) -> list[_OutputLine]:
    lines: list[_OutputLine] = []
    unfinished = ""
    for output in recording.run.output:
        ink = "accent" if output.stream == "stderr" else ""
        if unfinished:
            lines.pop()
        *whole, unfinished = (unfinished + output.text).split("\n")
        # A progress bar rewrites its line after each carriage return.
        *whole, last = (text.rstrip("\r").rpartition("\r")[2] for text in (*whole, unfinished))
        unfinished = last + "\r" * unfinished.endswith("\r")
        lines += [_OutputLine(output.step, text, ink) for text in whole + [last] * bool(unfinished)]
    ending = recording.run.ending
    traceback = [] if ending.kind == "exited" else ending.traceback.splitlines()
    if traceback and not any(line.text == traceback[-1] for line in lines[-len(traceback) :]):
        step = max(ending.step + 1, lines[-1].step if lines else 0)
        lines += [_OutputLine(step, text, "fault") for text in traceback]
    return lines


class CodePane(Listing):
    """The graphs of the innermost control-flow call around the cursor, or else the nearest."""

    HINTS = (("↑↓←→", "scroll"),)

    def build(self, width: int) -> list[ListRow]:
        recording = self.session.recording
        scope = nearest_operator_call(recording, self.session.cursor.step.id)
        call = recording.operator_call(scope) if scope != NONE else None
        if call is None:
            return [
                notice("Only a control-flow operator, such as scan or cond, has graphs as text.")
            ]
        title = scope_label(recording, scope)
        if call.graphs == NONE:
            text = f"{title} was differentiated by autograd: {call.reason or 'it has no graph'}."
            return [ListRow(line) for line in wrap(text, width, "muted", (" ", ""))]
        rows = []
        graphs = recording.run.graphs[call.graphs]
        for key in filter(graphs.__contains__, _GRAPH_TITLES):
            rows.append(
                ListRow(((f" {_GRAPH_TITLES[key]}", "accent bold"), (f"  of {title}", "muted")))
            )
            for line in [*graphs[key].splitlines(), ""]:
                code, sign, comment = line.partition("#")
                rows.append(ListRow(((f" {code}", ""), (sign + comment, "muted"))))
        return rows

    def action_travel(self, rows: int) -> None:
        self.wheel(rows)
