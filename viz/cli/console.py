"""What commands write: one-line messages on stderr, and strict JSON on stdout."""

import json
import math
import sys
from contextlib import suppress
from typing import Any, TextIO

from ...tracer.plain import plain


def say(message: str) -> None:
    """One line of our own, on stderr."""
    say_to(sys.stderr, message)


def say_to(stream: TextIO | None, message: str) -> None:
    # It may be closed, or a signal may have come in the middle of a write to it.
    with suppress(OSError, RuntimeError, ValueError):
        if stream:
            print(f"gradwalk: {plain(message)}", file=stream, flush=True)


def print_json(data: Any) -> None:
    """Prints strict JSON, in which a non-finite number is "nan", "inf" or "-inf"."""
    print(json.dumps(_strict(data), allow_nan=False))


def _strict(data: Any) -> Any:
    if isinstance(data, float):
        return data if math.isfinite(data) else str(float(data))
    if isinstance(data, complex):
        return str(data)
    if isinstance(data, dict):
        return {key: _strict(item) for key, item in data.items()}
    if isinstance(data, list | tuple):
        return [_strict(item) for item in data]
    return data
