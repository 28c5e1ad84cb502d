"""Opens the terminal UI on a recording."""

import os
import sys
from collections.abc import Callable

from ...tracer.recording import Recording
from ..errors import UsageError
from ..tours.tour import Tour


class NoTerminalError(UsageError, RuntimeError):
    """There is no terminal to draw on."""


def require_terminal() -> None:
    streams = (sys.__stdin__, sys.__stdout__, sys.__stderr__)
    attached = all(stream and not stream.closed and stream.isatty() for stream in streams)
    if not attached or os.environ.get("TERM") == "dumb":
        raise NoTerminalError(
            "there is no terminal to draw on; `gradwalk show`, `check` and `export` need none"
        )


def view(
    recording: Recording,
    *,
    at: int | None = None,
    tour: Tour | None = None,
    rerun: Callable[[bool], Recording] | None = None,
) -> None:
    """Opens the terminal UI, and returns when the user quits.

    It opens at the step `at`, or else at the tour's first stop, the failure, or the most
    important finding. `rerun` records the script as before, or with `--verify` if passed True.
    """
    if not len(recording):
        raise ValueError("the recording holds no tensor operation, so there is nothing to show")
    if at is not None and not 0 <= at < len(recording):
        raise ValueError(f"there is no step {at}: the steps are 0 to {len(recording) - 1}")
    require_terminal()
    from .app import Debugger

    app = Debugger(recording, at=at, tour=tour, rerun=rerun)
    app.run()
    if app.return_code:
        raise SystemExit(app.return_code)
