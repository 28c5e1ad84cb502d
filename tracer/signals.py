"""Turns the signals that would kill the script into an ending that keeps the recording."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_FATAL = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_REPEAT_SECONDS = 2.0


class Terminated(BaseException):
    """Raised into the script by a signal that it does not handle itself."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number


class _Terminate:
    def __init__(self) -> None:
        self._last = -_REPEAT_SECONDS

    def __call__(self, number: int, _frame: FrameType | None) -> None:
        # `timeout` signals the process and then its group; the second must not cut the cleanup.
        if time.monotonic() - self._last >= _REPEAT_SECONDS:
            self._last = time.monotonic()
            raise Terminated(number)


@contextmanager
def fatal_signals_raised() -> Iterator[None]:
    """Afterwards all handlers are as before, the script's own too."""
    handler = _Terminate()
    with _handlers_restored() as before:
        for number in _FATAL:
            if before.get(number) == signal.SIG_DFL:
                signal.signal(number, handler)
        yield


@contextmanager
def signals_held() -> Iterator[None]:
    """Lets the recording be finished and saved. Only a second Ctrl-C gets through."""

    def hold(number: int, _frame: FrameType | None) -> None:
        if number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)

    with _handlers_restored() as before:
        for number in before:
            signal.signal(number, hold)
        yield


@contextmanager
def _handlers_restored() -> Iterator[dict[int, Any]]:
    numbers = (
        [signal.SIGINT, *_FATAL] if threading.current_thread() is threading.main_thread() else []
    )
    before = {n: handler for n in numbers if (handler := signal.getsignal(n)) is not None}
    try:
        yield dict(before)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _die_as_usual() -> None:
    """A pool ends its workers with SIGTERM."""
    for number in _FATAL:
        if isinstance(signal.getsignal(number), _Terminate):
            signal.signal(number, signal.SIG_DFL)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_die_as_usual)
