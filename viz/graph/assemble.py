"""Writes wired parts down as a structure and its numbers."""

from collections import defaultdict

import numpy as np

from ...tracer.store import NONE, Role, ScopeFlag, StepFlag, ValueFlag
from .boundary import Item, distinct
from .ends import is_parameter, values_of
from .facts import Facts
from .model import Edge, Marks, Node, NodeKind, Outlet, Quantity, Span, Tag
from .part import Part
from .wiring import Link, Wiring

_MOST_OUTLETS = 6
_MOST_TAGS = 4
_COUNTLESS = 64
"""Of a step with more results than this, only those that the drawing reads are shown."""
_BOXES = (NodeKind.BOX, NodeKind.FOLD)
_GRAVITY = ("", "inf", "NaN")


class Assembly:
    def __init__(
        self, facts: Facts, wiring: Wiring, parts: list[Part], wires: set[int], pass_: int
    ) -> None:
        self._facts, self._wiring, self._wires = facts, wiring, wires
        self._pass_step = facts.tables.scopes.first.item(pass_) if pass_ != NONE else 0
        self._index = {part: i for i, part in enumerate(parts)}
        self._saved = self._saved_values()
        self._read: defaultdict[Part, list[Link]] = defaultdict(list)
        self._reader: dict[int, Part] = {}
        for part in parts:
            for link in wiring.links.get(part, ()):
                if link.source and (id(link) in wires or link.source.backward == part.backward):
                    self._read[link.source].append(link)
                    self._reader[id(link)] = part
        self._outlet_of: dict[int, int] = {}
        outlets = {part: self._outlets(part) for part in parts}
        self.nodes: list[Node] = []
        self.marks: list[Marks] = []
        self.edges: list[Edge] = []
        self.flows: list[Quantity] = []
        for part in parts:
            self._add(part, outlets[part])

    def spans(self) -> list[Span]:
        readers: dict[int, Part] = {}
        for part in reversed(self._index):
            readers.update((link.made.value, part) for link in self._wiring.links.get(part, ()))
        spans = self._wiring.spans
        following, nearest = [], next((p for *_, p in reversed(spans) if not p.folded), None)
        for *_, part in reversed(spans):
            nearest = nearest if part.folded else part
            following.append(nearest)
        found = []
        for (first, stop, part), near in zip(spans, reversed(following), strict=True):
            shown = part
            if part.folded:
                link = self._wiring.links[part][0]
                reader = readers.get(link.made.value)
                touches = near and any(
                    other.made.value == link.made.value for other in self._wiring.links[near]
                )
                shown = near if touches else link.source or reader or near
            if shown in self._index:
                found.append(Span(first, stop, self._index[shown], part.settled, part.folded))
        return found

    def _outlets(self, part: Part) -> list[Item]:
        """What leaves a part. Also notes the outlet of each link that starts there."""
        if part.open or not part.wired or part.kind == NodeKind.OUTPUT:
            return []
        items = list({item.key: item for item in self._wiring.hands.get(part, ())}.values())
        links = self._read[part]
        if part.kind == NodeKind.LEAF:
            items = [Item(*pair) for pair in self._facts.gradients(part.row, Role.HANDED)]
        elif part.kind == NodeKind.STEP or not (items or links or part.backward):
            made = self._facts.operands(part.stop - 1).outputs
            if len(made) <= _COUNTLESS:
                items += map(Item, made)
            elif not links:
                items.append(Item(made[0], bundle=np.array(made)))
        places = {item.key: i for i, item in enumerate(items)}
        by_value = {item.value: item for item in items}
        for link in links:
            if link.made.primal == NONE and link.made.bundle is None:
                # A box that resumes can read a gradient before the wiring knows its primal.
                link.made = by_value.get(link.made.value, link.made)
            if link.made.key not in places:
                places[link.made.key] = len(items)
                items.append(link.made)
            elif link.made.bundle is not None:
                items[places[link.made.key]] = link.made
        groups = self._groups(part, items, [(places[link.made.key], link) for link in links])
        outlet = {place: i for i, group in enumerate(groups) for place in group}
        self._outlet_of.update((id(link), outlet[places[link.made.key]]) for link in links)
        return [_bundle([items[i] for i in g]) if len(g) > 1 else items[g[0]] for g in groups]

    def _groups(
        self, part: Part, items: list[Item], links: list[tuple[int, Link]]
    ) -> list[list[int]]:
        """The items that share an outlet: those of one name that go to or from other iterations."""
        readers: defaultdict[int, set[Part]] = defaultdict(set)
        for place, link in links:
            readers[place].add(self._reader[id(link)])
        crowded = len(items) > _MOST_OUTLETS
        groups: defaultdict[object, list[int]] = defaultdict(list)
        for place, item in enumerate(items):
            to = frozenset(readers.get(place, ()))
            if not to:
                groups[None if crowded else place].append(place)
            elif crowded or any(p.kind == NodeKind.FOLD for p in (part, *to)):
                groups[to, "" if crowded else self._given_name(item, part)].append(place)
            else:
                groups[place].append(place)
        return list(groups.values()) if len(groups) <= _MOST_OUTLETS else [list(range(len(items)))]

    def _add(self, part: Part, outlets: list[Item]) -> None:
        links = self._wiring.links.get(part, [])
        index, name = self._index[part], part.name
        wired: dict[tuple[int, int], list[Link]] = {}
        named: list[Link] = []
        slots: dict[int, int] = {}
        for slot, link in enumerate(links):
            slots[id(link)] = slot
            if link.source and id(link) in self._wires:
                outlet = self._index[link.source], self._outlet_of[id(link)]
                wired.setdefault(outlet, []).append(link)
            else:
                named.append(link)
        for (source, outlet), shared in wired.items():
            # `x * x` has two edges from one outlet, but a bundle has one.
            several = len({link.made.key for link in shared}) > 1
            for link in shared[:1] if several else shared[:2]:
                item = _bundle([each.read for each in shared]) if several else link.read
                slot = slots[id(link)]
                self.edges.append(Edge(source, outlet, index, slot, part.backward, link.cut))
                self.flows.append(self._quantity(item))
        tags = self._tags(part, named, slots)

        if part.kind == NodeKind.INPUT:
            name = self._name(outlets[0], part)
        elif part.kind == NodeKind.OUTPUT:
            name = self._name(links[0].read, part)
        elif part.kind == NodeKind.SUM and outlets:
            name = self._given_name(outlets[0], part)
        if part.kind == NodeKind.STEP:
            outlets = [i._replace(value=self._facts.as_named(i.value)) for i in outlets]
        named_outlets = [self._outlet(item, part) for item in outlets]
        if (grads := self._wiring.grads.get(part)) is not None:
            outlets = [*outlets, Item(int(grads[0]), bundle=grads)]
            named_outlets.append(Outlet(".grad", "", bundle=True))
        parent = self._index.get(part.parent, NONE) if part.parent else NONE
        partner = self._index.get(part.partner, NONE) if part.partner else NONE
        self.nodes.append(
            Node(
                part.kind, part.label, name, part.line, part.backward, parent, part.open, partner,
                part.carry, tuple(named_outlets),
                tuple(tag for tag, _ in tags),
            )
        )  # fmt: skip
        sizes = tuple(map(self._quantity, outlets))
        self.marks.append(
            Marks(
                part.first, part.stop, part.caption, sizes,
                tuple(self._quantity(item) for _, item in tags),
                self._born(part, links, sizes), self._failed(part), part.key,
            )
        )  # fmt: skip

    def _tags(self, part: Part, links: list[Link], slots: dict[int, int]) -> list[tuple[Tag, Item]]:
        links = list({link.read.key: link for link in reversed(links)}.values())[::-1]
        crowded = len(links) > (_MOST_TAGS // 2 if part.kind in _BOXES else _MOST_TAGS)
        groups: defaultdict[tuple[bool, bool], list[Link]] = defaultdict(list)
        for link in links:
            saved = self._is_saved(link, part)
            groups[saved, not saved and is_parameter(self._facts, link.made.value)].append(link)
        tags = []
        for (saved, parameters), group in groups.items():
            items = [link.read for link in group]
            if crowded and len(group) > 1:
                items = [_bundle([link.made for link in group] if parameters else items)]
            for link, item in zip(group, items, strict=False):
                bundle = item.bundle is not None
                source = self._index.get(link.source, NONE) if link.source and not bundle else NONE
                name = "saved" if bundle and saved else self._name(item, part)
                if saved and not bundle and self._is_own_result(item.value, part):
                    name = "out"
                shape = "" if bundle else self._facts.shape(item.value)
                tags.append((Tag(name, shape, slots[id(link)], saved, bundle, source), item))
        return sorted(tags, key=lambda pair: pair[0].slot)

    def _outlet(self, item: Item, part: Part) -> Outlet:
        if item.bundle is not None:
            return Outlet(self._name(item, part), "", bundle=True)
        name = "" if part.kind == NodeKind.LEAF else self._given_name(item, part)
        return Outlet(name, self._facts.shape(item.value), item.value in self._saved)

    def _primal(self, item: Item) -> int:
        return item.primal if item.primal != NONE else self._wiring.primals.get(item.value, NONE)

    def _given_name(self, item: Item, part: Part) -> str:
        primal = self._primal(item)
        if primal == NONE:
            return _local(self._facts.given_name(item.value), part)
        name = self._facts.name(primal)
        is_view_of_named = "." in name
        return (
            "∇" + _local(name, part) if is_view_of_named or self._facts.given_name(primal) else ""
        )

    def _name(self, item: Item, part: Part) -> str:
        primal = self._primal(item)
        if item.bundle is not None:
            if (self._facts.tables.values.flags[item.bundle] & ValueFlag.PARAMETER.value).all():
                return "parameters"
            return "gradients" if primal != NONE else "tensors"
        if primal != NONE:
            return "∇" + _local(self._facts.name(primal), part)
        step = self._facts.producer(item.value)
        backward = step != NONE and self._facts.has(step, StepFlag.BACKWARD)
        if backward and not self._facts.has(step, StepFlag.RECOMPUTED):
            return _local(self._facts.given_name(item.value), part) or "gradient"
        return _local(self._facts.name(item.value), part)

    def _is_own_result(self, value: int, part: Part) -> bool:
        """Whether an operator's backward reads a result of its forward that has no name."""
        if part.kind != NodeKind.OPERATOR or self._facts.given_name(value):
            return False
        origin = self._facts.tables.scopes.origin.item(part.row)
        return origin != NONE and self._facts.operands(origin).outputs == [value]

    def _is_saved(self, link: Link, part: Part) -> bool:
        if not part.backward or part.kind == NodeKind.SUM or link.read.primal != NONE:
            return False
        if part.kind == NodeKind.STEP and self._facts.has(part.first, StepFlag.ACCUMULATES):
            return False
        return self._facts.producer(link.made.value) < self._pass_step

    def _saved_values(self) -> set[int]:
        saved: set[int] = set()
        for part, links in self._wiring.links.items():
            if part.backward:
                saved.update(link.made.value for link in links if self._is_saved(link, part))
            elif part.kind == NodeKind.STEP:
                own = self._facts.operands(part.first).saved
                saved.update(own, (link.made.value for link in links if link.read.value in own))
        return saved | {self._facts.as_named(value) for value in saved}

    def _quantity(self, item: Item) -> Quantity:
        if item.bundle is None:
            return self._facts.quantity(item.value)
        return self._facts.total(item.bundle)

    def _born(self, part: Part, links: list[Link], made: tuple[Quantity, ...]) -> str:
        worst = max((size.fault for size in made), key=_GRAVITY.index, default="")
        if not worst or part.kind in (NodeKind.INPUT, NodeKind.LEAF):
            return ""
        read = (self._quantity(link.read).fault for link in links)
        return "" if any(_GRAVITY.index(f) >= _GRAVITY.index(worst) for f in read) else worst

    def _failed(self, part: Part) -> bool:
        if part.open or part.kind in (NodeKind.INPUT, NodeKind.OUTPUT, NodeKind.UNTAKEN):
            return False
        last, scopes = part.stop - 1, self._facts.tables.scopes
        if self._facts.has(last, StepFlag.FAILED) or self._facts.label(last) == "raise":
            return True
        return part.row != NONE and bool(scopes.flags.item(part.row) & ScopeFlag.FAILED.value)


def _bundle(items: list[Item]) -> Item:
    singles = np.array([item.value for item in items if item.bundle is None], np.int64)
    many = [values_of(item) for item in items if item.bundle is not None]
    return items[0]._replace(bundle=distinct(np.concatenate([singles, *many])))


def _local(name: str, part: Part) -> str:
    return name.removeprefix(part.module + ".") if part.module else name
