"""Turns the signals that would end the script into an ending that keeps the recording."""

import ctypes
import dis
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from types import CodeType, FrameType
from typing import Any

_FATAL = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_DEFAULTS = {signal.SIGINT: signal.default_int_handler, **dict.fromkeys(_FATAL, signal.SIG_DFL)}
_BOOKKEEPERS = (f"{__package__}.recorder.", f"{__package__}.launch.watch")
_REPEAT_SECONDS = 2.0
_SIGACTION_BYTES = 512
"""More than any system's `struct sigaction`, whose fields are never read here."""


class Terminated(BaseException):
    """Raised into the script by a signal that it does not handle itself."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number


def forwards_a_call(code: CodeType, offset: int) -> bool:
    """Whether it stands at `original(*args, **kwargs)`, doing the script's work and not its own."""
    return dis.opname[code.co_code[offset]] == "CALL_FUNCTION_EX"


class _Raise:
    """Raises the signal's exception, but not while the recorder is halfway through a row."""

    def __init__(self) -> None:
        self._terminated_at = -_REPEAT_SECONDS

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if number != signal.SIGINT:
            # `timeout` signals the process and then its group. The second must not cut the cleanup.
            if time.monotonic() - self._terminated_at < _REPEAT_SECONDS:
                return
            self._terminated_at = time.monotonic()
            _forget_children()
        error = KeyboardInterrupt() if number == signal.SIGINT else Terminated(number)
        if _can_raise(frame) or sys.getprofile():
            raise error
        sys.setprofile(partial(_raise_when_possible, error))


def _forget_children() -> None:
    """A signal to the group also kills a DataLoader's workers, over which its handler raises."""
    if hasattr(signal, "SIGCHLD"):
        while callable(handler := signal.getsignal(signal.SIGCHLD)) and handler is not _ignore:
            # Setting a handler first runs those that are pending.
            with suppress(Exception):
                signal.signal(signal.SIGCHLD, _ignore)


def _ignore(_number: int, _frame: FrameType | None) -> None:
    """Unlike `SIG_IGN`, it changes nothing for children, nor for a signal that is pending."""


def _raise_when_possible(error: BaseException, frame: FrameType, event: str, _: Any) -> None:
    if event == "return" and _can_raise(frame.f_back):
        # Python removes a profile function that raises.
        raise error


def _can_raise(frame: FrameType | None) -> bool:
    while frame and not str(frame.f_globals.get("__name__")).startswith(_BOOKKEEPERS):
        frame = frame.f_back
    return frame is None or forwards_a_call(frame.f_code, frame.f_lasti)


@contextmanager
def signals_raised(fatal: bool) -> Iterator[None]:
    """Handles Ctrl-C, and with `fatal` SIGTERM and SIGHUP, unless the program does so itself."""
    handler = _Raise()
    with _handlers_restored([signal.SIGINT, *(_FATAL if fatal else ())]) as before:
        for number in before:
            if before[number] == _DEFAULTS[number]:
                signal.signal(number, handler)
        yield


@contextmanager
def signals_held() -> Iterator[None]:
    """Lets the recording be finished and saved. Only a second Ctrl-C ends that."""

    def hold(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)
        elif number not in _FATAL:
            # One of the script's threads may be waiting for it.
            with suppress(Exception, SystemExit):
                before[number](number, frame)

    with _handlers_restored([*_DEFAULTS, *_handled()]) as before:
        for number in before:
            signal.signal(number, hold)
        yield


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Calls Python's handlers only at the end. Raising a signal again would wake asyncio twice."""

    def defer(number: int, _frame: FrameType | None) -> None:
        afterwards.callback(lambda: before[number](number, sys._getframe()))

    with ExitStack() as afterwards, _handlers_restored(_handled()) as before:
        for number in before:
            signal.signal(number, defer)
        yield


def _handled() -> list[Any]:
    return [number for number in signal.valid_signals() if callable(signal.getsignal(number))]


@contextmanager
def _handlers_restored(numbers: list[Any]) -> Iterator[dict[Any, Any]]:
    allowed = threading.current_thread() is threading.main_thread()
    before = {
        n: handler for n in numbers if allowed and (handler := signal.getsignal(n)) is not None
    }
    # A handler that is back may raise at once, and the rest must still come back.
    with ExitStack() as restore:
        for number, handler in before.items():
            # `signal.signal` removes a native handler that lies over Python's, as faulthandler's.
            action = ctypes.create_string_buffer(_SIGACTION_BYTES)
            if _sigaction()(number, None, action) == 0:
                restore.callback(_sigaction(), number, action, None)
            restore.callback(signal.signal, number, handler)
        yield before


@cache
def _sigaction() -> Callable[..., int]:
    return ctypes.CDLL(None).sigaction if os.name == "posix" else lambda *_: -1


def _die_as_usual() -> None:
    """A pool ends its workers with SIGTERM."""
    for number, default in _DEFAULTS.items():
        if isinstance(signal.getsignal(number), _Raise):
            signal.signal(number, default)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_die_as_usual)
