"""The tree of an `associative_scan`: which elements each level combines, and the way back."""

import math
from typing import NamedTuple

import numpy as np

from ....tracer import query
from ....tracer.recording import Recording
from ....tracer.store import NONE, Column
from ...text.words import number
from ..choosing.catalogue import Picture
from ..choosing.finding_index import FindingIndex
from ..graphviz.artboard import MARGIN, Artboard
from ..graphviz.diagram import Style
from ..graphviz.markup import Text
from ..graphviz.placement import Point
from ..parts import heading, styles
from ..parts.heading import Heading
from ..parts.legend import LegendEntry, fault_entry, gradient_entries, paint_legend
from ..theme import Theme

_MOST_ELEMENTS = 16
_LABELS = 150
_PITCH, _ROW = 58, 62
_LINE = 11
_RADIUS = 9
_MOST_TENSORS = 2

Size = tuple[float | None, ...]
"""For each of an element's first tensors: a scalar's own value, or else its norm. It is None where
there is no gradient, or the elements were not kept."""


class Sizes(NamedTuple):
    """Each maps an element's position to its size."""

    inputs: dict[int, Size]
    joints: list[dict[int, Size]]
    """What each level's combinations give."""
    results: dict[int, Size]


def tree(
    recording: Recording, picture: Picture, title: Heading, flagged: FindingIndex, theme: Theme
) -> Artboard:
    levels = query.levels(recording, picture.scope)
    length = levels[0].targets.stop
    shown = min(length, _MOST_ELEMENTS)
    board = Artboard(theme)
    top = heading.HEIGHT + 66
    for index, level in enumerate(levels):
        y = top + _ROW * (index + 1)
        color, mark = (theme.fault.line, " ✗") if level.iteration in flagged else (theme.text, "")
        board.text(Text(f"iteration {index}{mark}", color, 11, bold=True), (MARGIN, y - 7))
        pairs = f"{len(level.targets):,} {'pair' if len(level.targets) == 1 else 'pairs'}"
        board.text(Text(f"{level.direction}, {pairs}", theme.muted, 10), (MARGIN, y + 8))

    left = _LABELS
    entries = [
        LegendEntry("combine two elements", _joint(theme, False)),
        LegendEntry("value", styles.value_wire(theme), True),
    ]
    for backward in (False, True)[: 1 + (picture.pass_ != NONE)]:
        name = "backward ↑" if backward else "forward ↓"
        board.text(Text(name, theme.text, 13, bold=True), (left - 8, heading.HEIGHT + 8))
        sizes = sizes_of(recording, picture.scope, shown, picture.pass_ if backward else NONE)
        columns = [left + _PITCH * i for i in range(shown)]
        _paint_network(board, levels, sizes, columns, top, backward)
        left += _PITCH * shown + 36
    if picture.pass_ != NONE:
        entries.insert(1, LegendEntry("split a gradient between them", _joint(theme, True)))
        entries += [*gradient_entries(theme)[:-1], fault_entry(theme)]
    paint_legend(board, entries, (left - _PITCH / 2, heading.HEIGHT))

    work = sum(len(level.targets) for level in levels)
    remark = f"{length:,} elements, in scan order, take {work:,} pairs in {len(levels)} levels."
    if shown < length:
        remark += f" The first {shown} are drawn."
    remark += " The numbers are the values, or norms, of an element's first two tensors."
    title._replace(remark=f"{remark}  {title.remark}").paint(board)
    return board


def sizes_of(recording: Recording, loop: int, shown: int, pass_: int = NONE) -> Sizes:
    """Of the first elements. With a pass, of their gradients: for the inputs, the scan's share."""

    def read(values: list[int], rows: dict[int, int], is_input: bool = False) -> dict[int, Size]:
        arrays = [elements(value, is_input) for value in values[:_MOST_TENSORS]]
        return {
            position: tuple(None if array is None else _size(array[row]) for array in arrays)
            for position, row in rows.items()
        }

    def elements(value: int, is_input: bool) -> Column | None:
        if pass_ == NONE:
            return recording.array(value)
        if is_input:
            gradient = query.share(recording, value, loop, pass_)
        else:
            gradient = query.gradient(recording, value, pass_)
        return gradient.array(recording) if gradient else None

    levels, every = query.levels(recording, loop), {row: row for row in range(shown)}
    joints = [
        read(level.made, {at: level.row_of(at) for at in level.targets[:shown] if at < shown})
        for level in levels
    ]
    return Sizes(read(levels[0].taken, every, True), joints, read(levels[-1].made, every))


def _size(tensor: Column) -> float:
    if tensor.size == 1 and not np.iscomplexobj(tensor):
        return float(tensor.item())
    return float(np.hypot.reduce(np.abs(tensor).astype(float).ravel(), initial=0))


def _joint(theme: Theme, backward: bool) -> Style:
    return {**styles.operator(theme, backward), "shape": "circle" if backward else "square"}


def _paint_network(
    board: Artboard,
    levels: list[query.Level],
    sizes: Sizes,
    columns: list[int],
    top: float,
    backward: bool,
) -> None:
    def connect(above: Point, below: Point, style: Style) -> None:
        start, end = (below, above) if backward else (above, below)
        board.arrow(start, end, style)

    def write(size: Size, x: float, y: float, centred: bool = True) -> None:
        for line, value in enumerate(size):
            ink = theme.gradient.line if backward else theme.text
            ink = ink if math.isfinite(value or 0) else theme.fault.line
            text = Text("–" if value is None else number(value), ink, 9)
            board.text(text, (x - centred * text.width / 2, y + _LINE * line))

    theme = board.theme
    wire = {"color": (theme.gradient if backward else theme.forward).line, "penwidth": "0.8"}
    bottom = top + _ROW * (len(levels) + 0.7)
    for element, x in enumerate(columns):
        board.text(Text(str(element), theme.muted, 10), (x, top - 30), "center")
        write(sizes.inputs[element], x, top - 16)
        connect((x, top + 4), (x, bottom), wire)
        write(sizes.results[element], x, bottom + 10)
        words = f"0–{element}" if element else "0"
        board.text(Text(words, theme.muted, 10), (x, bottom + 36), "center")
    for index, (level, joints) in enumerate(zip(levels, sizes.joints, strict=True)):
        y = top + _ROW * (index + 1)
        for target, size in joints.items():
            x, style = columns[target], _joint(theme, backward)
            whole = math.hypot(*(part or 0 for part in size))
            style = style if math.isfinite(whole) else styles.tainted(theme, style)
            board.shape((x, y), 2 * _RADIUS, 2 * _RADIUS, style)
            write(size, x + _RADIUS + 3, y - 3, centred=False)
            fork = (columns[target - level.span], y - _ROW * 0.62)
            connect(fork, (x - _RADIUS, y - _RADIUS / 2), wire)
            if backward and whole:
                connect((x, y + _RADIUS), (x, y + _ROW * 0.55), styles.gradient_wire(theme, whole))
