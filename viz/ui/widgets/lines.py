"""A line of text in several inks. It is never parsed as markup, so users' text stays text."""

import textwrap
from functools import lru_cache
from itertools import groupby

from rich.cells import cell_len, chop_cells, set_cell_size

from ...text.words import plain

Span = tuple[str, str]
"""Some text, and the names of its inks (see `theme.py`)."""
Line = tuple[Span, ...]


def width_of(line: Line) -> int:
    return sum(cell_len(plain(text)) for text, _ in line)


def fit(text: str, width: int) -> str:
    """Exactly `width` cells: padded, or cut with an ellipsis."""
    text = plain(text)
    if cell_len(text) > width > 0:
        return set_cell_size(text, width - 1) + "…"
    return set_cell_size(text, max(width, 0))


def fit_name(name: str, width: int) -> str:
    """As `fit`, but cut near the start: the ends of two paths differ more than their starts."""
    is_long = len(name) > width > 4
    return fit(f"{name[:2]}…{name[3 - width :]}" if is_long else name, width)


@lru_cache(maxsize=2048)
def fit_line(line: Line, width: int) -> Line:
    spans = []
    for index, (text, ink) in enumerate(line):
        cells = cell_len(plain(text))
        if cells > width or (cells == width and width_of(line[index + 1 :])):
            return (*spans, (fit(text + " ", width), ink))
        spans.append((text, ink))
        width -= cells
    return (*spans, (" " * width, ""))


@lru_cache(maxsize=2048)
def folded(line: Line, width: int) -> list[Line]:
    """Breaks after a space where there is one in the second half of a row."""
    rows: list[list[Span]] = [[]]
    room = width
    for text, ink in line:
        for character in plain(text):
            if cell_len(character) > room:
                row = rows.pop()
                spaces = [x + 1 for x in range(len(row) // 2, len(row)) if row[x][0] == " "]
                end = spaces[-1] if spaces else len(row)
                rows += [row[:end], row[end:]]
                room = width - width_of(tuple(rows[-1]))
            rows[-1].append((character, ink))
            room -= cell_len(character)
    return list(map(merged, rows))


def merged(spans: list[Span]) -> Line:
    runs = groupby(spans, key=lambda span: span[1])
    return tuple(("".join(text for text, _ in run), ink) for ink, run in runs)


@lru_cache(maxsize=2048)
def justify(left: Line, right: Line, width: int) -> Line:
    """One part at each edge. The left one gives way."""
    return (*fit_line(left, max(width - width_of(right), 0)), *right)


@lru_cache(maxsize=2048)
def inked(line: Line, ink: str) -> Line:
    return tuple((text, f"{own} {ink}") for text, own in line)


def wrap(text: str, width: int, ink: str = "", lead: Span = ("", "")) -> list[Line]:
    """A paragraph that hangs from `lead`."""
    indent = cell_len(lead[0])
    room = max(width - indent, 8)
    rows = [row for part in text.split("\n") for row in textwrap.wrap(part, room) or [""]]
    return [((" " * indent, "") if i else lead, (row, ink)) for i, row in enumerate(rows)]


def wrap_code(text: str, width: int, ink: str = "") -> list[Line]:
    """Indented, with its own spacing kept."""
    rows = [row for part in text.split("\n") for row in chop_cells(plain(part), max(width - 3, 8))]
    return [((f"   {row}", ink),) for row in rows]
