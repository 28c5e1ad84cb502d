"""Watches the ways in which a script's tensors get past the dispatcher, or change under a mode."""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from .. import torch_private
from ..recording import NONE, Event, OperandFlag, StepFlag, ValueFlag
from ..torch_private import is_tracing, past_overrides
from .gate import patch
from .memory import Entry
from .parts import Watcher

_OUR_THREAD = "gradwalk"
_DETACH = "aten.detach.default"
_CHANGED_BY_A_MODE = ("eigvalsh", "svdvals")
"""Under a mode these also compute the vectors, which changes the values' last digits."""

Method = Callable[..., Any]


class Exits(Watcher):
    def install(self, undo: ExitStack) -> None:
        patch(undo, Tensor, "numpy", self._leaving(Tensor.numpy, Event.NUMPY))
        patch(undo, Tensor, "tolist", self._leaving(Tensor.tolist, Event.TOLIST))
        for name in ("apply_", "map_", "map2_"):
            patch(undo, Tensor, name, self._writing(getattr(Tensor, name)))
        patch(undo, Tensor, "detach_", self._detaching(Tensor.detach_))
        patch(undo, Parameter, "__new__", staticmethod(self._adopting(Parameter.__new__)))
        data: Any = Tensor.data
        patch(undo, Tensor, "data", property(data.__get__, self._replacing(data.__set__)))
        for name in _CHANGED_BY_A_MODE:
            function = self._without_mode(getattr(torch.linalg, name), f"linalg_{name}")
            undo.enter_context(torch_private.scriptable_as(function, f"aten::linalg_{name}"))
            patch(undo, torch.linalg, name, function)
        for owner, name, replacement in torch_private.swap_patches(self._let_go):
            patch(undo, owner, name, replacement)
        for owner, name in torch_private.JIT_TRACE_ENTRIES:
            patch(undo, owner, name, self._gate.hidden()(getattr(owner, name)))
        patch(undo, torch.amp.GradScaler, "scale", self._scaling(torch.amp.GradScaler.scale))
        if sum(thread.name != _OUR_THREAD for thread in threading.enumerate()) > 1:
            self._tracker.expect_threads()
        patch(undo, threading.Thread, "start", self._starting(threading.Thread.start))

    def _is_watching(self) -> bool:
        # Printing a tensor takes all modes off, and is no step either.
        return (
            self._gate.records() and torch_private.count_dispatch_modes() > 0 and not is_tracing()
        )

    def _before_move(self) -> None:
        """The last step's node must be asked what it saved before its tensors move."""
        if self._gate.is_owner():
            self._links.settle()

    def _let_go(self) -> None:
        self._before_move()
        self._tracker.let_go()

    def _leaving(self, method: Method, event: str) -> Method:
        @wraps(method)
        def leave(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or self._gate.paused:
                return method(tensor, *args, **kwargs)
            with self._gate.hidden():
                result = method(tensor, *args, **kwargs)
            with past_overrides():
                if self._is_watching():
                    self._add_step(event, self._read(tensor))
                if event == Event.NUMPY and tensor.is_cpu:
                    self._tracker.share(tensor)
            return result

        return leave

    def _writing(self, method: Method) -> Method:
        @wraps(method)
        def write(*args: Any) -> Any:
            with past_overrides():
                self._tracker.written_unseen(args[0])
            return method(*args)

        return write

    def _detaching(self, detach: Method) -> Method:
        @wraps(detach)
        def detach_in_place(*args: Tensor) -> Any:
            if is_dynamo_compiling() or not self._is_watching():
                return detach(*args)
            with past_overrides():
                source = self._read(args[0])
            result = detach(*args)
            if source[1]:
                with past_overrides():
                    self._tracker.rename(self._add_step(_DETACH, source, args[0]), source[0].name)
            return result

        return detach_in_place

    def _adopting(self, new: Method) -> Method:
        @wraps(new)
        def new_parameter(*args: Any, **kwargs: Any) -> Any:
            parameter = new(*args, **kwargs)
            if is_dynamo_compiling() or not self._is_watching():
                return parameter
            data: Any = args[1] if len(args) > 1 else kwargs.get("data")
            with past_overrides():
                if _are_real((data, parameter)) and data.requires_grad:
                    self._add_step(_DETACH, self._read(data), parameter)
            return parameter

        return new_parameter

    def _replacing(self, set_data: Method) -> Method:
        def replace_data(*args: Any) -> None:
            """`w.data = w.data - step` gives `w` other memory, and it is still `w`."""
            tensor, new = args
            if is_dynamo_compiling():
                return set_data(*args)
            self._before_move()
            if not self._gate.follows() or not _are_real(args):
                set_data(*args)
                return self._tracker.let_go()
            with past_overrides():
                old = self._tracker.label(tensor)
                cuts = self._is_watching() and new.requires_grad and new is not tensor
                source = self._read(new) if cuts else None
            set_data(*args)  # In inference mode this is itself a step, which makes handles.
            self._tracker.let_go()
            with past_overrides():
                self._tracker.moved(tensor)
                entry = (
                    self._add_step(_DETACH, source, tensor)
                    if source
                    else self._tracker.label(tensor)
                )
                if old.name not in (NONE, entry.name):
                    self._tracker.rename(entry, old.name, old.flags & ValueFlag.PARAMETER.value)

        return replace_data

    def _without_mode(self, function: Method, name: str) -> Method:
        @wraps(function)
        def whole(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or not (self._is_watching() and args and _are_real(args[:1])):
                return function(*args, **kwargs)
            differentiated = args[0].requires_grad and torch.is_grad_enabled()
            if differentiated or "out" in kwargs or torch_private.is_transforming():
                return function(*args, **kwargs)
            with torch_private.dispatch_modes_removed():
                result = function(*args, **kwargs)
            with past_overrides():
                self._add_step(f"aten.{name}.default", self._read(args[0]), result)
            return result

        return whole

    def _scaling(self, scale: Method) -> Method:
        @wraps(scale)
        def note_scale(scaler: torch.amp.GradScaler, *args: Any, **kwargs: Any) -> Any:
            result = scale(scaler, *args, **kwargs)
            if scaler.is_enabled() and self._gate.follows():
                with torch_private.unobserved():
                    self._training.scale = scaler.get_scale()
            return result

        return note_scale

    def _starting(self, start: Method) -> Method:
        @wraps(start)
        def note_thread(*args: threading.Thread) -> None:
            if args[0].name != _OUR_THREAD:
                self._tracker.expect_threads()
            start(*args)

        return note_thread

    def _read(self, tensor: Tensor) -> tuple[Entry, bool]:
        self._links.settle()
        self._catch_up()
        entry = self._tracker.read(tensor)
        self._tracker.note_requires_grad(entry, tensor)
        return entry, tensor.requires_grad

    def _add_step(self, op: str, source: tuple[Entry, bool], result: Tensor | None = None) -> Entry:
        """Gives the result's entry, or the source's if there is none."""
        stack, origin, flags = self._scopes.place(sys._getframe())
        flags |= StepFlag.GRAD_ENABLED.value * torch.is_grad_enabled()
        flags |= StepFlag.VIEW.value * (op == _DETACH)
        entry, needs = source[0], OperandFlag.REQUIRES_GRAD.value * source[1]
        made = [] if result is None else [self._tracker.made(result, self._journal.steps.count)]
        arguments = {"self": {"tensor": 0}} if op == _DETACH else None
        outputs = [output.value for output in made]
        self._scopes.add_event(op, [entry.value], outputs, arguments, (stack, origin, flags), needs)
        return made[0] if made else entry


def _are_real(tensors: tuple[Any, ...]) -> bool:
    return all(type(tensor) in (Tensor, Parameter) for tensor in tensors)
