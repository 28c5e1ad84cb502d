"""Keeps pdb's `step` out of the probes and the recorder."""

import bdb
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from types import FrameType

from ..patches import override
from ..signals import forwards_a_call
from .ownership import is_ours
from .probes import runtime

_is_ours = cache(is_ours)
_ASKED_UNDER_A_MODE = "torch._library.simple_registry"


def keep_pdb_in_the_script(undo: ExitStack, is_users: Callable[[str], bool]) -> None:
    stop_here, outer, is_users = bdb.Bdb.stop_here, sys.gettrace(), cache(is_users)

    def stop_in_the_script(self: bdb.Bdb, frame: FrameType) -> bool:
        return stop_here(self, frame) and not _works_for_us(frame, is_users)

    def let_go() -> None:
        """The script is over. A `quit` from here on would lose the recording."""
        if isinstance(getattr(sys.gettrace(), "__self__", None), bdb.Bdb):
            sys.settrace(outer)

    override(undo, bdb.Bdb, "stop_here", stop_in_the_script)
    undo.callback(let_go)


def _works_for_us(start: FrameType, is_users: Callable[[str], bool]) -> bool:
    if start.f_code is getattr(runtime.Probes.resting, "__code__", None):
        return True
    frame = start
    while frame is not None and not is_users(frame.f_code.co_filename):
        if _is_ours(frame.f_code.co_filename):
            is_probe = frame.f_globals is vars(runtime)
            return frame is start or is_probe or not forwards_a_call(frame.f_code, frame.f_lasti)
        if frame.f_globals.get("__name__") == _ASKED_UNDER_A_MODE:
            return True
        frame = frame.f_back
    return False
