"""The lines of the user's code that a picture is about."""

import textwrap
from typing import NamedTuple

from ...graph import Drawing, NodeKind
from ..disclosure.policy import Disclosure
from ..graphviz.artboard import Artboard
from ..graphviz.markup import Text
from ..graphviz.placement import Point

_MOST_LINES = 16
_MOST_COLUMNS = 60
_ROW = 15


class CodeLine(NamedTuple):
    file: str
    """Its short name."""
    number: int
    code: str
    faulty: bool


def lines_of(shown: Disclosure, drawing: Drawing) -> list[CodeLine]:
    """In the order of the source."""
    recording = shown.recording
    faulty: dict[tuple[str, int], bool] = {}
    for node, marks in zip(drawing.structure.nodes, drawing.marks, strict=True):
        if node.kind in (NodeKind.INPUT, NodeKind.OUTPUT) or not 0 <= marks.first < len(recording):
            continue
        sites = recording.stack(marks.first)
        if site := next((site for site in sites if site.line == node.line), None):
            is_culprit = bool(marks.born or marks.failed) and not node.open
            faulty[site.file, site.line] = faulty.get((site.file, site.line)) or is_culprit
    return [
        CodeLine(shown.file_name(file), number, shown.lines(file)[number], is_faulty)
        for (file, number), is_faulty in sorted(faulty.items())
        if number in shown.lines(file)
    ]


def paint_excerpt(board: Artboard, lines: list[CodeLine], corner: Point) -> float:
    """Returns the top of the free space below it."""
    theme, (left, top) = board.theme, corner
    shown = lines[:_MOST_LINES]
    for file in dict.fromkeys(line.file for line in shown):
        own = [line for line in shown if line.file == file]
        codes = [line.code.expandtabs(4) for line in own]
        board.text(Text(file, theme.text, 11, bold=True), (left, top + 7))
        top += 26
        for line, code in zip(own, textwrap.dedent("\n".join(codes)).split("\n"), strict=False):
            code = code if len(code) <= _MOST_COLUMNS else code[: _MOST_COLUMNS - 1] + "…"
            ink, faint = (theme.fault.line,) * 2 if line.faulty else (theme.text, theme.muted)
            board.text(Text(str(line.number), faint, 10, line.faulty), (left + 22, top), "right")
            board.text(Text(code, ink, 10, line.faulty, code=True), (left + 32, top))
            top += _ROW
        top += 8
    if len(lines) > len(shown):
        more = Text(f"and {len(lines) - len(shown)} more", theme.muted, 10)
        board.text(more, (left + 32, top - 8))
        top += _ROW
    return top
