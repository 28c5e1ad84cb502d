"""Lays a warning at the line that Python would name, where it landed on a frame of gradwalk's.

An operator warns at its caller, which is the recorder, and `stacklevel` counts our frames too.
"""

import re
import sys
import traceback
import warnings
from contextlib import ExitStack
from types import FrameType
from typing import Any

from ..patches import override
from .ownership import is_ours

_PASS = ("always", None, Warning, re.compile(r"gradwalk\.(core|tracer|viz)\."), 0)
"""Lets our frames' warnings through to `show`, which has the script's filters judge them anew."""
_BENEATH_THE_SCRIPT = f"{__package__}.script"
_PAST_THE_STACK = ("sys", 1) if sys.version_info < (3, 13) else ("<sys>", 0)


def relocate_warnings(undo: ExitStack) -> None:
    # No public hook outlasts `catch_warnings`.
    show, changed = vars(warnings)["_showwarnmsg"], vars(warnings)["_filters_mutated"]

    def show_where_it_belongs(warning: warnings.WarningMessage) -> None:
        frame = _frame_of(warning) if is_ours(warning.filename) else None
        if frame is None:
            return show(warning)
        frame.f_globals.get("__warningregistry__", {}).clear()
        _warn_again(warning, frame)

    def on_change() -> None:
        filters = _without_our_filter()
        # The filters up to the first that names a module judge our frames as any other.
        first = next((n for n, entry in enumerate(filters) if entry[3] or entry[4]), None)
        if first is not None:
            filters.insert(first + 1, _PASS)
        changed()

    undo.callback(_without_our_filter)
    override(undo, warnings, "_showwarnmsg", show_where_it_belongs)
    override(undo, warnings, "_filters_mutated", on_change)
    on_change()


def _without_our_filter() -> list[Any]:
    filters: Any = warnings.filters
    filters[:] = [entry for entry in filters if entry is not _PASS]
    return filters


def _frame_of(warning: warnings.WarningMessage) -> FrameType | None:
    place, stack = (warning.filename, warning.lineno), traceback.walk_stack(sys._getframe())
    return next((f for f, line in stack if (f.f_code.co_filename, line) == place), None)


def _warn_again(warning: warnings.WarningMessage, frame: FrameType | None) -> None:
    while frame and is_ours(frame.f_code.co_filename):
        frame = None if frame.f_globals.get("__name__") == _BENEATH_THE_SCRIPT else frame.f_back
    if frame:
        names, file, line = frame.f_globals, frame.f_code.co_filename, frame.f_lineno
    else:
        names, file, line = sys.__dict__, *_PAST_THE_STACK
    module, registry = names.get("__name__", "<string>"), "__warningregistry__"
    warnings.warn_explicit(
        warning.message, warning.category, file, line, module, names.setdefault(registry, {})
    )
