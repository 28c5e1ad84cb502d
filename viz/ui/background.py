"""Keeps slow work off the UI thread."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread
from typing import TypeVar

T = TypeVar("T")

QUICK_STEPS = 5_000
"""Up to this many steps, a scan of the whole recording fits within a frame."""
QUICK_ELEMENTS = 20_000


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
