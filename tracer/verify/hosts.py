"""Where the script's code runs again: in a fork, or, if the user insists, in the live process.

A host is made and asked inside `unseen`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Generic

import torch

from ...core.observer import observing
from ...core.taping.handler import handling
from ...core.torch_private import without_torch_function
from .. import torch_private
from ..recorder import Recorder
from . import autograd_private, evidence
from .forks import Answer, Fork, Subject
from .random_state import AllRandomStates
from .result import NoSafeWayError, UnverifiableError


@contextmanager
def unseen(recorder: Recorder) -> Iterator[None]:
    """Neither the recorder nor the user's modes and subclasses see what runs inside."""
    with recorder.hidden(), torch_private.dispatch_modes_removed(), without_torch_function():
        yield


@dataclass
class LiveHost(Generic[Subject]):
    """Answers about `subject` in this process, and puts back only the random generators."""

    subject: Subject
    devices: set[torch.device]

    def ask(self, question: Callable[[Subject], Answer]) -> Answer:
        try:
            return self.answer(question)
        except UnverifiableError:
            raise
        except Exception as error:
            raise UnverifiableError(evidence.cause(error)) from None

    def answer(self, question: Callable[[Subject], Answer]) -> Answer:
        with (
            autograd_private.with_torch_function(),  # It is part of what the script computes.
            observing(None),
            handling(None),
            autograd_private.saved_tensors_hooks_removed(),
            torch.autograd.set_detect_anomaly(False),
        ):
            states = AllRandomStates(self.devices)
            try:
                return question(self.subject)
            finally:
                states.restore()

    def close(self) -> None:
        pass


class ForkedHost(Generic[Subject]):
    """Answers in a confined copy of the process as it is now."""

    def __init__(self, live: LiveHost[Subject]) -> None:
        if devices := {device.type for device in live.devices} - {"cpu", "meta"}:
            raise NoSafeWayError(f"a copy of the process cannot use {min(devices)}")
        self._fork = Fork(live)

    def ask(self, question: Callable[[Subject], Answer], may_idle: bool = False) -> Answer:
        return self._fork.ask(partial(LiveHost.answer, question=question), may_idle)

    def close(self) -> None:
        self._fork.close()


Host = LiveHost[Subject] | ForkedHost[Subject]
