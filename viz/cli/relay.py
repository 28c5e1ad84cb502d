"""Passes our signals on to the child that runs the script, so that it gets each exactly once."""

import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_WITNESS_SECONDS = 0.2


@contextmanager
def signals_relayed(child: subprocess.Popen[Any]) -> Iterator[None]:
    """`kill` signals us alone, but Ctrl-C, `timeout` and schedulers signal the child too.

    A signal does not say which it was. So an idle process stands by: if that dies of the signal,
    the child has had it as well.
    """
    witnesses = [_witness()]

    def relay(number: int, _frame: object) -> None:
        try:
            witnesses[-1].wait(_WITNESS_SECONDS)
            witnesses.append(_witness())
        except subprocess.TimeoutExpired:
            child.send_signal(number)

    with ExitStack() as undo:
        undo.callback(_dismiss, witnesses)
        for number in (getattr(signal, name) for name in _NAMES if hasattr(signal, name)):
            # What is ignored, as under `nohup`, the child ignores too.
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                undo.callback(signal.signal, number, signal.signal(number, relay))
        yield


def _witness() -> subprocess.Popen[bytes]:
    """It ends with its stdin, and so with us."""
    command = [sys.executable, "-I", "-S", "-c", "input()  # gradwalk"]
    nowhere = subprocess.DEVNULL
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere)


def _dismiss(witnesses: list[subprocess.Popen[bytes]]) -> None:
    for witness in witnesses:
        witness.communicate()
