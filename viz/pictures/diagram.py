"""What is to be laid out: cards joined by wires, inside frames. It knows nothing of recordings."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from graphviz import Digraph

from .markup import Text, cell, table

Style = dict[str, str]
_PADDING = 4
_MARGIN = 8


class Column(NamedTuple):
    """The lines about one value that leaves a card."""

    lines: tuple[Text, ...]
    width: int


class Card(NamedTuple):
    """Its size comes from widths that the caller reserves, so that numbers cannot change it."""

    id: str
    style: Style
    head: Column
    outlets: tuple[Column, ...] = ()
    frame: str = ""

    @property
    def width(self) -> int:
        outlets = sum(outlet.width + _MARGIN for outlet in self.outlets)
        return max(self.head.width + _MARGIN, outlets) + _MARGIN

    @property
    def height(self) -> int:
        outlets = max((_height(outlet) for outlet in self.outlets), default=0)
        return _height(self.head) + outlets + 2 * _PADDING

    def attributes(self, upward: bool = False, blank: bool = False) -> Style:
        """Outlets are on the side where the wires leave. A blank card has only its geometry."""
        count = len(self.outlets)
        span = f' colspan="{max(count, 1)}"'

        def lines(column: Column, width: float, more: str) -> str:
            rows = [cell(None if blank else line, width, line.height) for line in column.lines]
            return f"<td{more}>{table(rows)}</td>"

        rows = [lines(self.head, self.width, span)]
        if count:
            spare = (self.width - sum(outlet.width for outlet in self.outlets)) // count
            rows.append(
                "".join(
                    lines(outlet, outlet.width + spare, f' port="o{index}"')
                    for index, outlet in enumerate(self.outlets)
                )
            )
        edge = cell(None, 1, _PADDING, more=span)
        label = table([edge, *(reversed(rows) if upward else rows), edge])
        style = {"shape": self.style.get("shape", "box")} if blank else self.style
        return {**box(self.width, self.height), **style, "label": f"<{label}>"}


def _height(column: Column) -> int:
    return sum(line.height for line in column.lines)


def box(width: float, height: float) -> Style:
    inches = {"width": f"{width / 72:.4f}", "height": f"{height / 72:.4f}"}
    return {"shape": "box", "fixedsize": "true", "margin": "0", "label": "", **inches}


class Wire(NamedTuple):
    source: str
    target: str
    style: Style
    outlet: int | None = None
    """Which of several outlets it leaves from."""
    weight: int = 1


class Frame(NamedTuple):
    id: str
    title: Text
    width: int
    """Reserved for the title."""
    style: Style
    parent: str = ""


@dataclass
class Diagram:
    upward: bool = False
    """The wires run up the page, as those of a reverse block do beside its forward."""
    cards: list[Card] = field(default_factory=list)
    wires: list[Wire] = field(default_factory=list)
    frames: list[Frame] = field(default_factory=list)
    """A parent comes before its children."""

    def write(self, graph: Digraph, blank: bool = False) -> None:
        """Adds it to a graph for `dot` to lay out. Blank, it is the same in every iteration."""
        clusters = {"": graph}
        for frame in self.frames:
            title = cell(None if blank else frame.title, frame.width, frame.title.height, "left")
            style = {} if blank else frame.style
            attributes = {"label": f"<{table([title])}>", "labeljust": "l", "margin": "10", **style}
            clusters[frame.id] = Digraph(f"cluster_{frame.id}", graph_attr=attributes)
        for card in self.cards:
            clusters[card.frame].node(card.id, **card.attributes(self.upward, blank))
        for frame in reversed(self.frames):
            clusters[frame.parent].subgraph(clusters[frame.id])
        for index, wire in enumerate(self.wires):
            self._write_wire(graph, wire, {"id": f"w{index}"} if blank else wire.style)

    def _write_wire(self, graph: Digraph, wire: Wire, style: Style) -> None:
        side = "n" if self.upward else "s"
        source = wire.source if wire.outlet is None else f"{wire.source}:o{wire.outlet}:{side}"
        ends: Sequence[str] = (wire.target, source) if self.upward else (source, wire.target)
        direction = "back" if self.upward else "forward"
        graph.edge(*ends, dir=direction, weight=str(wire.weight), **style)


def new_graph(**attributes: str) -> Digraph:
    spacing = {"nodesep": "0.22", "ranksep": "0.34"}
    return Digraph(
        "gradwalk", graph_attr={**spacing, **attributes}, edge_attr={"arrowsize": "0.65"}
    )
