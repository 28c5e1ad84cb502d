"""What commands write: one-line messages on stderr, and strict JSON alone on stdout."""

import ctypes
import io
import json
import math
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from contextvars import ContextVar
from typing import Any, TextIO

from ..text import plain

_STDOUT, _STDERR = 1, 2
_json_stream: ContextVar[TextIO] = ContextVar("json_stream")


class UsageError(Exception):
    """Bad usage or an unreadable target: the command prints this one line and exits 2."""


def say(message: str) -> None:
    """One line of our own, on stderr."""
    # A script may have closed it, and so has a terminal that hung up.
    with suppress(OSError, ValueError):
        print(f"gradwalk: {plain(message)}", file=sys.stderr, flush=True)


def escape_unprintable() -> None:
    """Keeps `∇` from failing on an ASCII stdout. Call it after the script, which could tell."""
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.closed:
        sys.stdout.reconfigure(errors="backslashreplace")


def print_json(data: Any) -> None:
    """Prints strict JSON, in which a non-finite number is "nan", "inf" or "-inf"."""
    stream = _json_stream.get(sys.stdout)
    print(json.dumps(_strict(data), allow_nan=False), file=stream, flush=True)


def _strict(data: Any) -> Any:
    if isinstance(data, float):
        return data if math.isfinite(data) else str(float(data))
    if isinstance(data, dict):
        return {key: _strict(item) for key, item in data.items()}
    if isinstance(data, list | tuple):
        return [_strict(item) for item in data]
    return data


@contextmanager
def stdout_reserved_for_json(for_good: bool) -> Iterator[None]:
    """Sends all of stdout to stderr, from C and child processes too, but for `print_json`.

    `for_good` leaves it so, because a script's threads and exit handlers may print later still.
    """
    with ExitStack() as undo:
        stream = sys.stdout
        stream.flush()
        saved = undo.enter_context(open(os.dup(_STDOUT), "w", encoding="ascii"))
        if _descriptor(stream) == _STDOUT:
            stream = saved
        else:
            undo.enter_context(redirect_stdout(_ToStderr()))
        os.dup2(_STDERR, _STDOUT)
        if not for_good:
            undo.callback(os.dup2, saved.fileno(), _STDOUT)
            undo.callback(_flush_stdout)
        undo.callback(_json_stream.reset, _json_stream.set(stream))
        yield


class _ToStderr(io.TextIOBase):
    """An object apart from stderr, so that the recording can tell the two streams apart."""

    def __init__(self) -> None:
        self._write = sys.stderr.write

    def write(self, text: str) -> int:
        return self._write(text)


def _descriptor(stream: TextIO) -> int | None:
    try:
        return stream.fileno()
    except (OSError, ValueError):
        return None


def _flush_stdout() -> None:
    with suppress(ValueError):
        sys.stdout.flush()
    if os.name == "posix":
        ctypes.CDLL(None).fflush(None)
