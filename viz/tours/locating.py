"""Finds the step, loop or backward that a tour means."""

from collections.abc import Callable

import numpy as np

from ...tracer.query import pass_of, short_op
from ...tracer.query.scanning import has_text
from ...tracer.recording import Recording
from ...tracer.store import Column, OperandFlag, ScopeKind, Site, StepFlag, decode_stack
from .written import Locator, TourError


def step_at(recording: Recording, place: Locator) -> int:
    """A backward's last step is meant, where its result is there to see."""
    step = forward_step(recording, place)
    if place.phase == "forward":
        return step
    return recording.scope(backward_of(recording, step, place)).stop - 1


def forward_step(recording: Recording, place: Locator) -> int:
    steps, operands = recording.tables.steps, recording.tables.operands
    fits = steps.flags & StepFlag.BACKWARD.value == 0
    if place.line or place.file:
        fits &= has_text(recording, steps.stack, _lies_on(place.file, place.line))
    if place.op:
        fits &= has_text(recording, steps.op, lambda op: place.op in (op, short_op(op)))
    if place.name:
        makes = operands.flags & OperandFlag.OUTPUT.value != 0
        makes &= is_named(recording, operands.value, place.name)
        fits &= np.isin(np.arange(len(steps)), operands.step[makes])
    if place.phase == "backward":
        fits &= np.isin(np.arange(len(steps)), recording.tables.scopes.origin)
    for step in np.flatnonzero(fits).tolist():
        if lies_within(recording, steps.scope[step], place.iteration):
            return step
    raise TourError(f"no step fits {describe(place)}")


def backward_of(recording: Recording, step: int, place: Locator) -> int:
    for row in recording.backward_scopes(step).tolist():
        if is_in_pass(recording, row, place):
            return row
    raise TourError(f"no backward ran for {describe(place)}")


def loop_at(recording: Recording, place: Locator, outer: tuple[int, ...]) -> int:
    scopes = recording.tables.scopes
    fits = (scopes.kind == ScopeKind.LOOP.value) & (scopes.original == np.arange(len(scopes)))
    for row in np.flatnonzero(fits).tolist():
        site = recording.scope(row).site
        if site and _is_at(site, place.file, place.loop) and lies_within(recording, row, outer):
            return row
    raise TourError(f"no loop fits {describe(place)}")


def is_named(recording: Recording, values: Column, name: str) -> Column:
    return has_text(recording, recording.tables.values.name[values], name.__eq__)


def is_in_pass(recording: Recording, row: int, place: Locator) -> bool:
    return place.pass_ in (None, recording.tables.scopes.index[pass_of(recording, row)])


def lies_within(recording: Recording, scope: int, iteration: tuple[int, ...]) -> bool:
    """A negative number counts from its loop's end."""
    rows = [recording.scope(row) for row in recording.path(scope)] if iteration else []
    rows = [row for row in rows if row.kind == ScopeKind.ITERATION][-len(iteration) :]
    return len(rows) == len(iteration) and all(
        number in (row.index, row.index - recording.scope(row.parent).index)
        for row, number in zip(rows, iteration, strict=True)
    )


def describe(place: Locator) -> str:
    given = {
        key.rstrip("_"): list(value) if isinstance(value, tuple) else value
        for key, value in place._asdict().items()
        if value != Locator._field_defaults[key]
    }
    return "{ " + ", ".join(f"{key} = {value!r}" for key, value in given.items()) + " }"


def _lies_on(file: str, line: int) -> Callable[[str], bool]:
    return lambda stack: any(_is_at(site, file, line) for site in decode_stack(stack))


def _is_at(site: Site, file: str, line: int) -> bool:
    return line in (0, site.line) and (not file or f"/{site.file}".endswith(f"/{file}"))
