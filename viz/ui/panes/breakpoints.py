"""The list of breakpoints."""

from typing import ClassVar

from textual.binding import Binding, BindingType

from ..widgets.pane import Changed, ListRow, Rows, notice


class BreakpointsPane(Rows):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("delete,backspace", "remove")]
    HINTS = (("B", "add"), ("⏎", "on or off"), ("del", "remove"))

    def follow(self) -> None:
        count = len(self.session.breakpoints)
        self.chosen = min(max(self.chosen, 0), count - 1)
        self.redraw()

    def row_count(self) -> int:
        return max(len(self.session.breakpoints), 1)

    def row(self, index: int, width: int) -> ListRow:
        if not self.session.breakpoints:
            return notice(
                "b sets a breakpoint on a line; B on an operator, a module or a condition."
            )
        point = self.session.breakpoints[index]
        if point.enabled:
            return ListRow(((" ● ", "fault"), (str(point), "")))
        return ListRow(((f" ○ {point}  (off)", "muted"),))

    def action_choose(self) -> None:
        if self.session.breakpoints:
            point = self.session.breakpoints[self.chosen]
            point.enabled = not point.enabled
            self.post_message(Changed())

    def action_remove(self) -> None:
        if self.session.breakpoints:
            point = self.session.breakpoints.pop(self.chosen)
            self.follow()
            self.post_message(Changed(f"Removed the breakpoint on {point}."))
