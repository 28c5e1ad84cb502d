"""Composes each planned picture, as DOT."""

from ...tracer.recording import NONE, Recording
from ..graph import Opened, View, draw, passes_through
from .excerpt import lines_of
from .faults import Faults
from .graph_figure import GraphFigure, arrange
from .heading import heading_of
from .layout import Layouts
from .legend import entries_for
from .overview import overview
from .plan import Picture
from .sheet import Sheet
from .theme import Theme
from .timeline import carry_series
from .tree import tree

Figure = GraphFigure | Sheet
_DRAWN_AS: dict[str, View] = {"forward": "forward", "backward": "backward"}


def figure_of(
    recording: Recording, picture: Picture, faults: Faults, theme: Theme, depth: int | None = None
) -> Figure:
    findings = faults.within(picture.scope, picture.pass_)
    if picture.view == "forward":
        findings = [finding for finding in findings if finding.phase == "forward"]
    if picture.view == "tree":
        title = heading_of(recording, picture, findings)
        return tree(recording, picture, title, faults, theme)
    if picture.view == "overview" and _has_chart(recording, picture):
        title = heading_of(recording, picture, faults.within(picture.scope))
        return overview(recording, picture.scope, title, faults, theme)

    view = _DRAWN_AS.get(picture.view, "joint") if picture.pass_ != NONE else "forward"
    if picture.view == "overview":
        depth = 0
    # A rolled loop shows the iteration in which the finding lies.
    step = findings[0].step if findings else NONE
    drawing = draw(
        recording, picture.scope, view, pass_=picture.pass_, opened=Opened(depth), step=step
    )
    return GraphFigure(
        heading_of(recording, picture, findings, drawing.notes),
        entries_for(drawing, theme),
        theme,
        *arrange(drawing, picture.view, theme),
        code=lines_of(recording, drawing),
    )


def placed(figure: Figure, layouts: Layouts, bitmap: bool = False) -> str:
    """DOT in which everything has its position."""
    return (figure if isinstance(figure, Sheet) else figure.sheet(layouts)).source(bitmap)


def loose(figure: Figure) -> str:
    """DOT that is written without running Graphviz."""
    return figure.source() if isinstance(figure, Sheet) else figure.loose()


def _has_chart(recording: Recording, picture: Picture) -> bool:
    """The carries' gradients are those of the first pass, so a later one is drawn as a graph."""
    is_first = passes_through(recording, picture.scope)[:1] == [picture.pass_]
    return is_first and bool(carry_series(recording, picture.scope))
