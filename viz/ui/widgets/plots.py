"""Draws a chart of the timeline: its bars, labels and axis."""

from collections.abc import Sequence
from itertools import cycle
from typing import NamedTuple

import numpy as np

from ...text.words import number
from .charts import bucket_starts, column
from .lines import Inked, Line, fit, fit_line, justify, merged

LABEL_WIDTH = 15
_WIDEST_BAR = 4
_BAR_INKS = ("gradient", "name")


class Series(NamedTuple):
    name: str
    numbers: np.ndarray
    present: np.ndarray
    """False where there is no number, which is not the same as a NaN."""

    @classmethod
    def of(cls, name: str, numbers: Sequence[float | None]) -> "Series":
        present = np.array([number is not None for number in numbers], bool)
        return cls(name, np.where(present, np.array(numbers, float), 0), present)


class Chart(NamedTuple):
    positions: np.ndarray
    """The number of the iteration or training step at each index."""
    series: list[Series]
    branches: np.ndarray | None = None
    """A character for each index: the branch that was taken, `*` for several, a space for none."""
    note: str = ""


class Plot(NamedTuple):
    """A chart at one size. Each bar stands for the indices from its start to the next."""

    chart: Chart
    starts: np.ndarray
    bar_width: int
    bars: list[list[Line]]
    extents: list[list[str]]
    branches: Line
    width: int

    def bar_of(self, index: int) -> int:
        return int(self.starts.searchsorted(index, "right")) - 1

    def index_under(self, x: int) -> int:
        """A bar's first fault, or else its first index."""
        bar = min(max(x // self.bar_width, 0), len(self.starts) - 1)
        first, stop = [*self.starts.tolist(), len(self.chart.positions)][bar : bar + 2]
        faults = [np.flatnonzero(~np.isfinite(s.numbers[first:stop])) for s in self.chart.series]
        return first + min((int(found[0]) for found in faults if len(found)), default=0)


def plot_lines(plot: Plot, title: str, index: int, errors: list[int]) -> list[Line]:
    """`index` is the cursor's, and `errors` are those at which something went wrong."""
    lines: list[Line] = [((f" {plot.chart.note}", "muted"),)] if plot.chart.note else []
    if not plot.chart.series:
        lines.append(((" No carry of this loop got a gradient.", "muted"),))
    for series, bars, extent, colour in zip(
        plot.chart.series, plot.bars, plot.extents, cycle(_BAR_INKS), strict=False
    ):
        name, (now, ink) = (f" {series.name}", colour), _number_at(series, index)
        if len(bars) == 1:
            labels = [justify((name,), ((f" {now} " if now else " ", ink),), LABEL_WIDTH)]
        else:
            facts = [(f"  ▲ {now}", ink)] * bool(now) + [(f"  {text}", "muted") for text in extent]
            labels = [fit_line((span,), LABEL_WIDTH) for span in (name, *facts)]
        labels += [fit_line((), LABEL_WIDTH)] * len(bars)
        lines += [(*label, *bar) for label, bar in zip(labels, bars, strict=False)]
    if plot.branches:
        lines.append(((fit(" branch", LABEL_WIDTH), "muted"), *plot.branches))
    heading = (fit(f" {title}", LABEL_WIDTH - 1) + " ", "name")
    return [*lines, (heading, *_axis(plot, index, errors))]


def plot_of(chart: Chart, width: int, height: int) -> Plot:
    starts = bucket_starts(len(chart.positions), width)
    bar_width = min(width // len(starts), _WIDEST_BAR)
    inks = zip(chart.series, cycle(_BAR_INKS), strict=False)
    bars = [_bars(series, starts, bar_width, height, ink) for series, ink in inks]
    branches: Line = ()
    if chart.branches is not None:
        codes = chart.branches.view(np.uint32)
        low, high = np.minimum.reduceat(codes, starts), np.maximum.reduceat(codes, starts)
        signs = [chr(a) if a == b else "*" for a, b in zip(low, high, strict=True)]
        branches = merged(
            [(_centred(s, bar_width), "good" if s == "T" else "accent") for s in signs]
        )
    return Plot(chart, starts, bar_width, bars, list(map(_extent, chart.series)), branches, width)


def _extent(series: Series) -> list[str]:
    finite = series.numbers[series.present & np.isfinite(series.numbers)]
    if not len(finite):
        return []
    scale = "linear scale" if finite.min() < 0 else "log scale"
    return [f"max {number(finite.max())}", f"min {number(finite.min())}", scale]


def _bars(
    series: Series, starts: np.ndarray, bar_width: int, height: int, colour: str
) -> list[Line]:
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
            cells.append(("✗".ljust(height, "┊"), "fault"))
        elif drawn[bar]:
            cells.append((column(1 - 0.95 * (high - levels[bar]) / span, height), colour))
        else:
            cells.append((("0" if peaks[bar] == 0 else "·").rjust(height), "muted"))
    solid = bar_width - (bar_width > 2)
    return [
        merged(
            [
                (
                    (text[row] * solid).ljust(bar_width)
                    if ink == colour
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


def _number_at(series: Series, index: int) -> Inked:
    if not 0 <= index < len(series.numbers):
        return "", ""
    if not series.present[index]:
        return "none", "muted"
    return number(series.numbers[index]), "bold" if np.isfinite(series.numbers[index]) else "fault"


def _axis(plot: Plot, index: int, errors: list[int]) -> Line:
    """An arrow at the cursor, a cross at each error, and the first and last numbers."""
    positions = plot.chart.positions
    labels = [(index, "▲", "fault" if index in errors else "accent bold")]
    labels += [(at, "✗", "fault") for at in errors]
    labels += [(0, "", "muted"), (len(positions) - 1, "", "muted")]
    cells = [(" ", "")] * plot.width
    for at, sign, ink in labels:
        if not 0 <= at < len(positions):
            continue
        x, text = plot.bar_of(at) * plot.bar_width + _middle(plot.bar_width), f"{positions[at]:,}"
        forms = [(x, sign + text), (x + 1 - len(sign + text), text + sign), (x, sign)]
        for start, form in forms:
            around = cells[max(start - 1, 0) : start + len(form) + 1]
            if 0 <= start <= plot.width - len(form) and all(cell == " " for cell, _ in around):
                cells[start : start + len(form)] = [(character, ink) for character in form]
                break
    return merged(cells)
