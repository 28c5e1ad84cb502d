"""Finds values by name, operator, line, iteration and training step.

The console, search, breakpoints, tours and `Recording.find` all resolve names here.
"""

import difflib
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..store import (
    NONE,
    Binding,
    Column,
    Index,
    OperandFlag,
    Role,
    ScopeKind,
    StepFlag,
    Store,
    ValueFlag,
    decode_stack,
)
from .cache import cached
from .model import modules, outermost_modules, results
from .names import is_operator
from .scanning import has, has_text, innermost
from .training import training_rows, training_step

_NUMBERED = re.compile(r"\[(\d+)\]")


class Sighting(NamedTuple):
    """A forward value, where it got the name that was asked for."""

    value: int
    step: int
    """The step that made it. For a parameter, or a value from outside, a step that read it."""
    scope: int
    """Where it was named. For the result of a module, that call."""


class Wanted(NamedTuple):
    name: str | None = None
    op: str | None = None
    line: int | None = None
    file: str | None = None
    """The end of a path. Without it, the line may be any file's."""
    iteration: int | None = None
    """Of the innermost loop. A negative one counts from the end."""
    training_step: int | None = None


class _Sightings(NamedTuple):
    values: Column
    """-1 for the result of a module, which is looked up when it is needed."""
    steps: Column
    scopes: Column

    def where(self, chosen: Column | slice) -> "_Sightings":
        return _Sightings(*(column[chosen] for column in self))


def sightings(
    recording: Store, wanted: Wanted, until: int | None = None, latest_first: bool = False
) -> Iterator[Sighting]:
    """In the order in which they ran, up to the step `until`."""
    anywhere = wanted._replace(iteration=None, training_step=None)
    found = _matching(recording, anywhere)
    if wanted.iteration is not None:
        found = _in_iteration(recording, anywhere, wanted.iteration)
    first, stop = 0, len(recording) if until is None else until + 1
    if wanted.training_step is not None:
        training = training_step(recording, wanted.training_step)
        first, stop = (training.first, min(stop, training.stop)) if training else (0, 0)
    rows = range(*found.steps.searchsorted(np.array([first, stop], found.steps.dtype)).tolist())
    for row in reversed(rows) if latest_first else rows:
        value, step, scope = (column.item(row) for column in found)
        for value_ in [value] if value != NONE else results(recording, scope)[:1]:
            yield Sighting(value_, step, scope)


def sighting_steps(recording: Store, wanted: Wanted) -> Column:
    """The steps of all `sightings`, in any iteration and training step."""
    return _matching(recording, wanted).steps


def resolve(recording: Store, name: str) -> tuple[str, str] | None:
    """The name as it was recorded, and the model to which the user's spelling ties it, if any.

    A path may have its model's variable in front or not, and `layers[0]` is `layers.0`.
    """
    for spelling in (name, _NUMBERED.sub(r".\1", name)):
        if spelling in _spellings(recording):
            return _spellings(recording)[spelling]
    return None


def steps_fitting(recording: Store, wanted: Wanted) -> Column:
    """The forward steps of an operator or a line, with those that make no value."""
    steps = np.flatnonzero(~has(recording.tables.steps.flags, StepFlag.BACKWARD))
    return steps[_fits(recording, steps, wanted)]


def nearest_names(recording: Store, name: str) -> list[str]:
    names = list(_spellings(recording))
    endings = sorted((known for known in names if known.endswith(f".{name}")), key=len)
    return list(dict.fromkeys([*endings[:3], *difflib.get_close_matches(name, names, 5)]))[:5]


@cached
def recorded_names(recording: Store) -> set[str]:
    """Of variables, parameters and buffers."""
    tables = recording.tables
    named = np.concatenate([tables.values.name, tables.ports.name[_binding_rows(recording)]])
    return set(map(recording.text, np.unique(named).tolist())) - {""}


@cached
def _spellings(recording: Store) -> dict[str, tuple[str, str]]:
    paths = {(module.path, module.root) for module in modules(recording)}
    paths |= _parameter_paths(recording)
    found: dict[str, tuple[str, str]] = {}
    shortened = defaultdict(set)
    for path, root in sorted(paths):
        found[f"{root}.{path}"] = path, root
        shortened[path.removeprefix(f"{root}.")].add(path)
    found |= {short: (*full, "") for short, full in shortened.items() if len(full) == 1}
    recorded = recorded_names(recording) | {path for path, _ in paths}
    found |= {name: (name, "") for name in recorded - {""}}
    # `model.model` is no name for the model itself.
    return {name: meant for name, meant in found.items() if meant[0] != meant[1]}


def _parameter_paths(recording: Store) -> set[tuple[str, str]]:
    tables, (values, steps) = recording.tables, _forward_reads(recording)
    chosen = has(tables.values.flags[values], ValueFlag.PARAMETER)
    roots = outermost_modules(recording, tables.steps.scope[steps[chosen]])
    names = tables.values.name[values[chosen]]
    pairs = np.unique(np.column_stack([names, tables.scopes.name[roots]])[roots != NONE], axis=0)
    return {(recording.text(name), recording.text(root)) for name, root in pairs.tolist()}


@cached
def _matching(recording: Store, wanted: Wanted) -> _Sightings:
    tables = recording.tables
    if wanted.name is None:
        values = np.flatnonzero(tables.values.producer != NONE)
        steps = tables.values.producer[values]
        found = _Sightings(values, steps, tables.steps.scope[steps])
    elif meant := resolve(recording, wanted.name):
        found = _named(recording, *meant)
    else:
        found = _as_made(recording, np.arange(0))
    # What a backward made counts only by a name, as the result of `grad` has. No second run does.
    barred = StepFlag.BACKWARD if wanted.name is None else StepFlag.RECOMPUTED
    found = found.where(~has(tables.steps.flags[found.steps], barred))
    # A leaf is seen where it is read, but the line that made it is its line too.
    made = np.where(found.values == NONE, NONE, tables.values.producer[found.values])
    fits = _fits(recording, found.steps, wanted)
    elsewhere = ~fits & (made != NONE) & (made != found.steps)
    fits[elsewhere] = _fits(recording, made[elsewhere], wanted)
    found = found.where(fits)
    return found.where(np.lexsort([found.values, found.steps]))


def _fits(recording: Store, steps: Column, wanted: Wanted) -> Column:
    """For each step, whether it is of the operator, and on the line or in a call made there."""

    def lies_there(stack: str) -> bool:
        return any(site.is_at(wanted.file, wanted.line) for site in decode_stack(stack))

    table, fits = recording.tables.steps, np.ones(len(steps), bool)
    if (op := wanted.op) is not None:
        fits &= has_text(recording, table.op[steps], lambda text: is_operator(text, op))
    if wanted.line is not None or wanted.file is not None:
        fits &= has_text(recording, table.stack[steps], lies_there)
    return fits


def _named(recording: Store, name: str, root: str) -> _Sightings:
    tables, (text_ids, by_name, bindings) = recording.tables, _name_indexes(recording)
    values, rows = by_name[text_ids[name]], _binding_rows(recording)[bindings[text_ids[name]]]
    ports = tables.ports
    steps = np.maximum(
        tables.values.producer[ports.value[rows]], tables.scopes.first[ports.scope[rows]]
    )
    bound = _Sightings(ports.value[rows], np.minimum(steps, len(recording) - 1), ports.scope[rows])
    # A loop's item is seen in each iteration that gets it. Any other name counts once.
    items = bound.where((ports.role[rows] == Role.NAMED) & (ports.slot[rows] == Binding.ITEM))
    first = _as_made(recording, values[~np.isin(values, items.values)])
    again = bound.where(np.unique(bound.values, return_index=True)[1])
    again = again.where(~np.isin(again.values, np.concatenate([values, items.values])))
    calls = np.concatenate([np.arange(0), *(m.calls for m in modules(recording) if m.path == name)])
    ends = np.maximum(tables.scopes.stop[calls] - 1, tables.scopes.first[calls])
    called = _Sightings(np.full(len(calls), NONE), np.minimum(ends, len(recording) - 1), calls)
    found = _Sightings(*map(np.concatenate, zip(items, first, again, called, strict=True)))
    if not root:
        return found
    roots = tables.scopes.name[outermost_modules(recording, found.scopes)]
    return found.where(roots == text_ids[root])


def _as_made(recording: Store, values: Column) -> _Sightings:
    """Most values are seen where they are made. A leaf is seen where the forward of each training
    step first reads it, and a value from outside where it is first read."""
    tables = recording.tables
    made = tables.values.producer[values]
    lasts = has(tables.values.flags[values], ValueFlag.LEAF | ValueFlag.PARAMETER)
    waits = lasts | (made == NONE)
    read, readers = _forward_reads(recording)
    chosen = np.isin(read, values[waits])
    read, readers = read[chosen], readers[chosen]
    turns = np.where(np.isin(read, values[lasts]), training_rows(recording, readers), NONE)
    firsts = np.unique(np.column_stack([read, turns]), axis=0, return_index=True)[1]
    # A parameter's versions that no forward read are its initialisation and its last update.
    unread = ~np.isin(values, read) & ~(lasts & lasts[np.isin(values, read)].any())
    steps = np.concatenate([readers[firsts], np.maximum(made[unread], 0)]).astype(np.int32)
    found = np.concatenate([read[firsts], values[unread]])
    return _Sightings(found, steps, tables.steps.scope[steps])


@cached
def _in_iteration(recording: Store, wanted: Wanted, number: int) -> _Sightings:
    from_start, from_end = _by_iteration(recording, wanted)
    rows = from_start[number] if number >= 0 else from_end[-number]
    return _matching(recording, wanted).where(rows)


@cached
def _by_iteration(recording: Store, wanted: Wanted) -> tuple[Index, Index]:
    scopes, found = recording.tables.scopes, _matching(recording, wanted)
    rows = innermost(
        recording, found.scopes, lambda at: scopes.kind[at] == ScopeKind.ITERATION.value
    )
    numbers = np.where(rows == NONE, NONE, scopes.index[rows])
    left = np.where(rows == NONE, NONE, scopes.index[scopes.parent[rows]] - numbers)
    return Index(numbers), Index(left)


@cached
def _forward_reads(recording: Store) -> tuple[Column, Column]:
    """Each value that a forward step reads without overwriting it, and that step."""
    tables, scopes = recording.tables, recording.tables.scopes
    reads = ~has(tables.operands.flags, OperandFlag.OUTPUT | OperandFlag.WRITTEN)
    is_forward = ~has(tables.steps.flags, StepFlag.BACKWARD)
    is_forward &= scopes.kind[tables.steps.scope] != ScopeKind.OPTIMIZER.value
    reads &= (is_forward | has(tables.steps.flags, StepFlag.DIFFERENTIABLE))[tables.operands.step]
    return tables.operands.value[reads], tables.operands.step[reads]


@cached
def _binding_rows(recording: Store) -> Column:
    """The ports that give a value a further name."""
    return np.flatnonzero(np.isin(recording.tables.ports.role, [Role.NAMED, Role.CARRY]))


@cached
def _name_indexes(recording: Store) -> tuple[dict[str, int], Index, Index]:
    tables, ids = recording.tables, {text: id_ for id_, text in enumerate(recording.texts)}
    return ids, Index(tables.values.name), Index(tables.ports.name[_binding_rows(recording)])
