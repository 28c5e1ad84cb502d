"""The levels of an `associative_scan`, which depend on its length alone."""

from typing import NamedTuple

from ....tracer.recording import Recording


class Level(NamedTuple):
    direction: str
    span: int
    targets: range
    """Each is combined with the element `span` before it."""


def levels_of(length: int) -> list[Level]:
    """Up, neighbours are combined into ever longer stretches; down, the rest are filled in."""
    spans = [1 << power for power in range(length.bit_length() - 1)]
    up = [Level("up", span, range(2 * span - 1, length, 2 * span)) for span in spans]
    down = [Level("down", span, range(3 * span - 1, length, 2 * span)) for span in spans]
    return [*up, *reversed(down)]


def scanned_length(recording: Recording, loop: int) -> int:
    """0 unless the loop is an `associative_scan` that ran all of its levels."""
    row, levels = recording.scope(loop), recording.iterations(loop)
    if row.name != "associative_scan" or not len(levels):
        return 0
    # The first level begins by slicing the elements, which lie along the first dimension.
    sliced = recording.step(recording.scope(levels[0]).first).inputs
    shape = recording.value(sliced[0].value).type.shape if sliced else ()
    if not shape or not len(levels_of(shape[0])) == len(levels) == row.index:
        return 0
    # The last ends by joining them again, unless it raised.
    joined = recording.step(recording.scope(levels[-1]).stop - 1)
    made = [recording.value(operand.value).type.shape[:1] for operand in joined.outputs]
    return shape[0] if made == [shape[:1]] else 0
