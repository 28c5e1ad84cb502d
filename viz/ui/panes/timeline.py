"""Gradient norms across a loop's iterations, and the loss across training steps."""

from functools import partial

from ....tracer.recording import Recording
from ....tracer.store import NONE, ScopeKind
from ...cursor import Position, Stuck, moves
from ...cursor.scanning import scopes_around
from ..background import in_thread
from ..labels import scope_label
from ..probes.series import Chart, loop_chart, training_chart, training_index
from ..session import Session
from ..widgets.lines import Line
from ..widgets.pane import Changed, Listing, Row, notice
from ..widgets.plots import LABEL_WIDTH, Plot, plot_lines, plot_of

_TALLEST_BAR = 8


class TimelinePane(Listing):
    HINTS = (("←→", "or click to jump"),)

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._plots: dict[int, Plot] | None = None
        """By the loop's row; the training steps are under -1."""
        self._owners: list[int] = []
        self._loop = NONE

    def follow(self) -> None:
        self._loop = moves.nearest_loop(self.session.recording, self.session.cursor.step.id)
        self.redraw()

    def build(self, width: int) -> list[Row]:
        recording = self.session.recording
        scopes = recording.tables.scopes
        loops = [r for r in recording.path(self._loop) if scopes.kind[r] == ScopeKind.LOOP]
        originals = tuple(int(scopes.original[loop]) for loop in reversed(loops))
        size = (max(width - LABEL_WIDTH - 1, 1), self.size.height)
        work = partial(_plots, recording, originals, *size)
        self.load((originals, size), work, partial(setattr, self, "_plots"), self.small_run)
        self._owners = []
        if self.session.predicting:
            return [notice("Hidden until you have made your prediction.")]
        if not self._plots:
            return [notice("Reading…" if self._plots is None else "This run has no loop to plot.")]
        rows = []
        for owner, plot in self._plots.items():
            lines = self._plot_lines(owner, plot)
            rows += map(Row, lines)
            self._owners += [owner] * len(lines)
        return rows

    def _index_of(self, owner: int, step: int) -> int:
        recording = self.session.recording
        if owner == NONE:
            return training_index(recording, step)
        scopes = recording.tables.scopes
        around = scopes_around(recording, step, ScopeKind.ITERATION)
        own = [row for row in around if scopes.original[scopes.parent[row]] == owner]
        return int(scopes.index[own[0]]) if own else NONE

    def _plot_lines(self, owner: int, plot: Plot) -> list[Line]:
        session = self.session
        title = "training step" if owner == NONE else scope_label(session.recording, owner)
        errors = [self._index_of(owner, step) for step in session.faults.errors.tolist()]
        return plot_lines(plot, title, self._index_of(owner, session.cursor.step.id), errors)

    async def _go(self, owner: int, index: int) -> None:
        recording, step = self.session.recording, self.session.cursor.step.id
        if owner == NONE:
            find = partial(moves.training_step, recording, step, index)
        else:
            scopes = recording.tables.scopes
            loop = next(row for row in recording.path(self._loop) if scopes.original[row] == owner)
            find = partial(moves.numbered_iteration, recording, step, loop, index)
        try:
            self.jump(Position(await in_thread(find)))
        except Stuck as stuck:
            self.post_message(Changed(str(stuck)))

    def clicked(self, x: int, y: int) -> None:
        if self._plots and self.top + y < len(self._owners) and x >= LABEL_WIDTH:
            owner = self._owners[self.top + y]
            self.call_next(self._go, owner, self._plots[owner].index_under(x - LABEL_WIDTH))

    def action_sideways(self, direction: int) -> None:
        for owner, plot in list((self._plots or {}).items())[:1]:
            bar = plot.bar_of(self._index_of(owner, self.session.cursor.step.id)) + direction
            self.call_next(self._go, owner, plot.index_under(bar * plot.bar_width))

    def action_travel(self, rows: int) -> None:
        self.wheel(rows)


def has_timeline(recording: Recording) -> bool:
    return len(recording.tables.training_steps) > 1 or moves.nearest_loop(recording, 0) != NONE


def _plots(
    recording: Recording, loops: tuple[int, ...], width: int, height: int
) -> dict[int, Plot]:
    """The innermost of the loops that has something to show, then the training steps."""
    charts: dict[int, Chart] = {}
    for loop in loops:
        chart = loop_chart(recording, loop)
        if chart.series or chart.branches is not None:
            charts[loop] = chart
            break
    # Two lone passes are not worth the loop's room.
    if len(recording.tables.training_steps) > 1 + len(charts):
        charts[NONE] = training_chart(recording)
    if loops and not charts and len((chart := loop_chart(recording, loops[0])).positions):
        charts[loops[0]] = chart
    room = height - sum(
        1 + (chart.branches is not None) + bool(chart.note) for chart in charts.values()
    )
    count = sum(len(chart.series) for chart in charts.values())
    bar_height = min(max(room // max(count, 1), 1), _TALLEST_BAR)
    return {owner: plot_of(chart, width, bar_height) for owner, chart in charts.items()}
