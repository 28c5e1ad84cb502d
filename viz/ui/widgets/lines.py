"""A line of text in several inks. It is never parsed as markup, so users' text stays text."""

from functools import lru_cache
from itertools import groupby, zip_longest

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from ....tracer.plain import plain

Inked = tuple[str, str]
"""Some text, and the names of its inks (see `inks.py`)."""
Line = tuple[Inked, ...]

_CONSOLE = Console()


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
    """Wrapped at spaces. Rich is given the inks as its styles' names, and only hands them back."""
    text = Text.assemble(*((plain(part), ink or "text") for part, ink in line))
    rows = text.wrap(_CONSOLE, width)
    return [tuple((row.plain[a:b], str(ink)) for a, b, ink in row.spans) for row in rows]


def split(line: Line, at: int) -> tuple[Line, Line]:
    """The first `at` characters, and the rest."""
    for index, (text, ink) in enumerate(line):
        if at < len(text):
            return (*line[:index], (text[:at], ink)), ((text[at:], ink), *line[index + 1 :])
        at -= len(text)
    return line, ()


def beside(columns: list[list[Line]], width: int) -> list[Line]:
    """Side by side, each `width` cells wide."""
    rows = zip_longest(*columns, fillvalue=())
    return [tuple(span for line in row for span in fit_line(line, width)) for row in rows]


def merged(spans: list[Inked]) -> Line:
    runs = groupby(spans, key=lambda span: span[1])
    return tuple(("".join(text for text, _ in run), ink) for ink, run in runs)


@lru_cache(maxsize=2048)
def justify(left: Line, right: Line, width: int) -> Line:
    """One part at each edge. The left one gives way."""
    return (*fit_line(left, max(width - width_of(right), 0)), *right)


@lru_cache(maxsize=2048)
def inked(line: Line, ink: str) -> Line:
    return tuple((text, f"{own} {ink}") for text, own in line)


def wrap(text: str, width: int, ink: str = "", lead: Inked = ("", "")) -> list[Line]:
    """A paragraph that hangs from `lead`."""
    indent = cell_len(lead[0])
    room = max(width - indent, 8)
    rows = [row for part in text.split("\n") for row in folded(((part, ink),), room)]
    return [((" " * indent, "") if i else lead, *row) for i, row in enumerate(rows)]
