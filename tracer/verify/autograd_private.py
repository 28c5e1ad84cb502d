"""What verification needs of PyTorch's private API."""

# pyright: reportAttributeAccessIssue=false

from collections.abc import Callable
from typing import Any

import torch

from ..torch_private import next_sequence_number

with_torch_function: Callable[[], Any] = torch._C._EnableTorchFunction


def made_since(tensor: torch.Tensor, node_number: int) -> bool:
    """Autograd numbers the nodes that a thread makes in rising order."""
    node = tensor.grad_fn
    return node is not None and node_number <= node._sequence_nr() < next_sequence_number()


def at_end_of_pass(callback: Callable[[], None]) -> None:
    engine: Any = torch.autograd.Variable._execution_engine
    engine.queue_callback(callback)


def transforms_suspended() -> Any:
    """A context in which `vmap` does not see the operators that run."""
    return torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack()
