"""Magnitudes across iterations or training steps, on a log scale."""

import math
from itertools import groupby

from ...text.words import number
from ..graphviz.artboard import Artboard
from ..graphviz.markup import Text, shortened
from ..graphviz.placement import Point, Rectangle
from ..theme import Theme
from .curves import Curve, sampled
from .legend import LegendEntry

_MARKERS = ("circle", "square", "diamond", "triangle")
_MOST_MARKED = 48
_BAND = 22
"""The height of the rows above and below the scale, for what a logarithm cannot place."""


def series_entries(series: list[Curve], theme: Theme) -> list[LegendEntry]:
    return [
        LegendEntry(shortened(one.name, 24), _marker(theme, index))
        for index, one in enumerate(series)
    ]


def paint_chart(board: Artboard, series: list[Curve], area: Rectangle) -> None:
    """The iterations divide the area's width equally."""
    theme = board.theme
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
