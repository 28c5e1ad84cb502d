"""Watches the ways in which a script's tensors get past the dispatcher, or change under a mode."""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from threading import get_ident
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from ..recording import Event, OperandFlag, StepFlag
from ..torch_private import (
    count_dispatch_modes,
    dispatch_modes_removed,
    is_tracing,
    is_transforming,
    scriptable_as,
)
from .gate import Gate, patch
from .journal import Journal
from .scopes import Scopes
from .tracker import Tracker
from .training import Training

_OUR_THREAD = "gradwalk"
_CHANGED_BY_A_MODE = ("eigvalsh", "svdvals")
"""Under a mode these also compute the vectors, which changes the values' last digits."""


class Exits:
    def __init__(
        self, journal: Journal, tracker: Tracker, scopes: Scopes, training: Training, gate: Gate
    ) -> None:
        self._tracker, self._scopes, self._training, self._gate = tracker, scopes, training, gate
        self._steps = journal.steps

    def install(self, undo: ExitStack) -> None:
        for name, event in (("numpy", Event.NUMPY), ("tolist", Event.TOLIST)):
            patch(undo, Tensor, name, self._watched(getattr(Tensor, name), event))
        for name in _CHANGED_BY_A_MODE:
            function = self._without_mode(getattr(torch.linalg, name), f"linalg_{name}")
            undo.enter_context(scriptable_as(function, f"aten::linalg_{name}"))
            patch(undo, torch.linalg, name, function)
        scale = torch.amp.GradScaler.scale

        @wraps(scale)
        def note_scaling(scaler: torch.amp.GradScaler, *args: Any, **kwargs: Any) -> Any:
            self._training.scaled = scaler.is_enabled()
            return scale(scaler, *args, **kwargs)

        patch(undo, torch.amp.GradScaler, "scale", note_scaling)
        start = threading.Thread.start

        @wraps(start)
        def note_thread(thread: threading.Thread) -> None:
            self._tracker.saw_threads |= thread.name != _OUR_THREAD
            start(thread)

        self._tracker.saw_threads = sum(t.name != _OUR_THREAD for t in threading.enumerate()) > 1
        patch(undo, threading.Thread, "start", note_thread)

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

    def _without_mode(self, function: Callable[..., Any], name: str) -> Callable[..., Any]:
        @wraps(function)
        def whole(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or get_ident() != self._gate.recording or is_tracing():
                return function(*args, **kwargs)
            matrix: Any = args[0] if args else None
            if type(matrix) not in (Tensor, Parameter) or "out" in kwargs or is_transforming():
                return function(*args, **kwargs)
            if matrix.requires_grad and torch.is_grad_enabled():
                return function(*args, **kwargs)
            with dispatch_modes_removed():
                result = function(*args, **kwargs)
            self._add_step(f"aten.{name}.default", matrix, result)
            return result

        return whole

    def _add_step(self, op: str, tensor: Tensor, result: Tensor | None = None) -> None:
        entry = self._tracker.read(tensor)
        if tensor.requires_grad and not entry.requires_grad:
            self._tracker.needs_gradient(entry, tensor)
        stack, origin, flags = self._scopes.place(sys._getframe())
        place = (stack, origin, flags | StepFlag.GRAD_ENABLED.value * torch.is_grad_enabled())
        needs = OperandFlag.REQUIRES_GRAD.value * tensor.requires_grad
        outputs = [] if result is None else [self._tracker.made(result, self._steps.count).value]
        self._scopes.add_event(op, [entry.value], outputs, None, place, needs)
