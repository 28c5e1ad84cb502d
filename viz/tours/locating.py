"""Finds the step, value, loop or backward that a tour means."""

from collections.abc import Iterator
from typing import NamedTuple

from ...tracer import query
from ...tracer.recording import Recording
from ...tracer.store import NONE, ScopeKind, ValueFlag
from ..errors import TourError
from .written import Locator


class Located(NamedTuple):
    step: int
    value: int
    """The one that was named, or else the step's first result; -1 if it has none."""


def step_at(recording: Recording, place: Locator) -> int:
    """A backward's last step is meant, where its result is there to see."""
    step = locate(recording, place).step
    if place.phase == "forward":
        return step
    return recording.scope(backward_at(recording, step, place)).stop - 1


def locate(recording: Recording, place: Locator) -> Located:
    for found in _fitting(recording, place):
        if place.phase == "forward" or query.backwards_of(recording, found.step):
            return found
    if place.name and not query.resolve(recording, place.name):
        nearest = ", ".join(query.nearest_names(recording, place.name))
        raise TourError(f"no step fits {place}" + (f"; nearest: {nearest}" if nearest else ""))
    raise TourError(f"no step fits {place}")


def named(recording: Recording, wanted: query.Wanted) -> list[list[query.Sighting]]:
    """The values that were made under a name, and then those that only came by it later, as the
    carry `h` does that enters an iteration before the body assigns to `h`."""
    meant, own, later = query.resolve(recording, wanted.name or ""), [], []
    for sighting in query.sightings(recording, wanted):
        is_own = meant and recording.value(sighting.value).name == meant[0]
        (own if is_own else later).append(sighting)
    return [own, later]


def backward_at(recording: Recording, step: int, place: Locator) -> int:
    for row in query.backwards_of(recording, step):
        if is_chosen_pass(recording, query.pass_of(recording, row), place):
            return row
    raise TourError(f"no backward ran for {place}")


def loop_at(recording: Recording, place: Locator, outer: tuple[int, ...]) -> int:
    for row in query.scopes_of_kind(recording, ScopeKind.LOOP).tolist():
        site = recording.scope(row).site
        if site and site.is_at(place.file, place.loop) and _lies_within(recording, row, outer):
            return row
    raise TourError(f"no loop fits {place}")


def is_chosen_pass(recording: Recording, pass_: int, place: Locator) -> bool:
    return place.pass_ in (None, recording.scope(pass_).index)


def _fitting(recording: Recording, place: Locator) -> Iterator[Located]:
    def fits(scope: int) -> bool:
        return _lies_within(recording, scope, place.iteration)

    wanted = query.Wanted(place.name, place.op, place.line, place.file)
    if not place.name:
        for step in query.steps_fitting(recording, wanted).tolist():
            if fits(recording.scope_of(step)):
                yield Located(step, next(iter(query.operands(recording, step).outputs), NONE))
        return
    for sightings in named(recording, wanted):
        for value, step, _ in (sighting for sighting in sightings if fits(sighting.scope)):
            # A leaf is sighted where it is read, but a tour means where it was assigned.
            made = recording.producer(value)
            is_assigned = made != NONE and not recording.is_flagged(value, ValueFlag.PARAMETER)
            yield Located(made if is_assigned and fits(recording.scope_of(made)) else step, value)


def _lies_within(recording: Recording, scope: int, iteration: tuple[int, ...]) -> bool:
    """A negative number counts from its loop's end."""
    path = recording.path(scope) if iteration else []
    rows = [row for row in path if recording.kind(row) == ScopeKind.ITERATION][-len(iteration) :]
    return len(rows) == len(iteration) and all(
        row.index == (number if number >= 0 else number + query.trip_count(recording, row.parent))
        for row, number in zip(map(recording.scope, rows), iteration, strict=True)
    )
