"""What verification needs of PyTorch's private API."""

# pyright: reportAttributeAccessIssue=false

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..torch_private import next_sequence_number

with_torch_function: Callable[[], Any] = torch._C._EnableTorchFunction
is_batched: Callable[[torch.Tensor], bool] = torch._C._functorch.is_batchedtensor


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


def in_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def layers_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The tensor as each transform of `torch.func` sees it, and last as it is outside of all."""
    layers = [tensor]
    while torch._C._functorch.is_functorch_wrapped_tensor(layers[-1]):
        layers.append(torch._C._functorch.get_unwrapped(layers[-1]))
    return layers


def first_sample(tensor: torch.Tensor) -> torch.Tensor:
    """A plain, detached tensor: what the first row of each `vmap` around it gets. Call it
    with the transforms suspended."""
    *wrappers, plain = layers_of(tensor)
    sample = plain.detach()
    for dim in map(torch._C._functorch.maybe_get_bdim, reversed(wrappers)):
        if dim >= 0:
            sample = sample.select(dim, 0) if sample.size(dim) else sample.sum(dim)
    return sample


class LibraryOperator(NamedTuple):
    name: str
    backward: Callable[..., Any] | None
    argument_names: list[str]


def operator_behind(cls: Any) -> LibraryOperator | None:
    """`torch.library` makes a Function for each operator. Only its closures say for which."""
    if not cls.__name__.startswith("GeneratedBackwardFor_"):
        return None
    variables = inspect.getclosurevars(inspect.unwrap(cls.backward)).nonlocals
    if takes_lists := "orig_backward" in variables:
        variables = inspect.getclosurevars(variables["orig_backward"]).nonlocals
    schema = variables["op"]._schema
    names = [] if takes_lists else [argument.name for argument in schema.arguments]
    return LibraryOperator(schema.name, variables["info"]._backward_fn, names)
