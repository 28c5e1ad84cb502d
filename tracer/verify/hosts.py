"""Runs the script's code again in this process: a fork, or, if the user insists, the live one."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from ...core.observer import observing
from ...core.taping.handler import handling
from ...core.torch_private import remove_saved_tensors_hooks, without_torch_function
from .. import torch_private
from ..recorder.recorder import Recorder
from . import autograd_private, evidence
from .random_state import AllRandomStates
from .result import UnverifiableError

Examined = TypeVar("Examined")
Answer = TypeVar("Answer")


@contextmanager
def unseen(recorder: Recorder) -> Iterator[None]:
    """Neither the recorder nor the user's modes and subclasses see what runs inside."""
    with recorder.hidden(), torch_private.dispatch_modes_removed(), without_torch_function():
        yield


@dataclass
class Host(Generic[Examined]):
    """Answers about `subject`, and puts back only the random generators. Ask inside `unseen`."""

    subject: Examined
    devices: set[torch.device]

    def ask(self, question: Callable[[Examined], Answer]) -> Answer:
        try:
            return self.answer(question)
        except UnverifiableError:
            raise
        except Exception as error:
            raise UnverifiableError(evidence.cause(error)) from None

    def answer(self, question: Callable[[Examined], Answer]) -> Answer:
        with (
            ExitStack() as undo,
            autograd_private.with_torch_function(),  # It is part of what the script computes.
            autograd_private.transforms_suspended(),
            observing(None),
            handling(None),
            torch.autograd.set_detect_anomaly(False),
        ):
            remove_saved_tensors_hooks(undo)  # A checkpoint counts what is saved beneath it.
            undo.callback(AllRandomStates(self.devices).restore)
            return question(self.subject)
