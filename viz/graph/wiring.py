"""Finds the part from which each operand of each part comes."""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from ...tracer.recording import NONE, Event, Role, ScopeKind, StepFlag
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
        self._offers: dict[Key, Link] = {}
        self._offered: defaultdict[int, list[int]] = defaultdict(list)
        self._taken: set[Key] = set()
        self._views: dict[int, Link] = {}

        boundaries = {part: boundary(facts, part, starts) for part in closed}
        self.grads = {p: b.grads for p, b in boundaries.items() if b.grads is not None}
        self._received = {item.key for found in boundaries.values() for item in found.reads}
        frames = [part for part in parts if part.open and self._hands_gradients(part)]
        # A frame's gradients are on offer once all its steps have run.
        for part in sorted(closed + frames, key=lambda p: p.stop - 0.5 if p.open else p.first):
            if part.open:
                self._leave(part)
            else:
                self._connect(part, boundaries[part].reads, boundaries[part].hands)

    def part_at(self, step: int) -> Part | None:
        index = bisect_right(self._firsts, step) - 1
        return self.spans[index][2] if index >= 0 and step < self.spans[index][1] else None

    def untaken(self) -> list[Link]:
        """The gradients that were handed on, and that no part of the drawing reads."""
        return [link for key, link in self._offers.items() if key not in self._taken]

    def trace(self, item: Item, guess: bool = False) -> Link:
        """With `guess`, a gradient whose primal is unknown is the one that was handed last."""
        offer = self._offer(item, guess)
        if offer:
            self._taken.add(offer.read.key)
        found = offer or self._views.get(item.value)
        if found:
            made = found.made if item.bundle is None else found.made._replace(bundle=item.bundle)
            return Link(item, made, found.source, found.cut)
        source = self.part_at(self._facts.producer(item.value))
        if source is None or not source.wired or source.folded:
            return Link(item, item, None)
        for hand in self.hands.get(source, ()):
            if hand.value == item.value or (hand.bundle is not None and item.value in hand.bundle):
                self._taken.add(hand.key)
                return Link(item, hand._replace(value=item.value, bundle=item.bundle), source)
        return Link(item, item._replace(primal=NONE), source)

    def _offer(self, item: Item, guess: bool) -> Link | None:
        primals = self._offered.get(item.value)
        if not primals:
            return None
        if item.key in self._offers:
            return self._offers[item.key]
        storage = self._facts.tables.values.storage
        for primal in reversed(primals):
            key = item.value, primal
            if key in self._taken or key in self._received:
                continue
            if item.primal == NONE:
                if guess:
                    return self._offers[key]
            elif primal == NONE or storage.item(primal) == storage.item(item.primal):
                return self._offers[key]
        return None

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
        self._offers[link.read.key] = link
        self._taken.discard(link.read.key)
        self._offered[link.read.value].append(link.read.primal)

    def _summed_primal(self, reads: list[Item], result: int) -> int:
        """The value whose gradients a sum adds, or -1 where the recording leaves it in doubt."""
        known = self._facts.recording.gradient_primal
        options = [
            {
                primal
                for primal in self._offered.get(item.value, ())
                if (item.value, primal) not in self._received
                and (item.value, primal) not in self._taken
            }
            - {NONE}
            for item in reads
        ]
        options = [found for found in options if found]
        if not options:
            return known(result)
        common = set.intersection(*options) or set.union(*options)
        if len(common) == 1:
            return common.pop()
        hints = (known(value) for value in [result, *(item.value for item in reads)])
        return next((primal for primal in hints if primal in common), NONE)

    def _hands_gradients(self, frame: Part) -> bool:
        kind = self._facts.tables.scopes.kind.item(frame.row)
        return kind in (ScopeKind.OPERATOR, ScopeKind.FUNCTION)

    def _last_row(self, frame: Part) -> int:
        """In the joint view a custom Function's frame has two rows; the later has the gradients."""
        scopes = self._facts.tables.scopes
        rows = self._facts.recording.path(self._facts.tables.steps.scope.item(frame.stop - 1))
        original = scopes.original.item(frame.row)
        return next((row for row in rows if scopes.original.item(row) == original), frame.row)
