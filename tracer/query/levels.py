"""The levels of an `associative_scan`: what each combines, takes and makes."""

from typing import Literal, NamedTuple

from ..store import Role, Store


class Level(NamedTuple):
    """Going up, neighbours are combined into ever longer stretches. Going down, the prefixes
    between those are filled in."""

    iteration: int
    """Its scope."""
    direction: Literal["up", "down"]
    span: int
    targets: range
    """The positions of the elements that it combines with the one `span` before them."""
    taken: list[int]
    made: list[int]
    """One value for each tensor of an element."""

    def row_of(self, position: int) -> int:
        """Where the element at this position lies in the values that the level made."""
        return position // (2 * self.span if self.direction == "up" else self.span)


def levels(recording: Store, loop: int) -> list[Level]:
    """Empty unless the loop is an `associative_scan` that ran all of its levels, outside `vmap`."""
    call = recording.operator_call(loop)
    if call is None or call.length < 2:
        return []
    rows, height = recording.iterations(loop).tolist(), call.length.bit_length() - 1
    found = []
    for index, row in enumerate(rows if len(rows) == 2 * height else ()):
        is_up, span = index < height, 1 << min(index, len(rows) - 1 - index)
        targets = range((2 if is_up else 3) * span - 1, call.length, 2 * span)
        taken, made = (
            [port.value for port in recording.ports(row, role)]
            for role in (Role.ARGUMENT, Role.RESULT)
        )
        found.append(Level(row, "up" if is_up else "down", span, targets, taken, made))
    return found if all(level.made for level in found) else []
