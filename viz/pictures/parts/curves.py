"""A loop's numbers, iteration by iteration, for the overview and for the HTML page."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ....tracer import query
from ....tracer.recording import Recording
from ....tracer.store import NONE, ScopeKind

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
    table, row = recording.tables.training_steps, recording.scope(loop)
    starts = recording.tables.scopes.first[table.scope]
    inside = np.flatnonzero((table.scope != NONE) & (row.first <= starts) & (starts < row.stop))
    if len(inside) < 2:
        return []
    # Those between them may have been dropped, but their summaries stay.
    rows = slice(inside[0], inside[-1] + 1)
    numbers, losses = table.number[rows].tolist(), table.loss[rows]
    columns = {
        "|loss|" if (losses < 0).any() else "loss": np.abs(losses),
        "gradient norm": table.gradient_norm[rows],
    }
    series = []
    for name, column in columns.items():
        known = dict(zip(numbers, column.tolist(), strict=True))
        every = range(numbers[0], numbers[-1] + 1)
        series.append(Curve(name, [known.get(number) for number in every], numbers[0]))
    return series


def sampled(norms: Sequence[float | None]) -> list[tuple[int, float | None]]:
    """At most about MOST_POINTS iterations. Each stretch keeps its extremes and its first fault."""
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


def branches_taken(recording: Recording, iteration: int) -> list[str]:
    """The names of the branches that ran in an iteration's forward, in order."""
    scopes = recording.tables.scopes
    stop = scopes.first.searchsorted(scopes.stop[iteration])
    rows = iteration + np.flatnonzero(scopes.kind[iteration:stop] == ScopeKind.BRANCH.value)
    return [recording.text(scopes.name[row]) for row in rows if scopes.original[row] == row]
