"""Watches the ways in which a script's tensors get past the dispatcher, or change under a mode."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from threading import get_ident
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..recording import Event, OperandFlag, StepFlag
from ..torch_private import count_dispatch_modes
from .gate import Gate, patch
from .scopes import Scopes
from .tracker import Tracker
from .training import Training


class Exits:
    def __init__(self, tracker: Tracker, scopes: Scopes, training: Training, gate: Gate) -> None:
        self._tracker, self._scopes, self._training, self._gate = tracker, scopes, training, gate

    def install(self, undo: ExitStack) -> None:
        for name, event in (("numpy", Event.NUMPY), ("tolist", Event.TOLIST)):
            patch(undo, Tensor, name, self._watched(getattr(Tensor, name), event))
        scale = torch.amp.GradScaler.scale

        @wraps(scale)
        def note_scaling(scaler: torch.amp.GradScaler, *args: Any, **kwargs: Any) -> Any:
            self._training.scaled = scaler.is_enabled()
            return scale(scaler, *args, **kwargs)

        patch(undo, torch.amp.GradScaler, "scale", note_scaling)

    def _watched(self, method: Callable[..., Any], event: str) -> Callable[..., Any]:
        @wraps(method)
        def watched(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or self._gate.paused:
                return method(tensor, *args, **kwargs)
            with self._gate.hidden():
                result = method(tensor, *args, **kwargs)
            # Printing a tensor takes all modes off, and is no step either.
            if get_ident() == self._gate.recording and count_dispatch_modes():
                self._add_step(event, tensor)
            if event == Event.NUMPY and tensor.is_cpu:
                self._tracker.share(tensor)
            return result

        return watched

    def _add_step(self, event: str, tensor: Tensor) -> None:
        entry = self._tracker.read(tensor)
        if tensor.requires_grad and not entry.requires_grad:
            self._tracker.needs_gradient(entry, tensor)
        stack, origin, flags = self._scopes.place(sys._getframe())
        place = (stack, origin, flags | StepFlag.GRAD_ENABLED.value * torch.is_grad_enabled())
        needs = OperandFlag.REQUIRES_GRAD.value * tensor.requires_grad
        self._scopes.add_event(event, [entry.value], (), {"self": {"tensor": 0}}, place, needs)
