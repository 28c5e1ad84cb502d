"""The column between `f` and `df`: the forward values that the backward reads."""

from collections import Counter
from typing import NamedTuple

from ...tracer.recording import NONE
from ..graph import Drawing
from . import styles
from .cards import node_id, tag_card
from .diagram import Card
from .layout import Point, Rectangle
from .sheet import Sheet
from .theme import Theme

_SPACING = 8
_CLEARANCE = 12
_CORNER = 14


class Residual(NamedTuple):
    card: Card
    maker: str
    """A card of `f`, or empty if it came from outside."""
    readers: list[str]


def residuals_of(drawing: Drawing, theme: Theme) -> list[Residual]:
    nodes = drawing.structure.nodes
    found: dict[int, Residual] = {}
    for index, (node, marks) in enumerate(zip(nodes, drawing.marks, strict=True)):
        for tag, quantity in zip(node.tags, marks.tags, strict=True):
            if not (node.backward and tag.saved):
                continue
            if quantity.value not in found:
                is_made = tag.source != NONE and not nodes[tag.source].backward
                card = tag_card(f"r{len(found)}", tag, quantity, theme)
                found[quantity.value] = Residual(card, node_id(tag.source) if is_made else "", [])
            if node_id(index) not in found[quantity.value].readers:
                found[quantity.value].readers.append(node_id(index))
    return list(found.values())


def column_height(residuals: list[Residual]) -> int:
    return sum(residual.card.height + _SPACING for residual in residuals)


def paint_residuals(
    sheet: Sheet,
    residuals: list[Residual],
    gap: Rectangle,
    f: dict[str, Rectangle],
    df: dict[str, Rectangle],
) -> None:
    """Each stands as level with its maker and its readers as the others allow."""

    def level(residual: Residual) -> float:
        ends = [df[reader] for reader in residual.readers]
        ends += [f[residual.maker]] if residual.maker else []
        return sum(end.top for end in ends) / len(ends) if ends else gap.top

    x, free, needed = gap.left + gap.width / 2, gap.top, column_height(residuals)
    wire = styles.saved_wire(sheet.theme)
    arrived: Counter[str] = Counter()
    for residual in sorted(residuals, key=level):
        card = residual.card
        top = min(max(level(residual), free), gap.top + gap.height - needed)
        free, needed = top + card.height + _SPACING, needed - card.height - _SPACING
        y = top + card.height / 2
        sheet.card(card, (x, y))
        if residual.maker:
            way = _way_out(f[residual.maker], f)
            tip = (x - card.width / 2, y)
            sheet.curve([*way, (gap.left, way[-1][1]), (tip[0] - 8, y), tip], wire)
        for reader in residual.readers:
            way = _way_in(df[reader], df, arrived[reader])
            arrived[reader] += 1
            sheet.curve([(x + card.width / 2, y), (gap.left + gap.width, way[0][1]), *way], wire)


def _row(card: Rectangle, cards: dict[str, Rectangle]) -> list[Rectangle]:
    middle = card.top + card.height / 2
    return [other for other in cards.values() if 0 <= middle - other.top <= other.height]


def _way_out(card: Rectangle, cards: dict[str, Rectangle]) -> list[Point]:
    """To the right. A wire behind another card would seem to start there, so it passes below."""
    right, row = card.left + card.width, _row(card, cards)
    start = (right, card.top + card.height / 2)
    if not any(other.left > card.left for other in row):
        return [start]
    return [start, (right + _CORNER, max(other.top + other.height for other in row) + _CLEARANCE)]


def _way_in(card: Rectangle, cards: dict[str, Rectangle], earlier: int) -> list[Point]:
    """From the left; or from above, over the cards in between. `earlier` wires have come before."""
    row, shift = _row(card, cards), min(earlier, 2)
    if not any(other.left < card.left for other in row):
        y = card.top + card.height * (0.35 + 0.2 * shift)
        return [(card.left - 8, y), (card.left, y)]
    y = min(other.top for other in row) - _CLEARANCE - 4 * (2 - shift)
    x = card.left + _CORNER + 8 * (2 - shift)
    return [(x - _CORNER, y), (x, card.top)]
