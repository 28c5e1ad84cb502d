"""A loop's numbers, iteration by iteration, for the overview and for the HTML page."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ....tracer import query
from ....tracer.recording import Recording

MOST_POINTS = 240


class Curve(NamedTuple):
    name: str
    norms: list[float | None]
    """By iteration. None where no gradient reached it."""
    first: int = 0
    """The number of the first entry."""


def carry_series(recording: Recording, loop: int) -> list[Curve]:
    """The carries that a gradient reached."""
    series = [Curve(f"∇{carry.name}", carry.grad_norms) for carry in query.carries(recording, loop)]
    return [one for one in series if any(norm is not None for norm in one.norms)]


def training_series(recording: Recording, loop: int) -> list[Curve]:
    """The loss and the gradient norm by training step, if the loop holds several."""
    row, every = recording.scope(loop), query.training_steps(recording)
    passes = map(recording.scope, query.passes_through(recording, loop))
    called = {pass_.id for pass_ in passes if row.first <= pass_.first < row.stop}
    inside = [training.number for training in every if training.pass_ in called]
    if len(inside) < 2:
        return []
    # Those between them may have been dropped, but their summaries stay.
    numbered = {training.number: training for training in every}
    drawn = [numbered.get(number) for number in range(inside[0], inside[-1] + 1)]
    name = "|loss|" if any(one and one.loss < 0 for one in drawn) else "loss"
    return [
        Curve(name, [abs(one.loss) if one else None for one in drawn], inside[0]),
        Curve("gradient norm", [one.gradient_norm if one else None for one in drawn], inside[0]),
    ]


def sampled(norms: Sequence[float | None]) -> list[tuple[int, float | None]]:
    """Thins to about MOST_POINTS, keeping of each stretch the extremes and the first NaN or inf."""
    if len(norms) <= MOST_POINTS:
        return list(enumerate(norms))
    width = math.ceil(2 * len(norms) / MOST_POINTS)
    kept = {0, len(norms) - 1}
    for start in range(0, len(norms), width):
        stretch = enumerate(norms[start : start + width], start)
        known = [(norm, index) for index, norm in stretch if norm is not None]
        finite = [pair for pair in known if math.isfinite(pair[0])]
        kept.update((min(finite)[1], max(finite)[1]) if finite else (start,))
        kept.update([index for norm, index in known if not math.isfinite(norm)][:1])
    return [(index, norms[index]) for index in sorted(kept)]
