"""Listens for the gradients that the script's backward passes bring to a call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle, unserializable_hook

from ...core.torch_private import backward_pass_id
from .. import torch_private
from ..recorder.recorder import Recorder
from . import autograd_private
from .hosts import unseen


@dataclass
class Arrival:
    """What one pass brought. The tensors are the script's own only if it creates a graph."""

    create_graph: bool
    cotangents: dict[int, Tensor] = field(default_factory=dict)
    gradients: dict[int, Tensor | None] = field(default_factory=dict)
    """An entry for each input that the pass reached: its whole gradient, if it creates a graph."""


class CotangentWatch:
    """Calls `arrived` at the end of each pass that gives one of the outputs a gradient."""

    def __init__(
        self,
        recorder: Recorder,
        outputs: list[object],
        inputs: list[Tensor | None],
        arrived: Callable[[Arrival], None],
    ) -> None:
        self._recorder = recorder
        self._arrived = arrived
        self._passes: dict[int, Arrival] = {}
        self._at_outputs = _hooked(outputs, self._at_output)
        self._at_inputs = _hooked(inputs, self._at_input)

    @property
    def can_hear(self) -> bool:
        """False once it is closed, or the outputs' graph has been freed."""
        return any(handle.hooks_dict_ref() for handle in self._at_outputs)

    def close(self) -> None:
        for handle in (*self._at_outputs, *self._at_inputs):
            handle.remove()
        self._at_outputs, self._at_inputs = [], []
        self._passes.clear()

    def _at_output(self, slot: int, cotangent: Tensor | None) -> None:
        if cotangent is None or not self._recorder.active or torch_private.is_batched(cotangent):
            return
        number = backward_pass_id()
        if number not in self._passes:
            self._passes[number] = Arrival(torch.is_grad_enabled())
            autograd_private.at_end_of_pass(partial(self._finish, number))
        arrival = self._passes[number]
        # Autograd reuses the memory of a gradient that nobody else holds.
        with unseen(self._recorder):
            arrival.cotangents[slot] = cotangent if arrival.create_graph else cotangent.clone()

    def _at_input(self, slot: int, gradient: Tensor | None) -> None:
        if arrival := self._passes.get(backward_pass_id()):
            arrival.gradients[slot] = gradient if arrival.create_graph else None

    def _finish(self, number: int) -> None:
        if arrival := self._passes.pop(number, None):
            with unseen(self._recorder):
                self._arrived(arrival)


def _hooked(
    tensors: Sequence[object], hook: Callable[[int, Tensor | None], None]
) -> list[RemovableHandle]:
    return [
        tensor.register_hook(unserializable_hook(partial(hook, slot)))
        for slot, tensor in enumerate(tensors)
        if isinstance(tensor, Tensor) and tensor.requires_grad
    ]
