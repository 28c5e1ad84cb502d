"""Reads the numbers of a tour's text out of the recording."""

from collections.abc import Sequence

from ...tracer import query
from ...tracer.recording import Recording
from ...tracer.store import NONE, Role
from ..errors import TourError
from ..text.words import byte_size, number
from .locating import backward_at, is_chosen_pass, locate, loop_at
from .written import Locator

_MOST_LISTED = 8


def number_at(recording: Recording, place: Locator, aspect: str | None) -> str:
    if aspect in ("iterations", "residual_bytes"):
        return _of_loop(recording, place, aspect)
    if aspect == "backward_steps":
        row = recording.scope(backward_at(recording, locate(recording, place).step, place))
        return str(row.stop - row.first)
    if place.carry:
        return _carry(recording, place, bool(aspect))
    if place.loop:
        raise TourError("a loop has no value: ask for .iterations or .residual_bytes")
    if place.operand is not None:
        return _written(recording, _operand(recording, place, place.operand, bool(aspect)))
    step, value = locate(recording, place)
    if value == NONE:
        raise TourError(f"the step at {place} makes no tensor")
    if not aspect:
        return _written(recording, [value])
    for pass_, whole in query.gradients(recording, value).items():
        # A weight that no update changed has the gradients of earlier iterations too.
        if whole.step >= step and is_chosen_pass(recording, pass_, place):
            return _written(recording, whole.parts)
    return "None"


def _of_loop(recording: Recording, place: Locator, aspect: str) -> str:
    if not place.loop:
        raise TourError(f".{aspect} needs a number with a `loop`")
    loop = loop_at(recording, place, place.iteration)
    if aspect == "iterations":
        return str(query.trip_count(recording, loop))
    call = recording.operator_call(loop)
    if call is None or call.differentiated_by != "core":
        raise TourError("only a loop that core differentiates has .residual_bytes")
    return byte_size(call.residual_bytes)


def _carry(recording: Recording, place: Locator, gradient: bool) -> str:
    *outer, iteration = place.iteration
    for carry in query.carries(recording, loop_at(recording, place, tuple(outer))):
        if carry.name == place.carry and -len(carry.values) <= iteration < len(carry.values):
            value = (carry.gradients if gradient else carry.values)[iteration]
            # A gradient that came in several shares is no one value, but has a norm.
            if gradient and value == NONE and (norm := carry.grad_norms[iteration]) is not None:
                return f"norm {number(norm)}"
            return _written(recording, [] if value == NONE else [value])
    raise TourError(f"no carry fits {place}")


def _operand(recording: Recording, place: Locator, operand: int, gradient: bool) -> list[int]:
    """A tensor argument, or the share of its gradient that this one step hands to it."""
    step = locate(recording, place).step
    inputs = query.operands(recording, step).inputs
    if not 0 <= operand < len(inputs):
        raise TourError(f"{recording.op(step)} has no tensor operand {operand}")
    if not gradient:
        return [inputs[operand]]
    ports = recording.ports(backward_at(recording, step, place), Role.HANDED)
    shares = [port.value for port in ports if port.primal == inputs[operand]]
    # In x * x, both shares belong to the same value.
    return shares[inputs[:operand].count(inputs[operand]) :][:1]


def _written(recording: Recording, parts: Sequence[int]) -> str:
    """A sum of values as a scalar, a short list, or else its norm. One of no values is `None`."""
    if not parts:
        return "None"
    is_short = 0 < recording.type(parts[0]).size <= _MOST_LISTED
    if (elements := query.sum_of(recording, parts) if is_short else None) is None:
        whole = recording.statistics(parts[0]) if len(parts) == 1 else None
        if (norm := whole.norm if whole else query.norm_of_sum(recording, parts)) is None:
            raise TourError("its value was not kept")
        return f"norm {number(norm)}"
    # Adding 0 turns -0 into 0.
    items = [
        str(x) if isinstance(x, int | complex) else number(x + 0) for x in elements.ravel().tolist()
    ]
    return items[0] if len(items) == 1 else f"[{', '.join(items)}]"
