"""The numbers that the timeline plots."""

from typing import NamedTuple

import numpy as np

from ....tracer import query
from ....tracer.recording import Recording
from ....tracer.store import NONE, Column, ScopeFlag, ScopeKind
from ...cursor.scanning import enclosing, has_text


class Series(NamedTuple):
    name: str
    numbers: Column
    present: Column
    """False where there is no number, which is not the same as a NaN."""


class Chart(NamedTuple):
    positions: Column
    """The number of the iteration or training step at each index."""
    series: list[Series]
    branches: Column | None = None
    """A character for each index: the branch that was taken, `*` for several, a space for none."""
    note: str = ""


def loop_chart(recording: Recording, loop: int) -> Chart:
    scopes = recording.tables.scopes
    rows = recording.iterations(loop)
    trips = max(recording.scope(loop).index, int(scopes.index[rows].max(initial=-1)) + 1)
    series = []
    for carry in query.carries(recording, loop):
        norms = np.array([*carry.grad_norms, *[None] * trips][:trips], object)
        present = np.not_equal(norms, np.array(None))
        if present.any():
            series.append(
                Series(f"‖∇{carry.name}‖", np.where(present, norms, 0).astype(float), present)
            )
    visits = map(recording.scope, recording.visits(loop).tolist())
    passes = {query.pass_of(recording, visit.id) for visit in visits if visit.phase == "backward"}
    note = f"In the first of {len(passes)} passes through it:" if series and len(passes) > 1 else ""
    return Chart(np.arange(trips), series, _branches(recording, rows, trips), note)


def training_chart(recording: Recording) -> Chart:
    table = recording.tables.training_steps
    everywhere = np.ones(len(table), bool)
    series = [
        Series("loss", table.loss, everywhere),
        Series("‖gradient‖", table.gradient_norm, everywhere),
    ]
    return Chart(table.number, series)


def training_index(recording: Recording, step: int) -> int:
    """The row of the training step whose pass is running or comes next; its update counts too."""
    tables = recording.tables
    rows = np.flatnonzero(tables.training_steps.scope != NONE)
    if not len(rows):
        return NONE
    index = int(tables.scopes.stop[tables.training_steps.scope[rows]].searchsorted(step, "right"))
    updating = ScopeKind.OPTIMIZER in tables.scopes.kind[recording.path(tables.steps.scope[step])]
    return int(rows[min(max(index - updating, 0), len(rows) - 1)])


def _branches(recording: Recording, iterations: Column, trips: int) -> Column | None:
    scopes = recording.tables.scopes
    forward = scopes.flags & ScopeFlag.BACKWARD.value == 0
    rows = np.flatnonzero((scopes.kind == ScopeKind.BRANCH) & forward)
    around = enclosing(recording, rows, lambda found: scopes.kind[found] == ScopeKind.ITERATION)
    own = np.isin(around, iterations)
    if not own.any():
        return None
    rows, numbers = rows[own], scopes.index[around[own]]
    taken = scopes.index[rows]
    is_cond = has_text(recording, scopes.name[scopes.parent[rows]], "cond".__eq__)
    signs = np.where(
        is_cond, np.where(taken != 0, "T", "F"), np.where(taken < 10, taken.astype("U1"), "+")
    )
    branches = np.full(trips, " ")
    branches[numbers] = signs
    branches[numbers[branches[numbers] != signs]] = "*"
    return branches
