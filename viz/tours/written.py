"""Reads and checks a tour's TOML file. No recording is needed yet."""

import os
import re
import tomllib
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple, get_args

from ..errors import TourError
from ..graph import View
from .tour import PaneName

ASPECTS = ("grad", "backward_steps", "iterations", "residual_bytes")
PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]*?)(?:\.(" + "|".join(ASPECTS) + r"))?\}")
"""`{{`, `}}`, or a name in braces, which may hold dots and end in an aspect."""

_LARGEST_FILE, _DEEPEST, _MOST_DIGITS = 1 << 20, 32, 9
# An unclosed string matches too, or the search would start again at each quote within it.
_STRING_OR_COMMENT = re.compile(
    r'''"""(?:\\.?|[^\\])*?(?:"{3,5}|\Z)|'{3}.*?(?:'{3,5}|\Z)'''
    r"""|"(?:\\.|[^"\\\n])*"?|'[^'\n]*'?|#[^\n]*""",
    re.DOTALL,
)
_STEP_KEYS = {"file": str, "line": int, "op": str, "name": str, "iteration": list, "pass": int}
_PLACE_KEYS = {**_STEP_KEYS, "phase": ("forward", "backward")}
_NUMBER_KEYS = {**_STEP_KEYS, "operand": int, "carry": str, "loop": int}
_STOP_KEYS = {
    "at": dict, "text": str, "view": get_args(View), "pane": get_args(PaneName),
    "question": str, "answer": str, "answer_at": dict,
}  # fmt: skip
_TYPE_NAMES = {str: "text", int: "a whole number", dict: "a table", list: "a list"}


class Locator(NamedTuple):
    """Picks the first step that fits all that is given."""

    file: str | None = None
    line: int | None = None
    op: str | None = None
    name: str | None = None
    iteration: tuple[int, ...] = ()
    """Of the enclosing loops, outermost first; or of the innermost ones alone."""
    pass_: int | None = None
    phase: str = "forward"
    operand: int | None = None
    carry: str = ""
    loop: int = 0
    """A loop's line."""

    def __str__(self) -> str:
        given = (
            f"{key.rstrip('_')} = {list(value) if isinstance(value, tuple) else value!r}"
            for key, value in self._asdict().items()
            if value != self._field_defaults[key]
        )
        return f"{{ {', '.join(given)} }}"


class WrittenStop(NamedTuple):
    at: Locator
    text: str
    view: View | None = None
    pane: PaneName = "graph"
    question: str = ""
    answer: str = ""
    answer_at: Locator | None = None


@dataclass(frozen=True)
class TourFile:
    title: str
    numbers: dict[str, Locator]
    stops: tuple[WrittenStop, ...]


def read_tour(path: str | os.PathLike[str]) -> TourFile:
    try:
        with open(path, "rb") as file:
            return _tour(tomllib.loads(_within_limits(file.read(_LARGEST_FILE + 1))))
    except OSError as error:
        raise TourError(f"cannot read {path}: {error.strerror}") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise TourError(f"{path} is not a TOML file: {error}") from None
    except TourError as error:
        raise TourError(f"{path}: {error}") from None


def _within_limits(content: bytes) -> str:
    """`tomllib` has none: it recurses on brackets, and takes quadratic time over a dotted key."""
    if len(content) > _LARGEST_FILE:
        raise TourError(f"it is over {_LARGEST_FILE >> 20} MiB, the limit for a tour")
    text = content.decode("utf-8-sig")
    bare = _STRING_OR_COMMENT.sub("''", text)
    depths = accumulate(1 if bracket in "[{" else -1 for bracket in re.findall(r"[][{}]", bare))
    dots = (key.count(".") for key in re.split(r"[=,\n]", bare))
    if max(depths, default=0) > _DEEPEST or max(dots) > _DEEPEST:
        raise TourError(f"it nests more than {_DEEPEST} deep, the limit for a tour")
    if re.search(rf"\b\d(?:_?[^\W_]){{{_MOST_DIGITS}}}", bare):
        raise TourError(f"a number has more than {_MOST_DIGITS} digits, the limit for a tour")
    return text


def _tour(table: dict[str, Any]) -> TourFile:
    _check(table, {"title": str, "numbers": dict, "stop": list}, "the tour", "title", "stop")
    numbers = {
        name: _place(place, _NUMBER_KEYS, f"number {name}")
        for name, place in table.get("numbers", {}).items()
    }
    stops = (_stop(stop, f"stop {number}") for number, stop in enumerate(table["stop"], 1))
    return TourFile(table["title"], numbers, tuple(stops))


def _stop(table: Any, where: str) -> WrittenStop:
    _check(table, _STOP_KEYS, where, "at", "text")
    if table.keys() & {"question", "answer", "answer_at"}:
        _check(table, _STOP_KEYS, where, "question", "answer")
    fields = dict(table)
    for key in table.keys() & {"at", "answer_at"}:
        fields[key] = _place(table[key], _PLACE_KEYS, f"`{key}` of {where}")
    for key in table.keys() & {"text", "question", "answer"}:
        fields[key] = " ".join(table[key].split())
    return WrittenStop(**fields)


def _place(table: Any, keys: dict[str, Any], where: str) -> Locator:
    if isinstance(table, dict) and "iteration" in table and type(table["iteration"]) is not list:
        table = {**table, "iteration": [table["iteration"]]}
    _check(table, keys, where)
    iteration = tuple(table.get("iteration", ()))
    if any(type(number) is not int for number in iteration):
        raise TourError(f"`iteration` of {where} must be a whole number, or a list of them")
    if "carry" in table and not ("loop" in table and iteration):
        raise TourError(f"{where} names a carry, so it needs a `loop` and an `iteration`")
    fields = {"pass_" if key == "pass" else key: value for key, value in table.items()}
    return Locator(**fields)._replace(iteration=iteration)


def _check(table: Any, keys: dict[str, Any], where: str, *required: str) -> None:
    """`keys` gives each key's type, or the values that it may take."""
    if not isinstance(table, dict):
        raise TourError(f"{where} must be a table")
    for key, value in table.items():
        kind = keys.get(key)
        if kind is None:
            raise TourError(f"{where} has the unknown key `{key}`; it takes {', '.join(keys)}")
        if isinstance(kind, tuple) and value not in kind:
            raise TourError(f"`{key}` of {where} must be one of {', '.join(kind)}")
        if isinstance(kind, type) and type(value) is not kind:
            raise TourError(f"`{key}` of {where} must be {_TYPE_NAMES[kind]}")
    for key in required:
        if table.get(key) in (None, "", []):
            raise TourError(f"{where} has no `{key}`")
