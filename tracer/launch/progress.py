"""A line on the terminal that says how far a long run has come."""

import _thread
import builtins
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from ..patches import override

_STDERR = 2
_PERIOD_SECONDS = 0.5
_ERASE = "\x1b[K"
# Drawn from the cursor on, unwrapped, and the cursor is put back: nothing printed is overwritten.
_DRAW = f"\x1b7\x1b[?7l{_ERASE}{{}}\x1b[?7h\x1b8"


class ProgressLine:
    """It keeps away from a prompt, and from the script's own progress bar."""

    def __init__(self, status: Callable[[], str]) -> None:
        self._status = status
        self._lock = threading.RLock()
        self._process = 0
        self._shown = self._line_is_busy = self._just_written = False

    def install(self, undo: ExitStack) -> None:
        if not _is_terminal():
            return
        self._process, done = os.getpid(), threading.Event()
        undo.callback(self.make_way, "?")  # With no line end, so nothing more is drawn.
        undo.callback(done.set)
        override(undo, builtins, "input", partial(self._input, builtins.input))
        # Not a `Thread`: a script may wait for all that `threading.enumerate` lists.
        _thread.start_new_thread(self._keep_drawing, (done,))

    def make_way(self, text: str) -> None:
        """Comes before anything else is written to the terminal."""
        if self._process and self._process == os.getpid():
            with self._lock:
                if self._shown:
                    self._write(_ERASE)
                self._shown, self._just_written = False, True
                if text:
                    self._line_is_busy = not text.endswith("\n")

    def _input(self, ask: Callable[..., str], *args: Any) -> str:
        """On a terminal, `input` writes its prompt past `sys.stdout`."""
        self.make_way("?")
        try:
            return ask(*args)
        finally:
            self.make_way("\n")

    def _keep_drawing(self, done: threading.Event) -> None:
        drawn = ""
        while not done.wait(_PERIOD_SECONDS):
            status = self._status()
            with self._lock:
                if status != drawn and not (self._line_is_busy or self._just_written):
                    self._write(_DRAW.format(status))
                    self._shown, drawn = True, status
                self._just_written = False

    def _write(self, text: str) -> None:
        # The script may have sent its stderr to a file since.
        if os.isatty(_STDERR):
            with suppress(OSError):
                os.write(_STDERR, text.encode())


def _is_terminal() -> bool:
    """Ranks share one terminal, so only the first draws."""
    if os.environ.get("TERM") == "dumb" or os.environ.get("LOCAL_RANK", "0") != "0":
        return False
    return os.isatty(_STDERR)
