"""Copies what the script prints into the recording."""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, Literal

from ..patches import override

Stream = Literal["stdout", "stderr"]


def flush_streams() -> None:
    for stream in (sys.stderr, sys.stdout):
        with suppress(Exception):
            stream.flush()


class Tee(threading.local):
    """Shadows the streams' `write`. They stay the same objects, so a logger made earlier is
    copied too, and `isatty`, `fileno` and `buffer` are the real ones."""

    _muted = False

    def __init__(self, copy: Callable[[Stream, str], None], before: Callable[[str], None]) -> None:
        self._copy, self._before = copy, before

    def install(self, undo: ExitStack) -> None:
        self._shadow(undo, sys.stdout, "stdout")
        if sys.stderr is not sys.stdout:
            self._shadow(undo, sys.stderr, "stderr")

    def aside(self, say: Callable[[str], None]) -> Callable[[str], None]:
        """`say`, kept out of the recording."""

        def said_aside(text: str) -> None:
            outer, self._muted = self._muted, True
            try:
                say(text)
            finally:
                self._muted = outer

        return said_aside

    def _shadow(self, undo: ExitStack, stream: Any, name: Stream) -> None:
        if not hasattr(stream, "__dict__"):
            return
        # The script may keep `write`, and call it once the recording has ended.
        original, ended = stream.write, threading.Event()
        undo.callback(ended.set)

        def write(*args: Any) -> int:
            text = args[0] if args and isinstance(args[0], str) else ""
            self._before(text)
            written = original(*args)
            if text and not (self._muted or ended.is_set()):
                self._copy(name, text)
            return written

        # A wrapper of a stream may pass `setattr` on to the stream inside it.
        override(undo, vars(stream), "write", write)
