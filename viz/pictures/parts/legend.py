"""What the shapes and wires of a picture mean."""

from typing import NamedTuple

from ...graph import Drawing, NodeKind
from ..graphviz.diagram import Style
from ..graphviz.layout import Point
from ..graphviz.markup import Text
from ..graphviz.sheet import Sheet
from ..theme import Theme
from . import styles

_ROW = 19
_SAMPLE = 30


class Entry(NamedTuple):
    words: str
    style: Style
    is_wire: bool = False


def gradient_entries(theme: Theme) -> list[Entry]:
    return [
        Entry("gradient of 100", styles.gradient_wire(theme, 100), True),
        Entry("gradient of 1", styles.gradient_wire(theme, 1), True),
        Entry("gradient of 0.01", styles.gradient_wire(theme, 0.01), True),
        Entry("gradient of 0", styles.gradient_wire(theme, 0), True),
    ]


def fault_entry(theme: Theme) -> Entry:
    return Entry("✗ carries a NaN or inf", styles.fault_wire(theme), True)


def entries_for(drawing: Drawing, theme: Theme, measured: bool = True) -> list[Entry]:
    """They depend on the structure alone, so the legend too stays still between iterations."""
    nodes, edges = drawing.structure.nodes, drawing.structure.edges
    forward = drawing.structure.view != "backward"
    backward = drawing.structure.view != "forward"
    saved = any(
        c.saved for node in nodes for c in (*(tag.caption for tag in node.tags), *node.outlets)
    )
    untaken = any(node.kind == NodeKind.UNTAKEN for node in nodes)
    culprit = styles.culprit(theme, styles.operator(theme, backward))
    entries = [
        (forward, Entry("operator, and its result", styles.operator(theme, False))),
        (backward, Entry("∇op · x: backward of x = op", styles.operator(theme, True))),
        (True, Entry("input or output", styles.operand(theme, not forward))),
        (saved and backward, Entry("saved by the forward", styles.saved(theme))),
        (untaken, Entry("branch not taken", styles.absent(theme))),
        (measured, Entry("a NaN, inf or error starts here", culprit)),
        (forward, Entry("value", styles.value_wire(theme), True)),
        (any(edge.cut for edge in edges), Entry("detached", styles.cut_wire(theme), True)),
        *((backward and measured, entry) for entry in gradient_entries(theme)),
        (measured, fault_entry(theme)),
    ]
    return [entry for applies, entry in entries if applies]


def paint_legend(sheet: Sheet, entries: list[Entry], corner: Point) -> None:
    left, top = corner
    sheet.text(Text("Legend", sheet.theme.text, 11, bold=True), (left, top + 7))
    for row, entry in enumerate(entries):
        y = top + 28 + row * _ROW
        if entry.is_wire:
            sheet.arrow((left, y), (left + _SAMPLE, y), entry.style)
        else:
            is_regular = entry.style.get("shape", "note") != "note"
            size = (10, 10) if is_regular else (_SAMPLE, 13)
            sheet.shape((left + _SAMPLE / 2, y), *size, entry.style)
        sheet.text(Text(entry.words, sheet.theme.muted, 10), (left + _SAMPLE + 10, y))


def legend_rows(entries: list[Entry], theme: Theme) -> list[str]:
    """The legend as rows of one label, for DOT that is yet to be laid out."""
    rows = []
    for entry in entries:
        style = entry.style
        if entry.is_wire:
            thick = float(style["penwidth"])
            sign = {"dotted": "···", "dashed": "– –"}.get(style.get("style", ""), "——")
            sample = f"<td>{Text(sign, style['color'], 6 + 2 * thick, bold=True).markup()}</td>"
        else:
            colors = f'color="{style["color"]}" bgcolor="{style["fillcolor"]}"'
            sample = f'<td border="1" width="{_SAMPLE}" {colors}></td>'
        words = Text(f" {entry.words}", theme.muted, 10).markup()
        rows.append(f'{sample}<td align="left" height="{_ROW}">{words}</td>')
    return rows
