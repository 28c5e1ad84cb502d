"""Keeps gradwalk's frames from counting towards the script's recursion limit."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from typing import Any

_ON_TOP = 50
"""For the recorder's own calls, above the script's deepest frame."""
_HIGHEST = 2**31 - 1

_get, _set = sys.getrecursionlimit, sys.setrecursionlimit
_extra: int | None = None
"""By how much the real limit exceeds the one that the script sees."""


@contextmanager
def room_for_our_frames() -> Iterator[None]:
    """For those beneath the script, which is about to start, and for those on top of it."""
    global _extra
    _extra = 0
    _widen(sum(1 for _ in traceback.walk_stack(sys._getframe())) + _ON_TOP)
    sys.getrecursionlimit, sys.setrecursionlimit = _scripts_limit, _set_scripts_limit
    try:
        yield
    finally:
        sys.getrecursionlimit, sys.setrecursionlimit = _get, _set
        with suppress(RecursionError):
            _set(_scripts_limit())
        _extra = None


class _ExtraFrame:
    """Stands inside a wrapper that a script can recurse through, and makes room for its frame."""

    __slots__ = ("_deepest", "_depth")

    def __init__(self) -> None:
        self._depth, self._deepest = 0, 1

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth > self._deepest:
            self._deepest = self._depth
            _widen(1)

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth and self._deepest > 1:
            _widen(1 - self._deepest)
            self._deepest = 1


extra_frame = _ExtraFrame()


def _widen(frames: int) -> None:
    global _extra
    if _extra is not None:
        with suppress(RecursionError, OverflowError):
            _set(_get() + frames)
            _extra += frames


@wraps(_get)
def _scripts_limit() -> int:
    return _get() - (_extra or 0)


@wraps(_set)
def _set_scripts_limit(limit: Any, /) -> None:
    global _extra
    if _extra is not None and type(limit) is int and 0 < limit <= _HIGHEST:
        _extra = min(_extra, _HIGHEST - limit)
        limit += _extra
    _set(limit)
