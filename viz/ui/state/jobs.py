"""Slow work that the user asked for: it shows its progress, and Escape stops it."""

import asyncio
import ctypes
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread, current_thread
from typing import Any, TypeVar

from ...cursor import Stuck

T = TypeVar("T")
_MOMENT = 0.25


class Stopped(Stuck):
    def __init__(self) -> None:
        super().__init__("Stopped.")


class Job(Thread):
    """A daemon, so that quitting never waits for it."""

    def __init__(self, label: str, work: Callable[[], Any], holds_keys: bool) -> None:
        super().__init__(daemon=True)
        self.label, self._work, self.holds_keys = label, work, holds_keys
        self.detail = ""
        self.seconds = 0.0
        self.outcome: Future[Any] = Future()
        self.stopping = asyncio.Event()

    def run(self) -> None:
        if not self.outcome.set_running_or_notify_cancel():
            return
        try:
            self.outcome.set_result(self._work())
        except Exception as error:
            self.outcome.set_exception(error)
        except SystemExit:
            pass  # It was interrupted, and nobody waits for it.

    def interrupt(self) -> None:
        """Raises in the thread as Ctrl-C would, so the work needs no checks of its own.

        A call of native code runs to its end first. So does an import, since torch cannot be
        imported again after half an import.
        """
        if (frame := sys._current_frames().get(self.ident or 0)) is None or not self.is_alive():
            return
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(frame))
        if "<frozen importlib._bootstrap>" in files:
            asyncio.get_running_loop().call_later(_MOMENT / 10, self.interrupt)
        else:
            raise_in_thread = ctypes.pythonapi.PyThreadState_SetAsyncExc
            raise_in_thread(ctypes.c_ulong(self.ident or 0), ctypes.py_object(SystemExit))


def report(detail: str) -> None:
    """From within a job: how far it has come."""
    if isinstance(job := current_thread(), Job):
        job.detail = detail


class Jobs:
    def __init__(self) -> None:
        self._running: list[Job] = []
        self.on_progress: Callable[[], None] = lambda: None

    @property
    def latest(self) -> Job | None:
        return next((job for job in reversed(self._running) if not job.stopping.is_set()), None)

    async def run(
        self, label: str, work: Callable[..., T], *args: object, holds_keys: bool = True
    ) -> T:
        """Raises `Stopped`. A job `holds_keys` if an action awaits it, so that later keys wait."""
        job = Job(label, lambda: work(*args), holds_keys)
        outcome, began = asyncio.wrap_future(job.outcome), time.monotonic()
        ends = [outcome, asyncio.ensure_future(job.stopping.wait())]
        self._running.append(job)
        job.start()
        try:
            while not (await asyncio.wait(ends, timeout=_MOMENT, return_when="FIRST_COMPLETED"))[0]:
                job.seconds = time.monotonic() - began
                self.on_progress()
            if outcome.done():
                return outcome.result()
            job.interrupt()
            raise Stopped
        finally:
            for end in ends:
                end.cancel()
            self._running.remove(job)
            if job.seconds:
                self.on_progress()
