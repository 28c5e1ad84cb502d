"""How much memory each scope saved for the backward."""

import math
from typing import NamedTuple

import numpy as np

from ....tracer.recording import Recording
from ....tracer.store import NONE, Column, OperandFlag, Role, ValueFlag, decode_type, rows_of
from ....tracer.store.elements import ITEM_SIZES
from ...cursor.scanning import operand_rows

_MOST_PARTS = 12


class Part(NamedTuple):
    """A child scope, or else a value that one of the scope's own steps saved."""

    scope: int
    value: int
    step: int
    size: int


class Saved(NamedTuple):
    size: int
    parts: list[Part]
    """The largest, in the order in which they ran."""
    others: int


def saved_by(recording: Recording, scope: int) -> Saved:
    """Memory that is saved twice counts once. Leaves and parameters exist anyway: they are free."""
    tables = recording.tables
    steps, values = _saved_values(recording, scope)
    sizes = _sizes(recording, values)
    children = recording.children(scope)
    children = children[tables.scopes.first[children] < tables.scopes.stop[children]]
    owners = np.full(len(steps), NONE)
    if len(children):
        nearest = children[
            np.maximum(tables.scopes.first[children].searchsorted(steps, "right"), 1) - 1
        ]
        inside = (tables.scopes.first[nearest] <= steps) & (steps < tables.scopes.stop[nearest])
        owners = np.where(inside, nearest, NONE)
    views = _memory(recording, values)
    kept = _once(np.column_stack([owners, views]))
    totals = np.bincount(owners[kept] + 1, sizes[kept]).astype(int)[1:]
    rows = np.flatnonzero(totals)
    own = kept[owners[kept] == NONE]
    parts = [
        Part(row, NONE, int(tables.scopes.first[row]), int(totals[row]))
        for row in _largest(rows, totals)
    ]
    parts += [
        Part(NONE, int(values[i]), int(steps[i]), int(sizes[i])) for i in _largest(own, sizes)
    ]
    parts = sorted(parts, key=lambda part: -part.size)[:_MOST_PARTS]
    parts.sort(key=lambda part: part.step)
    return Saved(int(sizes[_once(views)].sum()), parts, len(rows) + len(own) - len(parts))


def _saved_values(recording: Recording, scope: int) -> tuple[Column, Column]:
    tables = recording.tables
    scopes, ports = tables.scopes, tables.ports
    rows = operand_rows(recording, scopes.first[scope], scopes.stop[scope], OperandFlag.SAVED)
    span = rows_of(ports.scope, scope, int(scopes.first.searchsorted(scopes.stop[scope])))
    by_functions = span.start + np.flatnonzero(ports.role[span] == Role.SAVED)
    steps = np.concatenate([tables.operands.step[rows], scopes.first[ports.scope[by_functions]]])
    values = np.concatenate([tables.operands.value[rows], ports.value[by_functions]])
    lasting = tables.values.flags & (ValueFlag.LEAF | ValueFlag.PARAMETER).value != 0
    costly = ~np.isin(tables.values.storage[values], tables.values.storage[lasting])
    return steps[costly], values[costly]


def _memory(recording: Recording, values: Column) -> Column:
    """Equal rows for values that cover the same memory, as a tensor and its transpose do."""
    tables = recording.tables
    offsets = tables.contents.offset[tables.values.content[values]]
    return np.column_stack([tables.values.storage[values], offsets, _sizes(recording, values)])


def _sizes(recording: Recording, values: Column) -> Column:
    tables = recording.tables
    types, inverse = np.unique(
        tables.contents.type[tables.values.content[values]], return_inverse=True
    )
    sizes = []
    for type_ in (decode_type(recording.text(id_)) for id_ in types.tolist()):
        strides = type_.strides or (1,) * len(type_.shape)
        # A broadcast dimension takes no room.
        elements = math.prod(n for n, stride in zip(type_.shape, strides, strict=False) if stride)
        sizes.append(elements * ITEM_SIZES.get(type_.dtype, 0))
    return np.array(sizes, np.int64)[inverse]


def _once(keys: Column) -> Column:
    return np.unique(keys, axis=0, return_index=True)[1]


def _largest(ids: Column, sizes: Column) -> list[int]:
    return ids[np.argsort(-sizes[ids], kind="stable")[:_MOST_PARTS]].tolist()
