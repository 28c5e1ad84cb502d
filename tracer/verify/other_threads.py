"""Forks at a moment when none of the script's other threads is computing in native code.

Before a fork, OpenBLAS stops its workers. If a thread is in NumPy's `matmul` just then, the process
hangs for good. While we keep Python's interpreter lock, such a call ends and no new one can start.
"""

import ctypes
import os
import re
import sys
import threading
import time
import warnings
from contextlib import ExitStack
from typing import Any

from .errors import NoSafeWayError

_PATIENCE_SECONDS = 0.25
_POLL_SECONDS = 0.001
# From 3.12 on, Python warns of a fork beside threads, and the warning would land on the script.
_NO_WARNING = ("ignore", None, DeprecationWarning, re.compile(re.escape(__name__)), 0)


def fork_while_they_rest() -> int:
    others = [t.native_id for t in threading.enumerate() if t is not threading.current_thread()]
    filters: Any = warnings.filters
    with ExitStack() as undo:
        if others:
            undo.callback(sys.setswitchinterval, usual := sys.getswitchinterval())
            sys.setswitchinterval(2 * _PATIENCE_SECONDS)
            # A thread that is already waiting for the lock still asks for it after the usual time.
            _pause(min(2 * usual, _PATIENCE_SECONDS))
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while any(map(_is_running, others)):
            if time.monotonic() > deadline:
                raise NoSafeWayError("another thread keeps computing in native code")
            _pause(_POLL_SECONDS)
        filters.insert(0, _NO_WARNING)
        try:
            return os.fork()
        finally:
            filters[:] = [entry for entry in filters if entry is not _NO_WARNING]


def _pause(seconds: float) -> None:
    """A call through `PyDLL` keeps the lock, which `time.sleep` and `open` let go of."""
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))


def _is_running(thread: int | None) -> bool:
    """See proc_pid_stat(5). A thread that has ended has no such file."""
    libc, stat = ctypes.PyDLL(None), ctypes.create_string_buffer(128)
    if (file := libc.open(f"/proc/self/task/{thread}/stat".encode(), os.O_RDONLY)) >= 0:
        libc.read(file, stat, ctypes.c_size_t(len(stat)))
        libc.close(file)
    return stat.raw.rpartition(b")")[2].split()[:1] in ([b"R"], [b"D"])
