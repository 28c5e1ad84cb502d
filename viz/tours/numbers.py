"""Reads the numbers of a tour's text out of the recording."""

import numpy as np

from ...tracer import query
from ...tracer.recording import Recording
from ...tracer.store import NONE, Role, ScopeKind
from ..text.words import byte_size, number
from .locating import backward_of, describe, forward_step, is_in_pass, is_named, loop_at
from .written import Locator, TourError

_MOST_LISTED = 8


def number_at(recording: Recording, place: Locator, aspect: str | None) -> str:
    if aspect in ("iterations", "residual_bytes"):
        return _of_loop(recording, place, aspect)
    if aspect == "backward_steps":
        row = recording.scope(backward_of(recording, forward_step(recording, place), place))
        return str(row.stop - row.first)
    if place.carry:
        return _written(recording, _carry(recording, place, bool(aspect)))
    if place.loop:
        raise TourError("a loop has no value: ask for .iterations or .residual_bytes")
    if place.operand is not None:
        return _written(recording, _operand(recording, place, place.operand, bool(aspect)))
    value = _result(recording, place)
    return _written(recording, _gradient(recording, value, place) if aspect else value)


def _of_loop(recording: Recording, place: Locator, aspect: str) -> str:
    if not place.loop:
        raise TourError(f".{aspect} needs a number with a `loop`")
    loop = loop_at(recording, place, place.iteration)
    if aspect == "iterations":
        return str(recording.scope(loop).index)
    call = recording.operator_call(loop)
    if call is None or call.differentiated_by != "core":
        raise TourError("only a loop that core differentiates has .residual_bytes")
    return byte_size(call.residual_bytes)


def _carry(recording: Recording, place: Locator, gradient: bool) -> int:
    *outer, iteration = place.iteration
    carries = query.carries(recording, loop_at(recording, place, tuple(outer)))
    for carry in carries:
        if carry.name == place.carry and -len(carry.values) <= iteration < len(carry.values):
            return (carry.gradients if gradient else carry.values)[iteration]
    raise TourError(f"no carry fits {describe(place)}")


def _operand(recording: Recording, place: Locator, operand: int, gradient: bool) -> int:
    """A tensor argument, or the share of its gradient that this one step hands to it."""
    step = recording.step(forward_step(recording, place))
    if not 0 <= operand < len(step.inputs):
        raise TourError(f"{step.op} has no tensor operand {operand}")
    value = step.inputs[operand].value
    if not gradient:
        return value
    ports = recording.ports(backward_of(recording, step.id, place), Role.HANDED)
    shares = [port.value for port in ports if port.primal == value]
    # In x * x, both shares belong to the same value.
    earlier = [other.value for other in step.inputs[:operand]].count(value)
    return shares[earlier] if earlier < len(shares) else NONE


def _result(recording: Recording, place: Locator) -> int:
    """What a step makes; or a value of that name that no recorded step made, as a parameter."""
    values = recording.tables.values
    if place.name and not (place.line or place.op):
        named = is_named(recording, np.arange(len(values)), place.name)
        if named.any() and (values.producer[named] == NONE).all():
            return int(named.argmax())
    outputs = [output.value for output in recording.step(forward_step(recording, place)).outputs]
    for value in outputs:
        if place.name in ("", recording.value(value).name):
            return value
    raise TourError(f"the step at {describe(place)} makes no tensor")


def _gradient(recording: Recording, value: int, place: Locator) -> int:
    kinds = recording.tables.scopes.kind
    for port in recording.gradients(value):
        is_whole = port.role == Role.RECEIVED and kinds[port.scope] != ScopeKind.ITERATION
        if is_whole and is_in_pass(recording, port.scope, place):
            return port.value
    return NONE


def _written(recording: Recording, value: int) -> str:
    """A scalar, a short list, or else the norm. A gradient that never came is `None`."""
    if value == NONE:
        return "None"
    row = recording.value(value)
    elements = recording.array(value) if 0 < row.type.size <= _MOST_LISTED else None
    if elements is None:
        if row.statistics is None:
            raise TourError("its value was not kept")
        return f"norm {number(row.statistics.norm)}"
    # Adding 0 turns -0 into 0.
    items = [
        str(x) if isinstance(x, int | complex) else number(x + 0) for x in elements.ravel().tolist()
    ]
    return items[0] if len(items) == 1 else f"[{', '.join(items)}]"
