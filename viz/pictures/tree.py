"""The tree of an `associative_scan`: which elements each level combines, and the way back."""

from ...tracer.recording import NONE, Recording
from . import heading, styles
from .diagram import Style
from .faults import Faults
from .heading import Heading
from .layout import Point
from .legend import Entry, paint_legend
from .levels import Level, levels_of, scanned_length
from .markup import Text
from .plan import Picture
from .sheet import MARGIN, Sheet
from .theme import Theme

_MOST_ELEMENTS = 32
_LABELS = 150
_ROW = 54
_RADIUS = 9


def tree(
    recording: Recording, picture: Picture, title: Heading, faults: Faults, theme: Theme
) -> Sheet:
    length = scanned_length(recording, picture.scope)
    levels = levels_of(length)
    shown = min(length, _MOST_ELEMENTS)
    pitch = 44 if shown <= 12 else 24
    rows = recording.iterations(picture.scope).tolist()
    faulty = {recording.scope(row).index for row in rows if row in faults}
    sheet = Sheet(theme)
    top = heading.HEIGHT + 44
    for index, level in enumerate(levels):
        y = top + _ROW * (index + 1)
        color, mark = (theme.fault.line, " ✗") if index in faulty else (theme.text, "")
        sheet.text(Text(f"iteration {index}{mark}", color, 11, bold=True), (MARGIN, y - 7))
        pairs = f"{len(level.targets):,} {'pair' if len(level.targets) == 1 else 'pairs'}"
        sheet.text(Text(f"{level.direction}, {pairs}", theme.muted, 10), (MARGIN, y + 8))

    left = _LABELS
    entries = [Entry("combine two elements", _joint(theme, False))]
    for backward in (False, True)[: 1 + (picture.pass_ != NONE)]:
        name = "backward ↑" if backward else "forward ↓"
        sheet.text(Text(name, theme.text, 13, bold=True), (left - 8, heading.HEIGHT + 8))
        _paint_network(sheet, levels, [left + pitch * i for i in range(shown)], top, backward)
        left += pitch * shown + 36
        entries.append(Entry("gradient" if backward else "value", _wire(theme, backward), True))
    if picture.pass_ != NONE:
        entries.insert(1, Entry("split a gradient between them", _joint(theme, True)))
    paint_legend(sheet, entries, (left - pitch / 2, heading.HEIGHT))

    work = sum(len(level.targets) for level in levels)
    remark = f"{length:,} elements, in scan order, take {work:,} pairs in {len(levels)} levels."
    if shown < length:
        remark += f" The first {shown} are drawn."
    title._replace(remark=f"{remark}  {title.remark}").paint(sheet)
    return sheet


def _joint(theme: Theme, backward: bool) -> Style:
    return {**styles.operator(theme, backward), "shape": "circle" if backward else "square"}


def _wire(theme: Theme, backward: bool) -> Style:
    return styles.gradient_wire(theme, 0.1) if backward else styles.value_wire(theme)


def _paint_network(
    sheet: Sheet, levels: list[Level], columns: list[int], top: float, backward: bool
) -> None:
    def connect(above: Point, below: Point, style: Style) -> None:
        start, end = (below, above) if backward else (above, below)
        sheet.arrow(start, end, style)

    theme, wire = sheet.theme, _wire(sheet.theme, backward)
    bottom = top + _ROW * (len(levels) + 0.7)
    for element, x in enumerate(columns):
        sheet.text(Text(str(element), theme.text, 10), (x, top - 6), "center")
        connect((x, top + 4), (x, bottom), {**wire, "penwidth": "0.7"})
        if len(columns) <= 12:
            words = f"0–{element}" if element else "0"
            sheet.text(Text(words, theme.muted, 10), (x, bottom + 10), "center")
    for index, level in enumerate(levels):
        y = top + _ROW * (index + 1)
        for target in range(level.targets.start, len(columns), level.targets.step):
            sheet.shape((columns[target], y), 2 * _RADIUS, 2 * _RADIUS, _joint(theme, backward))
            fork = (columns[target - level.span], y - _ROW * 0.62)
            connect(fork, (columns[target] - _RADIUS, y - _RADIUS / 2), wire)
