"""What the engine has done, and the recorder has yet to write down."""

from collections import deque
from collections.abc import Callable
from typing import Any

from ..torch_private import past_overrides

Job = tuple[Callable[[Any, Any, Any], None], Any, Any, Any]


class Backlog:
    """PyTorch's code and the recorder's push each other out of the processor's caches, so both run
    faster in long turns. A job holds its tensors, and nothing may write to them while it waits."""

    __slots__ = ("_working", "is_open", "jobs")

    def __init__(self) -> None:
        self.jobs: deque[Job] = deque()
        self.is_open = self._working = False

    def work_off(self) -> None:
        if self._working:  # A finaliser or a signal handler has interrupted a job.
            return
        jobs, was_open = self.jobs, self.is_open
        try:
            self._working, self.is_open = True, False
            with past_overrides():
                while jobs:
                    job, first, second, third = jobs.popleft()
                    job(first, second, third)
        finally:
            jobs.clear()  # After an interrupt, the rest would build on a job that is half done.
            self._working, self.is_open = False, was_open

    def close(self) -> None:
        self.is_open = False
        if self.jobs:
            self.work_off()
