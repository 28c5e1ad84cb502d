"""Gradient norms across a loop's iterations, and the loss across training steps."""

from functools import partial
from typing import NamedTuple

import numpy as np

from ....tracer.recording import NONE, Recording, ScopeKind
from ...cursor import Position, Stuck, moves
from ...cursor.scanning import scopes_around
from ...text import number
from ..background import in_thread
from ..labels import scope_label
from ..probes.series import Chart, Series, loop_chart, training_chart, training_index
from ..session import Session
from ..widgets.charts import bucket_starts, column, merged
from ..widgets.lines import Line, Span, fit, justify
from ..widgets.pane import Changed, Listing, Row, notice

_LABEL = 14
_WIDEST_BAR = 6
_TALLEST_BAR = 8


class _Plot(NamedTuple):
    """A chart at one size. Each bar stands for the indices from its start to the next."""

    chart: Chart
    starts: np.ndarray
    bar_width: int
    bars: list[list[Line]]
    branches: Line

    def bar_of(self, index: int) -> int:
        return int(self.starts.searchsorted(index, "right")) - 1

    def index_under(self, x: int) -> int:
        """A bar's first fault, or else its first index."""
        bar = min(max(x // self.bar_width, 0), len(self.starts) - 1)
        first, stop = [*self.starts.tolist(), len(self.chart.positions)][bar : bar + 2]
        faults = [np.flatnonzero(~np.isfinite(s.numbers[first:stop])) for s in self.chart.series]
        return first + min((int(found[0]) for found in faults if len(found)), default=0)


class TimelinePane(Listing):
    HINTS = (("←→", "or click to jump"),)

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._plots: dict[int, _Plot] | None = None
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
        size = (max(width - _LABEL - 1, 1), self.size.height)
        work = partial(_plots, recording, originals, *size)
        self.load((originals, size), work, partial(setattr, self, "_plots"), self.small_run)
        self._owners = []
        if not self._plots:
            return [
                notice(
                    "Reading…" if self._plots is None else "No gradient flows through a loop here."
                )
            ]
        rows = []
        for owner, plot in self._plots.items():
            lines = self._plot_lines(owner, plot, width)
            rows += map(Row, lines)
            self._owners += [owner] * len(lines)
        return rows

    def _index_now(self, owner: int) -> int:
        recording, step = self.session.recording, self.session.cursor.step.id
        if owner == NONE:
            return training_index(recording, step)
        scopes = recording.tables.scopes
        around = scopes_around(recording, step, ScopeKind.ITERATION)
        own = [row for row in around if scopes.original[scopes.parent[row]] == owner]
        return int(scopes.index[own[0]]) if own else NONE

    def _plot_lines(self, owner: int, plot: _Plot, width: int) -> list[Line]:
        chart, index = plot.chart, self._index_now(owner)
        lines: list[Line] = []
        for series, bars in zip(chart.series, plot.bars, strict=True):
            now = _number_at(series, index)
            labels = [
                ((fit(f" {series.name}", _LABEL), "gradient"),),
                ((fit(f"  {now[0]}", _LABEL), now[1]),),
            ]
            if len(bars) == 1 and now[0]:
                labels = [
                    justify(((f" {series.name}", "gradient"),), ((f" {now[0]} ", now[1]),), _LABEL)
                ]
            labels += [((" " * _LABEL, ""),)] * len(bars)
            lines += [(*label, *bar) for label, bar in zip(labels, bars, strict=False)]
        if plot.branches:
            lines.append(((fit(" branch", _LABEL), "muted"), *plot.branches))
        title = "training step" if owner == NONE else scope_label(self.session.recording, owner)
        return [
            *lines,
            ((fit(f" {title}", _LABEL - 1) + " ", "name"), *_axis(plot, index, width - _LABEL)),
        ]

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
        if self._plots and self.top + y < len(self._owners) and x >= _LABEL:
            owner = self._owners[self.top + y]
            self.call_next(self._go, owner, self._plots[owner].index_under(x - _LABEL))

    def action_sideways(self, direction: int) -> None:
        for owner, plot in list((self._plots or {}).items())[:1]:
            bar = plot.bar_of(self._index_now(owner)) + direction
            self.call_next(self._go, owner, plot.index_under(bar * plot.bar_width))

    def action_travel(self, rows: int) -> None:
        self.wheel(rows)


def has_timeline(recording: Recording) -> bool:
    return len(recording.tables.training_steps) > 1 or moves.nearest_loop(recording, 0) != NONE


def _plots(
    recording: Recording, loops: tuple[int, ...], width: int, height: int
) -> dict[int, _Plot]:
    """The innermost of the loops that has something to show, then the training steps."""
    charts: dict[int, Chart] = {}
    for loop in loops:
        chart = loop_chart(recording, loop)
        if chart.series or chart.branches is not None:
            charts[loop] = chart
            break
    if len(recording.tables.training_steps) > 1:
        charts[NONE] = training_chart(recording)
    room = height - sum(1 + (chart.branches is not None) for chart in charts.values())
    count = sum(len(chart.series) for chart in charts.values())
    bar_height = min(max(room // max(count, 1), 1), _TALLEST_BAR)
    return {owner: _plot(chart, width, bar_height) for owner, chart in charts.items()}


def _plot(chart: Chart, width: int, height: int) -> _Plot:
    starts = bucket_starts(len(chart.positions), width)
    bar_width = min(width // len(starts), _WIDEST_BAR)
    bars = [_bars(series, starts, bar_width, height) for series in chart.series]
    branches: Line = ()
    if chart.branches is not None:
        codes = chart.branches.view(np.uint32)
        low, high = np.minimum.reduceat(codes, starts), np.maximum.reduceat(codes, starts)
        signs = [chr(a) if a == b else "*" for a, b in zip(low, high, strict=True)]
        branches = merged(
            [(_centred(s, bar_width), "good" if s == "T" else "accent") for s in signs]
        )
    return _Plot(chart, starts, bar_width, bars, branches)


def _bars(series: Series, starts: np.ndarray, bar_width: int, height: int) -> list[Line]:
    """On a log scale, unless a number is negative, as a loss may be."""
    finite = series.present & np.isfinite(series.numbers)
    faults = np.maximum.reduceat(series.present & ~finite, starts)
    peaks = np.maximum.reduceat(np.where(finite, series.numbers, -np.inf), starts)
    linear = (series.numbers[finite] < 0).any()
    drawn = np.isfinite(peaks) if linear else peaks > 0
    levels = np.where(drawn, peaks, 1) if linear else np.log10(np.where(drawn, peaks, 1))
    low, high = (levels[drawn].min(), levels[drawn].max()) if drawn.any() else (0, 0)
    # At least a decade, so that rounding does not look like a trend.
    span = max(high - low, 0 if linear else 1) or 1
    cells: list[tuple[str, str]] = []
    for bar in range(len(starts)):
        if faults[bar]:
            cells.append(("✗" * height, "fault"))
        elif drawn[bar]:
            cells.append((column(1 - 0.95 * (high - levels[bar]) / span, height), "gradient"))
        else:
            cells.append((("0" if peaks[bar] == 0 else "·").rjust(height), "muted"))
    solid = bar_width - (bar_width > 2)
    return [
        merged(
            [
                (
                    (text[row] * solid).ljust(bar_width)
                    if ink == "gradient"
                    else _centred(text[row], bar_width),
                    ink,
                )
                for text, ink in cells
            ]
        )
        for row in range(height)
    ]


def _centred(sign: str, bar_width: int) -> str:
    return (" " * _middle(bar_width) + sign).ljust(bar_width)


def _middle(bar_width: int) -> int:
    return max(bar_width - 2, 0) // 2


def _number_at(series: Series, index: int) -> Span:
    if not 0 <= index < len(series.numbers):
        return "", ""
    if not series.present[index]:
        return "none", "muted"
    return number(series.numbers[index]), "bold" if np.isfinite(series.numbers[index]) else "fault"


def _axis(plot: _Plot, index: int, width: int) -> Line:
    """The first and last numbers, and an arrow at the cursor."""
    positions = plot.chart.positions
    cells = [(" ", "")] * width
    labels = [(0, str(positions[0]), "muted"), (len(positions) - 1, f"{positions[-1]:,}", "muted")]
    if 0 <= index < len(positions):
        labels.insert(0, (index, f"▲{positions[index]:,}", "accent bold"))
    for at, text, ink in labels:
        x = plot.bar_of(at) * plot.bar_width + _middle(plot.bar_width)
        if x + len(text) > width:
            text = text[1:] + "▲" if text.startswith("▲") else text
            x = max(x - len(text) + 1, 0)
        if all(cell == " " for cell, _ in cells[max(x - 1, 0) : x + len(text) + 1]):
            cells[x : x + len(text)] = [(character, ink) for character in text]
    return merged(cells[:width])
