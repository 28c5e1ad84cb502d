"""Breakpoints: places with a condition, hit alike with time and against it."""

import re
from dataclasses import dataclass
from pathlib import PurePath

import numpy as np

from ...tracer.recording import Recording
from ...tracer.store import NONE, Column
from .conditions import QUANTITIES, WORDS, Condition, parse_condition
from .places import Iteration, Line, Module, Operator, Place, Variable
from .scanning import Direction, Stuck, find_step
from .search import Catalogue

_NAMED = {"op": Operator, "operator": Operator, "module": Module, "variable": Variable}


@dataclass(eq=False)
class Breakpoint:
    """Hit on entering all its places; with a condition on values, at each step that meets it."""

    places: tuple[Place, ...]
    condition: Condition | None = None
    enabled: bool = True

    def __str__(self) -> str:
        condition = [f"if {self.condition.text}"] if self.condition else []
        return " ".join([*map(str, self.places), *condition])

    def hits(self, recording: Recording, first: int, stop: int) -> Column:
        start = max(first - 1, 0)
        inside = np.ones(stop - start, bool)
        entering = np.zeros(stop - start, bool)
        for place in self.places:
            visits = place.visits(recording, start, stop)
            inside &= visits != NONE
            entering |= np.diff(visits, prepend=NONE) != 0
        if self.condition:
            inside &= self.condition.holds(recording, start, stop)
            entering |= self.condition.reads_values | np.diff(inside, prepend=False)
        return (inside & entering)[first - start :]

    def next_hit(self, recording: Recording, step: int, direction: Direction) -> int | None:
        return find_step(
            recording, lambda a, b: self.hits(recording, a, b), step + direction, direction
        )


class Breakpoints(list[Breakpoint]):
    def next_hit(
        self, recording: Recording, step: int, direction: Direction
    ) -> tuple[int, Breakpoint] | None:
        enabled = [point for point in self if point.enabled]
        if not enabled:
            return None

        def any_hits(first: int, stop: int) -> Column:
            return np.any([point.hits(recording, first, stop) for point in enabled], axis=0)

        hit = find_step(recording, any_hits, step + direction, direction)
        if hit is None:
            return None
        return hit, next(point for point in enabled if point.hits(recording, hit, hit + 1)[0])

    def on_line(self, line: Line) -> list[Breakpoint]:
        return [point for point in self if line in point.places]


def parse_breakpoint(text: str, catalogue: Catalogue, file: str) -> Breakpoint:
    """Reads `PLACE... [if CONDITION]`, or a bare condition. A bare number is a line of `file`."""
    where, *condition = re.split(r"(?:^|\s)if(?:\s|$)", text.strip(), maxsplit=1)
    opening = re.match(r"[\s(]*([a-z]*)", where.lower())
    word = opening[1] if opening else ""
    compares = any(sign in where for sign in "<>=")
    if not condition and (compares or word in (*WORDS, "not")) and word not in _NAMED:
        try:
            return Breakpoint((), parse_condition(where))
        except Stuck:
            if compares or word in QUANTITIES:
                raise
    places = _parse_places(where.split(), catalogue, file)
    if not places and not condition:
        raise Stuck("Give a line, an operator, a module, an iteration or a condition.")
    return Breakpoint(places, parse_condition(condition[0]) if condition else None)


def _parse_places(words: list[str], catalogue: Catalogue, file: str) -> tuple[Place, ...]:
    places = []
    remaining = iter(words)
    for word in remaining:
        keyword = word if word in (*_NAMED, "line", "iteration") else ""
        name = next(remaining, "") if keyword else word
        if not name:
            raise Stuck(f"“{keyword}” needs a name or a number after it.")
        places.append(_parse_place(keyword, name, catalogue, file))
    return tuple(places)


def _parse_place(keyword: str, name: str, catalogue: Catalogue, file: str) -> Place:
    known = [entry.place for entry in catalogue.entries]
    numbered = re.fullmatch(r"(?:(.*):)?([0-9]{1,9})", name)
    if keyword == "iteration" and numbered:
        return Iteration(int(numbered[2]))
    if keyword in ("", "line") and numbered:
        return _find_line(numbered[1] or file, int(numbered[2]), known)
    if keyword in ("line", "iteration"):
        raise Stuck(f"“{keyword}” needs a number, not “{name}”.")
    for kind in [_NAMED[keyword]] if keyword else (Operator, Module, Variable):
        short = name.split(".")[1] if kind is Operator and name.startswith("aten.") else name
        if kind(short) in known:
            return kind(name)
    raise Stuck(f"This run has no {keyword or 'operator, module or variable'} named “{name}”.")


def _find_line(file: str, line: int, known: list[Place]) -> Line:
    parts = PurePath(file).parts
    lines = [place for place in known if isinstance(place, Line) and place.line == line]
    for place in sorted(lines, key=lambda place: place.file != file):
        if PurePath(place.file).parts[-len(parts) :] == parts:
            return place
    raise Stuck(f"No tensor operation ran on line {line} of {PurePath(file).name or 'the script'}.")
