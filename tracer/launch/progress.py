"""A line on the terminal that says how far a long run has come."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_PERIOD_SECONDS = 0.5
_ERASE = "\r\x1b[K"


class ProgressLine:
    """It shows only while the cursor is at the start of an empty line, so it never cuts into a
    prompt or the script's own progress bar."""

    def __init__(self, status: Callable[[], str]) -> None:
        self._status = status
        self._lock = threading.RLock()
        self._process = 0
        self._descriptor = -1
        self._shown = self._line_is_busy = self._just_written = False

    @contextmanager
    def showing(self) -> Iterator[None]:
        if not _is_terminal():
            yield
            return
        self._descriptor, self._process = os.dup(sys.stderr.fileno()), os.getpid()
        done = threading.Event()
        thread = threading.Thread(target=self._keep_drawing, args=[done], daemon=True)
        thread.start()
        try:
            yield
        finally:
            if self._process == os.getpid():
                done.set()
                thread.join()
                self.make_way("")
                self._process = 0
                os.close(self._descriptor)

    def make_way(self, text: str) -> None:
        """Comes before anything else is written to the terminal."""
        if self._process and self._process == os.getpid():
            with self._lock:
                if self._shown:
                    self._write(_ERASE)
                self._shown, self._just_written = False, True
                if text:
                    self._line_is_busy = not text.endswith("\n")

    def _keep_drawing(self, done: threading.Event) -> None:
        last = None
        while not done.wait(_PERIOD_SECONDS):
            status = self._status()
            with self._lock:
                if status == last or not status:
                    # The script may be waiting for input, or in a debugger.
                    continue
                if not (self._line_is_busy or self._just_written):
                    self._draw(status)
                    last = status
                self._just_written = False

    def _draw(self, status: str) -> None:
        with suppress(OSError):
            width = os.get_terminal_size(self._descriptor).columns or 80
            self._write(f"{_ERASE}{status[: width - 1]}\r")
            self._shown = True

    def _write(self, text: str) -> None:
        with suppress(OSError):
            os.write(self._descriptor, text.encode())


def _is_terminal() -> bool:
    """Ranks share one terminal, so only the first draws."""
    if os.environ.get("TERM") == "dumb" or os.environ.get("LOCAL_RANK", "0") != "0":
        return False
    try:
        return os.isatty(sys.stderr.fileno())
    except (AttributeError, OSError, ValueError):
        return False
