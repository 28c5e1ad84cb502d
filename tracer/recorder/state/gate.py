"""Decides when the recorder is looking."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from threading import get_ident
from typing import Any, ParamSpec, TypeVar

from ... import tap_private
from ...torch_private import past_overrides

P = ParamSpec("P")
R = TypeVar("R")


class Gate:
    def __init__(self) -> None:
        self._owner: int | None = None
        self.recording: int | None = None
        """The thread whose operators are recorded right now, if any."""
        self.following: int | None = None
        """The thread whose loops and passes are counted. That goes on outside `--passes`."""
        self.paused = False
        self.evades_tracing = False
        """Whether the hot paths turn `sys.settrace` off while they run."""
        self._hidden = 0
        self.while_recording: Callable[[ExitStack], None] = lambda _: None
        """Installs the patches that would slow the script down outside `--passes`."""
        self._installed = ExitStack()

    def open(self) -> None:
        self._owner = get_ident()
        self.pause(False)

    def close(self) -> None:
        self._owner = None
        self._update()
        tap_private.switch(False)
        self._installed.close()

    def is_owner(self) -> bool:
        """Whether the calling thread began the recording."""
        return get_ident() == self._owner

    def follows(self) -> bool:
        return get_ident() == self.following

    def records(self) -> bool:
        return get_ident() == self.recording

    def pause(self, paused: bool) -> None:
        """While paused the tap is off, so the script runs at full speed."""
        self.paused = paused
        self._update()
        tap_private.switch(not paused)
        self._installed.close()
        if not paused:
            self.while_recording(self._installed)

    @contextmanager
    def hidden(self) -> Iterator[None]:
        depth = int(self.is_owner())
        self._hidden += depth
        self._update()
        try:
            yield
        finally:
            self._hidden -= depth
            self._update()

    def _update(self) -> None:
        self.following = None if self._hidden else self._owner
        self.recording = None if self.paused else self.following


def untraced(function: Callable[..., R]) -> Callable[..., R]:
    """Under `sys.settrace`, even code that is not followed takes twice as long."""

    def call(*args: Any) -> R:
        tracer = sys.gettrace()
        sys.settrace(None)
        try:
            return function(*args)
        finally:
            if sys.gettrace() is None:
                sys.settrace(tracer)

    return call


def unoverridden(method: Callable[P, R]) -> Callable[P, R]:
    """For a method that looks at tensors and runs none of the script's code."""

    @wraps(method)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> R:
        with past_overrides():
            return method(*args, **kwargs)

    return guarded
