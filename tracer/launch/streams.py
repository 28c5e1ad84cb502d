"""Copies what the script prints into the recording."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

Stream = Literal["stdout", "stderr"]


class Tee(threading.local):
    """Shadows the streams' `write`. They stay the same objects, so a logger made earlier is
    copied too, and `isatty`, `fileno` and `buffer` are the real ones."""

    _muted = False

    def __init__(self, copy: Callable[[Stream, str], None], before: Callable[[str], None]) -> None:
        self._copy, self._before = copy, before

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self._shadowing(sys.stdout, "stdout"))
            if sys.stderr is not sys.stdout:
                stack.enter_context(self._shadowing(sys.stderr, "stderr"))
            yield

    def aside(self, say: Callable[[str], None]) -> Callable[[str], None]:
        """`say`, kept out of the recording."""

        def said_aside(text: str) -> None:
            outer, self._muted = self._muted, True
            try:
                say(text)
            finally:
                self._muted = outer

        return said_aside

    @contextmanager
    def _shadowing(self, stream: Any, name: Stream) -> Iterator[None]:
        if not hasattr(stream, "__dict__"):
            yield
            return
        original, outer, attached = stream.write, vars(stream).get("write"), True

        def write(*args: Any) -> int:
            text = args[0] if args and isinstance(args[0], str) else ""
            self._before(text)
            written = original(*args)
            if text and attached and not self._muted:
                self._copy(name, text)
            return written

        vars(stream)["write"] = write
        try:
            yield
        finally:
            attached = False
            # The script may have put its own in front, for its exit handlers to use too.
            if vars(stream).get("write") is write:
                del vars(stream)["write"]
                if outer:
                    vars(stream)["write"] = outer
