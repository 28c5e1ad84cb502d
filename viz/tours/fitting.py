"""Fits a written tour to a recording: places become steps, and placeholders numbers."""

import os
import re

from ...tracer import query
from ...tracer.plain import plain
from ...tracer.recording import Recording
from ..errors import TourError
from .locating import named, step_at
from .numbers import number_at
from .tour import Stop, Tour
from .written import ASPECTS, PLACEHOLDER, Locator, WrittenStop, read_tour


def load_tour(path: str | os.PathLike[str], recording: Recording) -> Tour:
    written = read_tour(path)
    stops = []
    for number, stop in enumerate(written.stops, 1):
        try:
            stops.append(_fitted(recording, stop, written.numbers))
        except TourError as error:
            raise TourError(f"{path}: stop {number}: {error}") from None
    return Tour(plain(written.title), tuple(stops))


def _fitted(recording: Recording, stop: WrittenStop, numbers: dict[str, Locator]) -> Stop:
    def replacement(match: re.Match[str]) -> str:
        name, aspect = match.groups()
        if name is None:
            return match[0][0]
        try:
            if not name:
                raise TourError("it names nothing; write {{ and }} for braces")
            return number_at(
                recording, numbers.get(name) or _variable(recording, name, stop), aspect
            )
        except TourError as error:
            raise TourError(f"{match[0]}: {error}") from None

    def filled(text: str) -> str:
        return plain(PLACEHOLDER.sub(replacement, text))

    return Stop(
        step_at(recording, stop.at),
        filled(stop.text),
        stop.view,
        stop.pane,
        filled(stop.question),
        filled(stop.answer),
        None if stop.answer_at is None else step_at(recording, stop.answer_at),
    )


def _variable(recording: Recording, name: str, stop: WrittenStop) -> Locator:
    """A name that `[numbers]` lacks is sought in the stop's iteration, unless it has one value."""
    own, later = named(recording, query.Wanted(name))
    if not (own or later) and query.resolve(recording, name.rpartition(".")[0]):
        raise TourError(f"nothing has that name; after the dot comes {', '.join(ASPECTS)}")
    is_unique = len({sighting.value for sighting in own or later}) == 1
    return Locator(name=name, iteration=() if is_unique else stop.at.iteration, pass_=stop.at.pass_)
