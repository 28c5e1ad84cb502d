"""Calls a function on the main thread, from any thread."""

import ctypes
import sys
import threading
from collections.abc import Callable

from ..signals import when_safe

_PendingCall = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
_kept_alive: list[object] = []


def on_main_thread(action: Callable[[], None]) -> None:
    """From another thread, it is called between two instructions, as a signal's handler is."""
    if threading.current_thread() is threading.main_thread():
        action()
        return

    def call(_argument: object) -> int:
        when_safe(action, sys._getframe().f_back)
        return 0

    _kept_alive.append(pending := _PendingCall(call))
    ctypes.pythonapi.Py_AddPendingCall(pending, None)
