"""Breakpoints: places with a condition, hit alike with time and against it."""

import re
from dataclasses import dataclass
from pathlib import PurePath

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ...tracer import query
from ...tracer.query import Direction, OnLine, StepFilter
from ...tracer.recording import Recording
from .conditions import QUANTITIES, WORDS, parse_condition
from .cursor import Stuck
from .search import KINDS

_NAMED = {"op": query.InOperator} | {word: kind for kind, word in KINDS.items()}


@dataclass(eq=False)
class Breakpoint:
    """Hit on entering all its places; with a condition on values, at each step that meets it."""

    places: tuple[StepFilter, ...]
    condition: query.Condition | None = None
    enabled: bool = True

    def __str__(self) -> str:
        condition = [f"if {self.condition.text}"] if self.condition else []
        return " ".join([*map(str, self.places), *condition])

    def hits(self, recording: Recording, first: int, stop: int) -> NDArray[np.bool_]:
        return query.hits(recording, self.places, self.condition, first, stop)


class Breakpoints(list[Breakpoint]):
    def next_hit(self, recording: Recording, step: int, direction: Direction) -> int | None:
        def hits(first: int, stop: int) -> ArrayLike:
            return sum(point.hits(recording, first, stop) for point in self if point.enabled)

        return query.find_step(recording, hits, step + direction, direction)

    def hit_at(self, recording: Recording, step: int) -> Breakpoint | None:
        return next((p for p in self if p.enabled and p.hits(recording, step, step + 1)[0]), None)

    def on_line(self, line: OnLine) -> list[Breakpoint]:
        return [point for point in self if line in point.places]


def parse_breakpoint(recording: Recording, text: str, file: str) -> Breakpoint:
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
    places = _parse_places(recording, where.split(), file)
    if not places and not condition:
        raise Stuck("Give a line, an operator, a module, an iteration or a condition.")
    return Breakpoint(places, parse_condition(condition[0]) if condition else None)


def _parse_places(recording: Recording, words: list[str], file: str) -> tuple[StepFilter, ...]:
    places = []
    remaining = iter(words)
    for word in remaining:
        keyword = word if word in (*_NAMED, "line", "iteration") else ""
        name = next(remaining, "") if keyword else word
        if not name:
            raise Stuck(f"“{keyword}” needs a name or a number after it.")
        places.append(_parse_place(recording, keyword, name, file))
    return tuple(places)


def _parse_place(recording: Recording, keyword: str, name: str, file: str) -> StepFilter:
    numbered = re.fullmatch(r"(?:(.*):)?([0-9]{1,9})", name)
    if keyword == "iteration" and numbered:
        return query.InIteration(int(numbered[2]))
    if keyword in ("", "line") and numbered:
        return _find_line(recording, numbered[1] or file, int(numbered[2]))
    if keyword in ("line", "iteration"):
        raise Stuck(f"“{keyword}” needs a number, not “{name}”.")
    for place in query.filters_named(recording, name):
        if isinstance(place, _NAMED.get(keyword, StepFilter)):
            return place
    is_known = query.resolve(recording, name)  # as a module that ran no operator is
    nearest = "" if is_known else ", ".join(query.nearest_names(recording, name))
    problem = f"No step has the {keyword or 'operator, module or variable'} “{name}”."
    raise Stuck(f"{problem} The nearest names: {nearest}." if nearest else problem)


def _find_line(recording: Recording, file: str, line: int) -> OnLine:
    parts = PurePath(file).parts
    lines = [p for p in query.catalogue(recording) if isinstance(p, OnLine) and p.line == line]
    for place in sorted(lines, key=lambda place: place.file != file):
        if PurePath(place.file).parts[-len(parts) :] == parts:
            return place
    raise Stuck(f"No tensor operation ran on line {line} of {PurePath(file).name or 'the script'}.")
