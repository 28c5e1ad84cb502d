"""Magnitudes across iterations or training steps, on a log scale."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from ....tracer import query
from ....tracer.recording import Recording
from ...text.words import number
from ..graphviz.artboard import MARGIN, Artboard
from ..graphviz.markup import Text, shortened
from ..graphviz.placement import Point, Rectangle
from ..theme import Theme
from .heading import HEIGHT
from .legend import LegendEntry, paint_legend

MOST_POINTS = 240
_MARKERS = ("circle", "square", "diamond", "triangle")
_MOST_MARKED = 48
_BAND = 22
"""The height of the rows above and below the scale, for what a logarithm cannot place."""


class Trend(NamedTuple):
    name: str
    norms: list[float | None]
    """By iteration. None where no gradient reached it."""
    first: int = 0
    """The number of the first entry."""


def carry_series(recording: Recording, loop: int) -> list[Trend]:
    """The carries that a gradient reached."""
    series = [Trend(f"∇{carry.name}", carry.grad_norms) for carry in query.carries(recording, loop)]
    return [one for one in series if any(norm is not None for norm in one.norms)]


def training_series(recording: Recording, loop: int) -> list[Trend]:
    """The loss and the gradient norm by training step, if the loop holds several."""
    row, every = recording.scope(loop), query.training_steps(recording)
    passes = map(recording.scope, query.passes_through(recording, loop))
    called = {pass_.id for pass_ in passes if row.first <= pass_.first < row.stop}
    inside = [training.number for training in every if training.pass_ in called]
    if len(inside) < 2:
        return []
    # Those between them may have been dropped, but their summaries stay.
    numbered = {training.number: training for training in every}
    drawn = [numbered.get(number) for number in range(inside[0], inside[-1] + 1)]
    losses = [one.loss if one else None for one in drawn]
    name = "|loss|" if any(loss and loss < 0 for loss in losses) else "loss"
    return [
        Trend(name, [loss and abs(loss) for loss in losses], inside[0]),
        Trend("gradient norm", [one.gradient_norm if one else None for one in drawn], inside[0]),
    ]


def sampled(norms: Sequence[float | None]) -> list[tuple[int, float | None]]:
    """Thins to about MOST_POINTS, keeping of each stretch the extremes and the first NaN or inf."""
    if len(norms) <= MOST_POINTS:
        return list(enumerate(norms))
    width = math.ceil(2 * len(norms) / MOST_POINTS)
    kept = {0, len(norms) - 1}
    for start in range(0, len(norms), width):
        stretch = enumerate(norms[start : start + width], start)
        known = [(norm, index) for index, norm in stretch if norm is not None]
        finite = [pair for pair in known if math.isfinite(pair[0])]
        kept.update((min(finite)[1], max(finite)[1]) if finite else (start,))
        kept.update([index for norm, index in known if not math.isfinite(norm)][:1])
    return [(index, norms[index]) for index in sorted(kept)]


def paint_chart(
    board: Artboard, caption: str, series: list[Trend], area: Rectangle, *legend: LegendEntry
) -> None:
    """With its caption above and the legend beside it. The iterations divide the width equally."""
    theme = board.theme
    board.text(Text(caption, theme.text, 11, bold=True), (MARGIN, HEIGHT + 7))
    names = [LegendEntry(shortened(s.name, 24), _marker(theme, i)) for i, s in enumerate(series)]
    paint_legend(board, [*names, *legend], (area.left + area.width + 30, HEIGHT))
    trips = len(series[0].norms)
    points = [sampled(one.norms) for one in series]
    norms = [norm for one in points for _, norm in one if norm is not None]
    logs = [math.log10(norm) for norm in norms if 0 < norm < math.inf] or [0]
    low = math.floor(min(logs))
    stride = math.ceil(max(math.ceil(max(logs)) - low, 1) / 6)
    high = low + stride * max(math.ceil((max(logs) - low) / stride), 1)
    top = area.top + _BAND * any(not math.isfinite(norm) for norm in norms)
    bottom = area.top + area.height - _BAND * (0 in norms)

    def height(log: float) -> float:
        return bottom - (bottom - top) * (log - low) / (high - low)

    def place(iteration: int, norm: float) -> Point:
        x = area.left + area.width * (iteration + 0.5) / trips
        if not math.isfinite(norm):
            return x, area.top
        return x, height(math.log10(norm)) if norm else area.top + area.height

    rules = {height(log): _power(log) for log in range(low, high + 1, stride)}
    rules = {area.top: "NaN, inf", area.top + area.height: "0", **rules}
    for y, words in rules.items():
        board.line([(area.left, y), (area.left + area.width, y)], {"color": theme.rule})
        board.text(Text(words, theme.muted, 10), (area.left - 8, y), "right")
    for iteration in _ticks(trips):
        at = (place(iteration, 1)[0], area.top + area.height + 14)
        board.text(Text(f"{series[0].first + iteration:,}", theme.muted, 10), at, "center")

    for index, one in enumerate(points):
        marker = _marker(theme, index)
        for is_plain, run in groupby(one, key=lambda p: p[1] is not None and math.isfinite(p[1])):
            spots = [place(iteration, norm) for iteration, norm in run if norm is not None]
            if is_plain and len(spots) > 1:
                board.line(spots, {"color": marker["color"], "penwidth": "1.8"})
            for spot in spots[:: math.ceil(len(one) / _MOST_MARKED)]:
                if is_plain:
                    board.shape(spot, 7, 7, marker)
                else:
                    board.text(Text("✗", theme.fault.line, 14, bold=True), spot, "center")


def _marker(theme: Theme, index: int) -> dict[str, str]:
    color = theme.series[index]
    return {"shape": _MARKERS[index], "style": "filled", "color": color, "fillcolor": color}


def _power(log: int) -> str:
    return number(10.0**log) if abs(log) < 3 else f"1e{log}"


def _ticks(trips: int) -> range:
    strides = (factor * 10**power for power in range(10) for factor in (1, 2, 5))
    return range(0, trips, next(stride for stride in strides if trips <= 14 * stride))
