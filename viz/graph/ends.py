"""Gives a drawing its inputs and outputs, and decides which operands get a wire."""

from collections import defaultdict
from weakref import WeakKeyDictionary

import numpy as np

from ...tracer import query
from ...tracer.recording import Recording
from ...tracer.store import NONE, Column, OperandFlag, ScopeKind, StepFlag, ValueFlag, rows_of
from .boundary import Item, inside
from .entries import Range
from .facts import Facts
from .model import NodeKind
from .part import Part
from .ranks import ranks
from .wiring import Key, Link, Wiring

_FAR = 9
"""An operand made more layers away than this is named instead of wired."""
_MOST_ENDS = 8
_LAST_READERS: WeakKeyDictionary[Recording, Column] = WeakKeyDictionary()


def name_carries(facts: Facts, scope: int) -> set[int]:
    """Names the carries that enter and leave an iteration, and returns those that enter."""
    row = facts.recording.scope(scope)
    if row.kind != ScopeKind.ITERATION:
        return set()
    entering = set()
    for carry in query.carries(facts.recording, row.parent):
        for index in (row.index + 1, row.index):
            if index < len(carry.values) and carry.values[index] != NONE:
                facts.carries[carry.values[index]] = carry.name
                if index == row.index:
                    entering.add(carry.values[index])
    return entering


def add_inputs(facts: Facts, wiring: Wiring, root: Part, carries: set[int]) -> list[Part]:
    """A node for each carry and gradient that enters. Other outside operands become tags."""
    inputs: dict[tuple[Key, bool], Part] = {}
    for part, links in wiring.links.items():
        for link in links:
            crosses = link.source and link.source.backward != part.backward
            if crosses and link.read.primal != NONE:
                link.source, link.made = None, link.read  # the seed, which the forward made
            if link.source or part.folded or link.read.bundle is not None:
                continue
            value, primal = link.made.key
            if part.backward:
                enters = primal != NONE and (part.kind != NodeKind.SUM or primal in facts.carries)
            else:
                enters = value in carries and not is_parameter(facts, value)
            key = link.made.key, part.backward
            if enters and key not in inputs and len(inputs) < 2 * _MOST_ENDS:
                at = [(part.first, part.first + 1)]
                inputs[key] = Part(NodeKind.INPUT, at, part.backward, parent=root)
                inputs[key].carry = (primal if part.backward else value) in facts.carries
                wiring.hands[inputs[key]] = [link.made]
            link.source = inputs.get(key) if enters else None
    return list(inputs.values())


def add_outputs(
    facts: Facts, wiring: Wiring, root: Part, forward: list[Range], entering: set[int]
) -> list[Part]:
    """A node for each value that the forward reads later, and each gradient that leaves."""
    # A buffer that was written through a view enters as a value that this iteration makes.
    handed = facts.carries.keys() - entering
    leaving = _read_later(facts, forward, handed) if root.row != 0 else []
    links = [wiring.trace(Item(value)) for value in leaving[-8 * _MOST_ENDS :]]
    links += [link for link in wiring.untaken() if root.row != 0]
    by_source: defaultdict[Part, list[Link]] = defaultdict(list)
    for link in links:
        if link.source:
            by_source[link.source].append(link)
    outputs = []
    for source, found in by_source.items():
        updates = len(found) > 1 and all(is_parameter(facts, link.read.value) for link in found)
        if updates or len(found) > _MOST_ENDS // 2:
            values = np.concatenate([values_of(link.read) for link in found])
            item = found[0].made._replace(bundle=np.unique(values))
            found = [Link(item, item, source)]
        for link in found:
            at = [(source.stop - 1, source.stop)]
            part = Part(NodeKind.OUTPUT, at, source.backward, parent=root, module=root.module)
            value, primal = link.read.key
            part.carry = primal in facts.carries if part.backward else value in handed
            if part.carry or source.kind != NodeKind.SUM:  # a sum says as much by itself
                wiring.links[part] = [link]
                outputs.append(part)
    return outputs


def choose_wires(facts: Facts, wiring: Wiring, parts: list[Part], joint: bool) -> set[int]:
    """The ids of the links to draw as wires: those that are short and close no cycle."""
    index = {part: i for i, part in enumerate(parts)}
    after: defaultdict[Part, set[Part]] = defaultdict(set)
    wires: list[tuple[Link, int, int]] = []
    for target in sorted(parts, key=lambda part: part.backward):
        for link in wiring.links.get(target, ()):
            source = link.source
            if source is None or source.backward != target.backward:
                continue
            if target.kind != NodeKind.OUTPUT and is_parameter(facts, link.made.value):
                continue
            if target.parent is not source.parent and _is_leaf(facts, link.made.value):
                continue
            ends = (target, source) if joint and source.backward else (source, target)
            upper, lower = _siblings(*ends)
            if lower in after[upper] or not _reaches(after, lower, upper):
                after[upper].add(lower)
                wires.append((link, index[source], index[target]))
    rank = ranks(len(parts), ((source, target) for _, source, target in wires))
    return {id(link) for link, source, target in wires if rank[target] - rank[source] <= _FAR}


def values_of(item: Item) -> Column:
    return np.array([item.value]) if item.bundle is None else item.bundle


def is_parameter(facts: Facts, value: int) -> bool:
    return bool(facts.tables.values.flags.item(value) & ValueFlag.PARAMETER.value)


def _is_leaf(facts: Facts, value: int) -> bool:
    return bool(facts.tables.values.flags.item(value) & ValueFlag.LEAF.value)


def _siblings(first: Part, second: Part) -> tuple[Part, Part]:
    """The two children of one frame that hold these parts. A forward stands for its partner."""
    paths: list[list[Part]] = []
    for part in (first, second):
        path = [part]
        while path[-1].parent:
            path.append(path[-1].parent)
        paths.append([p.partner if p.partner and p.backward else p for p in reversed(path)])
    return next(((a, b) for a, b in zip(*paths, strict=False) if a is not b), (first, first))


def _reaches(after: defaultdict[Part, set[Part]], start: Part, goal: Part) -> bool:
    seen, stack = {start}, [start]
    while stack and goal not in seen:
        fresh = after[stack.pop()] - seen
        seen |= fresh
        stack += fresh
    return goal in seen


def _read_later(facts: Facts, ranges: list[Range], handed: set[int]) -> list[int]:
    """The values made in some steps that are handed on, or that a forward step outside reads."""
    if not ranges:
        return []
    operands = facts.tables.operands
    rows = rows_of(operands.step, ranges[0][0], ranges[-1][1])
    made = operands.flags[rows] & OperandFlag.OUTPUT.value != 0
    values = operands.value[rows][made & inside(operands.step[rows], ranges)]
    last = _last_readers(facts.recording)[values]
    later = (last != NONE) & ~inside(last, ranges)
    return values[later | np.isin(values, list(handed))].tolist()


def _last_readers(recording: Recording) -> Column:
    if recording not in _LAST_READERS:
        tables, operands = recording.tables, recording.tables.operands
        forward = tables.steps.flags[operands.step] & StepFlag.BACKWARD.value == 0
        reads = forward & (operands.flags & OperandFlag.OUTPUT.value == 0)
        last = np.full(len(tables.values), NONE, operands.step.dtype)
        np.maximum.at(last, operands.value[reads], operands.step[reads])
        _LAST_READERS[recording] = last
    return _LAST_READERS[recording]
