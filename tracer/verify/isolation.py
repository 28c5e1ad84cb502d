"""Runs the user's code again without the script noticing."""

import logging
import random
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ...core.observer import observing
from .. import torch_private
from . import autograd_private, python_state

if TYPE_CHECKING:
    from ..recorder import Recorder


class UnverifiableError(Exception):
    """Its message says why nothing could be decided."""


class RandomState:
    """PyTorch's default generators, on the CPU and on these devices."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self.devices = {device for device in devices if device.type not in ("cpu", "meta")}
        self._cpu = torch.get_rng_state()
        self._others = {d: torch.get_device_module(d).get_rng_state(d) for d in self.devices}

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        for device, state in self._others.items():
            torch.get_device_module(device).set_rng_state(state, device)

    def has_advanced(self) -> bool:
        now = RandomState(self.devices)
        pairs = [(self._cpu, now._cpu), *((self._others[d], now._others[d]) for d in self.devices)]
        return not all(torch.equal(*pair) for pair in pairs)


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in autograd_private.flatten(tree) if isinstance(leaf, Tensor)]


@contextmanager
def unseen(recorder: "Recorder") -> Iterator[None]:
    """Neither the recorder, nor core, nor a mode of the user's sees what runs inside."""
    with recorder.hidden(), torch_private.dispatch_modes_removed():
        yield


@contextmanager
def isolated(
    recorder: "Recorder", roots: list[Any], devices: Iterable[torch.device]
) -> Iterator[Callable[[], None]]:
    """Unseen and silent. On leaving, and whenever the function that it gives is called, the
    random generators and the Python objects that `roots` lead to are as they were."""
    with (
        unseen(recorder),
        observing(None),
        autograd_private.saved_tensors_hooks_removed(),
        _silent(),
    ):
        restore_objects = python_state.snapshot(roots)
        states = RandomState(devices), random.getstate(), np.random.get_state()

        def rewind() -> None:
            restore_objects()
            states[0].restore()
            random.setstate(states[1])
            np.random.set_state(states[2])

        try:
            yield rewind
        finally:
            rewind()


@contextmanager
def _silent() -> Iterator[None]:
    with ExitStack() as undo:
        undo.enter_context(warnings.catch_warnings(action="ignore"))
        undo.enter_context(torch.autograd.set_detect_anomaly(False))
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        undo.callback(setattr, sys, "breakpointhook", sys.breakpointhook)
        sys.breakpointhook = lambda *_, **__: None
        for redirect, stream in ((redirect_stdout, sys.stdout), (redirect_stderr, sys.stderr)):
            muted: Any = _Muted(stream)
            undo.callback(muted.unmute)
            undo.enter_context(redirect(muted))
        yield


class _Muted:
    """Drops what this thread writes. A module that is imported meanwhile may keep the stream."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._thread: int | None = threading.get_ident()

    def unmute(self) -> None:
        self._thread = None

    def write(self, text: str) -> int:
        return len(text) if threading.get_ident() == self._thread else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class TensorGuard(torch_private.QuietDispatchMode):
    """Backs up each tensor that code inside finds already there, such as a module's buffer."""

    def __init__(self) -> None:
        super().__init__()
        self._made: set[int] = set()
        self._found: dict[int, tuple[Tensor, Tensor, int]] = {}
        self._grads: list[tuple[Tensor, Tensor | None]] = []

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if "c10d" in func.namespace:
            raise UnverifiableError("it communicates with other processes")
        read = [t for t in tensors_in((args, kwargs)) if _is_dense(t)]
        for tensor in read:
            if _memory(tensor) not in self._made and id(tensor) not in self._found:
                self._back_up(tensor)
        result = func(*args, **(kwargs or {}))
        written = {_memory(tensor) for tensor in tensors_in(result) if _is_dense(tensor)}
        self._made |= written - {_memory(tensor) for tensor in read}
        return result

    def restore(self) -> None:
        for tensor, elements, version in reversed(self._found.values()):
            # Batch norm writes its statistics without counting a version.
            if torch_private.version_of(tensor) != version or not _same(tensor, elements):
                autograd_private.overwrite_unnoticed(tensor, elements, version)
        for leaf, grad in self._grads:
            leaf.grad = grad
        self._found.clear()
        self._grads.clear()

    def _back_up(self, tensor: Tensor) -> None:
        if tensor.is_inference():
            return
        self._found[id(tensor)] = tensor, tensor.detach().clone(), torch_private.version_of(tensor)
        if tensor.requires_grad and tensor.is_leaf:
            self._grads.append((tensor, tensor.grad))
            if tensor.grad is not None and _is_dense(tensor.grad):
                self._back_up(tensor.grad)


def _is_dense(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, torch.nn.Parameter)
    return plain and tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _same(tensor: Tensor, elements: Tensor) -> bool:
    if tensor.shape != elements.shape:
        return True
    return bool(((tensor == elements) | (tensor != tensor) & (elements != elements)).all())
