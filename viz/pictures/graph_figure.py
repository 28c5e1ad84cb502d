"""A picture of a graph: one diagram, or a forward and its backward side by side."""

from dataclasses import dataclass, field
from typing import NamedTuple

from graphviz import Digraph

from ...tracer.recording import NONE
from ..graph import Drawing
from . import heading, styles
from .cards import diagram_of, node_id, tag_card
from .diagram import Card, Diagram, new_graph
from .excerpt import Line, paint_excerpt
from .heading import Heading
from .layout import Layouts, Point, Rectangle
from .legend import Entry, legend_rows, paint_legend
from .markup import Text, cell, table
from .sheet import MARGIN, Sheet
from .theme import Theme

_PADDING = 14
_TITLE = 28
_GAP = 44
_MOST_WIRED = 10
"""With more residuals than this their wires would hide the graphs, so readers name them."""


class Block(NamedTuple):
    diagram: Diagram
    title: str = ""


class Residual(NamedTuple):
    card: Card
    maker: str
    """A card of `f`, or empty if it came from outside."""
    readers: list[str]


@dataclass
class GraphFigure:
    heading: Heading
    legend: list[Entry]
    theme: Theme
    blocks: list[Block]
    residuals: list[Residual] = field(default_factory=list)
    code: list[Line] = field(default_factory=list)

    def loose(self) -> str:
        """DOT with no positions: it needs no Graphviz to write, and can be edited."""
        lines = self.heading.lines(self.theme, 600)
        title = table([cell(line, 1, line.height, "left") for line in lines])
        graph = new_graph(bgcolor=self.theme.paper, label=f"<{title}>", labelloc="t", labeljust="l")
        for index, block in enumerate(self.blocks):
            label = f"<{self._title(block.title).markup()}>"
            style = {"label": label, **styles.frame(self.theme.forward.line)}
            part = Digraph(f"cluster_{index}", graph_attr=style) if block.title else graph
            block.diagram.write(part)
            if block.title:
                graph.subgraph(part)
        for card, maker, readers in self.residuals:
            graph.node(card.id, **card.attributes())
            for ends in [(maker, card.id)] * bool(maker) + [(card.id, r) for r in readers]:
                graph.edge(*ends, constraint="false", **styles.saved_wire(self.theme))
        legend = table(legend_rows(self.legend, self.theme))
        graph.node("legend", f"<{legend}>", shape="none")
        return graph.source

    def sheet(self, layouts: Layouts) -> Sheet:
        sheet = Sheet(self.theme)
        placed = [layouts.of(block.diagram) for block in self.blocks]
        column = sum(residual.card.height + 8 for residual in self.residuals)
        height = max(column, *(layout.height for layout in placed))
        cards: dict[str, tuple[Card, Point]] = {}
        left = between = float(MARGIN)
        for index, (block, layout) in enumerate(zip(self.blocks, placed, strict=True)):
            if index == 1 and self.residuals:
                between, left = left, left + self._column_width() + _GAP
            corner, width = (left, float(heading.HEIGHT)), layout.width
            if block.title:
                title = self._title(block.title)
                width = max(width, title.width) + 2 * _PADDING
                area = Rectangle(*corner, width, height + _TITLE + _PADDING)
                ink = self.theme.gradient if block.diagram.upward else self.theme.forward
                sheet.frame(area, styles.frame(ink.line), title)
                spare = (width - layout.width, height - layout.height)
                corner = (left + spare[0] / 2, heading.HEIGHT + _TITLE + spare[1] / 2)
            sheet.diagram(block.diagram, layout, corner)
            for card in block.diagram.cards:
                x, y = layout.centres[card.id]
                cards[card.id] = card, (corner[0] + x, corner[1] + y)
            left += width + (_GAP if self.residuals or not block.title else _GAP / 2)
        if self.residuals:
            self._paint_residuals(sheet, cards, between, height)
        top = paint_excerpt(sheet, self.code, (left, heading.HEIGHT))
        paint_legend(sheet, self.legend, (left, top))
        self.heading.paint(sheet)
        return sheet

    def _title(self, words: str) -> Text:
        return Text(words, self.theme.text, 13, bold=True)

    def _column_width(self) -> float:
        return max(70, *(residual.card.width for residual in self.residuals))

    def _paint_residuals(
        self, sheet: Sheet, cards: dict[str, tuple[Card, Point]], left: float, height: float
    ) -> None:
        """Each stands as level with its maker and its readers as the others allow."""
        x, top = left + self._column_width() / 2, heading.HEIGHT + _TITLE
        sheet.text(self._title("residuals"), (x, heading.HEIGHT + 13), "center")

        def level(residual: Residual) -> float:
            ends = [cards[end][1][1] for end in (residual.maker, *residual.readers) if end]
            return sum(ends) / len(ends) if ends else top

        needed = sum(residual.card.height + 8 for residual in self.residuals)
        free = float(top)
        wire = styles.saved_wire(self.theme)
        for residual in sorted(self.residuals, key=level):
            card = residual.card
            y = min(max(level(residual) - card.height / 2, free), top + height - needed)
            free, needed = y + card.height + 8, needed - card.height - 8
            y += card.height / 2
            sheet.card(card, (x, y))
            if residual.maker:
                maker, (at_x, at_y) = cards[residual.maker]
                sheet.swoop((at_x + maker.width / 2, at_y), (x - card.width / 2, y), wire)
            for reader, (at_x, at_y) in map(cards.__getitem__, residual.readers):
                sheet.swoop((x + card.width / 2, y), (at_x - reader.width / 2, at_y), wire)


def arrange(drawing: Drawing, view: str, theme: Theme) -> tuple[list[Block], list[Residual]]:
    if drawing.structure.view != "joint":
        return [Block(diagram_of(drawing, theme))], []
    forward = diagram_of(drawing, theme, backward=False)
    if view != "f-df":
        reverse = diagram_of(drawing, theme, backward=True)
        return [Block(forward, "forward ↓"), Block(reverse, "reverse block ↑")], []
    residuals = _residuals(drawing, theme)
    wired = len(residuals) <= _MOST_WIRED
    df = diagram_of(drawing, theme, True, shows_tag=lambda tag: not (wired and tag.saved))
    if not wired:
        residuals = [Residual(residual.card, "", []) for residual in residuals]
    return [Block(forward, "f ↓"), Block(df, "df ↑")], residuals


def _residuals(drawing: Drawing, theme: Theme) -> list[Residual]:
    """The forward values that the backward reads, each once."""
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
