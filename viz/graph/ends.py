"""Gives a drawing its inputs and outputs, and decides which operands get a wire."""

from collections import defaultdict

import numpy as np

from ...tracer import query
from ...tracer.store import NONE, ValueFlag
from .boundary import bundled
from .model import NodeKind
from .part import Feed, Part, bundle
from .ranks import ranks
from .subject import Subject
from .wiring import Key, Wiring

_FAR = 9
"""An operand made more layers away than this is named instead of wired."""
_MOST_ENDS = 8


def entering_carries(subject: Subject) -> set[int]:
    if subject.iteration == NONE:
        return set()
    row = subject.recording.scope(subject.iteration)
    carries = query.carries(subject.recording, row.parent)
    values = {value for carry in carries for value in carry.values[row.index : row.index + 1]}
    return values - {NONE}


def add_inputs(subject: Subject, parts: list[Part], root: Part, carries: set[int]) -> list[Part]:
    """A node for each carry and gradient that enters. Other outside operands become tags."""
    inputs: dict[tuple[Key, bool], Part] = {}
    for part in sorted(parts, key=lambda part: part.first):
        for feed in part.feeds:
            crosses = feed.source and feed.source.backward != part.backward
            if crosses and feed.read.primal != NONE:
                feed.source, feed.made = None, feed.read  # the seed, which the forward made
            if feed.source or part.folded or feed.read.bundle is not None:
                continue
            value, primal = feed.made.key
            if part.backward:
                enters = primal != NONE and (part.kind != NodeKind.SUM or primal in subject.carries)
            else:
                enters = value in carries and not subject.is_parameter(value)
            key = feed.made.key, part.backward
            if enters and key not in inputs and len(inputs) < 2 * _MOST_ENDS:
                at = [(part.first, part.first + 1)]
                end = inputs[key] = Part(NodeKind.INPUT, at, part.backward, parent=root)
                end.carry = (primal if part.backward else value) in subject.carries
                end.hands = [feed.made]
            feed.source = inputs.get(key) if enters else None
    return list(inputs.values())


def add_outputs(
    subject: Subject, wiring: Wiring, root: Part, forward: list[query.StepRange], entering: set[int]
) -> list[Part]:
    """A node for each value that the forward reads later, and each gradient that leaves."""
    # A buffer that was written through a view enters as a value that this iteration makes.
    handed = subject.carries.keys() - entering
    leaving = _read_later(subject, forward, handed) if root.row != 0 and forward else []
    items = bundled(subject, np.array(leaving, int), np.full(len(leaving), NONE), wiring.starts)
    feeds = list(map(wiring.trace, items))
    feeds += [feed for feed in wiring.untaken() if root.row != 0]
    by_source: defaultdict[tuple[Part, bool], list[Feed]] = defaultdict(list)
    for feed in feeds:
        # A box gives its parameters' share beside its results.
        is_aside = feed.read.primal == NONE or subject.is_parameter(feed.read.primal)
        if feed.source and not (feed.source.boundary and is_aside):
            by_source[feed.source, subject.is_parameter(feed.read.value)].append(feed)
    outputs = []
    for (source, are_parameters), found in by_source.items():
        if len(found) > (1 if are_parameters else _MOST_ENDS // 2):
            item = found[0].made._replace(bundle=bundle([feed.read for feed in found]).bundle)
            found = [Feed(item, item, source)]
        for feed in found:
            at = [(source.stop - 1, source.stop)]
            part = Part(NodeKind.OUTPUT, at, source.backward, parent=root, module=root.module)
            value, primal = feed.read.key
            part.carry = primal in subject.carries if part.backward else value in handed
            if part.carry or source.kind != NodeKind.SUM:  # a sum says as much by itself
                part.feeds = [feed]
                outputs.append(part)
    return outputs


def choose_wires(subject: Subject, parts: list[Part], joint: bool) -> None:
    """Marks the feeds to draw as wires: those that are short and close no cycle."""
    index = {part: i for i, part in enumerate(parts)}
    after: defaultdict[Part, set[Part]] = defaultdict(set)
    wires: list[tuple[Feed, int, int]] = []
    for target in sorted(parts, key=lambda part: part.backward):
        for feed in target.feeds:
            source = feed.source
            if source is None or source.backward != target.backward:
                continue
            if target.kind != NodeKind.OUTPUT and subject.is_parameter(feed.made.value):
                continue
            is_apart = target.parent is not source.parent
            if is_apart and subject.recording.is_flagged(feed.made.value, ValueFlag.LEAF):
                continue
            ends = (target, source) if joint and source.backward else (source, target)
            upper, lower = _siblings(*ends)
            if lower in after[upper] or not _reaches(after, lower, upper):
                after[upper].add(lower)
                wires.append((feed, index[source], index[target]))
    rank = ranks(len(parts), ((source, target) for _, source, target in wires))
    for feed, source, target in wires:
        feed.is_wire = rank[target] - rank[source] <= _FAR


def _siblings(first: Part, second: Part) -> tuple[Part, Part]:
    """The two children of one open part that hold these parts. A forward stands for its partner."""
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


def _read_later(subject: Subject, ranges: list[query.StepRange], handed: set[int]) -> list[int]:
    """The values made in some steps that are handed on, or that a forward step outside reads."""
    made = query.made_within(subject.recording, ranges)
    later = query.read_later(subject.recording, ranges)
    return np.union1d(later, made[np.isin(made, list(handed))]).tolist()
