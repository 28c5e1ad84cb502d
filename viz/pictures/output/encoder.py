"""Turns figures into the contents of files. One that Graphviz cannot draw comes as DOT instead."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..choosing.catalogue import Picture
from ..figures.compose import Figure
from ..graphviz.artboard import Artboard
from ..graphviz.placement import Placer
from ..graphviz.renderer import Renderer, RenderError, TooSlow

_BATCH = 16


class Painted(NamedTuple):
    picture: Picture
    figure: Figure
    format: str
    content: bytes

    @property
    def svg(self) -> str:
        """Without the XML prologue, to stand inside a page."""
        return self.content[self.content.index(b"<svg") :].decode()


class FigureEncoder:
    def __init__(self, format: str, layout_seconds: float) -> None:
        self.problems: dict[str, tuple[str, str]] = {}
        """Why DOT came instead, and what to do about it: once for each of Graphviz's errors."""
        self._format, self._seconds = format, layout_seconds

    def paint(self, figures: Iterable[tuple[Picture, Figure]]) -> Iterator[Painted]:
        renderer = self._renderer()
        if renderer is None:
            yield from (_as_dot(*job) for job in figures)
            return
        placer = Placer(renderer)
        batch: dict[Picture, tuple[Figure, str]] = {}
        for picture, figure in figures:
            try:
                board = figure if isinstance(figure, Artboard) else figure.board(placer)
                batch[picture] = figure, board.source(bitmap=self._format == "png")
            except RenderError as error:
                yield self._given_up(picture, figure, error)
            if len(batch) == _BATCH:
                yield from self._together(renderer, batch)
                batch = {}
        if batch:
            yield from self._together(renderer, batch)

    def _renderer(self) -> Renderer | None:
        try:
            return None if self._format == "dot" else Renderer(self._format, self._seconds)
        except RenderError as error:
            advice = "install Graphviz (`apt install graphviz`, `brew install graphviz`)"
            self.problems[str(error)] = f"cannot draw {self._format} here ({error})", advice
            return None

    def _together(
        self, renderer: Renderer, batch: dict[Picture, tuple[Figure, str]]
    ) -> list[Painted]:
        figures, sources = zip(*batch.values(), strict=True)
        try:
            contents = renderer.paint(sources)
        except RenderError as error:
            return [self._given_up(*job, error) for job in zip(batch, figures, strict=True)]
        jobs = zip(batch, figures, contents, strict=True)
        return [Painted(picture, figure, self._format, data) for picture, figure, data in jobs]

    def _given_up(self, picture: Picture, figure: Figure, error: RenderError) -> Painted:
        advice = "draw less with --depth 0, --loop or --view"
        if isinstance(error, TooSlow):
            advice += ", or wait longer with --layout-seconds"
        self.problems.setdefault(str(error), (f"cannot draw {picture.path} ({error})", advice))
        return _as_dot(picture, figure)


def _as_dot(picture: Picture, figure: Figure) -> Painted:
    source = figure.source() if isinstance(figure, Artboard) else figure.loose()
    return Painted(picture, figure, "dot", source.encode())
