"""Where each move leads. Each takes a step and gives another, or raises `Stuck`."""

import re

import numpy as np

from ...tracer.recording import Recording
from ...tracer.store import NONE, Column, ScopeFlag, ScopeKind, StepFlag
from .caching import per_recording
from .counterparts import counterpart
from .scanning import Direction, Stuck, find_step, has_text, scopes_around

_CALLS = (ScopeKind.MODULE, ScopeKind.FUNCTION, ScopeKind.CONDITIONAL, ScopeKind.OPTIMIZER)


def step_once(recording: Recording, step: int, direction: Direction) -> int:
    if not 0 <= step + direction < len(recording):
        raise Stuck(f"This is the {'end' if direction == 1 else 'start'} of the run.")
    return step + direction


def step_over(recording: Recording, step: int, direction: Direction) -> int:
    """The next operator, as in pdb: over calls, but into Python's loops and backward passes."""
    unit = _operator_steps(recording, step)
    start = step_once(recording, unit[-1] if direction == 1 else unit[0], direction)
    depth = _call_depths(recording, step, step + 1)[0]
    found = find_step(
        recording,
        lambda first, stop: _call_depths(recording, first, stop) <= depth,
        start,
        direction,
    )
    return _operator_steps(recording, start if found is None else found)[0]


def finish(recording: Recording, step: int, direction: Direction) -> int:
    """The first step after the innermost scope, or the last one before it."""
    scope = recording.scope(recording.tables.steps.scope[step])
    if scope.kind == ScopeKind.OPERATOR:
        scope = recording.scope(scope.parent)
    step_once(recording, step, direction)
    return min(scope.stop, len(recording) - 1) if direction == 1 else max(scope.first - 1, 0)


def mirror(recording: Recording, step: int) -> int:
    """A backward step's forward, or a forward step's backward."""
    steps = recording.tables.steps
    if not steps.flags[step] & StepFlag.BACKWARD:
        return next_backward(recording, step)
    origin = forward_of(recording, step)
    if origin == NONE:
        raise Stuck("This step is the backward of no recorded operator.")
    return origin


def next_backward(recording: Recording, step: int) -> int:
    """The backward of a step; from a backward step, that of its forward in the next pass."""
    own = _backwards(recording, step)
    if len(own):
        return int(own[0])
    origin = forward_of(recording, step)
    if origin == NONE:
        differentiable = recording.tables.steps.flags[step] & StepFlag.DIFFERENTIABLE
        reason = "no backward pass reached it" if differentiable else "autograd did not track it"
        raise Stuck(f"This step has no backward: {reason}.")
    passes = _backwards(recording, origin)
    later = passes[passes > step]
    if not len(later):
        raise Stuck("No later pass differentiates this operator.")
    return int(later[0])


def forward_of(recording: Recording, step: int) -> int:
    """The step whose backward this is part of, or the first of a custom Function's forward."""
    origin = int(recording.tables.steps.origin[step])
    if origin != NONE:
        return origin
    for row in map(recording.scope, scopes_around(recording, step, ScopeKind.FUNCTION)):
        forward = recording.scope(row.original)
        if row.phase == "backward" and forward.id != row.id and forward.first < forward.stop:
            return forward.first
    return NONE


def neighbour_iteration(
    recording: Recording, step: int, direction: Direction, *, outer: bool = False
) -> int:
    """The same operator in the iteration with the next higher or lower number."""
    around = scopes_around(recording, step, ScopeKind.ITERATION)
    if not around:
        return _nearest_iteration(recording, step, direction)
    current = recording.scope(around[max(len(around) - 2, 0) if outer else -1])
    rows = iterations_beside(recording, current.parent)
    distances = (recording.tables.scopes.index[rows] - current.index) * direction
    if not (distances > 0).any():
        raise Stuck(f"Iteration {current.index} is the {'last' if direction == 1 else 'first'}.")
    target = rows[distances > 0][distances[distances > 0].argmin()]
    return counterpart(recording, step, current.id, recording, int(target))


def numbered_iteration(recording: Recording, step: int, loop: int, number: int) -> int:
    """The same operator in an iteration of a loop, or that iteration's start from outside."""
    scopes = recording.tables.scopes
    rows = iterations_beside(recording, loop)
    numbers = scopes.index[rows]
    if not len(rows):
        raise Stuck("This loop has no recorded iteration.")
    if number not in numbers.tolist():
        raise Stuck(f"There is no iteration {number} here, among {numbers.min()}–{numbers.max()}.")
    target = int(rows[numbers == number][0])
    for current in scopes_around(recording, step, ScopeKind.ITERATION):
        if current in rows:
            return counterpart(recording, step, current, recording, target)
    return int(scopes.first[target])


def training_step(recording: Recording, step: int, row: int) -> int:
    """The same operator in the pass of a row of the training steps, or else that pass's start."""
    table = recording.tables.training_steps
    target = int(table.scope[row])
    if target == NONE:
        raise Stuck(f"Training step {table.number[row]} was not kept.")
    for current in scopes_around(recording, step, ScopeKind.PASS)[:1]:
        return counterpart(recording, step, current, recording, target)
    return min(int(recording.tables.scopes.first[target]), len(recording) - 1)


def numbered(recording: Recording, step: int, text: str) -> int:
    """Reads `120` (a step), `i 3` (an iteration) or `t 5` (a training step)."""
    match = re.fullmatch(r"\s*([a-z ]*?)\s*(\d[\d,]{0,15})\s*", text.lower(), re.ASCII)
    word, number = (match[1], int(match[2].replace(",", ""))) if match else ("?", 0)
    if "step".startswith(word):
        return number
    if "iteration".startswith(word):
        loop = nearest_loop(recording, step)
        if loop == NONE:
            raise Stuck("This run has no loop.")
        return numbered_iteration(recording, step, loop, number)
    if "training step".startswith(word):
        rows = np.flatnonzero(recording.tables.training_steps.number == number)
        if not len(rows):
            raise Stuck(f"There is no training step {number}.")
        return training_step(recording, step, int(rows[0]))
    raise Stuck("Give a number: 120 for a step, i 3 for an iteration, t 5 for a training step.")


def iterations_beside(recording: Recording, loop: int) -> Column:
    """The rows of a loop's iterations that hold steps: in the forward, or in this one pass."""
    scopes = recording.tables.scopes
    visits = recording.visits(loop)
    visits = visits[scopes.flags[visits] & ScopeFlag.BACKWARD.value == 0].tolist()
    if loop not in visits:
        # Autograd may leave a loop and come back to it within a pass.
        visits = [v for v in recording.visits(loop) if scopes.parent[v] == scopes.parent[loop]]
    rows = np.concatenate([recording.children(visit) for visit in visits])
    return rows[
        (scopes.kind[rows] == ScopeKind.ITERATION) & (scopes.first[rows] < scopes.stop[rows])
    ]


def nearest_loop(recording: Recording, step: int) -> int:
    """The innermost loop around a step; outside all loops, the last before it or else the first."""
    around = scopes_around(recording, step, ScopeKind.LOOP)
    if around:
        return around[-1]
    starts = _loop_starts(recording)
    if not len(starts):
        return NONE
    start = starts[max(int(starts.searchsorted(step)) - 1, 0)]
    return scopes_around(recording, start, ScopeKind.LOOP)[0]


@per_recording(1)
def _loop_starts(recording: Recording) -> Column:
    scopes = recording.tables.scopes
    return scopes.first[(scopes.kind == ScopeKind.LOOP) & (scopes.first < scopes.stop)].astype(int)


def _nearest_iteration(recording: Recording, step: int, direction: Direction) -> int:
    scopes = recording.tables.scopes
    starts = scopes.first[(scopes.kind == ScopeKind.ITERATION) & (scopes.first < scopes.stop)]
    starts = starts[(starts - step) * direction > 0]
    if not len(starts):
        raise Stuck(f"No loop runs {'after' if direction == 1 else 'before'} this step.")
    return int(starts[0 if direction == 1 else -1])


def _backwards(recording: Recording, step: int) -> Column:
    """The first step of each backward of a step, or of the custom Function around it."""
    scopes = recording.tables.scopes
    rows = recording.backward_scopes(step)
    functions = scopes_around(recording, step, ScopeKind.FUNCTION)
    if not len(rows) and functions and scopes.original[functions[0]] == functions[0]:
        rows = recording.visits(functions[0])[1:]
    return scopes.first[rows[scopes.first[rows] < scopes.stop[rows]]]


def _operator_steps(recording: Recording, step: int) -> range:
    """The steps of the operator's backward that a step is part of, or else the step alone."""
    scope = recording.scope(recording.tables.steps.scope[step])
    if scope.kind == ScopeKind.OPERATOR:
        return range(scope.first, scope.stop)
    return range(step, step + 1)


def _call_depths(recording: Recording, first: int, stop: int) -> Column:
    """How many calls of modules, Functions and control-flow operators are open at each step."""
    scopes = recording.tables.scopes
    rows = recording.tables.steps.scope[first:stop].copy()
    depths = np.zeros(len(rows), int)
    while rows.any():
        kinds = scopes.kind[rows]
        python = has_text(recording, scopes.name[rows], lambda name: name in ("for", "while"))
        depths += np.isin(kinds, _CALLS) | ((kinds == ScopeKind.LOOP) & ~python)
        rows = np.maximum(scopes.parent[rows], 0)
    return depths
