"""How a run ended, with the traceback and exit status that Python would give."""

import signal
import sys
import traceback
from contextlib import suppress
from types import TracebackType

from ..recorder.options import StopRun
from ..signals import forwards_a_call
from ..store import Ending
from .ownership import is_ours
from .streams import flush_streams


def describe(error: BaseException, ending: Ending) -> None:
    """Fills in all of `ending` but its step."""
    ending.error_type = type(error).__name__
    ending.message = _text(error)
    ending.traceback = "".join(traceback.format_exception(error))
    if isinstance(error, SystemExit):
        ending.kind, ending.exit_code = "exited", _status(error)
    elif isinstance(error, StopRun):
        ending.kind, ending.exit_code, ending.training_step = "stopped", 1, error.training_step
    elif isinstance(error, KeyboardInterrupt):
        ending.kind, ending.exit_code = "interrupted", 128 + signal.SIGINT
    else:
        ending.kind, ending.exit_code = "raised", 1


def describe_signal(number: int, ending: Ending) -> None:
    ending.kind, ending.exit_code = "interrupted", 128 + number
    ending.error_type, ending.message = "Terminated", signal.Signals(number).name


def exit_status(ending: Ending) -> int:
    """After Ctrl-C it raises instead: Python then runs its exit handlers and dies of the signal."""
    if ending.kind == "interrupted" and ending.exit_code == 128 + signal.SIGINT:
        sys.excepthook = lambda *_: None
        raise KeyboardInterrupt
    return ending.exit_code


def print_as_python(error: BaseException, ending: Ending) -> None:
    """What the interpreter does when an exception ends a script. The script's `sys.excepthook`
    may choose another exit status."""
    flush_streams()
    if isinstance(error, SystemExit):
        if not isinstance(error.code, int | None):
            _print_error(error.code)
        ending.exit_code = _status(error)
    elif not isinstance(error, StopRun):
        raised = type(error), error, error.__traceback__
        sys.last_type, sys.last_value, sys.last_traceback = raised
        if sys.version_info >= (3, 12):
            sys.last_exc = error
        try:
            sys.excepthook(*raised)
        except SystemExit as exit_:
            print_as_python(exit_, ending)
        except BaseException as failure:
            remove_our_frames(failure)
            _print_error("Error in sys.excepthook:")
            sys.__excepthook__(type(failure), failure, failure.__traceback__)
            _print_error("\nOriginal exception was:")
            sys.__excepthook__(*raised)


def _print_error(text: object) -> None:
    if stream := sys.stderr or sys.__stderr__:
        with suppress(Exception):
            print(text, file=stream)


def remove_our_frames(error: BaseException) -> None:
    """From the error, its causes and the members of a group."""
    pending, seen = [error], set()
    while pending:
        current = pending.pop()
        if id(current) not in seen:
            seen.add(id(current))
            current.__traceback__ = _without_ours(current)
            pending += [e for e in (current.__cause__, current.__context__) if e is not None]
            pending += current.exceptions if isinstance(current, BaseExceptionGroup) else ()


def _without_ours(error: BaseException) -> TracebackType | None:
    kept: list[TracebackType] = []
    ours: list[TracebackType] = []
    entry = error.__traceback__
    while entry:
        if is_ours(entry.tb_frame.f_code.co_filename):
            ours.append(entry)
        elif not (ours and entry.tb_frame.f_globals.get("__name__") == "torch._ops"):
            kept.append(entry)
            ours = []
        entry = entry.tb_next
    own = ours and not forwards_a_call(ours[-1].tb_frame.f_code, ours[-1].tb_lasti)
    if kept and own and isinstance(error, Exception):
        # gradwalk itself raised it, and that must not be laid at the user's line.
        kept += ours
    head = None
    for entry in reversed(kept):
        head = TracebackType(head, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return head


def _status(error: SystemExit) -> int:
    return int(error.code) & 0xFF if isinstance(error.code, int) else int(error.code is not None)


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<exception str() failed>"
