"""Keeps slow work off the UI thread."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread
from typing import TypeVar

from ...tracer import query
from ...tracer.recording import Recording

T = TypeVar("T")

QUICK_STEPS = 2_000
QUICK_ELEMENTS = 20_000


def is_short(recording: Recording) -> bool:
    """Whether a scan of the whole run fits within a frame."""
    return len(recording) <= QUICK_STEPS


def build_indexes(recording: Recording) -> None:
    """Asks once for each index that a frame reads. The first question sorts a whole column."""
    query.primal_of(recording, 0)
    recording.visits(0)
    recording.backward_scopes(0)


async def in_thread(work: Callable[[], T]) -> T:
    """Runs it on a daemon thread, so that quitting never waits for it."""
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
