"""Finds the part from which each operand of each part comes."""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from ...tracer import query
from ...tracer.store import NONE, Event, Role, ScopeKind, StepFlag
from .boundary import Item, boundary
from .facts import Facts
from .model import NodeKind
from .part import Part

Key = tuple[int, int]
"""A value, and the primal of which it is a gradient or -1."""


@dataclass
class Link:
    """`read` is an operand. It is `made` by `source`, or comes from outside; views lie between."""

    read: Item
    made: Item
    source: Part | None
    cut: bool = False


def _turn(part: Part) -> float:
    """A frame's gradients are on offer once its own steps have run, before they are added up."""
    if not part.open:
        return part.first
    own = (p.stop for p in part.children if p.kind not in (NodeKind.SUM, NodeKind.LEAF))
    return max(own, default=part.stop) - 0.5


class Wiring:
    def __init__(self, facts: Facts, parts: list[Part]) -> None:
        self._facts = facts
        closed = [part for part in parts if not part.open]
        self.spans = sorted(
            ((first, stop, part) for part in closed for first, stop in part.ranges if first < stop),
            key=lambda span: span[0],
        )
        self._firsts = [span[0] for span in self.spans]
        starts = np.array([bound for span in self.spans for bound in span[:2]])
        self.links: dict[Part, list[Link]] = {}
        self.hands: dict[Part, list[Item]] = {}
        self.primals: dict[int, int] = {}
        """For the result of a single step, the primal of which it is a gradient."""
        self._offers: defaultdict[int, list[Link]] = defaultdict(list)
        """By value, the gradients that were handed on and are not yet read, oldest first."""
        self._taken: dict[Key, Link] = {}
        self._views: dict[int, Link] = {}

        boundaries = {part: boundary(facts, part, starts) for part in closed}
        self.grads = {p: b.grads for p, b in boundaries.items() if b.grads is not None}
        self._received = {item.key for found in boundaries.values() for item in found.reads}
        """The gradients that some part is known to read, so that no guess may take them."""
        self._summed = self._sums_primals(closed)
        frames = [part for part in parts if part.open and self._hands_gradients(part)]
        for part in sorted(closed + frames, key=_turn):
            if part.open:
                self._leave(part)
            else:
                self._connect(part, boundaries[part].reads, boundaries[part].hands)

    def part_at(self, step: int) -> Part | None:
        index = bisect_right(self._firsts, step) - 1
        return self.spans[index][2] if index >= 0 and step < self.spans[index][1] else None

    def untaken(self) -> list[Link]:
        """The gradients that were handed on, and that no part of the drawing reads."""
        return [link for offers in self._offers.values() for link in offers]

    def trace(self, item: Item, guess: bool = False) -> Link:
        """With `guess`, a gradient whose primal is unknown is any that one part alone offers."""
        found = self._take(item, guess) or self._views.get(item.value)
        if found:
            made = found.made if item.bundle is None else found.made._replace(bundle=item.bundle)
            return Link(item, made, found.source, found.cut)
        source = self.part_at(self._facts.producer(item.value))
        if source is None or not source.wired or source.folded:
            return Link(item, item, None)
        for hand in self.hands.get(source, ()):
            if hand.value == item.value or (hand.bundle is not None and item.value in hand.bundle):
                self._take(hand, guess=False)
                return Link(item, hand._replace(value=item.value, bundle=item.bundle), source)
        return Link(item, item._replace(primal=NONE), source)

    def _take(self, item: Item, guess: bool) -> Link | None:
        offers = self._offers.get(item.value, [])
        index = next((i for i, link in enumerate(offers) if link.read.primal == item.primal), None)
        if index is None and item.key not in self._taken:
            likely = [i for i, link in enumerate(offers) if self._may_be(link.read, item, guess)]
            if len({offers[i].source for i in likely}) == 1:
                index = likely[0]
        if index is not None:
            self._taken[item.key] = offers.pop(index)
        # Several steps of an open operator read the one gradient that it received.
        return self._taken.get(item.key)

    def _may_be(self, offer: Item, item: Item, guess: bool) -> bool:
        """A write or an alias can give the two ends of a gradient different primals."""
        if offer.key in self._received:
            return False
        if item.primal == NONE:
            return guess
        storage = self._facts.tables.values.storage
        return offer.primal == NONE or storage.item(offer.primal) == storage.item(item.primal)

    def _connect(self, part: Part, reads: list[Item], hands: list[Item]) -> None:
        facts = self._facts
        single = part.kind in (NodeKind.STEP, NodeKind.SUM)
        outputs = facts.operands(part.first).outputs if single else []
        if part.kind == NodeKind.SUM and outputs:
            primal = self._summed_primal(reads, outputs[0])
            reads = [item._replace(primal=primal) for item in reads]
            hands = [Item(outputs[0], primal)]
        guess = facts.has(part.first, StepFlag.ACCUMULATES if single else StepFlag.BACKWARD)
        links = self.links[part] = [self.trace(item, guess) for item in reads]
        if part.folded:
            through = links[0]
            cut = through.cut or (part.label == "detach" and not part.backward)
            for item in hands or [Item(outputs[0])]:
                link = Link(item, through.made, through.source, cut)
                if hands:
                    self._put(link)
                if part.first <= facts.producer(item.value):
                    self._views[item.value] = link
            return
        self.hands[part] = hands
        for item in hands:
            self._put(Link(item, item, part))

    def _leave(self, frame: Part) -> None:
        for value, primal in self._facts.gradients(self._last_row(frame), Role.HANDED):
            maker = self._facts.producer(value)
            idle = [p for p in frame.children if self._facts.op(p.first) == Event.PASS_ON]
            if any(first <= maker < stop for first, stop in frame.ranges):
                link = self.trace(Item(value))
                self.primals.setdefault(value, primal)
            elif idle:
                link = Link(Item(value), Item(value, primal), idle[0])
                self.hands[idle[0]].append(link.made)
            else:
                received = dict(self._facts.gradients(self._last_row(frame), Role.RECEIVED))
                link = self.trace(Item(value, received.get(value, NONE)))
            self._put(Link(Item(value, primal), link.made, link.source))

    def _put(self, link: Link) -> None:
        self._offers[link.read.value].append(link)

    def _sums_primals(self, parts: list[Part]) -> dict[int, int]:
        """For each sum's result, its primal, as told by the scope that receives the total."""
        primals: dict[int, int] = {}
        sums = sorted((part.first for part in parts if part.kind == NodeKind.SUM), reverse=True)
        for operands in map(self._facts.operands, sums):
            for result in operands.outputs:
                told = query.primal_of(self._facts.recording, result)
                primals[result] = primals.get(result, NONE) if told == NONE else told
                primals.update(dict.fromkeys(operands.inputs, primals[result]))
                if primals[result] != NONE:
                    self._received.update((value, primals[result]) for value in operands.inputs)
        return primals

    def _summed_primal(self, reads: list[Item], result: int) -> int:
        """The value whose gradients a sum adds, or -1 where the recording leaves it in doubt."""
        if self._summed[result] != NONE:
            return self._summed[result]
        # The total is reached outside the drawing, so go by what is on offer.
        options = []
        for item in reads:
            offers = (link.read for link in self._offers.get(item.value, ()))
            if primals := {o.primal for o in offers if o.key not in self._received} - {NONE}:
                options.append(primals)
        common = set.intersection(*options) if options else set()
        return common.pop() if len(common) == 1 else NONE

    def _hands_gradients(self, frame: Part) -> bool:
        kind = self._facts.tables.scopes.kind.item(frame.row)
        return kind in (ScopeKind.OPERATOR, ScopeKind.FUNCTION)

    def _last_row(self, frame: Part) -> int:
        """In the joint view a custom Function's frame has two rows; the later has the gradients."""
        scopes = self._facts.tables.scopes
        rows = self._facts.recording.path(self._facts.tables.steps.scope.item(frame.stop - 1))
        original = scopes.original.item(frame.row)
        return next((row for row in rows if scopes.original.item(row) == original), frame.row)
